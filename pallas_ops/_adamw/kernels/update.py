"""The kernel that updates many leaves: their moments in place, and either their parameters in place or new updates.

A block owns one chunk of one leaf (`chunk.py`), and takes that leaf's addresses from the kernel's arguments
(`arguments.py`), so one body serves every leaf. A thread loads its elements of all four arrays into registers, and
stores them once. No element has two owners, so there is no shared memory and no barrier. Each thread derives the
bias corrections from the count: that hides behind the loads, and a kernel of its own would not.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_ops._adamw import rounding, rule
from pallas_ops._adamw.kernels import arguments
from pallas_ops._adamw.kernels.chunk import locate
from pallas_ops._adamw.plan import Plan
from pallas_ops._adamw.rule import Hyper, Label, Leaf, Variant
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar


def tag_of(label: Label) -> int:
    return 2 * label.number + label.decays


def _inverse_of_one_minus_exp(x: Scalar) -> Scalar:
    """Near zero the difference cancels, and six terms of its series are within 1e-7."""
    series: Scalar = 1.0
    for n in range(6, 1, -1):
        series = 1.0 + series * (x * (1 / n))
    return simt.reciprocal(jnp.where(x > -0.25, (0.0 - x) * series, 1.0 - simt.exp2(x * float(np.log2(np.e)))))


def _body(name: str, plan: Plan, variant: Variant, thread: simt.Thread, inputs: Any, outputs: Any, _: Pointer) -> None:
    table, hypers, counts, keys, grads, params = inputs
    chunk = locate(thread, table, plan)
    hyper = Hyper(*simt.load(hypers + chunk.group * len(Hyper._fields), len(Hyper._fields)))
    (count,) = simt.load(counts + chunk.group)
    number, decays = simt.divide(chunk.tag, 2)
    hyper = hyper._replace(weight_decay=jnp.where(decays == 1, hyper.weight_decay, 0.0))
    proceed = hyper.skip == 0.0 if variant.skip_nonfinite else True

    every = jax.tree.leaves((inputs, outputs), is_leaf=lambda x: isinstance(x, Pointer))
    columns = [grads, *outputs] if variant.applies else [grads, params, *outputs]
    starts = [chunk.start(array) for array in arguments.choose(name, every, columns, chunk.slot)]
    sources, targets = Leaf(*starts[:2], *starts[-2:]), starts[-3:]
    noisy = variant.noisy(Leaf(*(source.dtype for source in sources)))
    if any(noisy):
        key = rounding.fold_in(simt.load(keys + chunk.group)[0], number.astype(jnp.uint32))

    def advance(element: Leaf, position: Scalar, correct: rule.Corrections) -> Sequence[Scalar]:
        results: Sequence[Scalar] = rule.advance(
            element,
            hyper,
            correct,
            applies=variant.applies,
            nu_dtype=sources.nu.dtype,
            square=lambda x: x * x,
            sqrt=simt.sqrt,
            divide=lambda x, y: x * simt.reciprocal(y),
        )
        if any(noisy):
            in_tensor = (chunk.number * plan.chunk + position).astype(jnp.uint32)
            results = rounding.round_results(results, noisy, key, in_tensor)
        if variant.skip_nonfinite and not variant.applies:
            results = [jnp.where(proceed, results[0], 0.0), *results[1:]]
        return results

    def process(places: Sequence[tuple[Scalar, Scalar]], width: int) -> None:
        @pl.when(places[0][1] & (proceed if variant.applies else True))
        def _() -> None:
            loaded = [[simt.load(source + start, width, exists) for source in sources] for start, exists in places]
            correct = rule.corrections(hyper, count.astype(jnp.float32), variant.nesterov, _inverse_of_one_minus_exp)
            for (start, exists), vectors in zip(places, loaded, strict=True):
                elements = map(Leaf._make, zip(*vectors, strict=True))
                first, mu, nu = zip(*(advance(x, start + i, correct) for i, x in enumerate(elements)), strict=True)
                simt.store(targets[0] + start, first, exists)
                simt.store(targets[1] + start, mu, exists & proceed)
                simt.store(targets[2] + start, nu, exists & proceed)

    process(chunk.vectors(thread), plan.vector)
    if plan.ragged:
        process([chunk.fringe(thread)], 1)


@functools.partial(jax.jit, static_argnames=("plan", "variant"))  # so that launches of the same types are traced once
def update(
    leaves: Sequence[Leaf], table: Any, hyper: jax.Array, count: jax.Array, key: Any, *, plan: Plan, variant: Variant
) -> list[Sequence[jax.Array]]:
    """Each leaf's new parameter (or update) and moments. All arrays but the table start with the group axis."""
    grads, params, mus, nus = zip(*leaves, strict=True)
    name, first = "adamw_step", params
    if not variant.applies:
        dtype = variant.result_dtypes(Leaf(*(x.dtype for x in leaves[0])))[0]
        name, first = "adamw_update", tuple(jax.ShapeDtypeStruct(param.shape, dtype) for param in params)
    results = simt.launch(
        functools.partial(_body, name, plan, variant),
        name=name,
        blocks=plan.groups * plan.blocks,
        threads=plan.threads,
        inputs=(table, hyper, count, key, grads, None if variant.applies else params),
        outputs=(first, mus, nus),
    )
    return list(zip(*results, strict=True))

"""AdamW in plain JAX, a leaf at a time: the "xla" path."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._adamw import rounding, rule
from pallas_ops._adamw.rule import Corrections, Hyper, Label, Leaf, Variant


def real_dtype(arrays: Sequence[Any]) -> np.dtype:
    """The precision of arithmetic on `arrays`: float32, unless one of them has more."""
    return np.dtype(np.float64 if any(jnp.finfo(x.dtype).bits == 64 for x in arrays) else np.float32)


def _widened(x: jax.Array, real: np.dtype) -> jax.Array:
    return x.astype(np.result_type(real, np.complex64) if jnp.iscomplexobj(x) else real)


def _square(x: jax.Array) -> jax.Array:
    return x.real * x.real + x.imag * x.imag if jnp.iscomplexobj(x) else x * x


@functools.partial(jax.jit, static_argnames="flag_nonfinite")
def _leaf_squares(grad: jax.Array, flag_nonfinite: bool) -> jax.Array:
    squares = _square(_widened(grad, real_dtype([grad])))
    return jnp.sum(jnp.where(jnp.isfinite(grad), squares, jnp.nan) if flag_nonfinite else squares)


def sum_of_squares(grads: Sequence[jax.Array], flag_nonfinite: bool) -> jax.Array:
    """With `flag_nonfinite`, an infinite gradient makes the sum NaN, which tells it from a sum that overflowed."""
    return functools.reduce(jnp.add, [_leaf_squares(grad, flag_nonfinite) for grad in grads])


def _element_numbers(like: jax.Array) -> jax.Array:
    """Each element's row-major position, modulo 2^32."""
    numbers = jnp.zeros_like(like, jnp.uint32)
    for axis, size in enumerate(like.shape):
        numbers = numbers * np.uint32(size % 2**32) + lax.broadcasted_iota(jnp.uint32, like.shape, axis)
    return numbers


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _round_stochastically(noisy: tuple[bool, bool, bool], results: list[jax.Array], key: jax.Array) -> list[jax.Array]:
    return rounding.round_results(results, noisy, key, _element_numbers(results[0]))


@_round_stochastically.defjvp
def _like_any_cast(noisy: tuple[bool, bool, bool], primals: Any, tangents: Any) -> Any:
    return _round_stochastically(noisy, *primals), tangents[0]


@functools.partial(jax.jit, static_argnames="variant")  # so that leaves of one type are traced once
def _update_leaf(leaf: Leaf, hyper: Hyper, correct: Corrections, key: Any, number: Any, variant: Variant) -> Any:
    dtypes, real = Leaf(*(x.dtype for x in leaf)), real_dtype(leaf)
    hyper, correct = jax.tree.map(lambda x: x.astype(real), (hyper, correct))
    wide = Leaf(*(_widened(x, real) for x in leaf))
    arithmetic: dict[str, Any] = {"square": _square, "sqrt": jnp.sqrt, "divide": jnp.divide}
    results = list(rule.advance(wide, hyper, correct, applies=variant.applies, nu_dtype=dtypes.nu, **arithmetic))
    if any(noisy := variant.noisy(dtypes)):
        narrowed = [x.astype(jnp.float32) if flag else x for x, flag in zip(results, noisy, strict=True)]
        results = _round_stochastically(noisy, narrowed, rounding.fold_in(key, number))
    results = [x.astype(dtype) for x, dtype in zip(results, variant.result_dtypes(dtypes), strict=True)]
    if variant.skip_nonfinite:
        unchanged = (leaf.param if variant.applies else jnp.zeros_like(results[0]), leaf.mu, leaf.nu)
        results = [jnp.where(hyper.skip != 0, old, new) for old, new in zip(unchanged, results, strict=True)]
    return results


def update_leaves(
    leaves: Sequence[Leaf], labels: Sequence[Label], hyper: Hyper, count: jax.Array, key: Any, variant: Variant
) -> list[Sequence[jax.Array]]:
    """Each leaf's new parameter (or update) and moments. `count` includes this step, unless it is skipped."""
    steps = jnp.maximum(count, 1).astype(hyper.log_b1.dtype)
    correct = rule.corrections(hyper, steps, variant.nesterov, lambda x: -1 / jnp.expm1(x))
    # XLA would derive the corrections again for every element. A scalar leaf may: it then shares their launch.
    stored = lax.optimization_barrier(correct)
    key = None if key is None else rounding.for_shard(key, ())  # Elements are numbered across shards here.
    undecayed = hyper._replace(weight_decay=None)

    def one_leaf(leaf: Leaf, label: Label) -> Sequence[jax.Array]:
        scalars = hyper if label.decays else undecayed, stored if leaf.param.ndim else correct
        return _update_leaf(leaf, *scalars, key, np.uint32(label.number), variant)

    return [one_leaf(leaf, label) for leaf, label in zip(leaves, labels, strict=True)]

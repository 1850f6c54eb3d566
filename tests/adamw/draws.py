"""Random optimizer steps, for `tests.comparison`."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pallas_ops
from pallas_ops._adamw.plan import MAX_LEAVES
from tests.adamw import common
from tests.comparison.case import Arrays, Case, pick, size
from tests.support.accuracy import BOUNDS, DTYPES, EXACT_FLOAT32
from tests.support.data import normal


def draw(rng, large):
    count = size(rng, 100 if large else 3)
    sides = [size(rng, 3e6 / count if large else 3000, 8) for _ in range(count)]
    shapes = {f"w{i}": pick(rng, (n,), (size(rng, 7), n // 4 + 8), (n // 64 + 1, 64)) for i, n in enumerate(sides)}
    mixed = [pick(rng, *DTYPES) for _ in range(pick(rng, 1, 1, 2))]
    dtypes = {name: pick(rng, *mixed) for name in shapes}
    moments = [pick(rng, None, None, *DTYPES) for _ in range(2)]
    method = pick(rng, *["step"] * 3, "update")
    options = {
        "learning_rate": 0.1,
        "weight_decay": pick(rng, 0.0, 0.3),
        "eps_root": pick(rng, 0.0, 1e-2),
        "nesterov": rng.random() < 0.3,
        "mask": pick(rng, None, {name: rng.random() < 0.5 for name in shapes}),
        "max_grad_norm": pick(rng, None, 1.0, 1e9),
        "skip_nonfinite": rng.random() < 0.3,
        "stochastic_rounding": pick(rng, None, None, False),
    }
    rounds = options["stochastic_rounding"] is None
    wrapper = pick(rng, None, None, "chain", "partition")
    tx = pallas_ops.adamw(mu_dtype=moments[0], nu_dtype=moments[1], **options)
    # Neither wrapper changes a value. The chain rounds after its last member, and in it `step` is not fused.
    if wrapper == "chain":
        tx = pallas_ops.chain(tx, pallas_ops.partition({0: optax.identity()}, 0))
    if wrapper == "partition":
        tx = pallas_ops.partition({0: tx, 1: optax.sgd(1.0)}, 0)

    def function(grads, params, adam):
        state = optax.tree.set(tx.init(params), **adam._asdict())
        first, state = getattr(tx, method)(grads, state, params)
        first = first if method == "step" else common.applied_if_rounded(params, first, rounds)
        return first, optax.tree.get(state, "mu"), optax.tree.get(state, "nu")

    def arrays(seed):
        def tree(kind, dtypes):
            return {name: normal(shapes[name], dtypes[name], [seed, kind, i]) for i, name in enumerate(shapes)}

        def moment_dtypes(chosen):
            return {name: chosen or ("float32" if dtype == "float16" else dtype) for name, dtype in dtypes.items()}

        grads, params = tree(0, dtypes), tree(1, dtypes)
        mu, nu = tree(2, moment_dtypes(moments[0])), tree(3, moment_dtypes(moments[1]))
        nu = jax.tree.map(lambda x: (abs(x) + 0.1).astype(x.dtype), nu)
        return Arrays(grads, params, optax.ScaleByAdamState(np.int32(3 + seed), mu, nu), None)

    def expected(grads, params, adam, _):
        updates, adam = common.oracle(grads, adam, params, **options)
        return (common.expected_output(method, params, updates, rounds), adam.mu, adam.nu), None

    own = {name: bool(options[name]) for name in list(options)[3:]} | {dtype: dtype in mixed for dtype in DTYPES}
    own |= {"stochastic_rounding": rounds, "in a chain": wrapper == "chain", "in a partition": wrapper == "partition"}
    own |= {"update": method == "update", "several launches": count > MAX_LEAVES}
    own |= {"ragged leaves": any(math.prod(shape) % 8 for shape in shapes.values())}
    text = f"{method} of {count} leaves, {mixed}, {moments=}, {wrapper=}, {options | {'mask': bool(options['mask'])}}"
    return Case(text, function, arrays, expected, lambda d: EXACT_FLOAT32 if d == jnp.float32 else BOUNDS[d.name], own)


def branches(plans):
    return {}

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
    moments, method = [pick(rng, None, "float32", "bfloat16") for _ in range(2)], pick(rng, *["step"] * 3, "update")
    options = {
        "learning_rate": 0.1,
        "weight_decay": pick(rng, 0.0, 0.3),
        "eps_root": pick(rng, 0.0, 1e-2),
        "nesterov": rng.random() < 0.3,
        "mask": pick(rng, None, {name: rng.random() < 0.5 for name in shapes}),
        "max_grad_norm": pick(rng, None, 1.0, 1e9),
        "skip_nonfinite": rng.random() < 0.3,
        "stochastic_rounding": rng.random() < 0.3,
    }
    tx = pallas_ops.adamw(mu_dtype=moments[0], nu_dtype=moments[1], **options)

    def function(grads, params, adam):
        first, state = getattr(tx, method)(grads, (adam, *tx.init(params)[1:]), params)
        return first, state[0].mu, state[0].nu

    def arrays(seed):
        grads, params, mu, nu = (
            {
                name: normal(shape, dtype or dtypes[name], [seed, kind, i])
                for i, (name, shape) in enumerate(shapes.items())
            }
            for kind, dtype in enumerate([None, None, *moments])
        )
        nu = jax.tree.map(lambda x: (abs(x) + 0.1).astype(x.dtype), nu)
        return Arrays(grads, params, optax.ScaleByAdamState(np.int32(3 + seed), mu, nu), None)

    def expected(grads, params, adam, _):
        updates, adam = common.oracle(grads, adam, params, **options)
        stepped = jax.tree.map(lambda p, update: p.astype(np.float64) + update, params, updates)
        return (stepped if method == "step" else updates, adam.mu, adam.nu), None

    own = {name: bool(options[name]) for name in list(options)[3:]} | {dtype: dtype in mixed for dtype in DTYPES}
    own |= {"update": method == "update", "several launches": count > MAX_LEAVES}
    own |= {"ragged leaves": any(math.prod(shape) % 8 for shape in shapes.values())}
    text = f"{method} of {count} leaves, {mixed}, moments {moments}, {options | {'mask': bool(options['mask'])}}"
    return Case(text, function, arrays, expected, lambda d: EXACT_FLOAT32 if d == jnp.float32 else BOUNDS[d.name], own)


def branches(plans):
    return {}

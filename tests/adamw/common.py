"""Random trees, and AdamW in float64 NumPy, written from the paper rather than from the package."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close

both_paths = pytest.mark.parametrize("implementation", ["xla", "mosaic"])
both_methods = pytest.mark.parametrize("method", ["step", "update"])

SHAPES = {"bias": (7,), "kernel": (33, 70), "scale": ()}


def _on_device(values, dtype):
    return jax.device_put(np.asarray(values).astype(jnp.dtype(dtype)))  # Converting on the device would compile.


def random_tree(seed, shapes=SHAPES, dtype="float32", scale=1.0, lead=()):
    rng = np.random.default_rng(seed)
    return {name: _on_device(scale * rng.standard_normal(lead + shape), dtype) for name, shape in shapes.items()}


def warm_state(tx, params, count=3, scale=1.0):
    """A state as it is some steps into training. Zero moments would hide most faults."""
    rng = np.random.default_rng(count)
    adam, *schedules = jax.eval_shape(tx.init, params)
    mu = jax.tree.map(lambda x: _on_device(scale * rng.standard_normal(x.shape), x.dtype), adam.mu)
    nu = jax.tree.map(lambda x: _on_device(scale**2 * rng.uniform(0.1, 2, x.shape), x.dtype), adam.nu)
    return optax.ScaleByAdamState(jnp.int32(count), mu, nu), *jax.tree.map(lambda _: jnp.int32(count), schedules)


def advance(tx, method, grads, state, params):
    """The new parameters and state, by either method."""
    if method == "step":
        return tx.step(grads, state, params)
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _wide(tree):
    return jax.tree.map(lambda x: np.asarray(x).astype(np.float64), tree)


def oracle(grads, adam, params, learning_rate, b1=0.9, b2=0.999, eps=1e-8, eps_root=0.0, weight_decay=1e-4, **extra):
    """The updates and the new `ScaleByAdamState`."""
    grads, mu, nu, params = _wide((grads, adam.mu, adam.nu, params))
    t = int(adam.count) + 1
    if (limit := extra.get("max_grad_norm")) is not None:
        norm = np.sqrt(sum(np.sum(g**2) for g in jax.tree.leaves(grads)))
        grads = jax.tree.map(lambda g: g * limit / max(norm, limit), grads)
    mu = jax.tree.map(lambda m, g: b1 * m + (1 - b1) * g, mu, grads)
    nu = jax.tree.map(lambda v, g: b2 * v + (1 - b2) * g**2, nu, grads)

    def update(g, m, v, p, decays):
        first = m / (1 - b1**t)
        if extra.get("nesterov"):
            first = b1 * m / (1 - b1 ** (t + 1)) + (1 - b1) * g / (1 - b1**t)
        return -learning_rate * (first / (np.sqrt(v / (1 - b2**t) + eps_root) + eps) + decays * weight_decay * p)

    mask = extra.get("mask") or jax.tree.map(lambda _: True, params)
    return jax.tree.map(update, grads, mu, nu, params, mask), optax.ScaleByAdamState(t, mu, nu)


def assert_accurate(got, want):
    """Holds each leaf to the bound of its own dtype."""
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(want), strict=True):
        assert_close(a, b, BOUNDS[a.dtype.name] if a.dtype.itemsize == 2 else EXACT_FLOAT32)


def applied_if_rounded(params, updates, rounds):
    """An update that leads to a rounded parameter is only as fine as that parameter, so it is judged by the sum."""
    return jax.tree.map(lambda p, u: optax.apply_updates(p, u) if rounds and p.itemsize == 2 else u, params, updates)


def expected_output(method, params, updates, rounds):
    """The oracle's parameters after `step`, or what `applied_if_rounded` should make of `update`."""

    def one(param, update):
        is_applied = method == "step" or (rounds and param.itemsize == 2)
        return _wide(param) + update if is_applied else update

    return jax.tree.map(one, params, updates)


def assert_matches_oracle(result, method, grads, state, params, **options):
    updates, adam = oracle(grads, state[0], params, **options)
    rounds = options.get("stochastic_rounding") is not False
    got = result[0] if method == "step" else applied_if_rounded(params, result[0], rounds)
    assert_accurate((got, result[1][0]), (expected_output(method, params, updates, rounds), adam))
    assert jax.tree.map(lambda x: x.dtype, result[1]) == jax.tree.map(lambda x: x.dtype, state)


def train(tx, params, grads, steps=None, method="step"):
    """Runs a `lax.scan` over stacked gradients or, given `steps`, with the same gradients each time."""

    def one(carry, stacked):
        return advance(tx, method, grads if steps else stacked, carry[1], carry[0]), None

    return jax.lax.scan(one, (params, tx.init(params)), None if steps else grads, length=steps)[0]


def _first_step(tx, method, rows):
    return getattr(tx, method)(rows[0], tx.init(rows[1]), rows[1])


def _row_by_row(tx, method, rows):
    return jax.lax.map(lambda row: getattr(tx, method)(row, tx.init(row), row), rows)


def _stacked_gradients(tx, method, rows):
    def one_step(carry, grads):
        return getattr(tx, method)(grads, carry[1], carry[0]), None

    return jax.lax.scan(one_step, (rows[0], tx.init(rows[0])), rows)[0]


# Programs in which a kernel's operands or results are slices of larger arrays.
SLICED_USES = {"first step": _first_step, "row by row": _row_by_row, "stacked gradients": _stacked_gradients}

"""`vmap` and derivatives."""

import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import pallas_ops
from tests.adamw.common import advance, assert_matches_oracle, both_methods, both_paths, random_tree, warm_state
from tests.support.accuracy import assert_close, assert_same_bits

SHAPES = {"bias": (7,), "kernel": (3, 701), "scale": ()}  # Stacked, these start at every alignment.


def pick(tree, index):
    return jax.tree.map(lambda x: x[index], tree)


@both_paths
@pytest.mark.parametrize(("method", "dtype"), [("step", "float32"), ("update", "bfloat16")])
def test_many_seeds_at_once(implementation, method, dtype):
    """Each has its own hyperparameters, count and norm, and one skips its step."""
    options = {"learning_rate": [0.1, 0.2, 0.3, 0.4], "b2": [0.5, 0.75, 0.875, 0.5], "max_grad_norm": [1, 1e3, 3, 4]}
    grads, params = (random_tree(seed, SHAPES, dtype, lead=(4,)) for seed in (0, 1))
    grads["bias"] = grads["bias"].at[1, 0].set(jnp.nan)
    states = [warm_state(pallas_ops.adamw(0.1), pick(params, i), count=i) for i in range(4)]

    def run(options, *args):
        return getattr(pallas_ops.adamw(**options, skip_nonfinite=True, implementation=implementation), method)(*args)

    stacked = jax.tree.map(lambda *xs: jnp.stack(xs), *states)
    results = jax.vmap(run)({name: jnp.array(values) for name, values in options.items()}, grads, stacked, params)
    for i in (0, 2, 3):
        own = {name: values[i] for name, values in options.items()}
        assert_matches_oracle(pick(results, i), method, pick(grads, i), states[i], pick(params, i), **own)
    assert_same_bits(pick(results[1], 1), states[1])


@both_paths
def test_nested_vmaps_over_only_some_arguments(implementation):
    shapes = {"w": (3, 2)}
    grads = random_tree(0, {"w": (3, 2, 2)})
    params = random_tree(1, shapes)
    rates = jnp.array([0.125, 0.25, 0.5])
    state = warm_state(pallas_ops.adamw(0.1), params)

    def run(rate, grads):
        return pallas_ops.adamw(rate, implementation=implementation).step(grads, state, params)

    results = jax.vmap(jax.vmap(run, (None, 2)), (0, None))(rates, grads)
    for i, j in [(0, 1), (2, 0), (2, 1)]:
        own = pick(grads, (..., j))
        assert_matches_oracle(pick(results, (i, j)), "step", own, state, params, learning_rate=float(rates[i]))
    assert jax.vmap(run, (0, None))(rates[:0], params)[0]["w"].shape == (0, 3, 2)


def meta_loss(make, method, steps):
    """A loss after some steps, as a function of a learning rate and the starting point."""

    def loss(rate, params):
        tx = make(rate)
        state = tx.init(params)
        for _ in range(steps):
            params, state = advance(tx, method, jax.tree.map(jnp.sin, params), state, params)
        return sum(jnp.sum(x**3) for x in jax.tree.leaves(params))

    return loss


def ours_and_float64(transform, implementation, method, steps):
    options = {"eps_root": 1e-2, "weight_decay": 0.1}
    params = random_tree(0, {"w": (8,)})
    ours = functools.partial(pallas_ops.adamw, **options, max_grad_norm=1, implementation=implementation)
    ours = meta_loss(ours, method, steps)
    peer = meta_loss(lambda r: optax.chain(optax.clip_by_global_norm(1), optax.adamw(r, **options)), "update", steps)
    got = jax.jit(transform(ours))(0.25, params)
    with jax.enable_x64():
        return got, jax.jit(transform(peer))(0.25, optax.tree.cast(params, jnp.float64))


@pytest.mark.parametrize(("implementation", "method"), [("xla", "step"), ("mosaic", "step"), ("mosaic", "update")])
def test_gradients_through_steps(implementation, method):
    assert_close(*ours_and_float64(lambda f: jax.grad(jax.checkpoint(f), (0, 1)), implementation, method, 2), 2e-5)


@both_paths
def test_second_derivatives(implementation):
    def both(f):
        return lambda rate, x: (jax.grad(jax.grad(f))(rate, x), jax.jvp(jax.grad(f, 1), (rate, x), (rate, x))[1])

    assert_close(*ours_and_float64(both, implementation, "step", 1), 2e-5)


@both_paths
@both_methods
def test_stochastic_rounding_passes_derivatives_through(implementation, method):
    tx = pallas_ops.adamw(0.5, weight_decay=0.5, stochastic_rounding=True, implementation=implementation)
    ones = jnp.ones(8, jnp.bfloat16)
    assert_same_bits(jax.grad(lambda p: advance(tx, method, ones, tx.init(ones), p)[0].sum())(ones), 0.75 * ones)

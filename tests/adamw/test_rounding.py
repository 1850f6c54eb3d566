"""Stochastic rounding has no bias, and its noise is independent between elements, arrays, leaves and steps."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_ops
from tests.adamw.common import assert_matches_oracle, both_methods, both_paths, random_tree, train, warm_state
from tests.support.accuracy import assert_same_bits

SIZE = 8192
ULP = 2.0**-8  # of bfloat16, just under 1
SIGMAS = 4.5


def nudged(implementation, fraction, count=0, grad=0.0):
    """A step that takes parameters and moments of 1 a `fraction` of the way to the next value down."""
    tx = pallas_ops.adamw(
        jnp.float32(fraction * ULP),
        b1=1 - fraction * ULP,
        b2=1 - fraction * ULP,
        eps=1e30,
        weight_decay=1.0,
        stochastic_rounding=True,
        implementation=implementation,
    )
    ones = [jnp.ones((2, SIZE // 2), jnp.bfloat16)] * 2
    state = (optax.ScaleByAdamState(jnp.int32(count), ones, ones), *tx.init(ones)[1:])
    params, (adam, *_) = tx.step([grad * x for x in ones], state, ones)
    return np.array([*params, *adam.mu, *adam.nu], np.float32).reshape(6, SIZE)


@functools.cache
def went_down(implementation, fraction, count=0):
    values = nudged(implementation, fraction, count)
    assert np.isin(values, [1, 1 - ULP]).all()
    return values < 1


@both_paths
@pytest.mark.parametrize("fraction", [1 / 64, 0.5, 0.9])
def test_no_bias(implementation, fraction):
    spread = np.sqrt(fraction * (1 - fraction) / SIZE)
    np.testing.assert_allclose(went_down(implementation, fraction).mean(axis=1), fraction, atol=SIGMAS * spread)


@both_paths
def test_independence(implementation):
    signs = np.concatenate([went_down(implementation, 0.5, count) for count in (0, 1, 2)]) * 2.0 - 1
    for a, b in itertools.combinations(signs, 2):  # two leaves, their three arrays, three steps
        for lag in (-1, 0, 1):
            assert abs(np.mean(a * np.roll(b, lag))) < SIGMAS / np.sqrt(SIZE)
    for lag in (1, 2, 3, 4, 8, 32, 128, 1024, 2048, SIZE // 2):  # elements: of a vector, a warp, a block, a row
        products = signs[:, lag:] * signs[:, :-lag]
        assert abs(products.mean()) < SIGMAS / np.sqrt(products.size)


def test_both_paths_draw_the_same_noise_every_time():
    assert_same_bits(nudged("mosaic", 0.5, 7), nudged("xla", 0.5, 7))
    assert_same_bits(nudged("mosaic", 0.5, 7), nudged("mosaic", 0.5, 7))


@both_paths
def test_nan_and_infinity_survive(implementation):
    assert np.isnan(nudged(implementation, 0.5, grad=np.nan)).all()
    assert np.isposinf(nudged(implementation, 0.5, grad=np.inf)[2:]).all()


@both_paths
@both_methods
def test_values_are_as_accurate_and_other_dtypes_are_left_alone(implementation, method):
    grads, params = random_tree(0), random_tree(1)
    tx = pallas_ops.adamw(0.1, nu_dtype="bfloat16", stochastic_rounding=True, implementation=implementation)
    state = warm_state(tx, params)
    assert_matches_oracle(getattr(tx, method)(grads, state, params), method, grads, state, params, learning_rate=0.1)


@pytest.mark.parametrize("implementation", ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)])
def test_small_steps_add_up_over_3000(implementation):
    def means(stochastic):
        tx = pallas_ops.adamw(1e-3, weight_decay=0, stochastic_rounding=stochastic, implementation=implementation)
        params, state = train(tx, ones := jnp.ones(1024, jnp.bfloat16), ones, steps=3000)
        return [np.asarray(x, np.float32).mean() for x in (params, state[0].nu)]

    np.testing.assert_allclose(means(True), [-2.0, 1 - 0.999**3000], rtol=0.015)
    param, nu = means(False)
    assert param > 0.9 and nu <= 0.5


def test_small_steps_add_up_on_the_kernel():
    """The run above, cut to what the interpreter does in two seconds. Each step is under half an ulp."""
    tx = pallas_ops.adamw(1e-3, weight_decay=0, stochastic_rounding=True, implementation="mosaic")
    params, _ = train(tx, ones := jnp.ones(1024, jnp.bfloat16), ones, steps=50)
    np.testing.assert_allclose(np.asarray(params, np.float32).mean(), 0.95, atol=2e-3)


def test_vmap_leaves_the_noise_as_it_is():
    tx = pallas_ops.adamw(0.1, stochastic_rounding=True, implementation="mosaic")
    grads, params = (random_tree(seed, {"w": (37,)}, "bfloat16", lead=(3,)) for seed in (0, 1))

    def step(grads, params):
        return tx.step(grads, tx.init(params), params)

    assert_same_bits(jax.vmap(step)(grads, params), jax.lax.map(lambda pair: step(*pair), (grads, params)))

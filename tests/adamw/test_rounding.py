"""Stochastic rounding has no bias, and its noise is independent between elements, arrays, leaves and steps."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_ops
from tests.adamw.common import advance, assert_matches_oracle, both_methods, both_paths, random_tree, train, warm_state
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


def moved(implementation, method, params, change):
    """`params - change`, as one step rounds it. A first step is the learning rate times `grad / (|grad| + eps)`."""
    tx = pallas_ops.adam(2.0**40, b1=0, b2=0, eps=2.0**40, implementation=implementation)
    grads = np.float32(change)
    return np.float64(advance(tx, method, grads, tx.init(grads), params)[0])


@both_paths
@both_methods
def test_float16_has_no_bias_at_any_magnitude(implementation, method):
    least, least_normal = 2.0**-24, 2.0**-14
    pairs = [(0, least), (-3 * least, -2 * least), (least_normal - least, least_normal), (1 - 2.0**-11, 1)]
    pairs += [(-least_normal, -least_normal - least), (least, 0), (-least, 0)]
    start, end = np.array(pairs).T[..., None] * np.ones(2048)
    new = moved(implementation, method, np.float16(start), 0.3 * (start - end))
    assert ((new == start) | (new == end)).all()
    np.testing.assert_allclose((new == end).mean(axis=1), 0.3, atol=SIGMAS * np.sqrt(0.3 * 0.7 / 2048))


@both_paths
@both_methods
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_value_that_needs_no_rounding_stays_as_it_is(implementation, method, dtype):
    """Every value of the dtype, but for bfloat16's subnormals, which a CPU flushes to zero."""
    every = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(dtype))
    with np.errstate(invalid="ignore"):
        values = every[~(abs(np.float32(every)) < np.finfo(np.float32).tiny)]
        np.testing.assert_array_equal(moved(implementation, method, values, np.zeros(len(values))), np.float64(values))


@both_paths
@both_methods
def test_float16_overflows_only_where_rounding_to_nearest_does(implementation, method):
    params = np.float16([65504, -65504, 65504, -65504, 1, 1]).repeat(64)
    new = moved(implementation, method, params, np.repeat([-15, 15, -17, 17, np.nan, np.inf], 64))
    np.testing.assert_array_equal(new, np.repeat([65504, -65504, np.inf, -np.inf, np.nan, np.nan], 64))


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
    tx = pallas_ops.adamw(1e-3, weight_decay=0, implementation="mosaic")
    params, _ = train(tx, ones := jnp.ones(1024, jnp.bfloat16), ones, steps=50)
    np.testing.assert_allclose(np.asarray(params, np.float32).mean(), 0.95, atol=2e-3)


def test_vmap_leaves_the_noise_as_it_is():
    tx = pallas_ops.adamw(0.1, stochastic_rounding=True, implementation="mosaic")
    grads, params = (random_tree(seed, {"w": (37,)}, "bfloat16", lead=(3,)) for seed in (0, 1))

    def step(grads, params):
        return tx.step(grads, tx.init(params), params)

    assert_same_bits(jax.vmap(step)(grads, params), jax.lax.map(lambda pair: step(*pair), (grads, params)))

"""Values and gradients of both paths, against float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pallas_ops import adaptive_avg_pool2d
from tests.pool import oracle
from tests.pool.checks import both_passes, both_paths, check_against_oracle, expected, pooled_shape
from tests.support.accuracy import DTYPES, EXACT_FLOAT32, assert_close
from tests.support.data import normal

sizes = st.tuples(st.integers(1, 24), st.integers(1, 24))


@both_paths
def test_windows_overlap(implementation):
    y = adaptive_avg_pool2d(np.arange(5.0).reshape(5, 1, 1), (3, 1), implementation=implementation)
    assert y.ravel().tolist() == [0.5, 2, 3.5]


@both_paths
@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.parametrize(("spatial", "size"), [((4, 4), (7, 7)), ((5, 11), (13, 4)), ((191, 191), (3, 3))])
def test_any_window_size(spatial, size, channels, implementation):
    check_against_oracle((1, *spatial, channels), size, implementation=implementation)


@both_paths
@pytest.mark.parametrize(
    ("spatial", "size"), [((10007, 1), (5003, 1)), ((1, 70001), (1, 40000)), ((2, 70001), (1, 40000))]
)
@pytest.mark.slow
def test_long_axes_have_exact_windows(spatial, size, implementation):
    """float32 bounds are wrong for 10007 to 5003, and int32 products overflow for 70001 to 40000."""
    x, cotangent = normal((*spatial, 1)), normal((*size, 1), seed=1)
    got = both_passes(x, cotangent, size, implementation=implementation)
    for array, want in zip(got, expected(x, cotangent, size), strict=True):
        np.testing.assert_allclose(array, want, atol=1e-5, rtol=0)


@both_paths
@pytest.mark.parametrize("channels", [1, 8])
def test_float16_sums_do_not_stall(channels, implementation):
    image, pixel = np.ones((64, 64, channels), np.float16), np.ones((1, 1, channels), np.float16)
    assert (both_passes(image, pixel, (1, 1), implementation=implementation)[0] == 1).all()
    assert (both_passes(pixel, image, (64, 64), implementation=implementation)[1] == 4096).all()


@both_paths
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("scale", [1e-12, 1e8])
def test_scaled_cotangents(scale, dtype, implementation):
    check_against_oracle((2, 13, 9, 8), (7, 4), dtype, implementation=implementation, scale=scale)


@both_paths
@pytest.mark.parametrize(
    ("shape", "channels_first"), [((2, 11, 7, 4), False), ((2, 11, 7, 3), False), ((2, 5, 11, 7), True)]
)
def test_nan_and_infinity_stay_in_their_windows(shape, channels_first, implementation):
    size = (4, 9)
    x, cotangent = normal(shape), normal(pooled_shape(shape, size, channels_first), seed=1)
    for array in (x, cotangent):
        array.flat[[0, 37, 100]] = np.nan, np.inf, np.nan
    got = both_passes(x, cotangent, size, channels_first, implementation)
    for array, want in zip(got, expected(x, cotangent, size, channels_first), strict=True):
        assert np.isnan(want).any() and np.isinf(want).any() and np.isfinite(want[1]).all()
        np.testing.assert_allclose(array, want, atol=1e-5, equal_nan=True)


@both_paths
@pytest.mark.parametrize(("shape", "channels_first"), [((0, 5, 5, 3), False), ((2, 5, 5, 0), False), ((0, 5, 5), True)])
def test_empty_batches_and_channels(shape, channels_first, implementation):
    cotangent = np.zeros(pooled_shape(shape, (3, 2), channels_first), np.float32)
    y, gradient = both_passes(np.zeros(shape, np.float32), cotangent, (3, 2), channels_first, implementation)
    assert (y.shape, gradient.shape) == (cotangent.shape, shape)


@both_paths
@given(
    batch=st.lists(st.integers(1, 3), max_size=2),
    spatial=sizes,
    size=sizes,
    channels=st.sampled_from([1, 2, 3, 5, 8, 12, 24]),
    channels_first=st.booleans(),
    dtype=st.sampled_from(DTYPES),
)
def test_random_sizes(batch, spatial, size, channels, channels_first, dtype, implementation):
    shape = (*batch, channels, *spatial) if channels_first else (*batch, *spatial, channels)
    check_against_oracle(shape, size, dtype, channels_first, implementation)


@both_paths
@given(spatial=sizes, size=sizes, channels=st.sampled_from([1, 3, 4]))
def test_backward_is_the_adjoint(spatial, size, channels, implementation):
    x, cotangent = normal((2, *spatial, channels)), normal((2, *size, channels), seed=1)
    y, gradient = (np.float64(a) for a in both_passes(x, cotangent, size, implementation=implementation))
    scale = np.linalg.norm(y) * np.linalg.norm(cotangent)
    assert abs(np.vdot(y, cotangent) - np.vdot(x, gradient)) < 1e-6 * scale


def test_float64_keeps_its_precision():
    with jax.enable_x64():
        x = normal((2, 9, 7, 3), "float64")
        y = adaptive_avg_pool2d(x, (4, 5))
        assert y.dtype == jnp.float64
        assert_close(y, oracle.pool(x, (4, 5)), 1e-14)


@both_paths
@pytest.mark.parametrize("channels", [3, 4])
def test_strict_promotion_and_x64_change_nothing(channels, implementation):
    x = normal((2, 9, 7, channels))
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        y = adaptive_avg_pool2d(x, (4, 5), implementation=implementation)
    assert y.dtype == jnp.float32
    assert_close(y, oracle.pool(x, (4, 5)), EXACT_FLOAT32)


@pytest.mark.parametrize(("spatial", "size"), [((4001, 3), (3, 4001)), ((3, 4001), (4001, 3)), ((9001, 2), (7001, 2))])
def test_xla_memory_is_linear(spatial, size):
    """Averaging matrices, or growing one axis before shrinking the other, would take hundreds of times more."""
    x, cotangent = (jax.ShapeDtypeStruct((*lengths, 2), jnp.float32) for lengths in (spatial, size))
    memory = both_passes.lower(x, cotangent, size, implementation="xla").compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * memory.argument_size_in_bytes


@both_paths
@pytest.mark.parametrize(("spatial", "size"), [((1, 1), (80, 100)), ((1, 3), (1, 24_001))])
def test_a_gradient_that_adds_thousands_of_equal_terms(spatial, size, implementation):
    x, cotangent = normal((*spatial, 4)), np.full((*size, 4), 0.1, np.float32)
    got = both_passes(x, cotangent, size, implementation=implementation)
    assert_close(got, expected(x, cotangent, size), EXACT_FLOAT32)

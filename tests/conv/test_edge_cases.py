"""Inputs that have broken convolutions in other libraries."""

import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from pallas_ops import conv2d
from tests.conv.layers import Layer, both_paths, each_family
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close
from tests.support.data import normal

pytestmark = both_paths
each_kind = pytest.mark.parametrize(("channels", "groups"), [(4, 4), (8, 1), (6, 2)])


@each_kind
def test_unused_rows_and_columns_get_zeros(channels, groups, implementation):
    layer = Layer((2, 7, 7, channels), (4, 4), groups, strides=4, padding="VALID")
    dx = np.asarray(layer.check(implementation)[1][0])
    assert dx[:, :4, :4].all() and not dx[:, 4:].any() and not dx[:, :, 4:].any()


@each_kind
def test_gaps_between_windows_get_zeros(channels, groups, implementation):
    layer = Layer((2, 8, 8, channels), (2, 2), groups, strides=3, padding="VALID")
    dx = np.asarray(layer.check(implementation)[1][0])
    assert not dx[:, 2::3].any() and not dx[:, :, 2::3].any()


@pytest.mark.parametrize(
    ("channels", "groups", "spread", "stride"), [(2, 2, 4, 1), (8, 1, 4, 3), (6, 2, 6, 4), (2, 2, 50, 1), (2, 2, 4, 3)]
)
def test_lhs_dilation_beyond_the_window_gives_exact_zeros(channels, groups, spread, stride, implementation):
    layer = Layer((1, 7, channels), (2,), groups, strides=stride, padding=((-1, 2),), lhs_dilation=spread)
    x, kernel, bias, cotangent = layer.arrays()
    got, want = (f(x, kernel, 0 * bias, cotangent) for f in (layer.passes(implementation), layer.expected))
    assert_close(got, want, BOUNDS["float32"])
    assert (want[0] == 0).any()
    np.testing.assert_array_equal(np.asarray(got[0]) == 0, want[0] == 0)


@pytest.mark.parametrize("channels", [23, 24, 25])
def test_kernel_gradient_counts_each_taps_pixels(channels, implementation):
    layer = Layer((1, 6, 6, channels), strides=2, padding=1)
    _, (_, dkernel, _) = layer.passes(implementation)(*(jnp.ones(shape) for shape in layer.shapes))
    assert (np.asarray(dkernel).transpose(2, 3, 0, 1) == [[4, 6, 6], [6, 9, 9], [6, 9, 9]]).all()


def test_outputs_read_their_own_group(implementation):
    x, kernel = normal((1, 4, 4, 2)), normal((1, 1, 1, 32), seed=1)
    y = conv2d(x, kernel, feature_group_count=2, implementation=implementation)
    assert_close(y, x[..., np.arange(32) // 16] * kernel, EXACT_FLOAT32)
    Layer((1, 4, 4, 2), features=32).check(implementation)


def test_same_padding_goes_after_when_it_is_odd(implementation):
    same, explicit, symmetric = (
        Layer((1, 8, 8, 2), strides=2, padding=padding).check(implementation)[0]
        for padding in ("SAME", ((0, 1), (0, 1)), 1)
    )
    np.testing.assert_array_equal(same, explicit)
    assert not np.allclose(same, symmetric)


@pytest.mark.parametrize("padding", [((-1, 1), (0, 0)), ((3, 1), (2, 2))], ids=["output", "input gradient"])
def test_a_pass_that_crops_before_an_axis_and_pads_after_it(padding, implementation):
    Layer((2, 5, 4, 4), groups=2, padding=padding).check(implementation)


def test_empty_batch(implementation):
    y, (dx, dkernel, dbias) = Layer((0, 5, 5, 4)).check(implementation)
    assert y.shape == dx.shape == (0, 5, 5, 4) and not dkernel.any() and not dbias.any()


def test_window_larger_than_the_input(implementation):
    y, gradients = Layer((2, 2, 5, 4), padding="VALID").check(implementation)
    assert y.shape == (2, 0, 3, 4) and not any(gradient.any() for gradient in gradients)


@each_family
def test_per_example_gradients(layer, implementation):
    x, kernel, bias, cotangent = layer.arrays()

    def loss(kernel, image, cotangent):
        return jnp.vdot(layer.function(implementation)(image, kernel, bias), cotangent)

    got = jax.jit(jax.vmap(jax.grad(loss), (None, 0, 0)))(kernel, x, cotangent)
    want = [layer.expected(x[i, None], kernel, bias, cotangent[i, None])[1][1] for i in range(len(x))]
    assert_close(got, np.stack(want), BOUNDS["float32"])


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_sums_that_share_a_bias(dtype, implementation):
    Layer((2, 8, 8, 4), features=8).check(implementation, dtype)


@pytest.mark.parametrize(("length", "stride", "dilation"), [(140_000, 50_000, 50_000), (9, 10**7, 1), (9, 2**40, 2)])
def test_huge_strides_and_dilations(length, stride, dilation, implementation):
    layer = Layer((1, 1, length, 8), (1, 2), strides=(1, stride), dilation=(1, dilation), padding="VALID")
    start = time.process_time()
    jax.jit(layer.passes(implementation)).lower(*layer.types())
    assert time.process_time() - start < 10
    beyond_cudnn, is_slow = stride > 2**31 and implementation == "xla", length > 100
    if not (beyond_cudnn if jax.default_backend() == "gpu" else is_slow):
        layer.check(implementation)


def test_a_long_sum_of_equal_terms(implementation):
    batch, channels = (256, 1024) if jax.default_backend() == "gpu" else (16, 6)
    layer = Layer((batch, 14, 14, channels), (1, 1), groups=max(2, channels // 16), precision="highest")
    x, kernel, bias, cotangent = (
        np.full(shape, value, np.float32) for shape, value in zip(layer.shapes, (0.1, 1, 0, 1), strict=True)
    )
    _, (_, dkernel, _) = layer.passes(implementation)(x, kernel, bias, cotangent)
    assert_close(dkernel, np.full(kernel.shape, batch * 196 * np.float64(x.flat[0])), EXACT_FLOAT32)


def test_in_the_place_of_lax(implementation, monkeypatch):
    args = normal((2, 4, 5, 5)), normal((4, 1, 3, 3)), (1, 1), "SAME"
    want = jax.lax.conv_general_dilated(*args, feature_group_count=4, precision="highest")
    monkeypatch.setattr(jax.lax, "conv_general_dilated", pallas_ops.conv_general_dilated)
    got = jax.lax.conv_general_dilated(*args, feature_group_count=4, implementation=implementation)
    assert_close(got, want, BOUNDS["float32"])

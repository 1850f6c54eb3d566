"""On a CPU, the default runs small depthwise windows as a sum of shifted slices. One tap is so anywhere."""

import functools

import jax
import jax.numpy as jnp
import pytest

import pallas_ops
from tests.conv.layers import Layer
from tests.support import offline
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close
from tests.support.data import normal


def conv2d(**options):
    return functools.partial(pallas_ops.conv2d, feature_group_count=4, **options)


def general(*args, **options):
    return lambda x, kernel, **path: pallas_ops.conv_general_dilated(
        x, kernel, *args, feature_group_count=4, **options, **path
    )


@pytest.mark.parametrize(
    ("layer", "shapes", "dtype", "is_shifted"),
    [
        (conv2d(strides=(2, 3), kernel_dilation=(1, 2)), [(2, 7, 9, 4), (2, 3, 1, 4)], "float32", True),
        (conv2d(padding=((-1, 2), (3, -2))), [(7, 9, 4), (2, 2, 1, 4)], "bfloat16", True),
        (conv2d(padding="VALID"), [(2, 1, 5, 4), (3, 1, 1, 4)], "float32", False),
        (general((2,), [(3, 0)]), [(2, 4, 9), (4, 1, 4)], "float32", True),
        (general((1,), [(3, 0)], (2,)), [(2, 4, 9), (4, 1, 4)], "float32", True),
        (conv2d(), [(2, 7, 9, 4), (7, 7, 1, 4)], "float32", False),
        (conv2d(), [(2, 7, 9, 4), (3, 3, 1, 8)], "float32", False),
    ],
    ids=["strided", "cropped", "empty", "channels first", "lhs_dilation", "large window", "multiplier"],
)
def test_it_is_laxs_convolution(layer, shapes, dtype, is_shifted):
    def passes(implementation, *arrays):
        y, pull_back = jax.vjp(functools.partial(layer, implementation=implementation), *arrays)
        return y, pull_back(jnp.cos(y))

    arrays = [normal(shape, dtype, seed, 0.5) for seed, shape in enumerate(shapes)]
    with jax.default_device(jax.devices("cpu")[0]):
        default, xla = (jax.jit(functools.partial(passes, path)).trace(*arrays) for path in (None, "xla"))
        assert ["stablehlo.convolution" in t.lower().as_text() for t in (default, xla)] == [not is_shifted, True]
        got, want = (traced.lower().compile()(*arrays) for traced in (default, xla))
    assert_close(got, want, EXACT_FLOAT32 if dtype == "float32" else BOUNDS[dtype])


def test_the_gradients_need_no_more_scratch_memory_than_laxs():
    def scratch(implementation):
        layer = functools.partial(pallas_ops.conv2d, feature_group_count=96, implementation=implementation)
        types = [jax.ShapeDtypeStruct(shape, "float32") for shape in [(8, 56, 56, 96), (5, 5, 1, 96)]]
        gradients = jax.jit(jax.grad(lambda x, kernel: jnp.sum(layer(x, kernel) ** 2), (0, 1)))
        return gradients.lower(*types).compile().memory_analysis().temp_size_in_bytes

    with jax.default_device(jax.devices("cpu")[0]):
        assert scratch(None) < 1.25 * scratch("xla")


@pytest.mark.parametrize(
    "layer",
    [
        Layer((2, 7, 9, 4), (1, 1), strides=(2, 3), padding=((-1, 2), (3, 0))),
        Layer((2, 9, 4), (1,), channels_first=True),
    ],
)
def test_one_tap_is_a_product_on_a_gpu_too(layer):
    with offline.as_on_h100():
        (row,) = pallas_ops.explain(layer.function(None))(*layer.types()[:3])
        assert row.path == "xla" and "one tap" in row.reason
        program = offline.lower(layer.passes(None), *layer.types())
        assert "stablehlo.convolution" not in program.as_text() and offline.kernel_count(program) == 0
        layer.check(None)

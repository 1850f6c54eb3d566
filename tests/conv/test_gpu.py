"""The kernels at full size, on a GPU."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.case import workloads
from tests.conv.layers import FAMILIES, Layer, each_family
from tests.support import offline
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import tiled_noise

pytestmark = pytest.mark.gpu

WORKLOADS = {
    name: Layer(tuple(w["x"]), tuple(w["kernel"]), w["groups"], w["out"], w["stride"], dilation=w["dilation"])
    for name, w in workloads("conv2d").items()
} | {
    "3x3x3": Layer((32, 16, 28, 28, 36), (3, 3, 3)),
    "5x5x5": Layer((64, 12, 20, 20, 16), (5, 5, 5)),
    "128 taps, width 48": Layer((32, 500, 192), (128,), groups=4),
    "41 taps, stride 4": Layer((32, 2048, 256), (41,), groups=16, features=512, strides=4),
    "width 16, channels first": Layer((128, 14, 14, 512), groups=32, channels_first=True),
    "transposed": Layer((32, 56, 56, 32), (4, 4), padding=2, lhs_dilation=2),
    "1x1, width 68": Layer((128, 28, 28, 272), (1, 1), groups=4),
    "width 168": Layer((16, 14, 14, 336), groups=2),
    "widths 64 and 128": Layer((32, 28, 28, 128), groups=2, features=256),
}


def check_on_device(layer, dtype, images):
    """Checks every channel of some images against float64, and returns the arrays and the results.

    The cotangent is zero in the other images, so that the kernel gradient comes from these alone.
    """

    @jax.jit
    def make():
        *arrays, cotangent = (tiled_noise(shape, dtype, seed) for seed, shape in enumerate(layer.shapes))
        is_kept = jnp.isin(jnp.arange(len(cotangent)), np.array([*images]))
        return *arrays, jnp.where(jnp.expand_dims(is_kept, range(1, cotangent.ndim)), cotangent, 0)

    def sample(array, is_data):
        return jnp.stack([array[image] for image in images]) if is_data else array

    arrays = make()
    results = jax.tree.leaves(layer.passes("mosaic")(*arrays))
    is_data = [True, False, False, True, True, True, False, False]
    samples = jax.jit(lambda arrays: list(map(sample, arrays, is_data)))([*arrays, *results])
    assert_close(samples[4:], layer.expected(*samples[:4]), BOUNDS[dtype])
    return arrays, results


@pytest.mark.parametrize(("name", "dtype"), list(zip(WORKLOADS, itertools.cycle(["bfloat16", "float32"]))))
def test_workload_is_right_and_repeatable(name, dtype):
    layer = WORKLOADS[name]
    arrays, first = check_on_device(layer, dtype, {0, layer.x[0] // 3, layer.x[0] - 1})
    is_same = jax.jit(lambda a, b: jnp.stack([(p == q).all() for p, q in zip(a, b, strict=True)]).all())
    for _ in range(5):
        assert is_same(first, jax.tree.leaves(layer.passes("mosaic")(*arrays)))


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (Layer((3, 13, 11, 23), strides=2), "float16"),
        (Layer((3, 1, 101, 6), (1, 5), padding=((0, 0), (12, 0)), dilation=3), "float32"),
        (Layer((2, 9, 17, 5), (13, 11), features=15, strides=(1, 2)), "bfloat16"),
        (Layer((3, 11, 13, 24), groups=6, strides=2), "float16"),
        (Layer((3, 9, 7, 72), (3, 2), groups=3, features=48, dilation=2), "float32"),
        (Layer((2, 5, 7, 9, 6), (3, 2, 3), strides=(2, 1, 1)), "bfloat16"),
        (Layer((2, 5, 3, 7, 3), (7, 5, 7), features=6, precision="highest"), "float32"),
        (Layer((3, 5, 7, 6), (4, 3), padding=((-1, 3), (2, -2)), strides=(1, 2), lhs_dilation=(2, 3)), "float16"),
        (Layer((2, 3, 5, 7, 24), (3, 2, 3), groups=3, lhs_dilation=2, is_widened=True), "bfloat16"),
        (Layer((3, 77, 3), (101,), features=6, strides=3), "float32"),
        (Layer((3, 83, 60), (67,), groups=3, features=126, strides=2), "bfloat16"),
        (Layer((3, 7, 9, 27), groups=3, features=33), "float16"),
        (Layer((3, 7, 5, 136), (1, 1), groups=2), "bfloat16"),
        (Layer((3, 7, 9, 36), groups=3, features=21, channels_first=True), "bfloat16"),
        (Layer((3, 9, 5, 24), groups=6, strides=2, channels_first=True), "float32"),
    ],
)
def test_small_odd_shapes(layer, dtype):
    """Small enough to run under compute-sanitizer."""
    layer.check("mosaic", dtype)


@pytest.mark.parametrize(
    "layer",
    [Layer((2100, 128, 128, 64)), Layer((2100, 128, 128, 64), groups=8), Layer((2100, 128, 128, 63), groups=21)],
    ids=["rolling", "grouped", "direct"],  # The banded kernel's are in test_banded.py.
)
@pytest.mark.usefixtures("most_of_the_memory")
def test_more_than_two_billion_elements(layer):
    assert math.prod(layer.x) > 2**31
    check_on_device(layer, "bfloat16", [0, layer.x[0] - 1])


@each_family
def test_nan_stays_in_its_group(layer):
    x, *rest = layer.arrays("bfloat16")
    x[1, 2, 2, 0] = np.nan
    y, _ = layer.passes("mosaic")(x, *rest)
    np.testing.assert_array_equal(np.isnan(np.asarray(y, np.float32)), np.isnan(layer.expected(x, *rest)[0]))


@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        (Layer((2, 9, 9, 128), groups=2), "float32"),
        (Layer((2, 9, 9, 3)), "float32"),
        (Layer((64, 14, 14, 256), groups=2, features=512), "bfloat16"),
    ],
)
def test_passes_shared_between_the_kernels_and_xla(layer, dtype):
    layer.check(None, dtype)


def test_default_path_is_the_kernels_on_the_gpu_and_xla_on_the_cpu():
    layer = FAMILIES["rolling"]
    assert offline.kernel_count(layer.passes(None).lower(*layer.types())) >= 2
    arrays = layer.arrays()
    got = layer.passes(None)(*map(functools.partial(jax.device_put, device=jax.devices("cpu")[0]), arrays))
    assert_close(got, layer.expected(*arrays), BOUNDS["float32"])

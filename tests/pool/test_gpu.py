"""The kernels at full size, on a GPU."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.case import workloads
from pallas_ops import adaptive_avg_pool2d
from tests.pool import oracle
from tests.pool.checks import POOL_BOUNDS, both_passes, check_against_oracle, expected, pooled_shape
from tests.pool.layers import Layer, slide
from tests.support import offline
from tests.support.accuracy import EXACT_FLOAT32, assert_close
from tests.support.data import normal, tiled_noise

pytestmark = pytest.mark.gpu

WORKLOADS = workloads("pool")


def check_on_device(shape, size, dtype, channels_first):
    """Checks the first and the last images against float64, and that a second run gives the same bits."""
    ends = jax.jit(lambda arrays: [jnp.stack([array[0], array[-1]]) for array in arrays])
    inputs = jax.jit(lambda: [tiled_noise(s, dtype) for s in (shape, pooled_shape(shape, size, channels_first))])()
    first, second = (both_passes(*inputs, size, channels_first) for _ in range(2))
    assert jax.jit(lambda a, b: (a[0] == b[0]).all() & (a[1] == b[1]).all())(first, second)
    x, cotangent, *got = ends([*inputs, *first])
    assert_close(got, expected(x, cotangent, size, channels_first), POOL_BOUNDS[dtype])


@pytest.mark.parametrize(("channels_first", "dtype"), [(False, "bfloat16"), (False, "float32"), (True, "bfloat16")])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, channels_first, dtype):
    batch, height, width, channels = WORKLOADS[name]["x"]
    shape = (batch, channels, height, width) if channels_first else (batch, height, width, channels)
    check_on_device(shape, tuple(WORKLOADS[name]["out"]), dtype, channels_first)


@pytest.mark.parametrize(
    ("shape", "size", "dtype", "channels_first"),
    [
        ((3, 67, 13, 13), (7, 7), "float32", True),
        ((5, 33, 16, 16), (5, 5), "float16", True),
        ((2, 9, 64, 64), (1, 2), "float32", True),
        ((3, 191, 191, 5), (3, 3), "float16", False),
        ((2, 5, 40, 24), (17, 3), "float16", False),
        ((1, 1500, 1500, 3), (2, 3), "float32", False),
        ((1, 2, 3, 8), (700, 900), "float32", False),
        ((2, 10007, 1, 1), (5003, 1), "float32", False),
        ((1, 2, 70001, 3), (3, 40000), "float32", False),
    ],
)
def test_every_element_of_awkward_shapes(shape, size, dtype, channels_first):
    check_against_oracle(shape, size, dtype, channels_first)


def layer_of(name, channels_first):
    spec = workloads("windows")[name]
    windows = spec.get("out") or [slide(spec["window"], spec["stride"], spec["padding"])] * (len(spec["x"]) - 2)
    return Layer(spec["kind"], tuple(spec["x"]), tuple(windows), "bfloat16", channels_first)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("name", workloads("windows"))
def test_workload_of_the_family(name, channels_first):
    """Checks the last example's last channels against float64, and that a second run gives the same bits."""
    layer = layer_of(name, channels_first)
    corner = np.s_[-1:, -2:] if channels_first else np.s_[-1:, ..., -2:]
    inputs = jax.jit(lambda: [tiled_noise(shape, layer.dtype) for shape in layer.shapes])()
    first, second = (jax.jit(layer.both_passes)(*inputs) for _ in range(2))
    assert jax.jit(lambda a, b: (a[0] == b[0]).all() & (a[1] == b[1]).all())(first, second)
    x, cotangent, *got = jax.jit(lambda arrays: [array[corner] for array in arrays])([*inputs, *first])
    layer.assert_right(got, x, cotangent)


@pytest.mark.parametrize(
    "layers",
    [
        [
            Layer("max", (3, 13, 11, 8), (slide(3, 2, 1),) * 2, "bfloat16"),
            Layer("max", (1, 41, 37, 4), (1, 2)),
            Layer("avg of inputs", (2, 5, 7, 9, 66), (slide(3, 2, 2, 1),) * 3, "float16"),
            Layer("avg", (3, 101, 8), (7,), "bfloat16"),
        ],
        [
            Layer("max", (3, 13, 11, 5), (slide(3, 2, 1), slide(2, 3, 0, 1)), "bfloat16", channels_first=True),
            Layer("max", (3, 23, 19, 3), (slide(17, 3, 8),) * 2, "float16"),
            Layer("max", (1, 7, 91, 93, 1), (slide(2, 2, 1),) * 3),
            Layer("avg", (1, 9, 77, 75, 1), (4, 10, 31)),
        ],
    ],
    ids=["direct", "staged"],
)
def test_small_odd_shapes(layers):
    """Small enough to run under compute-sanitizer."""
    for layer in layers:
        layer.check()


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.usefixtures("most_of_the_memory")
def test_maxima_of_more_than_two_billion_elements(channels):
    layer = Layer("max", (2**31 // (100 * 100 * channels) + 3, 100, 100, channels), (slide(3, 2, 1),) * 2, "float16")

    @jax.jit
    def last_images():
        inputs = [tiled_noise(shape, layer.dtype) for shape in layer.shapes]
        return [array[-2:] for array in (*inputs, *layer.both_passes(*inputs))]

    x, cotangent, *got = last_images()
    layer.assert_right(got, x, cotangent)


@pytest.mark.parametrize("channels", [3, 8])
@pytest.mark.usefixtures("most_of_the_memory")
def test_more_than_two_billion_elements(channels):
    spatial, size = (100, 100), (9, 7)
    batch = 2**31 // (math.prod(spatial) * channels) + 3

    @jax.jit
    def last_images():
        x, cotangent = (tiled_noise((batch, *lengths, channels), "float16") for lengths in (spatial, size))
        return [array[-2:] for array in (x, cotangent, *both_passes(x, cotangent, size))]

    x, cotangent, *got = last_images()
    assert_close(got, expected(x, cotangent, size), POOL_BOUNDS["float16"])


def test_default_takes_the_kernel_on_the_gpu_and_xla_on_the_cpu():
    x, pool = normal((2, 13, 13, 8)), jax.jit(functools.partial(adaptive_avg_pool2d, output_size=7))
    assert offline.kernel_count(pool.lower(x)) == 1
    for device in (jax.devices()[0], jax.devices("cpu")[0]):
        y = pool(jax.device_put(x, device))
        assert y.devices() == {device}
        assert_close(y, oracle.pool(x, (7, 7)), EXACT_FLOAT32)

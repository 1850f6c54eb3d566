"""The kernels at full size, on a GPU."""

import functools
import math

import jax
import jax.numpy as jnp
import pytest

from benchmarks.case import workloads
from pallas_ops import adaptive_avg_pool2d
from tests.pool import oracle
from tests.pool.checks import POOL_BOUNDS, both_passes, check_against_oracle, expected, pooled_shape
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

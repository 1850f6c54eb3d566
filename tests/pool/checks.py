"""What the pooling tests share."""

import functools

import jax
import pytest

from pallas_ops import adaptive_avg_pool2d
from tests.pool import oracle
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close
from tests.support.data import normal

POOL_BOUNDS = {**BOUNDS, "float32": EXACT_FLOAT32}
both_paths = pytest.mark.parametrize("implementation", ["xla", "mosaic"])


def pooled_shape(shape, size, channels_first=False):
    return (*shape[:-2], *size) if channels_first else (*shape[:-3], *size, shape[-1])


@functools.partial(jax.jit, static_argnames=("size", "channels_first", "implementation"))
def both_passes(x, cotangent, size, channels_first=False, implementation="mosaic"):
    """The output and the gradient."""
    options = {"channels_first": channels_first, "implementation": implementation}
    y, pull_back = jax.vjp(lambda x: adaptive_avg_pool2d(x, size, **options), x)
    return y, pull_back(cotangent)[0]


def expected(x, cotangent, size, channels_first=False):
    spatial = x.shape[-2:] if channels_first else x.shape[-3:-1]
    return oracle.pool(x, size, channels_first), oracle.gradient(cotangent, spatial, channels_first)


def check_against_oracle(shape, size, dtype="float32", channels_first=False, implementation="mosaic", scale=1.0):
    x, cotangent = normal(shape, dtype), normal(pooled_shape(shape, size, channels_first), dtype, 1, scale)
    got = both_passes(x, cotangent, size, channels_first, implementation)
    assert [array.dtype for array in got] == [x.dtype] * 2
    assert_close(got, expected(x, cotangent, size, channels_first), POOL_BOUNDS[dtype])

"""Random test data."""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

_PERIOD = 100_003  # a prime, which lines up with no axis


def normal(shape, dtype="float32", seed=0, scale=1.0):
    return (np.random.default_rng(seed).standard_normal(shape) * scale).astype(jnp.dtype(dtype))


def tiled_noise(shape, dtype, seed=0):
    """Random data of any size, made on the device."""
    grid = math.prod(shape[:2]), math.prod(shape[2:])
    index = lax.broadcasted_iota(np.uint32, grid, 0) * 7919 + lax.broadcasted_iota(np.uint32, grid, 1)
    return jnp.asarray(normal(_PERIOD), dtype)[(index * (2 * seed + 1) + seed) % _PERIOD].reshape(shape)

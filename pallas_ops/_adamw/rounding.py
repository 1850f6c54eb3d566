"""Stochastic rounding to bfloat16, with noise from a hash, so that there is no generator state to checkpoint.

The reference and the kernel share these functions. Every integer here is a uint32.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

_GOLDEN = np.uint32(0x9E3779B9)  # 2^32 over the golden ratio. Adding it keeps zero from hashing to zero.
_HALF = np.uint32(16)
_LOW = np.uint32(0xFFFF)


def _mix(x: Any) -> Any:
    """MurmurHash3's finalizer: a bijection in which each input bit flips each output bit half the time."""
    x = (x ^ lax.shift_right_logical(x, _HALF)) * np.uint32(0x85EBCA6B)
    x = (x ^ lax.shift_right_logical(x, np.uint32(13))) * np.uint32(0xC2B2AE35)
    return x ^ lax.shift_right_logical(x, _HALF)


def fold_in(key: Any, value: Any) -> Any:
    """A key that is unrelated to that of any other `value`, or any other `key`."""
    return _mix(key + _mix(value + _GOLDEN))


def for_shard(key: Any, axes: tuple[Any, ...]) -> Any:
    """A key that differs along these mesh axes."""
    return fold_in(key, lax.axis_index(axes).astype(jnp.uint32) if axes else jnp.uint32(0))


def _round(x: Any, noise: Any) -> Any:
    """A neighbour of the float32 `x` in bfloat16, chosen in proportion to its nearness by 16 bits of noise."""
    rounded = lax.bitcast_convert_type((lax.bitcast_convert_type(x, jnp.uint32) + noise) & ~_LOW, jnp.float32)
    return lax.select(x == x, rounded, x)  # The sum could carry a NaN's bits over into those of zero.


def round_results(results: Any, noisy: tuple[bool, bool, bool], leaf_key: Any, element: Any) -> list[Any]:
    """Rounds those of a parameter and its two moments that are `noisy`, each with noise of its own."""
    word = fold_in(leaf_key, element)
    noises = [_mix(word + _GOLDEN) & _LOW if noisy[0] else None, word & _LOW, lax.shift_right_logical(word, _HALF)]
    return [_round(x, noise) if flag else x for x, noise, flag in zip(results, noises, noisy, strict=True)]

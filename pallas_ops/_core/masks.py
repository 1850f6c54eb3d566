"""Brings a sequence's lengths, resets and segment ids to one dtype each.

Python and NumPy numbers are dealt with first, because JAX narrows 64-bit ones as it takes them.
"""

import contextlib
from types import ModuleType
from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core import checks


def _is_on_host(value: object, kinds: str) -> TypeGuard[np.ndarray]:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in kinds


def lengths(value: object, steps: int) -> jax.Array:
    """int32, within 0..`steps`."""

    def narrowed(leaf: object) -> object:
        most = np.iinfo(np.int32).max
        if checks.is_integer(leaf):
            return min(max(int(leaf), 0), most)
        return np.clip(leaf, 0, most) if _is_on_host(leaf, "iu") else leaf

    array = checks.as_array("seq_lengths", jax.tree.map(narrowed, value))
    if not jnp.issubdtype(array.dtype, jnp.integer):
        if array.size:
            raise TypeError(f"seq_lengths must have an integer dtype, but got {array.dtype}.")
        return array.astype(jnp.int32)  # An empty list has no dtype of its own.
    if jnp.iinfo(array.dtype).max > np.iinfo(np.int32).max:
        array = jnp.clip(array, 0, np.iinfo(np.int32).max)
    return jnp.clip(array.astype(jnp.int32), 0, steps)


def resets(value: object) -> jax.Array:
    """Where `value` is not zero."""

    def narrowed(leaf: object) -> object:
        return leaf != 0 if isinstance(leaf, int | float) or _is_on_host(leaf, "iuf") else leaf

    return checks.as_array("resets", jax.tree.map(narrowed, value)).astype(bool)


def segments(value: object) -> jax.Array:
    """int32 ids that change along the last axis wherever `value` does."""

    def renumbered[Array: (jax.Array, np.ndarray)](ids: Array, xp: ModuleType) -> Array:
        return xp.cumsum(ids != xp.concatenate([ids[..., :1], ids[..., :-1]], -1), -1, xp.int32)

    if isinstance(value, list | tuple) and all(map(checks.is_integer, jax.tree.leaves(value))):
        with contextlib.suppress(ValueError, OverflowError):  # `as_array` reports these.
            value = np.array(value, np.int64)
    if _is_on_host(value, "iu") and value.ndim and value.itemsize > 4:
        value = renumbered(value, np)
    array = checks.as_array("segment_ids", value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"segment_ids must have an integer dtype, but got {array.dtype}.")
    return renumbered(array, jnp) if array.ndim and array.dtype.itemsize > 4 else array.astype(jnp.int32)

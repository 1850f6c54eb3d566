"""Adaptive average pooling in plain JAX: the "xla" path and the specification."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core.integers import ceil_div
from pallas_ops._pool.windows import Axis


def _pool_axis(x: jax.Array, axis: int, size: int) -> jax.Array:
    windows = Axis(x.shape[axis], size)
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if windows.source == size:
        return x
    if windows.source % size == 0:
        return x.reshape(*before, size, windows.longest, *after).mean(axis + 1)
    if size % windows.source == 0:
        return jnp.repeat(x, size // windows.source, axis)

    edges = np.arange(size + 1, dtype=np.int64) * windows.source
    index_type = np.int32 if windows.source < 2**31 - 1 else np.int64
    starts, stops = (edges[:-1] // size).astype(index_type), ceil_div(edges[1:], size).astype(index_type)
    lengths = (stops - starts).reshape(*(1,) * axis, size, 1, *(1,) * len(after))
    # Every window is read at the longest length, which is at most one position too many. The surplus is masked out
    # and not multiplied by zero, so that a NaN there stays out.
    steps = lax.broadcasted_iota(index_type, (size, windows.longest), 1)
    taps = jnp.take(x, starts[:, None] + steps, axis, mode="clip")
    inside = steps.reshape(*lengths.shape[: axis + 1], -1, *(1,) * len(after)) < lengths
    return jnp.where(inside, taps, 0).sum(axis + 1) / lengths.squeeze(axis + 1).astype(x.dtype)


@functools.partial(jax.jit, static_argnames=("size", "row_axis"))
def pool(x: jax.Array, size: tuple[int, int], row_axis: int) -> jax.Array:
    """Pools the axes `row_axis` and `row_axis + 1` to `size`."""
    y = x.astype(x.dtype if x.dtype.itemsize > 4 else jnp.float32)
    # The axis that shrinks more goes first, so that the intermediate is no larger than the input or the output.
    for axis, length in sorted(enumerate(size, row_axis), key=lambda pair: pair[1] / x.shape[pair[0]]):
        y = _pool_axis(y, axis, length)
    return y.astype(x.dtype)

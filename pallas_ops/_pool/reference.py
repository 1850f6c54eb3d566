"""Adaptive average pooling in plain JAX: the "xla" path and the specification."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core import checks
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.precision import longest_sum, widened
from pallas_ops._pool.windows import Axis

_LONGEST_SCATTER = longest_sum(exact=True) // 2  # for each axis


type _Indices = jax.Array | np.ndarray


class _Windows(NamedTuple):
    starts: _Indices
    lengths: _Indices
    longest: int  # or a bound on it, if the axis has a symbolic length


def _windows(source: int, size: int) -> _Windows:
    if jax.export.is_symbolic_dim(source):
        return _symbolic_windows(source // size, source % size, size)
    edges = np.arange(size + 1, dtype=np.int64) * source
    index_type = np.int32 if source < 2**31 - 1 else np.int64
    starts = (edges[:-1] // size).astype(index_type)
    stops = ceil_div(edges[1:], size).astype(index_type)
    return _Windows(starts, stops - starts, Axis(source, size).longest)


def _symbolic_windows(quotient: int, remainder: int, size: int) -> _Windows:
    """Of an axis of `quotient * size + remainder`. In that form the products fit in 32 bits."""
    whole, rest = jnp.asarray(quotient), jnp.asarray(remainder)
    i = jnp.arange(size, dtype=jnp.int32)
    starts = i * whole + i * rest // size
    stops = (i + 1) * whole + ((i + 1) * rest + size - 1) // size
    return _Windows(starts, stops - starts, quotient + 2)


def _pool_axis(x: jax.Array, axis: int, size: int) -> jax.Array:
    source = x.shape[axis]
    if source == size:
        return x
    if source % size == 0:
        return x.reshape(*x.shape[:axis], size, source // size, *x.shape[axis + 1 :]).mean(axis + 1)
    if not jax.export.is_symbolic_dim(source) and size > source:
        # A gather's gradient adds an input's windows in turn, which loses accuracy over thousands. A repeat's does not.
        copies = size // source if size % source == 0 or size // source > _LONGEST_SCATTER else 1
        if copies > 1:
            return _upsample(jnp.repeat(x, copies, axis), axis, source, size)

    starts, lengths, longest = _windows(source, size)
    return _gathered(x, axis, starts[:, None] + lax.broadcasted_iota(starts.dtype, (size, longest), 1), lengths)


def _upsample(repeated: jax.Array, axis: int, source: int, size: int) -> jax.Array:
    """From each input's `size // source` copies. A window has one or two inputs, and neighbours read other copies."""
    if repeated.shape[axis] == size:
        return repeated
    starts, lengths, longest = _windows(source, size)
    copies = size // source
    inputs = np.minimum(starts[:, None] + np.arange(longest, dtype=starts.dtype)[None], source - 1)
    return _gathered(repeated, axis, inputs * copies + np.arange(size, dtype=starts.dtype)[:, None] % copies, lengths)


def _gathered(x: jax.Array, axis: int, positions: _Indices, lengths: _Indices) -> jax.Array:
    """The mean of the first `lengths` of each row of `positions`. The rest are masked, so that a NaN stays out."""
    size, longest = positions.shape
    trailing = (1,) * (x.ndim - axis - 1)
    lengths = lengths.reshape(*(1,) * axis, size, 1, *trailing)
    inside = lax.broadcasted_iota(lengths.dtype, (*(1,) * axis, size, longest, *trailing), axis + 1) < lengths
    taps = jnp.take(x, positions, axis, mode="clip")
    return jnp.where(inside, taps, 0).sum(axis + 1) / lengths.squeeze(axis + 1).astype(x.dtype)


def pool(x: jax.Array, size: tuple[int, int], row_axis: int) -> jax.Array:
    """Pools the axes `row_axis` and `row_axis + 1` to `size`."""
    y = x.astype(widened(x.dtype))
    axes = list(enumerate(size, row_axis))
    if not checks.shape_limit(x.shape[row_axis : row_axis + 2]):
        # The axis that shrinks more goes first, so that the intermediate is no larger than the input or the output.
        axes.sort(key=lambda pair: pair[1] / x.shape[pair[0]])
    for axis, length in axes:
        y = _pool_axis(y, axis, length)
    return y.astype(x.dtype)

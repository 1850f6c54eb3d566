"""Pooling in plain JAX: the "xla" path and the specification."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core import checks
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.precision import longest_sum, widened
from pallas_ops._core.trees import Arrays, Shape
from pallas_ops._pool.windows import Adaptive, Reduction, Sliding, Window, axis_of, position_bits

_LONGEST_SCATTER = longest_sum(exact=True) // 2  # for each axis
# lax adds the gradient of a maximum in its own dtype, which 16 bits bear for this many terms.
_LONGEST_HALF_SCATTER = 32

type _Indices = jax.Array | np.ndarray


def pool(x: jax.Array, reduction: Reduction, windows: Sequence[Window], first_axis: int) -> jax.Array:
    """Pools an axis for each window, from `first_axis` on. They are all fixed or all adaptive."""
    fixed = [window for window in windows if isinstance(window, Sliding)]
    sizes = [window for window in windows if not isinstance(window, Sliding)]
    if reduction is Reduction.ARGMAX:
        return _adaptive_maximum(x, sizes, first_axis) if sizes else _fixed_maximum(x, fixed, first_axis)
    if reduction is Reduction.SUM:
        return _sums(x, fixed, first_axis)
    return _adaptive_mean(x, sizes, first_axis) if sizes else _fixed_mean(x, reduction, fixed, first_axis)


# Fixed windows


class _Slides(NamedTuple):
    """lax's arguments, for every axis of an array."""

    window_dimensions: Shape
    window_strides: Shape
    padding: tuple[tuple[int, int], ...]

    @classmethod
    def of(cls, x: jax.Array, windows: Sequence[Sliding], first_axis: int) -> "_Slides":
        every = [Sliding(size=1, stride=1, before=0, after=0)] * x.ndim
        every[first_axis : first_axis + len(windows)] = windows
        padding = tuple((window.before, window.after) for window in every)
        return cls(tuple(window.size for window in every), tuple(window.stride for window in every), padding)


def _sums(x: jax.Array, windows: Sequence[Sliding], first_axis: int) -> jax.Array:
    return lax.reduce_window(x, 0.0, lax.add, *_Slides.of(x, windows, first_axis))


def _fixed_mean(x: jax.Array, reduction: Reduction, windows: Sequence[Sliding], first_axis: int) -> jax.Array:
    is_float = jnp.issubdtype(x.dtype, jnp.floating)
    sums = _sums(x.astype(widened(x.dtype)) if is_float else x, windows, first_axis)
    if not jnp.issubdtype(x.dtype, jnp.inexact):
        sums = sums.astype(widened(float if x.dtype.itemsize > 4 else np.float32))
    if reduction is Reduction.MEAN:
        means = sums / math.prod(window.size for window in windows)
    else:
        pooled = range(first_axis, first_axis + len(windows))
        ones = jnp.ones([size if axis in pooled else 1 for axis, size in enumerate(x.shape)], sums.dtype)
        means = sums / _sums(ones, windows, first_axis)
    return means.astype(x.dtype) if is_float else means


def _maxima(x: jax.Array, windows: Sequence[Sliding], first_axis: int) -> jax.Array:
    slides = _Slides.of(x, windows, first_axis)
    maxima = lax.reduce_window(x, -np.inf, lax.max, *slides)
    # On a CPU, JAX 0.11.2 loses the NaNs in a large array's disjoint windows. Subtracting keeps the gradient, and a -0.
    holds_nan = lax.reduce_window(jnp.isnan(x), False, lax.max, *slides)
    is_lost = lax.platform_dependent(holds_nan, cpu=lambda found: found, default=jnp.zeros_like)
    return maxima - jnp.where(is_lost, np.nan, 0).astype(x.dtype)


def _cropped(x: jax.Array, windows: Sequence[Sliding], first_axis: int) -> tuple[jax.Array, Sequence[Sliding]]:
    """The same windows with their padding applied, if any is negative. lax's maximum has no gradient for that."""
    padding = _Slides.of(x, windows, first_axis).padding
    if not any(checks.is_integer(pad) and pad < 0 for pair in padding for pad in pair):
        return x, windows
    return _padded(x, padding), [window._replace(before=0, after=0) for window in windows]


def _padded(x: jax.Array, padding: Sequence[tuple[int, int]]) -> jax.Array:
    return lax.pad(x, np.array(-np.inf, x.dtype), [(before, after, 0) for before, after in padding])


def _fixed_maximum(x: jax.Array, windows: Sequence[Sliding], first_axis: int) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return lax.reduce_window(x, -np.inf, lax.max, *_Slides.of(x, windows, first_axis))
    x, windows = _cropped(x, windows, first_axis)
    holders = math.prod(ceil_div(window.size, window.stride) for window in windows)  # of one input
    if jax.export.is_symbolic_dim(holders) or holders > _LONGEST_HALF_SCATTER:
        return _maxima(x.astype(widened(x.dtype)), windows, first_axis).astype(x.dtype)
    return _maxima(x, windows, first_axis)


# Adaptive windows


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
    return _Windows(starts, stops - starts, Adaptive(source, size).longest)


def _symbolic_windows(quotient: int, remainder: int, size: int) -> _Windows:
    """Of an axis of `quotient * size + remainder`. In that form the products fit in 32 bits."""
    whole, rest = jnp.asarray(quotient), jnp.asarray(remainder)
    i = jnp.arange(size, dtype=jnp.int32)
    starts = i * whole + i * rest // size
    stops = (i + 1) * whole + ((i + 1) * rest + size - 1) // size
    return _Windows(starts, stops - starts, quotient + 2)


def _side_by_side(x: jax.Array, axis: int, size: int) -> jax.Array:
    """Replaces an axis by two, of the windows and of their elements. A short window repeats its last element."""
    source = x.shape[axis]
    if source % size == 0:
        return x.reshape(*x.shape[:axis], size, source // size, *x.shape[axis + 1 :])
    is_growing = not jax.export.is_symbolic_dim(source) and size > source
    # A gather's gradient adds an input's windows in turn, which loses accuracy over thousands. A repeat's does not.
    if is_growing and size % source == 0:
        return jnp.expand_dims(jnp.repeat(x, size // source, axis), axis + 1)

    starts, lengths, longest = _windows(source, size)
    steps = jnp.minimum(lax.broadcasted_iota(starts.dtype, (size, longest), 1), lengths[:, None] - 1)
    positions = starts[:, None] + steps
    if is_growing and (copies := size // source) > _LONGEST_SCATTER:
        x = jnp.repeat(x, copies, axis)
        positions = positions * copies + np.arange(size, dtype=starts.dtype)[:, None] % copies  # Neighbours differ.
    return jnp.take(x, positions, axis, mode="clip")


def _mean_along(x: jax.Array, axis: int, size: int) -> jax.Array:
    source = x.shape[axis]
    if source == size:
        return x
    taps = _side_by_side(x, axis, size)
    if source % size == 0 or taps.shape[axis + 1] == 1:
        return taps.mean(axis + 1)
    trailing = (1,) * (x.ndim - axis - 1)
    lengths = _windows(source, size).lengths.reshape(*(1,) * axis, size, 1, *trailing)
    steps = lax.broadcasted_iota(lengths.dtype, (*(1,) * axis, *taps.shape[axis : axis + 2], *trailing), axis + 1)
    return jnp.where(steps < lengths, taps, 0).sum(axis + 1) / lengths.squeeze(axis + 1).astype(x.dtype)


def _adaptive_mean(x: jax.Array, sizes: Sequence[int], first_axis: int) -> jax.Array:
    y = x.astype(widened(x.dtype))
    axes = list(enumerate(sizes, first_axis))
    if not checks.shape_limit(x.shape[first_axis : first_axis + len(sizes)]):
        # The axis that shrinks more goes first, so that the intermediate is no larger than the input or the output.
        axes.sort(key=lambda pair: pair[1] / x.shape[pair[0]])
    for axis, size in axes:
        y = _mean_along(y, axis, size)
    return y.astype(x.dtype)


def _made_disjoint(x: jax.Array, sizes: Sequence[int], first_axis: int) -> tuple[jax.Array, list[Sliding]]:
    """An array and fixed windows that hold what the adaptive ones do, in the same order."""
    windows = []
    for axis, size in enumerate(sizes, first_axis):
        taps = _side_by_side(x, axis, size)
        length = taps.shape[axis + 1]
        x = taps.reshape(*x.shape[:axis], size * length, *x.shape[axis + 1 :])
        windows.append(Sliding(size=length, stride=length, before=0, after=0))
    return x, windows


def _adaptive_maximum(x: jax.Array, sizes: Sequence[int], first_axis: int) -> jax.Array:
    """All axes at once, since one after another would send the gradient of a NaN's window elsewhere than lax does."""
    return _maxima(*_made_disjoint(x.astype(widened(x.dtype)), sizes, first_axis), first_axis).astype(x.dtype)


# What the kernels save of a maximum


def codes(x: jax.Array, windows: Sequence[Window], first_axis: int, dtype: np.dtype) -> jax.Array:
    """For each window, the code of the element that gets its gradient. See `Gather.code_bits`."""
    fixed = [window for window in windows if isinstance(window, Sliding)]
    sizes = [window for window in windows if not isinstance(window, Sliding)]
    padding = _Slides.of(x, fixed, first_axis).padding
    padded = _padded(x, padding)
    every = jnp.zeros_like(padded, np.int32)
    for axis, window in enumerate(windows, first_axis):
        count = 2 ** position_bits(axis_of(window, x.shape[axis]))
        shape = [size if other == axis else 1 for other, size in enumerate(padded.shape)]
        every = every * count + (lax.broadcasted_iota(np.int32, shape, axis) - padding[axis][0]) % count
    if sizes:
        padded, fixed = _made_disjoint(padded, sizes, first_axis)
        every, _ = _made_disjoint(every, sizes, first_axis)
    slides = _Slides.of(x, fixed, first_axis)
    return choose_in_order(padded, padded, every.astype(dtype), slides.window_dimensions, slides.window_strides)[1]


def choose_in_order(maxima: jax.Array, held: jax.Array, codes: jax.Array, window: Shape, strides: Shape) -> Arrays:
    """The maximum and the code of each window of `Choice`s. Like lax's own gradient, it relies on XLA's order."""

    def join(first: Arrays, second: Arrays) -> Arrays:
        keeps = first[1] >= second[0]
        return (
            lax.max(first[0], second[0]),
            lax.select(keeps, first[1], second[1]),
            lax.select(keeps, first[2], second[2]),
        )

    empty = np.array(-np.inf, maxima.dtype), np.array(np.nan, held.dtype), np.array(0, codes.dtype)
    maxima, _, codes = lax.reduce_window((maxima, held, codes), empty, join, window, strides, "VALID")
    return maxima, codes

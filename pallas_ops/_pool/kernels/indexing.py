"""Exact index arithmetic inside the kernels."""

import dataclasses
from typing import NamedTuple

from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Bool, Int, Pointer
from pallas_ops._pool.windows import Adaptive, Axis, Fixed, is_padded


@dataclasses.dataclass(frozen=True)
class Pointers:
    """The same element of several arrays of one shape: the values, and then any codes."""

    each: tuple[Pointer, ...]

    def __add__(self, index: Int) -> "Pointers":
        return Pointers(tuple(pointer + index for pointer in self.each))

    def at(self, index: Int, stride: int = 1) -> "Pointers":
        return Pointers(tuple(pointer.at(index, stride) for pointer in self.each))


class Bounds(NamedTuple):
    """A target's window along one axis. It may include padding."""

    target: Int
    start: Int
    stop: Int


def edge(axis: Axis, position: Int) -> tuple[Int, Int]:
    """Where the window of a target `position` starts, and where the one before it stops."""
    if isinstance(axis, Adaptive):
        return _adaptive_edge(axis, position)
    start = _fixed_bound(axis, position, axis.offset)
    previous_stop = _fixed_bound(axis, position, axis.offset + axis.size - axis.advance)
    return start, previous_stop


def _fixed_bound(axis: Fixed, position: Int, offset: int) -> Int:
    # The offset may be negative, and `divide` takes no such number.
    whole, rest = divmod(offset, axis.period)
    return simt.divide(position * axis.advance + rest, axis.period)[0] + whole


def _adaptive_edge(axis: Adaptive, position: Int) -> tuple[Int, Int]:
    """Those are `position * n / m`, rounded down and up."""
    n, m = axis.advance, axis.period
    if m == 1:
        return position * n, position * n
    # Fixed point takes two instructions for each bound. Rounding the ratio up adds less than one unit for each
    # position, so it is exact while the positions are fewer than the units between two multiples of 1/m.
    bits = 31 - (axis.source + 1).bit_length()
    if bits > 0 and axis.target < (gap := 2**bits // m):
        scaled = position * ceil_div(n << bits, m)
        return scaled >> bits, (scaled + (2**bits - gap)) >> bits
    limit = (axis.target + 1) * n + m
    start, stop = (simt.product_digits(position, n, bias, [m], limit=limit)[1] for bias in (0, m - 1))
    return start, stop


def window(axis: Axis, position: Int) -> Bounds:
    return Bounds(position, edge(axis, position)[0], edge(axis, position + 1)[1])


def exists(axis: Axis, position: Int) -> Bool:
    """Whether a position of some window is in the source, and not padding."""
    return simt.within(position, axis.source) if is_padded(axis) else True

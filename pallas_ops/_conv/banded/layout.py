"""Where a tile lies in global and in shared memory, and which thread moves which part of it."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from pallas_ops._conv.geometry import Axis, Pass
from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES, WARP
from pallas_ops._core.integers import ceil_div


class Place(NamedTuple):
    """A value for each axis of an array: an index, a size or a stride."""

    channel: Any
    column: Any
    row: Any
    depth: Any
    image: Any


@dataclasses.dataclass(frozen=True)
class View:
    """A depthwise pass whose band runs along `columns`. With `is_swapped`, those are a 2-D image's rows."""

    conv: Pass
    is_swapped: bool

    @property
    def rows(self) -> Axis:
        return self.conv.columns if self.is_swapped else self.conv.rows

    @property
    def columns(self) -> Axis:
        return self.conv.rows if self.is_swapped else self.conv.columns

    @property
    def depths(self) -> Axis:
        return self.conv.planes

    @property
    def row_taps(self) -> int:
        """The rows of the window, which are numbered through its whole depth."""
        return self.depths.taps * self.rows.taps

    def shape(self, is_source: bool) -> Place:
        sizes = (axis.sources if is_source else axis.targets for axis in (self.columns, self.rows, self.depths))
        return Place._make((self.conv.groups, *sizes, self.conv.batch))

    def strides(self, is_source: bool) -> Place:
        channels, width, height, depth, _ = self.shape(is_source)
        channel, pixel = (width * height * depth, 1) if self.conv.channels_first else (1, channels)
        column, row = (height, 1) if self.is_swapped else (1, width)
        return Place(channel, column * pixel, row * pixel, width * height * pixel, channels * width * height * depth)

    def weight(self, channel: Any, row_tap: Any, column_tap: Any) -> Any:
        """Where a weight is in a copy's."""
        tap = column_tap * self.rows.taps + row_tap if self.is_swapped else row_tap * self.columns.taps + column_tap
        return (self.conv.taps - 1 - tap if self.conv.is_transposed else tap) * self.conv.groups + channel


@dataclasses.dataclass(frozen=True)
class Planes:
    """A tile in shared memory: a plane for each channel, in which the images' rows follow each other.

    A *line* is the columns of a row that one row of a product reads or writes. Lines are `line_pitch` apart in a row.
    """

    view: View
    is_source: bool
    size: Place
    lines: int  # in a row
    line_pitch: int

    @property
    def dtype(self) -> np.dtype:
        return self.view.conv.dtype if self.is_source else self.view.conv.target_dtype

    def _padded(self, elements: int, remainder: int, modulus: int) -> int:
        """The least size from `elements` that leaves this remainder, counted in vectors."""
        vector = VECTOR_BYTES // self.dtype.itemsize
        return elements + (remainder - elements // vector) % modulus * vector

    @functools.cached_property
    def row_pitch(self) -> int:
        """Eight consecutive lines fall in different banks if they are an odd number of vectors apart."""
        if self.lines == 1:
            return self._padded(self.size.column, 1, 2)
        vectors = self.lines * self.line_pitch * self.dtype.itemsize // VECTOR_BYTES
        return self._padded(self.size.column, vectors, LINE_BYTES // VECTOR_BYTES)

    @property
    def plane(self) -> int:
        return self.size.image * self.size.depth * self.size.row * self.row_pitch

    @functools.cached_property
    def parcel(self) -> Place:
        """What a thread moves at once: a vector of a row, or a vector of channels for each column of a word."""
        conv = self.view.conv
        widest = VECTOR_BYTES // self.dtype.itemsize
        if conv.channels_first:
            return Place(1, math.gcd(widest, self.view.shape(self.is_source).column), 1, 1, 1)
        return Place(math.gcd(widest, conv.groups, self.size.channel), 4 // self.dtype.itemsize, 1, 1, 1)

    @functools.cached_property
    def parcel_pitch(self) -> int:
        """From a parcel's first plane to the next one's. The parcels of a pixel share out the banks."""
        planes, banks = self.parcel.channel * self.plane, LINE_BYTES // VECTOR_BYTES
        if self.view.conv.channels_first:
            return planes
        return self._padded(planes, max(1, banks // self.parcels.channel), banks)

    @functools.cached_property
    def parcels(self) -> Place:
        return Place(*(size // own for size, own in zip(self.size, self.parcel, strict=True)))

    @property
    def elements(self) -> int:
        return self.parcels.channel * self.parcel_pitch

    @property
    def pitches(self) -> Place:
        """Between neighbouring parcels."""
        depth = self.size.row * self.row_pitch
        return Place(self.parcel_pitch, self.parcel.column, self.row_pitch, depth, self.size.depth * depth)

    @property
    def order(self) -> tuple[int, ...]:
        """The axes of a `Place`, from the one whose neighbours are closest in global memory."""
        return (1, 2, 3, 0, 4) if self.view.conv.channels_first else (0, 1, 2, 3, 4)

    @property
    def parcel_words(self) -> int:
        """The registers that a parcel arrives in."""
        channels, columns, itemsize = *self.parcel[:2], self.dtype.itemsize
        if self.view.conv.channels_first:
            return ceil_div(columns * itemsize, 4)
        return columns * ceil_div(channels * itemsize, 4)

    def sweep(self, threads: int) -> "Sweep":
        return _sweep(tuple(self.parcels[axis] for axis in self.order), threads, WARP)


class Sweep(NamedTuple):
    """The threads form a box of parcels, which covers the tile in some moves."""

    moves: int
    box: tuple[int, ...]


@functools.lru_cache(maxsize=65536)
def _sweep(sizes: tuple[int, ...], threads: int, together: int) -> Sweep:
    """The fewest moves in which about `together` neighbouring threads take neighbouring parcels."""
    if not sizes:
        return Sweep(1, ())
    size, found = sizes[0], []
    fewest = ceil_div(size, threads)
    for moves in range(fewest, max(fewest, min(fewest + 15, ceil_div(size, together))) + 1):
        side = ceil_div(size, moves)
        rest = _sweep(sizes[1:], threads // side, ceil_div(together, side))
        found.append(Sweep(ceil_div(size, side) * rest.moves, (side, *rest.box)))
    return min(found, key=lambda sweep: sweep.moves)

"""How a tile lies in shared memory. Whatever the arrays' layout, channels are last there."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES
from pallas_ops._core.integers import ceil_div, round_up

CHUNK_BYTES = VECTOR_BYTES  # of one asynchronous copy, and of one row of `ldmatrix`
_LEAST_COPY_BYTES = 4
_MOST_GATHERED = 32  # elements that a thread loads one by one before it waits for the first


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Pixels of a slab."""

    planes: int
    rows: int
    columns: int
    run_columns: int  # after which a run of pixels goes on in the next row
    units: int
    width: int  # a unit's channels
    padded_width: int  # with the zeros after them
    itemsize: int
    access_bytes: int  # that a warp reads or writes of each pixel at once
    channels_first: bool  # in the array
    stride: int = 1  # Columns this far apart lie side by side, so that a strided run has no bank conflicts.

    @property
    def channels(self) -> int:
        return self.units * self.padded_width

    @property
    def is_padded(self) -> bool:
        return self.width < self.padded_width

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // self.itemsize

    @property
    def is_gathered(self) -> bool:
        """Whether elements move one by one through registers, since the array has no aligned vectors of channels."""
        return self.channels_first or self.width * self.itemsize % _LEAST_COPY_BYTES > 0

    @property
    def bundle(self) -> int:
        """The channels of a pixel that a thread moves at once."""
        if not self.channels_first:
            return self.chunk if self.is_gathered else math.gcd(self.chunk, self.width)
        whole = self.padded_width if self.is_padded else self.channels
        return max(n for n in range(self.chunk, _MOST_GATHERED + 1, self.chunk) if whole % n == 0)

    @property
    def pitch(self) -> int:
        """In elements: an odd number of accesses, so that adjacent pixels fall in different banks."""
        return (ceil_div(self.channels * self.itemsize, self.access_bytes) | 1) * self.access_bytes // self.itemsize

    @property
    def row_pitch(self) -> int:
        """In elements: padded so that a run which wraps to the next row goes on in the next banks."""
        columns = round_up(self.columns, self.stride)
        return columns * self.pitch + (self.run_columns - columns) * self.pitch % (LINE_BYTES // self.itemsize)

    @property
    def pixels(self) -> int:
        return self.planes * self.rows * self.columns

    @property
    def size(self) -> int:
        return self.planes * self.rows * self.row_pitch

    def offset(self, position: Sequence[Any], divide: Any = divmod) -> Any:
        """Of a pixel. Kernels pass their own `divide` for a column that is not static."""
        plane, row, column = position
        place, lane = divide(column, self.stride)
        column = place + lane * ceil_div(self.columns, self.stride) if self.stride > 1 else column
        return (plane * self.rows + row if self.planes > 1 else row) * self.row_pitch + column * self.pitch

"""Finds a thread's work: its place in the grid, its tile, and which of the tile's pixels exist."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from pallas_ops._conv.geometry import Tiling
from pallas_ops._core import simt
from pallas_ops._core.card import WARPGROUP
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Pointer, Scalar

_MOST_NUMBERED_THREADS = 2**30  # Thread numbers are int32.


@dataclasses.dataclass(frozen=True)
class ThreadGrid:
    """One thread for each index of `sizes`, fastest axis first, in blocks of one warpgroup."""

    sizes: tuple[int, ...]

    @property
    def _packed(self) -> int:
        """How many axes are packed into blocks without gaps. That is all of them, except in huge grids."""
        fitting = [n for n in range(1, len(self.sizes) + 1) if math.prod(self.sizes[:n]) <= _MOST_NUMBERED_THREADS]
        return max(fitting, default=1)

    @property
    def _inner_blocks(self) -> int:
        return ceil_div(math.prod(self.sizes[: self._packed]), WARPGROUP)

    @property
    def blocks(self) -> int:
        return self._inner_blocks * math.prod(self.sizes[self._packed :])

    def locate(self, thread: simt.Thread) -> tuple[Scalar, list[Scalar]]:
        """Whether the thread has any work, and its index."""
        inner, outer = self.sizes[: self._packed], self.sizes[self._packed :]
        block, *outer_index = simt.digits(thread.block, (self._inner_blocks, *outer))
        number = block * WARPGROUP + thread.index
        return number < math.prod(inner), [*simt.digits(number, inner), *outer_index]


class Tile:
    """One tile of an axis. `source` and `target` are where it starts, which for the source may be in the padding."""

    def __init__(self, tiling: Tiling, index: Scalar):
        self.tiling, self.axis = tiling, tiling.axis
        self._number, phase = simt.divide(index, self.axis.phases)
        self.source, self.target = tiling.first_source(self._number, phase), tiling.first_target(self._number, phase)

    def has_source(self, i: int) -> Scalar:
        return self._exists(self.source, self.tiling.first_source, i, self.axis.sources)

    def has_target(self, i: int) -> Scalar:
        return self._exists(self.target, self.tiling.first_target, i, self.axis.targets)

    def _exists(self, start: Scalar, start_of: Callable[[int, int], int], i: int, size: int) -> Scalar:
        """Tests only the edges that some tile crosses, in a form that neighbouring pixels can share."""
        offset = i * self.axis.pitch
        first, last = start_of(0, 0) + offset, start_of(self.tiling.per_phase - 1, self.axis.phases - 1) + offset
        if self.axis.phases > 1:
            return simt.both(first >= 0 or start >= -offset, last < size or start < size - offset)
        step = start_of(1, 0) - start_of(0, 0)
        return simt.both(
            first >= 0 or self._number >= ceil_div(-first, step),
            last < size or self._number < ceil_div(size - first, step),
        )

    def source_range(self) -> tuple[Scalar, Scalar]:
        """The tile's sources that exist, as `start <= i < stop`."""
        return self._steps_to(-self.source), jnp.minimum(
            self._steps_to(self.axis.sources - self.source), self.tiling.sources
        )

    def target_count(self) -> Scalar:
        return jnp.minimum(self._steps_to(self.axis.targets - self.target), self.tiling.targets)

    def _steps_to(self, distance: Scalar) -> Scalar:
        return simt.divide(jnp.maximum(distance, 0) + (self.axis.pitch - 1), self.axis.pitch)[0]


def pixel(array: Pointer, shape: Sequence[int], copy: Scalar, image: Scalar, row: Scalar, column: Scalar) -> Pointer:
    """The first channel of a pixel of a `[copies, batch, rows, columns, channels]` array."""
    for axis, index in enumerate((copy, image, row, column)):
        stride = math.prod(shape[axis + 1 :])
        if axis > 1 or shape[axis] > 1:
            array = array + index * stride if isinstance(index, int) else array.at(index, stride)
    return array

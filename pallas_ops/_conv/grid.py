"""Finds a block's or a thread's tiles inside a kernel, and which of their pixels exist."""

import math
from collections.abc import Sequence

from jax import lax

from pallas_ops._conv.geometry import Starts, Tiling
from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Bool, Int


class TileScheduler:
    """Deals a grid of tiles to `workers` persistent blocks. One takes tile `worker`, `worker + workers` and so on."""

    def __init__(self, grid: Sequence[int], worker: Int, workers: int) -> None:
        self._grid = grid
        self._worker = worker
        self._workers = workers
        self.iterations, _ = simt.divide(math.prod(grid) + (workers - 1) - worker, workers)  # one for each of its tiles

    def tile(self, iteration: Int) -> list[Int]:
        """The tile's index in the grid, fastest axis first. After the last iteration, it is past the slowest's end."""
        return simt.digits(self._worker + iteration * self._workers, self._grid)


class Span:
    """What one tile covers of one axis. Its pixels are counted from 0, and lie `axis.spacing` apart in the arrays."""

    def __init__(self, tiling: Tiling, index: Int) -> None:
        self.tiling = tiling
        self.axis = tiling.axis
        self._number, phase = simt.divide(index, self.axis.phases)  # the tile's number in its phase
        sources = tiling.source_starts
        self.first_source = self._number * sources.step + phase * self.axis.down + sources.first  # maybe in the padding
        self.first_target = self._number * tiling.target_starts.step + phase

    def has_source(self, pixel: int) -> Bool:
        return self._exists(pixel, self.first_source, self.tiling.source_starts, self.axis.sources)

    def has_target(self, pixel: int) -> Bool:
        return self._exists(pixel, self.first_target, self.tiling.target_starts, self.axis.targets)

    def _exists(self, pixel: int, start: Int, starts: Starts, size: int) -> Bool:
        """Tests only the edges of the array that this pixel crosses in some tile."""
        offset = pixel * self.axis.spacing
        earliest = starts.first + offset
        latest = starts.last + offset
        # With one phase the tile's number decides. Neighbouring pixels then make the same test, and share a predicate.
        by_number = self.axis.phases == 1
        tests: list[Bool] = []
        if earliest < 0:
            tests.append(self._number >= ceil_div(-earliest, starts.step) if by_number else start >= -offset)
        if latest >= size:
            tests.append(self._number < ceil_div(size - earliest, starts.step) if by_number else start < size - offset)
        return simt.both(*tests)

    def source_range(self) -> tuple[Int, Int]:
        """The tile's sources that exist, as `start <= pixel < stop`."""
        start = self._pixels_within(-self.first_source)
        stop = self._pixels_within(self.axis.sources - self.first_source)
        return start, lax.min(stop, self.tiling.sources)

    def target_count(self) -> Int:
        """How many of the tile's targets exist."""
        return lax.min(self._pixels_within(self.axis.targets - self.first_target), self.tiling.targets)

    def _pixels_within(self, distance: Int) -> Int:
        """How many of the tile's pixels are less than `distance` from its start."""
        spacing = self.axis.spacing
        return simt.divide(lax.max(distance, 0) + (spacing - 1), spacing)[0]

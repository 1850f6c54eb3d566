"""Numbers the threads of a launch along several axes."""

import dataclasses
import math

from pallas_ops._core.card import WARPGROUP
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt.indexing import digits
from pallas_ops._core.simt.launch import Thread
from pallas_ops._core.simt.scalars import Bool, Int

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

    def locate(self, thread: Thread) -> tuple[Bool, list[Int]]:
        """Whether the thread has any work, and its index."""
        inner = self.sizes[: self._packed]
        outer = self.sizes[self._packed :]
        block, *outer_index = digits(thread.block, (self._inner_blocks, *outer))
        number = block * WARPGROUP + thread.index
        return number < math.prod(inner), [*digits(number, inner), *outer_index]

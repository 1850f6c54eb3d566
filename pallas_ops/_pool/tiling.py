"""How each kernel's threads share out a pass. `plan.py` chooses the numbers."""

import dataclasses

from pallas_ops._core.card import VECTOR_BYTES
from pallas_ops._core.integers import ceil_div, round_up
from pallas_ops._pool.windows import Gather


@dataclasses.dataclass(frozen=True)
class ThreadPlan:
    """How a thread walks its windows."""

    strip: int  # consecutive target rows
    unrolled_rows: int  # source rows whose loads are issued together
    unrolled_taps: int  # the same for source columns; wider windows loop
    vector: int = 1  # channels in one access
    row_parts: int = 1  # threads that share a window's rows; if several, `strip` is 1
    column_parts: int = 1  # the same for its columns


@dataclasses.dataclass(frozen=True)
class DirectPlan:
    thread: ThreadPlan
    threads: int
    lanes: int  # neighbouring threads in one pixel; the next ones take the same channels of the next column


@dataclasses.dataclass(frozen=True)
class StagedPlan:
    thread: ThreadPlan
    threads: int
    siblings: int  # columns that one thread walks together
    planes: int  # in a tile; if several, a multiple of `siblings`
    band: int  # target rows of each plane in a tile; all of them, if there are several planes
    source_padding: int = 0  # elements between two planes in shared memory
    target_padding: int = 0

    @property
    def whole_planes(self) -> bool:
        return self.planes > 1

    @property
    def groups(self) -> int:
        """The sets of sibling planes in a tile."""
        return ceil_div(self.planes, self.siblings)

    def lanes(self, gather: Gather) -> int:
        """The sets of siblings across a target row."""
        return gather.target_pitch if self.whole_planes else ceil_div(gather.target_pitch, self.siblings)

    def items(self, gather: Gather) -> int:
        """The walks that a block's threads share out."""
        return self.groups * ceil_div(self.band, self.thread.strip) * self.lanes(gather) * self.thread.column_parts

    def blocks(self, gather: Gather) -> int:
        return ceil_div(gather.planes, self.planes) * ceil_div(gather.rows.target, self.band)

    def stage_bytes(self, gather: Gather) -> list[int]:
        """The shared memory for the source and for the target, each with a vector to spare for its skew."""
        source = gather.rows.span(self.band) * gather.source_pitch + self.source_padding
        target = self.band * gather.target_pitch + self.target_padding
        return [round_up(self.planes * n * gather.itemsize, VECTOR_BYTES) + VECTOR_BYTES for n in (source, target)]

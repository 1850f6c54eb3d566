"""How each kernel's threads share out a pass. `plan.py` chooses the numbers."""

import dataclasses
from typing import ClassVar, NamedTuple

from pallas_ops._core.card import VECTOR_BYTES
from pallas_ops._core.integers import ceil_div, round_up
from pallas_ops._pool.windows import Adaptive, Axis, ByAxis, Gather


@dataclasses.dataclass(frozen=True)
class Looped:
    """A thread that finds its windows at run time, down a strip of rows."""

    strip: int  # consecutive target rows
    unrolled: ByAxis[int]  # source positions whose loads are issued together; longer windows take several rounds
    vector: int = 1  # channels in one access
    row_parts: int = 1  # threads that share a window's rows, each a run of them; if several, `strip` is 1
    column_parts: int = 1  # the same for its columns, which they take in turn
    row_slack: int = 0  # lengthens those runs, so that they start in different banks of shared memory

    @property
    def targets(self) -> ByAxis[int]:
        return ByAxis(self.strip, 1, 1)

    def row_share(self, gather: Gather) -> int:
        return ceil_div(gather.axes.rows.longest, self.row_parts) + self.row_slack

    def keeps_rows(self, gather: Gather) -> bool:
        """Whether a window's last row is kept for the next. That serves windows with no gaps that share no more."""
        rows = gather.axes.rows
        shares_one_row = isinstance(rows, Adaptive) or rows.size == rows.advance * rows.period
        return self.strip > 1 and shares_one_row and not gather.routes


@dataclasses.dataclass(frozen=True)
class Unrolled:
    """A thread whose windows are known at trace time, because it takes whole periods along each axis."""

    targets: ByAxis[int]
    vector: int = 1
    row_parts: ClassVar[int] = 1
    column_parts: ClassVar[int] = 1

    def windows(self, axis: Axis, number: int) -> dict[int, tuple[int, int]]:
        """The start and the stop for each of the first thread's targets along an axis, unless its window is empty."""
        bounds = {target: (axis.start(target), axis.stop(target)) for target in range(self.targets[number])}
        return {target: (start, stop) for target, (start, stop) in bounds.items() if start < stop}

    def sources(self, axis: Axis, number: int) -> list[int]:
        """The positions that the first thread reads along an axis."""
        return sorted({position for bounds in self.windows(axis, number).values() for position in range(*bounds)})


type ThreadPlan = Looped | Unrolled


def thread_counts(gather: Gather, own: ThreadPlan) -> ByAxis[int]:
    """How many threads' targets cover each axis."""
    return ByAxis(*(ceil_div(axis.target, count) for axis, count in zip(gather.axes, own.targets, strict=True)))


@dataclasses.dataclass(frozen=True)
class DirectPlan:
    thread: ThreadPlan
    threads: int
    lanes: int  # neighbouring threads in one pixel; the next ones take the same channels of the next column


class Stage(NamedTuple):
    """The shape of a tile's source or target in shared memory, in elements."""

    rows: int
    pitches: ByAxis[int]
    plane_pitch: int


@dataclasses.dataclass(frozen=True)
class StagedPlan:
    thread: ThreadPlan
    threads: int
    siblings: int  # columns that a looped thread walks together
    planes: int  # in a tile; if several, a multiple of `siblings`
    band: int  # target rows of each plane in a tile; all of them, if there are several planes
    lines: int = 1  # target lines of each row in a tile; the same
    source_padding: int = 0  # elements between two planes in shared memory
    target_padding: int = 0

    @property
    def whole_planes(self) -> bool:
        return self.planes > 1

    def whole_rows(self, gather: Gather) -> bool:
        return self.lines >= gather.axes.lines.target

    @property
    def groups(self) -> int:
        """The sets of sibling planes in a tile."""
        return ceil_div(self.planes, self.siblings)

    @property
    def strips(self) -> int:
        return ceil_div(self.band, self.thread.targets.rows)

    @property
    def parts(self) -> int:
        """The neighbouring lanes that share a window."""
        return self.thread.row_parts * self.thread.column_parts

    def places(self, gather: Gather) -> int:
        """The walks across a row of the tile."""
        lines = ceil_div(self.lines, self.thread.targets.lines)
        return lines * thread_counts(gather, self.thread).columns * gather.channels

    def lanes(self, gather: Gather) -> int:
        """The sets of siblings across a row of the tile."""
        return self.places(gather) if self.whole_planes else ceil_div(self.places(gather), self.siblings)

    def items(self, gather: Gather) -> int:
        """The sets of siblings that a block's threads share out."""
        return self.groups * self.strips * self.lanes(gather) * self.parts

    def blocks(self, gather: Gather) -> int:
        bands = ceil_div(gather.axes.rows.target, self.band) * ceil_div(gather.axes.lines.target, self.lines)
        return ceil_div(gather.planes, self.planes) * bands

    def source_stage(self, gather: Gather) -> Stage:
        rows = _staged_sources(gather.axes.rows, self.band)
        lines = _staged_sources(gather.axes.lines, self.lines)
        return self._stage(gather, rows, lines, gather.source_pitches, self.source_padding)

    def target_stage(self, gather: Gather) -> Stage:
        rows = min(self.band, gather.axes.rows.target)
        return self._stage(gather, rows, self.lines, gather.target_pitches, self.target_padding)

    def _stage(self, gather: Gather, rows: int, lines: int, home: ByAxis[int], padding: int) -> Stage:
        pitch = home.rows
        if not self.whole_rows(gather):
            # Each row must start as far from a 16-byte boundary as it does in global memory.
            used = lines * home.lines
            pitch = used + (home.rows - used) % (VECTOR_BYTES // gather.itemsize)
        return Stage(rows, home._replace(rows=pitch), rows * pitch + padding)

    def stage_bytes(self, gather: Gather) -> list[int]:
        """The shared memory for each source array and then each target array, with a vector to spare for its skew."""
        width = VECTOR_BYTES // gather.itemsize

        def of_arrays(stage: Stage, itemsizes: list[int]) -> list[int]:
            elements = round_up(self.planes * stage.plane_pitch, width) + width
            return [round_up(elements * itemsize, VECTOR_BYTES) for itemsize in itemsizes]

        sources = of_arrays(self.source_stage(gather), gather.source_itemsizes)
        return sources + of_arrays(self.target_stage(gather), gather.target_itemsizes)


def _staged_sources(axis: Axis, targets: int) -> int:
    """A tile that has all of an axis's targets stages all of its sources, so that they are one run of memory."""
    return axis.source if targets >= axis.target else min(axis.source, axis.span(targets))

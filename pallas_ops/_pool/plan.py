"""Chooses a kernel for a pass, and how it shares out the work."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from pallas_ops._core.hopper import MULTIPROCESSORS, SHARED_BYTES, WARP
from pallas_ops._pool.windows import Gather, ceil_div

VECTOR_BYTES = 16
_LINE_BYTES = 128  # a cache line, and one word in each bank of shared memory
_RESIDENT_THREADS = 2048
_MAX_AXIS = 2_000_000_000  # Positions along H and W are int32, with room for a loop to step past the end.


@dataclasses.dataclass(frozen=True)
class Walk:
    """How a thread walks its windows."""

    strip: int  # target rows in a row
    unrolled_rows: int  # source rows whose loads are issued together
    unrolled_taps: int  # the same for source columns; wider windows loop
    vector: int = 1  # channels in one access
    row_parts: int = 1  # threads that share a window's rows; if several, `strip` is 1
    column_parts: int = 1  # the same for its columns


@dataclasses.dataclass(frozen=True)
class DirectPlan:
    walk: Walk
    threads: int
    lanes: int  # neighbouring threads in one pixel; the next ones take the same channels of the next column


@dataclasses.dataclass(frozen=True)
class StagedPlan:
    walk: Walk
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
        return self.groups * ceil_div(self.band, self.walk.strip) * self.lanes(gather) * self.walk.column_parts

    def stage_bytes(self, gather: Gather) -> tuple[int, int]:
        """The shared memory for the source and for the target, each with a vector to spare for its skew."""
        source = gather.rows.span(self.band) * gather.source_pitch + self.source_padding
        target = self.band * gather.target_pitch + self.target_padding
        a, b = (
            _round_up(self.planes * size * gather.itemsize + VECTOR_BYTES, VECTOR_BYTES) for size in (source, target)
        )
        return a, b


def size_limit(*lengths: int) -> str | None:
    """Why the kernels cannot take these spatial sizes, if they cannot."""
    return f"H and W may be at most {_MAX_AXIS:,}, not {max(lengths):,}" if max(lengths) > _MAX_AXIS else None


def slower(spatial: tuple[int, ...], size: tuple[int, int]) -> str | None:
    """Why XLA is at least as fast, if it is."""
    return "the output size is the input's, so there is nothing to compute" if spatial == size else None


def _round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


def _even_share(total: int, most: int) -> int:
    """The least share that covers `total` in as few rounds as `most` does."""
    return ceil_div(total, ceil_div(total, max(1, most)))


def _walk(gather: Gather, strip: int, loads: int, vector: int = 1, row_parts: int = 1, column_parts: int = 1) -> Walk:
    """A walk that issues at most `loads` loads together."""
    taps = _even_share(ceil_div(gather.columns.longest, column_parts), 16)
    # Within a strip, a window's first row has often been read for the one before.
    rows = ceil_div(gather.rows.longest if strip == 1 else gather.rows.shortest, row_parts)
    return Walk(strip, _even_share(rows, loads // taps), taps, vector, row_parts, column_parts)


def direct_plan(gather: Gather) -> DirectPlan:
    rows, columns = gather.rows, gather.columns
    vector = math.gcd(gather.channels, VECTOR_BYTES // gather.itemsize)
    lanes = gather.channels // vector
    outputs = gather.planes * rows.target * columns.target * lanes
    area = rows.longest * columns.longest
    chip = MULTIPROCESSORS * _RESIDENT_THREADS

    pixels_in_line = ceil_div(_LINE_BYTES, gather.channels * gather.itemsize)
    parts = max(min(chip // 4 // outputs, area // 32), ceil_div(area, 4096), min(pixels_in_line, area // 64), 1)
    column_parts = _even_share(columns.longest, min(parts, max(pixels_in_line, ceil_div(parts, rows.longest))))
    row_parts = _even_share(rows.longest, ceil_div(parts, column_parts))
    strip = 1 if parts > 1 else _even_share(rows.target, min(8, outputs // chip))
    return DirectPlan(_walk(gather, strip, 12, vector, row_parts, column_parts), 256, lanes)


def _padding(plane: int, pitch: int, itemsize: int) -> int:
    """The gap after which the next plane's row continues in the banks where this plane's row ends."""
    if plane * itemsize % (2 * VECTOR_BYTES):
        return 0
    return (_round_up(pitch * itemsize, VECTOR_BYTES) - plane * itemsize) % _LINE_BYTES // itemsize


def _tiles(gather: Gather, siblings: int, threads: int) -> Iterator[tuple[int, int]]:
    """Tiles of many sizes, as `(planes, band)`."""
    plane_bytes = (gather.source_plane + gather.target_plane) * gather.itemsize
    for budget in (kib * 1024 for kib in (2, 8, 12, 16, 20, 24, 32, 48, 64)):
        yield 1, _even_share(gather.rows.target, budget * gather.rows.target // plane_bytes)
        if groups := min(budget // plane_bytes, gather.planes) // siblings:
            yield groups * siblings, gather.rows.target
            if (rounds := groups * gather.target_pitch // threads) and gather.target_pitch <= threads:
                yield rounds * threads // gather.target_pitch * siblings, gather.rows.target


def staged_candidates(gather: Gather) -> Iterator[StagedPlan]:
    source_padding = _padding(gather.source_plane, gather.source_pitch, gather.itemsize)
    target_padding = _padding(gather.target_plane, gather.target_pitch, gather.itemsize)
    splits = [parts for parts in (1, 2, 4, 8, 16, 32) if parts == 1 or 2 * parts <= gather.columns.longest + 1]
    for siblings, threads in itertools.product((1, 2, 3, 4), (128, 256)):
        for planes, band in dict.fromkeys(_tiles(gather, siblings, threads)):
            paddings = (source_padding, target_padding) if planes > 1 else (0, 0)
            for parts in splits:
                walk = _walk(gather, band, 1, column_parts=parts)
                plan = StagedPlan(walk, threads, siblings, planes, band, *paddings)
                if sum(plan.stage_bytes(gather)) > SHARED_BYTES // 3:
                    break
                strips = {1} if parts > 1 else {1, band, ceil_div(band, max(1, threads // plan.items(gather)))}
                for strip in sorted(strips):
                    yield dataclasses.replace(plan, walk=_walk(gather, strip, 24 // siblings, column_parts=parts))


def staged_cycles(gather: Gather, plan: StagedPlan) -> float:
    """A rough time for the whole pass, from the instructions that it issues and how long a block lives."""
    walk, siblings = plan.walk, plan.siblings
    taps = _round_up(ceil_div(gather.columns.longest, walk.column_parts), walk.unrolled_taps)
    rows = max(gather.rows.span(walk.strip), walk.strip * walk.unrolled_rows * (walk.unrolled_rows > 1))
    setup = 25 + (15 + 10 * taps * gather.backward) * (1 if plan.whole_planes else siblings)
    per_row = 5 / walk.unrolled_rows + 8 * gather.backward + siblings * (1 + taps * (3 if gather.itemsize == 2 else 2))
    per_target = 12 + siblings * (4 + 3 * math.log2(walk.column_parts))
    item = setup + rows * per_row + walk.strip * per_target

    shared, items = sum(plan.stage_bytes(gather)), plan.items(gather)
    issued = ceil_div(items, WARP) * item + plan.threads // WARP * 60 + shared / (WARP * VECTOR_BYTES) * 8
    lifetime = 2500 + 4 * ceil_div(items, plan.threads) * item
    blocks = ceil_div(ceil_div(gather.planes, plan.planes) * ceil_div(gather.rows.target, plan.band), MULTIPROCESSORS)
    resident = min(blocks, SHARED_BYTES // (shared + 1024), _RESIDENT_THREADS // plan.threads)
    return blocks * (issued / 4 + lifetime / resident + shared / 40)


@functools.lru_cache(maxsize=256)
def plan_for(gather: Gather) -> DirectPlan | StagedPlan:
    if gather.channels * gather.itemsize % VECTOR_BYTES:
        staged = min(staged_candidates(gather), key=functools.partial(staged_cycles, gather), default=None)
        if staged:
            return staged
    return direct_plan(gather)

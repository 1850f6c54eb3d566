"""Chooses a kernel for a pass, and how it shares out the work."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES, Card, Needs
from pallas_ops._core.integers import ceil_div, even_share, round_up
from pallas_ops._pool.cost import staged_cycles
from pallas_ops._pool.tiling import DirectPlan, StagedPlan, ThreadPlan
from pallas_ops._pool.windows import Gather

_MAX_AXIS = 2_000_000_000  # Positions along H, W and C are int32, with room for a loop to step past the end.
_MAX_TAPS = 16  # loads unrolled along a row, which bounds the size of the code

_LOADS = 8  # vectors in flight in a thread; more cost occupancy
_LONELY_LOADS = 32  # when there are too few threads for occupancy to matter
_SHRINKING_STRIP = 3  # rereads few shared rows; longer strips only made the last wave more ragged
_GROWING_STRIP = 8  # stores over which a thread's index arithmetic is spread
_LANES = 16  # two cache lines of a pixel, so that a block spans several columns and L1 serves what they share
_PART_TAPS = range(32, 4096)  # Shorter parts are outweighed by their partial results. Longer ones round too often.

_TILE_KIB = (2, 8, 12, 16, 20, 24, 32, 48, 64)
_SIBLINGS = (1, 2, 3, 4, 6, 8)
_MAX_SIBLING_COLUMNS = 4  # Unlike sibling planes, each needs its own predicates, and a thread has only seven.
_SCALAR_LOADS = 32  # in flight from shared memory, one register each


class Plan(NamedTuple):
    gather: Gather
    tiling: DirectPlan | StagedPlan

    @property
    def needs(self) -> Needs:
        return Needs(sum(self.tiling.stage_bytes(self.gather)) if isinstance(self.tiling, StagedPlan) else 0)


def _enough_threads(card: Card) -> int:
    """With `_LOADS` each, they saturate the memory."""
    return card.multiprocessors * card.resident_threads // 8


def _max_tile_bytes(card: Card) -> int:
    """One block's copies overlap only with other blocks' arithmetic."""
    return card.shared_bytes // 3


def limit(gather: Gather) -> str | None:
    """Why the kernels cannot take a pass, if they cannot."""
    longest = max(*dataclasses.astuple(gather.rows), *dataclasses.astuple(gather.columns), gather.channels)
    if longest > _MAX_AXIS:
        return f"H, W and C may be at most {_MAX_AXIS:,}, not {longest:,}"
    if gather.planes > _MAX_AXIS and not _is_narrow(gather.simplified().channels * gather.itemsize):
        return f"a batch with pixels this wide may be at most {_MAX_AXIS:,}, not {gather.planes:,}"
    return None


def slower(card: Card, gather: Gather) -> str | None:
    """Why XLA is at least as fast at a forward pass and its gradient, whatever the batch, if it is."""
    rows, columns = gather.rows, gather.columns
    pixel_bytes = gather.channels * gather.itemsize
    if rows.source == rows.target and columns.source == columns.target:
        return "the output size is the input's, so there is nothing to compute"
    is_reduction = rows.source % rows.target == 0 and columns.source % columns.target == 0
    unstageable = rows.longest * columns.source * pixel_bytes > _max_tile_bytes(card)
    if is_reduction and _is_narrow(pixel_bytes) and (unstageable or 1 in (rows.source, columns.source)):
        return "long, disjoint windows over narrow pixels are a plain reduction, which it reads in wider vectors"
    return card.too_close("a plain float32 reduction") if is_reduction and gather.itemsize == 4 else None


def _is_narrow(pixel_bytes: int) -> bool:
    """Whether accesses along the channels would be too small, or too scattered, to use the memory well."""
    return pixel_bytes % (VECTOR_BYTES if pixel_bytes < LINE_BYTES else 4) != 0


def _thread_plan(
    gather: Gather, strip: int, loads: int, vector: int = 1, row_parts: int = 1, column_parts: int = 1
) -> ThreadPlan:
    """For a thread that issues about `loads` loads together."""
    taps = even_share(ceil_div(gather.columns.longest, column_parts), _MAX_TAPS)
    # Within a strip, a window's first row has often been read for the one before.
    rows = ceil_div(gather.rows.longest if strip == 1 else gather.rows.shortest, row_parts)
    return ThreadPlan(strip, even_share(rows, loads // taps), taps, vector, row_parts, column_parts)


def _window_parts(card: Card, gather: Gather, outputs: int) -> tuple[int, int]:
    """Among how many threads to split a window's rows, and its columns, when there are `outputs` vectors to compute."""
    rows, columns = gather.rows.longest, gather.columns.longest
    in_line = ceil_div(LINE_BYTES, gather.channels * gather.itemsize)  # neighbours that make a load coalesce
    wanted = max(2 * _enough_threads(card) // outputs, in_line)
    parts = max(min(wanted, rows * columns // _PART_TAPS.start), ceil_div(rows * columns, _PART_TAPS.stop))
    column_parts = even_share(columns, min(parts, max(in_line, ceil_div(parts, rows))))
    return even_share(rows, ceil_div(parts, column_parts)), column_parts


def direct_plan(card: Card, gather: Gather) -> DirectPlan:
    vector = math.gcd(gather.channels, VECTOR_BYTES // gather.itemsize)
    vectors = gather.channels // vector
    outputs = gather.planes * gather.target_plane // vector
    row_parts, column_parts = _window_parts(card, gather, outputs)
    longest_strip = _SHRINKING_STRIP if gather.rows.source > gather.rows.target else _GROWING_STRIP
    strip = even_share(gather.rows.target, min(longest_strip, outputs // _enough_threads(card)))
    parts = row_parts * column_parts
    loads = _LOADS * VECTOR_BYTES // max(8, vector * gather.itemsize)
    if outputs * parts < _enough_threads(card):
        loads = _LONELY_LOADS
    thread = _thread_plan(gather, strip if parts == 1 else 1, loads, vector, row_parts, column_parts)
    return DirectPlan(thread, threads=128, lanes=vectors if vectors % _LANES else _LANES)


def _padding(plane: int, pitch: int, itemsize: int) -> int:
    """The gap between planes in shared memory, without which power-of-two planes would all start in the same bank."""
    plane_bytes = plane * itemsize
    if plane_bytes % (2 * VECTOR_BYTES):
        return 0
    # Ideally, the next plane's row starts in the bank where this plane's row ends.
    gap = (round_up(pitch * itemsize, VECTOR_BYTES) - plane_bytes) % LINE_BYTES
    return (gap if 2 * gap <= plane_bytes else VECTOR_BYTES) // itemsize


def _tiles(gather: Gather, siblings: int, threads: int) -> Iterator[tuple[int, int]]:
    """Tiles of many sizes, as `(planes, band)`."""
    plane_bytes = (gather.source_plane + gather.target_plane) * gather.itemsize
    rows = gather.rows.target
    for budget in (1024 * kib for kib in _TILE_KIB):
        yield 1, even_share(rows, budget * rows // plane_bytes)
        if groups := min(budget // plane_bytes, gather.planes) // siblings:
            yield groups * siblings, rows
            if fitting := groups * gather.target_pitch // threads * threads // gather.target_pitch:
                yield fitting * siblings, rows  # fewer planes, whose columns fill whole rounds of the threads


def staged_candidates(card: Card, gather: Gather) -> Iterator[StagedPlan]:
    source_padding = _padding(gather.source_plane, gather.source_pitch, gather.itemsize)
    target_padding = _padding(gather.target_plane, gather.target_pitch, gather.itemsize)
    splits = [parts for parts in (1, 2, 4, 8, 16, 32) if 2 * parts <= gather.columns.longest + 1]
    for siblings, threads, parts in itertools.product(_SIBLINGS, (128, 256), splits):
        for_strip = functools.partial(_thread_plan, gather, loads=_SCALAR_LOADS // siblings, column_parts=parts)
        for planes, band in dict.fromkeys(_tiles(gather, siblings, threads)):
            paddings = (source_padding, target_padding) if planes > 1 else (0, 0)
            plan = StagedPlan(for_strip(band), threads, siblings, planes, band, *paddings)
            if sum(plan.stage_bytes(gather)) > _max_tile_bytes(card):
                continue
            if planes == 1 and siblings > _MAX_SIBLING_COLUMNS:
                continue
            filling = ceil_div(band, max(1, threads // plan.items(gather)))  # gives each thread one item
            for strip in sorted({1, filling, band}):
                # Lanes that share a window shuffle after each row, so their strips must be equally long.
                if parts == 1 or band % strip == gather.rows.target % strip == 0:
                    yield dataclasses.replace(plan, thread=for_strip(strip))


@functools.lru_cache(maxsize=256)
def plan_for(card: Card, gather: Gather) -> Plan:
    candidates = staged_candidates(card, gather) if _is_narrow(gather.channels * gather.itemsize) else ()
    staged = min(candidates, key=functools.partial(staged_cycles, card, gather), default=None)
    return Plan(gather, staged or direct_plan(card, gather))

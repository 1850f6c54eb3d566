"""Chooses a kernel for a pass, and how it shares out the work."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES, WARP, WARPGROUP, Card, Needs
from pallas_ops._core.integers import ceil_div, even_share, round_up
from pallas_ops._pool.cost import staged_cycles, unrolled_steps
from pallas_ops._pool.tiling import DirectPlan, Looped, StagedPlan, ThreadPlan, Unrolled
from pallas_ops._pool.windows import UNIT, Adaptive, Axis, ByAxis, Gather, Reduction, is_identity

_MOST_POSITIONS = 2_000_000_000  # along an axis. They are int32, with room for a loop to step past the end.
_MOST_CODE_BITS = 16  # A code travels in the half of a word beside its 16-bit value.
_MOST_TAPS = 16  # loads that a loop unrolls across a row, which bounds the size of the code
_MOST_STEPS = 400  # loads, joins and stores of an unrolled thread, which bounds it too
_MOST_SCALAR_STEPS = 600  # A step on one element is fewer instructions.

_FUSED_TAPS = 64  # With windows up to this size, XLA's loop keeps near the speed of memory.
_FUSED_READS = 4  # of each input cost XLA about what writing it out for a kernel does
_LAUNCH_READS = 2**22  # take XLA about 3 µs

_LOADS = 8  # vectors in flight in a thread; more cost occupancy
_LONELY_LOADS = 32  # when there are too few threads for occupancy to matter
_HELD_ELEMENTS = 40  # of the rows that windows share; a maximum takes up to three registers for each
_SHRINKING_STRIP = 3  # rereads few shared rows; longer strips only made the last wave more ragged
_GROWING_STRIP = 8  # stores over which a thread's index arithmetic is spread
_LANES = 16  # two cache lines of a pixel, so that a block spans several columns and L1 serves what they share
_PART_TAPS = range(32, 4096)  # Shorter parts are outweighed by their partial results. Longer ones round too often.

# What the staged kernel's search tries
_TILE_KIB = (2, 8, 12, 16, 20, 24, 32, 48, 64)
_SIBLINGS = (1, 2, 3, 4, 6, 8)
_ROW_SLACKS = (0, 1, 2)
_MOST_SIBLING_COLUMNS = 4  # Unlike sibling planes, each needs its own predicates, and a thread has only seven.
_SCALAR_LOADS = 32  # in flight from shared memory, one register each
_PERIODS = (1, 2, 3, 4, 5, 7, 8)  # that an unrolled thread may take along an axis


class Plan(NamedTuple):
    gather: Gather
    tiling: DirectPlan | StagedPlan
    compares_bfloat16: bool  # Cards before Hopper have no instruction for that.

    @property
    def needs(self) -> Needs:
        return Needs(sum(self.tiling.stage_bytes(self.gather)) if isinstance(self.tiling, StagedPlan) else 0)


def _enough_threads(card: Card) -> int:
    """With `_LOADS` each, they saturate the memory."""
    return card.multiprocessors * card.resident_threads // 8


def _most_tile_bytes(card: Card) -> int:
    """One block's copies overlap only with other blocks' arithmetic."""
    return card.shared_bytes // 3


def _extent(axis: Axis) -> int:
    """The largest number that finding an axis's windows involves."""
    if isinstance(axis, Adaptive):
        return max(axis.source, axis.target)
    return max(axis.source, axis.target * axis.advance) + abs(axis.offset) + axis.size + axis.advance


def limit(gather: Gather) -> str | None:
    """Why the kernels cannot take a forward pass and its gradient, if they cannot."""
    longest = max(*map(_extent, gather.axes), gather.channels)
    if longest > _MOST_POSITIONS:
        return f"an axis may have at most {_MOST_POSITIONS:,} positions, not {longest:,}"
    if gather.planes > _MOST_POSITIONS and not _is_narrow(gather):
        return f"a batch with pixels this wide may be at most {_MOST_POSITIONS:,}, not {gather.planes:,}"
    if gather.compares and sum(gather.code_bits) > _MOST_CODE_BITS:
        return (
            f"a maximum's window may have at most {2**_MOST_CODE_BITS:,} elements, with each side rounded up to a "
            f"power of two, not {2 ** sum(gather.code_bits):,}"
        )
    return None


def slower(card: Card, gather: Gather) -> str | None:
    """Why XLA is at least as fast at a forward pass and its gradient, whatever the batch, if it is."""
    if all(map(is_identity, gather.axes)):
        return "the output size is the input's, so there is nothing to compute"
    if gather.compares or any(axis.period > 1 for axis in gather.axes):
        return None
    if not _is_adaptive(gather):
        return "it fuses both passes of one window over everything" if _is_plain_sum(gather) else None
    rows, lines, columns = gather.axes
    unstageable = rows.longest * lines.longest * columns.source * gather.pixel_bytes > _most_tile_bytes(card)
    if _is_narrow(gather) and (unstageable or columns == UNIT):
        return "long, disjoint windows over narrow pixels are a plain reduction, which it reads in wider vectors"
    return card.too_close("a plain float32 reduction") if gather.itemsize == 4 else None


def better_fused(gather: Gather) -> str | None:
    """Why XLA is faster at a forward pass that saves nothing, if it is.

    It reads each window's taps anew, but it can compute them as it goes, where a kernel needs its input in memory.
    """
    taps = math.prod(axis.longest for axis in gather.axes)
    if _is_adaptive(gather) or taps > _FUSED_TAPS:
        return None
    reads = taps * gather.target_plane
    if reads < _FUSED_READS * gather.source_plane:
        return "it fuses small windows that overlap little with the work before them"
    if gather.planes * reads < _LAUNCH_READS:
        return "it pools so small an array in the time that a launch takes"
    return None


def _is_plain_sum(gather: Gather) -> bool:
    """Whether one fixed window holds everything, in a form that XLA is fast at. A stride hides that from it."""
    is_global = all(axis.target == 1 and axis.start(0) == 0 and axis.stop(0) == axis.source for axis in gather.axes)
    return is_global and (all(axis.advance == 1 for axis in gather.axes) or better_fused(gather) is not None)


def _is_adaptive(gather: Gather) -> bool:
    return all(isinstance(axis, Adaptive) for axis in gather.axes)


def _is_narrow(gather: Gather) -> bool:
    """Whether accesses along the channels would be too small, or too scattered, to use the memory well."""
    return gather.pixel_bytes % (VECTOR_BYTES if gather.pixel_bytes < LINE_BYTES else 4) != 0


def _unrolled(gather: Gather, periods: ByAxis[int], vector: int = 1, most_steps: int = _MOST_STEPS) -> Unrolled | None:
    """A thread that takes up to this many periods along each axis, unless its code would be too long."""

    def whole_periods(axis: Axis, most: int) -> int:
        return axis.period * even_share(ceil_div(axis.target, axis.period), most)

    targets = ByAxis(*map(whole_periods, gather.axes, periods))
    if max(math.prod(targets), math.prod(axis.longest for axis in gather.axes)) > most_steps:
        return None
    own = Unrolled(targets, vector)
    return own if sum(unrolled_steps(gather, own)) <= most_steps else None


def _unrolls(gather: Gather) -> bool:
    """Adaptive means reach the speed of a copy in loops, which compile sooner."""
    is_adaptive_mean = gather.reduction is Reduction.MEAN and _is_adaptive(gather)
    return not is_adaptive_mean and _unrolled(gather, ByAxis(1, 1, 1)) is not None


def _looped(
    gather: Gather, strip: int, loads: int, vector: int = 1, row_parts: int = 1, column_parts: int = 1
) -> Looped:
    """A thread that issues about `loads` loads together."""
    axes = gather.axes
    columns = even_share(ceil_div(axes.columns.longest, column_parts), _MOST_TAPS)
    lines = even_share(axes.lines.longest, _MOST_TAPS // columns)
    # Within a strip, a window's first row has often been read for the one before.
    rows = ceil_div(axes.rows.longest if strip == 1 else max(1, axes.rows.shortest), row_parts)
    rows = even_share(rows, loads // (lines * columns))
    return Looped(strip, ByAxis(rows, lines, columns), vector, row_parts, column_parts)


def _window_parts(card: Card, gather: Gather, outputs: int) -> tuple[int, int]:
    """Among how many threads to split a window's rows, and its columns, when there are `outputs` vectors to compute."""
    rows, lines, columns = (axis.longest for axis in gather.axes)
    taps = rows * lines * columns
    in_line = ceil_div(LINE_BYTES, gather.pixel_bytes)  # neighbours that make a load coalesce
    wanted = max(2 * _enough_threads(card) // outputs, in_line)
    parts = max(min(wanted, taps // _PART_TAPS.start), ceil_div(taps, _PART_TAPS.stop))
    # The first of equal maxima must win, so each of their parts is one run of the window.
    column_parts = 1 if gather.compares else even_share(columns, min(parts, max(in_line, ceil_div(parts, rows))))
    return even_share(rows, ceil_div(parts, column_parts)), column_parts


def _direct_looped(card: Card, gather: Gather, vector: int) -> Looped:
    rows = gather.axes.rows
    outputs = gather.planes * gather.target_plane // vector
    row_parts, column_parts = _window_parts(card, gather, outputs)
    longest_strip = _SHRINKING_STRIP if rows.source > rows.target else _GROWING_STRIP
    strip = even_share(rows.target, min(longest_strip, outputs // _enough_threads(card)))
    parts = row_parts * column_parts
    loads = _LOADS * VECTOR_BYTES // max(8, vector * gather.itemsize)
    if outputs * parts < _enough_threads(card):
        loads = _LONELY_LOADS
    return _looped(gather, strip if parts == 1 else 1, loads, vector, row_parts, column_parts)


def _overlapping_vector(gather: Gather, widest: int) -> int:
    """Where windows share rows, a thread holds a partial for each row of one, and must not run out of registers."""
    if gather.routes and math.prod(axis.longest for axis in gather.axes) > _MOST_TAPS:
        widest = min(widest, 4)  # It holds unpacked cotangents and their codes too.
    vector = widest
    while vector * gather.axes.rows.longest > _HELD_ELEMENTS and vector * gather.itemsize > 4:
        vector //= 2
    return vector


def _direct_unrolled(card: Card, gather: Gather, vector: int) -> Unrolled:
    rows = gather.axes.rows
    least = _unrolled(gather, ByAxis(1, 1, 1), vector)
    assert least is not None
    steps = unrolled_steps(gather, least)
    if rows.period > 1:  # It stores several rows already, and more only made the last wave ragged.
        return least
    if rows.longest > rows.advance:
        periods = 2 * rows.longest // rows.advance  # Under a third of a thread's rows are then also read by the next.
        vector = _overlapping_vector(gather, vector)
    else:
        periods = _LOADS // max(steps.loads, steps.stores)
    threads = gather.planes * gather.target_plane // (vector * steps.stores)
    periods = min(periods, threads // _enough_threads(card))
    longer = (_unrolled(gather, ByAxis(count, 1, 1), vector) for count in range(periods, 1, -1))
    return next(filter(None, longer), Unrolled(least.targets, vector))


def _direct_plan(card: Card, gather: Gather) -> DirectPlan:
    widest = math.gcd(gather.channels, VECTOR_BYTES // gather.itemsize)
    thread = (_direct_unrolled if _unrolls(gather) else _direct_looped)(card, gather, widest)
    vectors = gather.channels // thread.vector
    return DirectPlan(thread, threads=WARPGROUP, lanes=vectors if vectors % _LANES else _LANES)


def _padding(plane: int, pitch: int, itemsize: int) -> int:
    """The gap between planes in shared memory, without which power-of-two planes would all start in the same bank."""
    plane_bytes = plane * itemsize
    if plane_bytes % (2 * VECTOR_BYTES):
        return 0
    # Ideally, the next plane's row starts in the bank where this plane's row ends.
    gap = (round_up(pitch * itemsize, VECTOR_BYTES) - plane_bytes) % LINE_BYTES
    return (gap if 2 * gap <= plane_bytes else VECTOR_BYTES) // itemsize


class _TileShape(NamedTuple):
    """As in a `StagedPlan`."""

    planes: int
    band: int
    lines: int


def _tile_shapes(gather: Gather, plan: StagedPlan) -> Iterator[_TileShape]:
    """Tiles of many sizes for the threads of `plan`."""
    source_bytes = gather.source_plane * sum(gather.source_itemsizes)
    plane_bytes = source_bytes + gather.target_plane * sum(gather.target_itemsizes)
    rows, lines, _ = (axis.target for axis in gather.axes)
    unit = plan.thread.targets
    places = plan.places(gather) * (plan.strips if isinstance(plan.thread, Unrolled) else 1)

    def share(total: int, most: int, multiple: int) -> int:
        return min(total, multiple * even_share(ceil_div(total, multiple), most // multiple))

    for budget in (1024 * kib for kib in _TILE_KIB):
        yield _TileShape(1, share(rows, budget * rows // plane_bytes, unit.rows), lines)
        if groups := min(budget // plane_bytes, gather.planes) // plan.siblings:
            yield _TileShape(groups * plan.siblings, rows, lines)
            whole_rounds = groups * places // plan.threads
            if fitting := whole_rounds * plan.threads // places:  # fewer planes, which leave no round part empty
                yield _TileShape(fitting * plan.siblings, rows, lines)
        elif lines > 1:
            for band in (share(rows, count * unit.rows, unit.rows) for count in (1, 2, 4, 8, 16)):
                yield _TileShape(1, band, share(lines, budget * rows * lines // (plane_bytes * band), unit.lines))


def _tiled(card: Card, gather: Gather, own: ThreadPlan, *, threads: int, siblings: int) -> Iterator[StagedPlan]:
    """A plan for such a block with each tile that fits."""
    plan = StagedPlan(own, threads, siblings, planes=1, band=gather.axes.rows.target, lines=gather.axes.lines.target)
    source_padding = _padding(gather.source_plane, gather.source_pitches.rows, gather.itemsize)
    target_padding = _padding(gather.target_plane, gather.target_pitches.rows, gather.itemsize)
    for shape in dict.fromkeys(_tile_shapes(gather, plan)):
        tiled = dataclasses.replace(plan, **shape._asdict())
        if tiled.whole_planes:
            tiled = dataclasses.replace(tiled, source_padding=source_padding, target_padding=target_padding)
        elif plan.siblings > _MOST_SIBLING_COLUMNS:
            continue
        if sum(tiled.stage_bytes(gather)) <= _most_tile_bytes(card):
            yield tiled


def _staged_looped(card: Card, gather: Gather) -> Iterator[StagedPlan]:
    rows, _, columns = gather.axes
    splits_rows = gather.compares or columns == UNIT
    longest = rows.longest if splits_rows else columns.longest
    splits = [parts for parts in (1, 2, 4, 8, 16, WARP) if 2 * parts <= longest + 1]
    for siblings, threads, parts in itertools.product(_SIBLINGS, (WARPGROUP, 2 * WARPGROUP), splits):
        row_parts, column_parts = (parts, 1) if splits_rows else (1, parts)
        loads = _SCALAR_LOADS // siblings
        for_strip = functools.partial(_looped, gather, loads=loads, row_parts=row_parts, column_parts=column_parts)
        for plan in _tiled(card, gather, for_strip(1), threads=threads, siblings=siblings):
            if row_parts > 1:
                for slack in _ROW_SLACKS:
                    yield dataclasses.replace(plan, thread=dataclasses.replace(for_strip(1), row_slack=slack))
                continue
            filling = ceil_div(plan.band, max(1, threads * plan.strips // plan.items(gather)))  # one item a thread
            for strip in sorted({1, filling, plan.band}):
                # Lanes that share a window shuffle after each row, so their strips must be equally long.
                if parts == 1 or plan.band % strip == rows.target % strip == 0:
                    yield dataclasses.replace(plan, thread=for_strip(strip))


def _staged_unrolled(card: Card, gather: Gather) -> Iterator[StagedPlan]:
    periods = (ByAxis(rows, 1, columns) for rows in _PERIODS for columns in _PERIODS)
    shapes = dict.fromkeys(_unrolled(gather, own, most_steps=_MOST_SCALAR_STEPS) for own in periods)
    # These threads need many registers, so larger blocks would leave too few blocks to overlap.
    for own in filter(None, shapes):
        yield from _tiled(card, gather, own, threads=WARPGROUP, siblings=1)


def _staged_candidates(card: Card, gather: Gather) -> Iterator[StagedPlan]:
    return (_staged_unrolled if _unrolls(gather) else _staged_looped)(card, gather)


@functools.lru_cache(maxsize=256)
def plan_for(card: Card, gather: Gather) -> Plan:
    candidates = _staged_candidates(card, gather) if _is_narrow(gather) else ()
    staged = min(candidates, key=functools.partial(staged_cycles, card, gather), default=None)
    return Plan(gather, staged or _direct_plan(card, gather), compares_bfloat16=card.capability >= (9, 0))

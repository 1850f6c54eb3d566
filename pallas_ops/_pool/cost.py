"""Estimates of what a plan costs, by which the staged kernel's plans are ranked.

That kernel's scalar accesses keep it near three limits at once: instruction issue, the banks of shared memory, and
the latency of its copies. Which plan balances them depends on how a row's length divides into warps, so they are
estimated. Instruction counts are from the disassembly, and only the order of the estimates matters.
"""

import functools
import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pallas_ops._core.card import SCHEDULERS, VECTOR_BYTES, WARP, Card
from pallas_ops._core.integers import ceil_div, round_up
from pallas_ops._pool.tiling import Looped, StagedPlan, ThreadPlan, Unrolled, thread_counts
from pallas_ops._pool.windows import UNIT, Axis, Gather, shared_cut

_DEPENDENT_CYCLES = 4  # between two instructions of one warp
_COPY_CYCLES = 2500  # of a block's life are its launch and the round trips of its copies
_BYTES_PER_CYCLE = 40  # Far above the real rate, since copies overlap the rest. It only penalises reading rows twice.
_LEAST_REGISTERS = 32


class Steps(NamedTuple):
    """What a thread does, counted in vectors."""

    loads: int
    joins: int
    stores: int


def _joins_along(axis: Axis, windows: Iterable[tuple[int, int]]) -> int:
    """One for each distinct run of several positions."""
    runs = set()
    pending = list(windows)
    while pending:
        start, stop = pending.pop()
        if stop - start > 1 and (start, stop) not in runs:
            runs.add((start, stop))
            middle = shared_cut(axis, start, stop)
            pending += [(start, middle), (middle, stop)]
    return len(runs)


@functools.lru_cache(maxsize=256)
def unrolled_steps(gather: Gather, own: Unrolled) -> Steps:
    loads = 1
    joins = 0
    stores = 1
    offers = 1
    for number, axis in reversed(list(enumerate(gather.axes))):
        sources = len(own.sources(axis, number))
        windows = own.windows(axis, number).values()
        joins = sources * joins + stores * _joins_along(axis, windows)
        loads *= sources
        stores *= own.targets[number]
        offers *= sum(stop - start for start, stop in windows)
    # The gradient of a maximum cannot be summed one axis at a time, so each target looks at each of its sources.
    return Steps(loads, offers if gather.routes else joins, stores)


def _join_instructions(gather: Gather) -> int:
    if gather.compares:
        return 6  # Four, of which most issue at half the rate.
    return 3 if gather.routes else 1


def _bank_passes(gather: Gather, plan: StagedPlan) -> tuple[float, float]:
    """How many times the banks must serve a warp's load, and its store, on average over the first few warps."""
    own = plan.thread
    items = np.arange(min(round_up(plan.items(gather), WARP), 4 * WARP)) % plan.items(gather)
    radices = (plan.groups, plan.strips, plan.lanes(gather), plan.parts)
    group, strip, place, part = np.unravel_index(items.reshape(-1, WARP), radices)
    pixel, channel = np.divmod(place, gather.channels)
    threads = (strip, *np.divmod(pixel, thread_counts(gather, own).columns))
    source = plan.source_stage(gather)
    target = plan.target_stage(gather)
    loads = group * source.plane_pitch + channel
    stores = group * target.plane_pitch + channel
    for number, axis in enumerate(gather.axes):
        first = threads[number] * own.targets[number]
        loads += axis.start(first) * source.pitches[number]
        stores += first * target.pitches[number]
    if isinstance(own, Looped):
        loads += part * (own.row_share(gather) * source.pitches.rows if own.row_parts > 1 else gather.channels)

    def passes(elements: np.ndarray) -> float:
        warps = (elements * gather.itemsize // 4).tolist()
        return statistics.fmean(np.bincount([word % WARP for word in set(words)]).max() for words in warps)

    return passes(loads), passes(stores)


class _Item(NamedTuple):
    """What a thread does for one set of siblings."""

    instructions: float
    loads: int
    stores: int


def _looped_item(gather: Gather, plan: StagedPlan, own: Looped) -> _Item:
    axes = gather.axes
    siblings = plan.siblings
    shuffles = math.log2(plan.parts)
    taps = round_up(ceil_div(axes.columns.longest, own.column_parts), own.unrolled.columns)
    taps *= round_up(axes.lines.longest, own.unrolled.lines)
    rows = own.row_share(gather) if own.row_parts > 1 else axes.rows.span(own.strip)
    if not own.keeps_rows(gather) and own.strip > 1:
        rows = own.strip * axes.rows.longest
    if own.unrolled.rows > 1:  # A round costs as much when some of its rows are skipped.
        rows = max(rows, own.strip * own.unrolled.rows)
        if gather.compares:  # Joins are most of its work, and they are never skipped.
            rows = own.strip * round_up(ceil_div(rows, own.strip), own.unrolled.rows)

    # Sibling planes share a column's bounds, weights and predicates.
    windows = 1 if plan.whole_planes else siblings
    tap_weights = 10 * taps if gather.backward else 0
    row_weight = 8 if gather.backward else 0
    setup = 25 + windows * ((25 if axes.lines == UNIT else 50) + tap_weights)
    per_tap = (2 if gather.itemsize == 2 else 1) * len(gather.source_itemsizes) + _join_instructions(gather)
    per_source_row = 5 / own.unrolled.rows + row_weight + siblings * (1 + taps * per_tap)
    per_target_row = 12 + siblings * (4 + 3 * shuffles * _join_instructions(gather))
    instructions = setup + rows * per_source_row + own.strip * per_target_row
    return _Item(instructions, siblings * rows * taps, siblings * own.strip)


def _unrolled_item(gather: Gather, own: Unrolled) -> _Item:
    steps = unrolled_steps(gather, own)
    per_load = 2 + 2 * len(gather.source_itemsizes)
    setup = 40 + 3 * sum(own.targets)
    instructions = setup + per_load * steps.loads + _join_instructions(gather) * steps.joins + 3 * steps.stores
    return _Item(instructions, steps.loads, steps.stores)


def _registers(gather: Gather, own: ThreadPlan) -> int:
    """The compiler issues an unrolled thread's loads early. A maximum also keeps a code for many of them."""
    if isinstance(own, Looped):
        return _LEAST_REGISTERS
    loads = unrolled_steps(gather, own).loads
    return _LEAST_REGISTERS + (loads if gather.compares else loads // 3)


def staged_cycles(card: Card, gather: Gather, plan: StagedPlan) -> float:
    """A rough time for the whole pass."""
    own = plan.thread
    item = _looped_item(gather, plan, own) if isinstance(own, Looped) else _unrolled_item(gather, own)
    items = plan.items(gather)
    warp_items = ceil_div(items, WARP)
    shared = sum(plan.stage_bytes(gather))

    issued = warp_items * item.instructions + 60 * plan.threads // WARP + 8 * shared / (WARP * VECTOR_BYTES)
    load_passes, store_passes = _bank_passes(gather, plan)
    load_passes *= len(gather.source_itemsizes)
    store_passes *= len(gather.target_itemsizes)
    passes = warp_items * (item.loads * load_passes + item.stores * (store_passes + math.log2(plan.parts)))
    lifetime = _COPY_CYCLES + _DEPENDENT_CYCLES * ceil_div(items, plan.threads) * item.instructions

    blocks = ceil_div(plan.blocks(gather), card.multiprocessors)
    resident = min(blocks, card.resident_blocks(plan.threads, _registers(gather, own), shared))
    # A pass takes a cycle, but `issued` has already paid for part of it.
    return blocks * (issued / SCHEDULERS + passes / 2 + lifetime / resident + shared / _BYTES_PER_CYCLE)

"""Ranks the staged kernel's plans.

That kernel's scalar accesses keep it near three limits at once: instruction issue, the banks of shared memory, and
the latency of its copies. Which plan balances them depends on how a row's length divides into warps, so they are
estimated. Instruction counts are from the disassembly, and only the order of the estimates matters.
"""

import math
import statistics

import numpy as np

from pallas_ops._core.card import VECTOR_BYTES, WARP, Card
from pallas_ops._core.integers import ceil_div, round_up
from pallas_ops._pool.tiling import StagedPlan
from pallas_ops._pool.windows import Gather

_SCHEDULERS = 4  # each issues one warp's instruction in a cycle
_DEPENDENT_CYCLES = 4  # between two instructions of one warp
_COPY_CYCLES = 2500  # of a block's life are its launch and the round trips of its copies
_BYTES_PER_CYCLE = 40  # Far above the real rate, since copies overlap the rest. It only penalises reading rows twice.


def _bank_passes(gather: Gather, plan: StagedPlan) -> tuple[float, float]:
    """How many times the banks must serve a warp's load, and its store, on average over the first few warps."""
    own = plan.thread
    rows, columns = gather.rows, gather.columns
    items = np.arange(min(round_up(plan.items(gather), WARP), 4 * WARP)) % plan.items(gather)
    radices = (plan.groups, ceil_div(plan.band, own.strip), plan.lanes(gather), own.column_parts)
    group, strip, place, part = np.unravel_index(items.reshape(-1, WARP), radices)
    row = strip * own.strip
    column, channel = np.divmod(place, gather.channels)
    pixel = row * rows.source // rows.target * columns.source + column * columns.source // columns.target + part
    loads = group * (gather.source_plane + plan.source_padding) + pixel * gather.channels + channel
    stores = group * (gather.target_plane + plan.target_padding) + row * gather.target_pitch + place

    def passes(elements: np.ndarray) -> float:
        warps = (elements * gather.itemsize // 4).tolist()
        return statistics.fmean(np.bincount([word % WARP for word in set(words)]).max() for words in warps)

    return passes(loads), passes(stores)


def _item_instructions(gather: Gather, plan: StagedPlan, rows: int, taps: int, shuffles: float) -> float:
    own = plan.thread
    siblings = plan.siblings
    windows = 1 if plan.whole_planes else siblings  # Sibling planes share a column's bounds, weights and predicates.
    tap_weights = 10 * taps if gather.backward else 0
    row_weight = 8 if gather.backward else 0
    setup = 25 + windows * (25 + tap_weights)
    per_tap = 3 if gather.itemsize == 2 else 2
    per_source_row = 5 / own.unrolled_rows + row_weight + siblings * (1 + taps * per_tap)
    per_target_row = 12 + siblings * (4 + 3 * shuffles)
    return setup + rows * per_source_row + own.strip * per_target_row


def staged_cycles(card: Card, gather: Gather, plan: StagedPlan) -> float:
    """A rough time for the whole pass."""
    own = plan.thread
    items = plan.items(gather)
    shared = sum(plan.stage_bytes(gather))
    taps = round_up(ceil_div(gather.columns.longest, own.column_parts), own.unrolled_taps)
    rows = gather.rows.span(own.strip)
    if own.unrolled_rows > 1:  # A round costs as much when some of its rows are skipped.
        rows = max(rows, own.strip * own.unrolled_rows)
    shuffles = math.log2(own.column_parts)
    warp_items = ceil_div(items, WARP)

    item = _item_instructions(gather, plan, rows, taps, shuffles)
    issued = warp_items * item + 60 * plan.threads // WARP + 8 * shared / (WARP * VECTOR_BYTES)
    load_passes, store_passes = _bank_passes(gather, plan)
    passes = warp_items * plan.siblings * (rows * taps * load_passes + own.strip * (store_passes + shuffles))
    lifetime = _COPY_CYCLES + _DEPENDENT_CYCLES * ceil_div(items, plan.threads) * item

    blocks = ceil_div(plan.blocks(gather), card.multiprocessors)
    resident = min(blocks, card.resident_blocks(plan.threads, shared_bytes=shared))
    # A pass takes a cycle, but `issued` has already paid for part of it.
    return blocks * (issued / _SCHEDULERS + passes / 2 + lifetime / resident + shared / _BYTES_PER_CYCLE)

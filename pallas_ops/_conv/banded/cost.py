"""Estimates the banded kernel's cycles. On an H100, to which the weights were fitted, it is within about 15%."""

import math
from typing import NamedTuple

from pallas_ops._conv.banded.layout import Planes
from pallas_ops._conv.banded.plan import BATCH_WORDS, BandedPlan, Work
from pallas_ops._conv.cost import partials, smooth_max, waves
from pallas_ops._core.card import LINE_BYTES, RESERVED_BYTES, VECTOR_BYTES, Card
from pallas_ops._core.integers import ceil_div

_SECTOR_BYTES = 32
_BYTES_PER_CYCLE = 1630
_PIECE_WASTE = 10  # bytes lost for each contiguous piece of a tile
_SPLIT_SECTORS = 1.1  # the time of a block that shares each sector with another
_SECTOR_WASTE = 1.8  # for stores of less than a sector, times the share of it that they leave out
# Loads in flight hold lines of the L1 cache, which has what shared memory leaves of their common space.
_LEAST_CACHE_BYTES, _CACHE_STEP_BYTES = 28 * 1024, 32 * 1024

# Cycles of a multiprocessor
_PRODUCT_CYCLES = {(8, 0): 2.0, (9, 0): 1.07, (10, 0): 1.07}
_SLOW_PRODUCT_CYCLES = 6.0  # on the other cards, from their data sheets
_LINE_CYCLES = 1.3
_BANK_CYCLES = 1.1
_INSTRUCTION_CYCLES = 0.57
_ENTRY_CYCLES = 0.1

# Cycles that a warp waits
_BLOCK_WAIT = 480
_TILE_WAIT = 81
_LOAD_WAIT = 90
_CACHE_WAIT = 670  # each time that a tile's loads fill the L1 cache
_BYTE_WAIT = 0.054  # for each byte of a tile that nothing hides
_RUN_WAIT = 48
_INSTRUCTION_WAIT = 2.4
_ENTRY_WAIT = 180
_DIAGONAL_WAIT = 500

# Instructions of a warp, beside its accesses and products
_MOVE_INSTRUCTIONS = 5.4
_ROW_INSTRUCTIONS = 0.53
_RUN_INSTRUCTIONS = 9.6


class _Load(NamedTuple):
    """What one phase of a tile asks of a multiprocessor."""

    memory: float  # cycles of shared memory and the L1 cache
    instructions: float  # of all the warps
    products: float = 0
    runs: int = 0


def _piece_bytes(planes: Planes) -> int:
    """How much of a tile is contiguous in global memory."""
    view, size, piece = planes.view, planes.size, planes.dtype.itemsize
    shape = view.shape(planes.is_source)
    for axis in planes.order:
        piece *= min(size[axis], shape[axis])
        if size[axis] < shape[axis] or (view.is_swapped and not view.conv.channels_first):
            break
    return piece


def _bytes(planes: Planes) -> int:
    return math.prod(map(min, planes.size, planes.view.shape(planes.is_source))) * planes.dtype.itemsize


def _cache_lines(planes: Planes) -> float:
    return _bytes(planes) / min(LINE_BYTES, _piece_bytes(planes))


def _moving(work: Work, planes: Planes) -> _Load:
    moves = planes.sweep(work.threads).moves * work.warps
    accesses = moves * planes.parcel.channel
    memory = max(accesses, _bytes(planes) / LINE_BYTES) * _BANK_CYCLES + _cache_lines(planes) * _LINE_CYCLES
    return _Load(memory, moves * (_MOVE_INSTRUCTIONS + planes.parcel_words) + accesses)


def _multiplying(work: Work, is_gradient: bool) -> _Load:
    tile, itemsize = work.tile, work.conv.dtype.itemsize
    patches = tile.gradient_patches if is_gradient else tile.target_patches
    pieces = len({patch.piece for patch in patches})
    line_pitch = tile.line.step * itemsize // VECTOR_BYTES if tile.segments > 1 else tile.view.rows.down
    conflicts = math.gcd(line_pitch, LINE_BYTES // VECTOR_BYTES)
    products: float
    loads: float
    banks: float
    if is_gradient:
        runs, rows, products = work.gradient_runs * work.held * work.warps, work.pairs, len(patches)
        loads, banks = pieces * (4 if itemsize == 4 else 1), 4 * pieces * conflicts
    else:
        runs, rows = work.sheaves * work.sheaf, tile.view.row_taps
        products, words = len(patches) / 2, len({patch.offset for patch in patches}) / work.sheaf
        loads, banks = pieces / 2 + 2 * words, 2 * pieces * conflicts + words
    instructions = (
        rows * (products + loads + _ROW_INSTRUCTIONS) + _RUN_INSTRUCTIONS + 6 * tile.octets * (not is_gradient)
    )
    memory = (rows * banks + tile.octets * itemsize) * _BANK_CYCLES
    return _Load(runs * memory, runs * instructions, runs * rows * products, runs if is_gradient else work.sheaves)


def _traffic(planes: Planes, *, is_stored: bool) -> float:
    """What a pass moves of one array, or costs as much as moving."""
    piece, size = _piece_bytes(planes), math.prod(planes.view.shape(planes.is_source)) * planes.dtype.itemsize
    return size * (1 + _PIECE_WASTE / piece + is_stored * _SECTOR_WASTE * max(0, _SECTOR_BYTES / piece - 1))


def cycles(card: Card, plan: BandedPlan) -> float:
    work, tile, conv, blocks = plan.work, plan.work.tile, plan.work.conv, math.prod(plan.block_grid)
    stored = [tile.targets] * work.with_target
    loads = [_moving(work, planes) for planes in (*work.fetched, *stored)]
    loads += [_multiplying(work, flag) for flag in [False] * work.with_target + [True] * work.with_gradient]
    memory, instructions, products, _ = map(sum, zip(*loads, strict=True))
    multiplying = products * _PRODUCT_CYCLES.get(card.capability, _SLOW_PRODUCT_CYCLES)
    busy = math.hypot(memory, multiplying, instructions * _INSTRUCTION_CYCLES)

    alone: float = _TILE_WAIT
    for load in loads:
        turns = ceil_div(load.runs, work.warps)
        share = turns / load.runs if load.runs else 1 / work.warps
        alone += turns * _RUN_WAIT + load.instructions * share * _INSTRUCTION_WAIT
    resident = min(work.resident(card), ceil_div(blocks, card.multiprocessors))
    unused = card.shared_bytes + 2 * RESERVED_BYTES - work.resident(card) * (work.shared_bytes + RESERVED_BYTES)
    cache_lines = (_LEAST_CACHE_BYTES + unused // _CACHE_STEP_BYTES * _CACHE_STEP_BYTES) / LINE_BYTES
    fillings = resident * sum(map(_cache_lines, work.fetched)) / cache_lines
    fetching = _LOAD_WAIT + sum(map(_bytes, work.fetched)) * _BYTE_WAIT
    if work.fetches_ahead:
        stalled = max(0, fillings - 1) * _CACHE_WAIT
    else:
        stalled = max(fetching + (ceil_div(work.tile_words, BATCH_WORDS) - 1) * _LOAD_WAIT, fillings * _CACHE_WAIT)
    tile_time = math.hypot(busy, alone) + stalled

    entries = work.buffers["table"] / 4
    setup = _BLOCK_WAIT + entries / work.threads * _ENTRY_WAIT + fetching * work.fetches_ahead
    setup += 2 * work.held * work.pairs * _DIAGONAL_WAIT * work.with_gradient
    own, whole = plan.turns * busy + entries * _ENTRY_CYCLES, plan.turns * tile_time + setup
    running = waves(card, blocks, resident, own, math.sqrt(max(0, whole**2 - own**2)))
    running *= _SPLIT_SECTORS if _piece_bytes(tile.sources) < _SECTOR_BYTES else 1

    moved = sum(_traffic(planes, is_stored=i >= len(work.fetched)) for i, planes in enumerate((*work.fetched, *stored)))
    summing = partials(card, conv, plan.parts) * work.with_gradient
    return smooth_max(running, conv.copies * moved / (_BYTES_PER_CYCLE * card.size), 4) + summing

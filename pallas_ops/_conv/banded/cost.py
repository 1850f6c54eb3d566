"""Estimates the banded kernel's time."""

import math

from pallas_ops._conv.banded.layout import Planes
from pallas_ops._conv.banded.plan import RUN, BandedPlan, Work
from pallas_ops._conv.cost import PARTIAL_BYTES_PER_CYCLE, smooth_max, waves
from pallas_ops._core.card import LINE_BYTES, Card
from pallas_ops._core.integers import ceil_div

_BYTES_PER_CYCLE = 1650
_SLAB_WASTE = 10  # bytes lost to partly used cache lines, for each contiguous piece of a tile
_PRODUCT_CYCLES = {(8, 0): 2.0, (9, 0): 1.07, (10, 0): 1.07}  # Other cards' tensor cores are slower still.
_SLOW_PRODUCT_CYCLES, _LINE_CYCLES, _INSTRUCTION_CYCLES = 6.0, 1.0, 0.35  # of a multiprocessor
_MOVE_INSTRUCTIONS, _ROW_INSTRUCTIONS, _RUN_INSTRUCTIONS = 10, 5, 50
_TILE_WAIT, _LOAD_WAIT, _RUN_WAIT, _INSTRUCTION_WAIT = 400, 1200, 150, 4  # cycles of one warp
_BLOCK_WAIT, _ENTRY_WAIT, _DIAGONAL_WAIT = 3000, 120, 150


def _piece_bytes(planes: Planes) -> float:
    """How much of a tile is contiguous in global memory."""
    size, shape, piece = planes.size, planes.view.shape(planes.is_source), planes.dtype.itemsize
    for axis in planes.order:
        piece *= min(size[axis], shape[axis])
        if size[axis] < shape[axis] or (planes.view.is_swapped and not planes.view.conv.channels_first):
            break
    return piece


def _moving(work: Work, planes: Planes) -> tuple[float, float]:
    """The cycles of the L1 cache, and the warps' instructions, that move one tile."""
    moves = planes.sweep(work.threads).moves * work.warps
    size = math.prod(planes.size) * planes.dtype.itemsize
    accesses = moves * planes.parcel.channel
    lines = size / min(LINE_BYTES, _piece_bytes(planes))
    cycles = max(accesses, size / LINE_BYTES) + max(lines * _LINE_CYCLES, moves)
    return cycles, moves * (_MOVE_INSTRUCTIONS + 2 * planes.parcel_words) + accesses


def _multiplying(work: Work, is_gradient: bool) -> tuple[int, float, float, float]:
    """The runs of a tile, and for each its cycles of shared memory, its products and its instructions."""
    tile, itemsize = work.tile, work.conv.dtype.itemsize
    patches = tile.gradient_patches if is_gradient else tile.target_patches
    pieces = len({patch.piece for patch in patches})
    line_pitch = tile.line.step * itemsize // 16 if tile.segments > 1 else tile.view.rows.down
    conflicts = math.gcd(line_pitch, 8)
    if is_gradient:
        runs, rows = work.gradient_runs * work.held * work.warps, work.pairs
        products, loads, cycles = len(patches), pieces * (4 if itemsize == 4 else 1), 4 * pieces * conflicts
    else:
        runs, rows = tile.channels * ceil_div(tile.lines, RUN), tile.view.row_taps
        products, words = len({(p.piece // 2, p.octet) for p in patches}), len({p.offset for p in patches})
        loads, cycles = pieces / 2 + 2 * words, 2 * pieces * conflicts + words
    instructions = rows * (products + loads + _ROW_INSTRUCTIONS) + _RUN_INSTRUCTIONS + 6 * tile.octets
    return runs, rows * cycles + tile.octets * itemsize, rows * products, instructions


def cycles(card: Card, plan: BandedPlan) -> float:
    work, tile, conv = plan.work, plan.work.tile, plan.work.conv
    moved = [*work.fetched, *[tile.targets] * work.with_target]
    memory, instructions = map(sum, zip(*(_moving(work, planes) for planes in moved), strict=True))
    products, alone = 0.0, _TILE_WAIT + instructions / work.warps * _INSTRUCTION_WAIT
    for is_gradient in [False] * work.with_target + [True] * work.with_gradient:
        runs, own_memory, own_products, own = _multiplying(work, is_gradient)
        memory, products, instructions = (
            memory + runs * own_memory,
            products + runs * own_products,
            instructions + runs * own,
        )
        alone += ceil_div(runs, work.warps) * (_RUN_WAIT + own * _INSTRUCTION_WAIT)
    alone = max(alone, _LOAD_WAIT) if work.fetches_ahead else alone + _LOAD_WAIT * ceil_div(work.tile_words, 32)
    busy = math.hypot(
        smooth_max(memory, products * _PRODUCT_CYCLES.get(card.capability, _SLOW_PRODUCT_CYCLES), 3),
        instructions * _INSTRUCTION_CYCLES,
    )
    setup = _BLOCK_WAIT + work.buffers["table"] / (4 * work.threads) * _ENTRY_WAIT
    setup += 2 * work.held * work.pairs * _DIAGONAL_WAIT * work.with_gradient

    blocks = math.prod(plan.block_grid)
    running = waves(card, blocks, work.resident(card), plan.turns * busy + setup / 8, plan.turns * alone + setup)
    traffic = sum(
        math.prod(planes.view.shape(planes.is_source))
        * planes.dtype.itemsize
        * (1 + _SLAB_WASTE / _piece_bytes(planes))
        for planes in moved
    )
    partials = plan.parts * conv.weights * 4 * work.with_gradient
    waiting = conv.copies * traffic / (_BYTES_PER_CYCLE * card.size)
    return smooth_max(running, waiting, 3) + conv.copies * partials / (PARTIAL_BYTES_PER_CYCLE * card.size)

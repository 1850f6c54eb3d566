"""Ranks the tensor-core kernels' plans."""

import math

from pallas_ops._conv.cost import partials, smooth_max, waves
from pallas_ops._conv.grouped.buffer import Buffer
from pallas_ops._conv.grouped.plan import GroupedPlan
from pallas_ops._core.card import WARP, Card
from pallas_ops._core.integers import ceil_div

_BYTES_PER_CYCLE = 2100
_SLAB_WASTE = 15  # bytes lost to partly used sectors, for each pixel of a slab
_STAGED_BYTES_PER_CYCLE = 130  # through a multiprocessor's shared memory
_GATHER_SLOWDOWN = 4
_FIRST_TILE_BYTES_PER_CYCLE = 14  # Nothing hides a block's first load.
_MATRIX_CYCLES, _PRODUCT_CYCLES = 4, 1.07  # of a multiprocessor, for one `ldmatrix` and for one product
_TILE_WAIT, _CHUNK_WAIT, _RUN_WAIT, _MATRIX_WAIT, _PRODUCT_WAIT = 600, 22, 156, 5.6, 2.8  # cycles of one warp
_WEIGHT_CYCLES, _SPLIT_SUM_CYCLES = 7, 4  # for each register of fragments
_L2_BYTES_PER_CYCLE = 30  # into a multiprocessor
_LOAD_WAIT = 800  # cycles, for a load that nothing overlaps
_ROW_WASTE = 32  # bytes lost to partly used sectors, for each run of adjacent pixels of a channel that comes first

# With streamed weights
_STREAM_CYCLES = 1.85, 0.85, 2.1  # of a multiprocessor, for one `ldmatrix`, one product and one product's weights
_STREAM_BYTES_PER_CYCLE, _STREAM_WAIT = 50, 10.8  # The second is of a warp, for each product.
_START_CYCLES, _START_WAIT = 230, 620  # before and after each loop over taps, whose first weights nothing hides


def _products(plan: GroupedPlan) -> tuple[float, float]:
    """The cycles for which a tile's products keep a multiprocessor busy, and those for which one warp waits."""
    warps, streamed = math.prod(plan.warp_grid), plan.streamed_runs
    if plan.is_gradient:
        matrices: float = plan.octet_pairs * plan.conv.dtype.itemsize // 2  # in a run
    else:
        matrices = plan.conv.taps * plan.unit_sources / plan.depth
    imbalance = (plan.threads / (WARP * warps)) ** 2  # Warps that only copy leave a tensor core idle.
    if not streamed:
        per_matrix = _MATRIX_CYCLES + _PRODUCT_CYCLES * plan.octets * imbalance
        busy = plan.runs * warps / plan.pixel_splits * matrices * per_matrix
        wait = _RUN_WAIT + matrices * (_MATRIX_WAIT + _PRODUCT_WAIT * plan.octets)
        return busy, ceil_div(plan.runs, plan.pixel_splits) * wait
    turns, (matrix, product, weights) = ceil_div(plan.runs, streamed * plan.pixel_splits), _STREAM_CYCLES
    from_l2 = plan.depth * plan.unit_targets * plan.conv.dtype.itemsize / _STREAM_BYTES_PER_CYCLE
    issuing = warps * (streamed * (matrix + product * plan.octets * imbalance) + weights * plan.octets)
    busy = matrices * max(issuing, from_l2) + plan.conv.kinds * warps * _START_CYCLES
    return turns * busy, turns * (matrices * streamed * plan.octets * _STREAM_WAIT + plan.conv.kinds * _START_WAIT)


def _copy_wait(plan: GroupedPlan, buffer: Buffer, is_load: bool) -> float:
    turns = buffer.pixels * buffer.channels / (buffer.bundle * plan.threads)
    if buffer.is_gathered:
        return math.ceil(turns) * (_LOAD_WAIT * is_load + _CHUNK_WAIT * buffer.bundle / 2)
    return turns * _CHUNK_WAIT + (is_load and plan.stages == 1) * (_LOAD_WAIT + _bytes(buffer) / _L2_BYTES_PER_CYCLE)


def _bytes(buffer: Buffer) -> int:
    return buffer.pixels * buffer.channels * buffer.itemsize


def _waste(plan: GroupedPlan) -> float:
    conv, (_, rows, columns) = plan.conv, plan.tilings
    if not conv.channels_first:
        return 1 + _SLAB_WASTE / (min(plan.source_buffer.channels, plan.target_buffer.channels) * conv.dtype.itemsize)
    return 1 + _ROW_WASTE / (columns.targets * (rows.targets if columns.count == 1 else 1) * conv.dtype.itemsize)


def cycles(card: Card, plan: GroupedPlan) -> float:
    conv, source, target = plan.conv, plan.source_buffer, plan.target_buffer
    staged, (busy, alone) = _bytes(source) + _bytes(target), _products(plan)
    busy += staged / _STAGED_BYTES_PER_CYCLE * (_GATHER_SLOWDOWN if source.is_gathered else 1)
    busy = max(busy, (plan.window_parts > 1) * staged / _L2_BYTES_PER_CYCLE)
    alone += _TILE_WAIT + _copy_wait(plan, source, True) + _copy_wait(plan, target, plan.is_gradient)

    tiles = ceil_div(math.prod(plan.tile_grid), plan.workers)
    running = waves(card, plan.blocks, plan.resident(card), busy, alone) * tiles
    moved = (math.prod(conv.source_shape) + math.prod(conv.target_shape)) * conv.dtype.itemsize * _waste(plan)
    in_turn = ceil_div(plan.blocks, card.multiprocessors)
    setup = (plan.stages > 1) * in_turn * staged / _FIRST_TILE_BYTES_PER_CYCLE
    if plan.is_gradient:
        setup += partials(card, conv, plan.workers)
        setup += (plan.pixel_splits - 1) * plan.fragment_registers * _SPLIT_SUM_CYCLES
    elif not plan.streamed_runs:
        setup += in_turn * math.prod(plan.warp_grid) * plan.fragment_registers * _WEIGHT_CYCLES
    return smooth_max(running, moved / (_BYTES_PER_CYCLE * card.size), 3) + setup

"""Ranks the tensor-core kernels' plans."""

import math

from pallas_ops._conv.cost import PARTIAL_BYTES_PER_CYCLE, smooth_max, waves
from pallas_ops._conv.grouped.plan import GroupedPlan
from pallas_ops._core.card import VECTOR_BYTES, WARP, Card
from pallas_ops._core.integers import ceil_div

_BYTES_PER_CYCLE = 2100
_SLAB_WASTE = 15  # bytes lost to partly used sectors, for each pixel of a slab
_STAGED_BYTES_PER_CYCLE = 130  # through a multiprocessor's shared memory
_FIRST_TILE_BYTES_PER_CYCLE = 14  # Nothing hides a block's first load.
_MATRIX_CYCLES, _PRODUCT_CYCLES = 4, 1.07  # of a multiprocessor, for one `ldmatrix` and for one product
_TILE_WAIT, _CHUNK_WAIT, _RUN_WAIT, _MATRIX_WAIT, _PRODUCT_WAIT = 600, 22, 156, 5.6, 2.8  # cycles of one warp
_WEIGHT_CYCLES, _SPLIT_SUM_CYCLES = 7, 4  # for each register of fragments


def cycles(card: Card, plan: GroupedPlan) -> float:
    conv, source, target, itemsize = plan.conv, plan.source_buffer, plan.target_buffer, plan.conv.dtype.itemsize
    warps, fragments = math.prod(plan.warp_grid), plan.fragment_registers
    matrices = plan.octet_pairs * itemsize // 2 if plan.is_gradient else fragments / (2 * plan.octets)  # in a run
    staged = (source.pixels * source.channels + target.pixels * target.channels) * itemsize
    imbalance = (plan.threads / (WARP * warps)) ** 2  # Warps that only copy leave a tensor core idle.
    per_matrix = _MATRIX_CYCLES + _PRODUCT_CYCLES * plan.octets * imbalance
    busy = plan.runs * warps / plan.pixel_splits * matrices * per_matrix + staged / _STAGED_BYTES_PER_CYCLE
    run_wait = _RUN_WAIT + matrices * (_MATRIX_WAIT + _PRODUCT_WAIT * plan.octets)
    chunks = staged / (VECTOR_BYTES * plan.threads)
    alone = _TILE_WAIT + ceil_div(plan.runs, plan.pixel_splits) * run_wait + chunks * _CHUNK_WAIT

    blocks = plan.slabs * plan.workers * conv.copies
    running = waves(card, blocks, plan.resident(card), busy, alone) * ceil_div(math.prod(plan.tile_grid), plan.workers)
    waste = 1 + _SLAB_WASTE / (min(source.channels, target.channels) * itemsize)
    moved = (math.prod(conv.source_shape) + math.prod(conv.target_shape)) * itemsize * waste
    in_turn = ceil_div(blocks, card.multiprocessors)
    setup = in_turn * staged / _FIRST_TILE_BYTES_PER_CYCLE
    if plan.is_gradient:
        setup += plan.workers * conv.copies * conv.weights * 4 / (PARTIAL_BYTES_PER_CYCLE * card.size)
        setup += (plan.pixel_splits - 1) * fragments * _SPLIT_SUM_CYCLES
    else:
        setup += in_turn * warps * fragments * _WEIGHT_CYCLES
    return smooth_max(running, moved / (_BYTES_PER_CYCLE * card.size), 3) + setup

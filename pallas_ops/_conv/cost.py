"""Estimates of a pass's cycles, good enough to rank one kernel's plans and for nothing else.

A multiprocessor's time is its resident blocks' instructions, or one block's waits where those are longer. The whole
pass takes that, or the time of its bytes. The weights were fitted to timings of many plans on an H100.
"""

import math

from pallas_ops._conv.grouped_plan import GroupedPlan
from pallas_ops._conv.rolling_plan import RollingPlan, Work
from pallas_ops._core import hopper
from pallas_ops._core.integers import ceil_div

_PARTIAL_BYTES_PER_CYCLE = 1300  # of partial gradients, which are written and then read for their sum

_ROLLING_BYTES_PER_CYCLE = 1850
_ROLLING_ACCESS = 9  # instructions for one pixel's address, predicate and load or store
_ROLLING_IMAGE = 150  # instructions to find a strip
_ROLLING_CYCLES_PER_INSTRUCTION = 0.55
_ROLLING_STEP_WAIT, _ROLLING_IMAGE_WAIT = 260, 300  # cycles
# A stream runs at the copy rate if its accesses are whole vectors, and a wave of its blocks stays in the L2 cache.
_CACHED_BYTES, _CACHED_REREAD = 28e6, 0.1
_UNCACHED_SLOWDOWN, _NARROW_SLOWDOWN = 1.2, 1.08

_GROUPED_BYTES_PER_CYCLE = 2100
_GROUPED_SLAB_WASTE = 15  # bytes lost to partly used sectors, for each pixel of a slab
_STAGED_BYTES_PER_CYCLE = 130  # through a multiprocessor's shared memory
_FIRST_TILE_BYTES_PER_CYCLE = 14  # Nothing hides a block's first load.
_MATRIX_CYCLES, _PRODUCT_CYCLES = 4, 1.07  # of a multiprocessor, for one `ldmatrix` and for one product
_TILE_WAIT, _CHUNK_WAIT, _RUN_WAIT, _MATRIX_WAIT, _PRODUCT_WAIT = 600, 22, 156, 5.6, 2.8  # cycles of one warp
_WEIGHT_CYCLES, _SPLIT_SUM_CYCLES = 7, 4  # for each register of fragments


def _smooth_max(a: float, b: float, power: float) -> float:
    """The time of two things that mostly overlap. The higher the power, the better they do."""
    return (a**power + b**power) ** (1 / power)


def _waves(blocks: int, resident: int, busy: float, alone: float) -> float:
    """The time of `blocks` that each keep a multiprocessor `busy`, and would last `alone` if they had it alone."""
    full, rest = divmod(ceil_div(blocks, hopper.MULTIPROCESSORS), resident)
    return full * math.hypot(resident * busy, alone) + (rest > 0) * math.hypot(rest * busy, alone)


def _step_instructions(work: Work) -> int:
    step, channels, columns = work.step, work.channels, work.columns
    products = len(step.terms) * len(columns.terms) * channels * work.roles
    accesses = work.loads + step.targets * columns.targets * work.roles
    ring_moves = (len(step.ring) - step.targets) * columns.targets * channels * work.with_gradient
    loop = 10 + 4 * (step.sources + step.targets * work.roles)
    return products + accesses * (_ROLLING_ACCESS + channels) + ring_moves + loop


def _rolling_bytes(work: Work, rereads: float, waves: float) -> float:
    """What a pass moves, or costs as much as moving."""
    conv, itemsize = work.conv, work.conv.dtype.itemsize
    sources, targets = math.prod(conv.source_shape) * itemsize, math.prod(conv.target_shape) * itemsize * work.roles
    moved = sources * rereads + targets
    if not work.streams or sources + targets <= _CACHED_BYTES:
        return moved
    narrow = _NARROW_SLOWDOWN if work.channels * itemsize < hopper.VECTOR_BYTES else 1
    if work.with_gradient:  # Short strips would leave it too many partial gradients.
        return moved * narrow
    if sources + targets <= waves * _CACHED_BYTES:
        return (sources * (1 + _CACHED_REREAD * (rereads - 1)) + targets) * narrow
    return moved * narrow * _UNCACHED_SLOWDOWN


def rolling_cycles(plan: RollingPlan) -> float:
    work, conv, rows = plan.work, plan.work.conv, plan.rows
    halo = max(0, rows.sources - rows.periods * conv.rows.down)
    real_rows = conv.rows.sources / conv.rows.pitch + (rows.per_phase - 1) * halo  # The padding costs nothing.
    sources = min(rows.sources, real_rows / rows.per_phase)
    steps = math.ceil(sources / work.step.sources) * plan.images
    setup = conv.taps * (work.channels + 2) * work.roles + _ROLLING_IMAGE * plan.images
    issuing = (steps * _step_instructions(work) + setup) * _ROLLING_CYCLES_PER_INSTRUCTION
    waiting = steps * _ROLLING_STEP_WAIT + plan.images * _ROLLING_IMAGE_WAIT

    parts = math.prod(plan.parts) * conv.copies
    blocks = ceil_div(parts * conv.groups // work.channels, hopper.WARPGROUP)
    resident = hopper.resident_blocks(hopper.WARPGROUP, work.registers)
    running = _waves(blocks, resident, issuing, issuing + waiting)
    rereads = max(1, sources * rows.count / conv.rows.sources)
    moved = _rolling_bytes(work, rereads, blocks / (resident * hopper.MULTIPROCESSORS))
    partials = parts * conv.weights * 4 * work.with_gradient
    return _smooth_max(running, moved / _ROLLING_BYTES_PER_CYCLE, 1.6) + partials / _PARTIAL_BYTES_PER_CYCLE


def grouped_cycles(plan: GroupedPlan) -> float:
    conv, source, target, itemsize = plan.conv, plan.source_buffer, plan.target_buffer, plan.conv.dtype.itemsize
    warps, fragments = math.prod(plan.warp_grid), plan.fragment_registers
    matrices = plan.octet_pairs * itemsize // 2 if plan.is_gradient else fragments / (2 * plan.octets)  # in a run
    staged = (source.pixels * source.channels + target.pixels * target.channels) * itemsize
    imbalance = (plan.threads / (hopper.WARP * warps)) ** 2  # Warps that only copy leave a tensor core idle.
    per_matrix = _MATRIX_CYCLES + _PRODUCT_CYCLES * plan.octets * imbalance
    busy = plan.runs * warps / plan.pixel_splits * matrices * per_matrix + staged / _STAGED_BYTES_PER_CYCLE
    run_wait = _RUN_WAIT + matrices * (_MATRIX_WAIT + _PRODUCT_WAIT * plan.octets)
    chunks = staged / (hopper.VECTOR_BYTES * plan.threads)
    alone = _TILE_WAIT + ceil_div(plan.runs, plan.pixel_splits) * run_wait + chunks * _CHUNK_WAIT

    blocks = plan.slabs * plan.workers * conv.copies
    running = _waves(blocks, plan.resident, busy, alone) * ceil_div(math.prod(plan.tile_grid), plan.workers)
    waste = 1 + _GROUPED_SLAB_WASTE / (min(source.channels, target.channels) * itemsize)
    moved = (math.prod(conv.source_shape) + math.prod(conv.target_shape)) * itemsize * waste
    in_turn = ceil_div(blocks, hopper.MULTIPROCESSORS)
    setup = in_turn * staged / _FIRST_TILE_BYTES_PER_CYCLE
    if plan.is_gradient:
        setup += plan.workers * conv.copies * conv.weights * 4 / _PARTIAL_BYTES_PER_CYCLE
        setup += (plan.pixel_splits - 1) * fragments * _SPLIT_SUM_CYCLES
    else:
        setup += in_turn * warps * fragments * _WEIGHT_CYCLES
    return _smooth_max(running, moved / _GROUPED_BYTES_PER_CYCLE, 3) + setup

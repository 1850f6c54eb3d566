"""Ranks the rolling kernel's plans."""

import math

from pallas_ops._conv.cost import partials, smooth_max, waves
from pallas_ops._conv.rolling.plan import RollingPlan, Work
from pallas_ops._core.card import VECTOR_BYTES, WARPGROUP, Card
from pallas_ops._core.integers import ceil_div

_BYTES_PER_CYCLE = 1850
_ACCESS = 9  # instructions for one pixel's address, predicate and load or store
_IMAGE = 150  # instructions to find a strip
_CYCLES_PER_INSTRUCTION = 0.55
_STEP_WAIT, _IMAGE_WAIT = 260, 300  # cycles
_EARLY_LOADS = 60  # registers that ptxas takes, where there are any, to load a 3-D gradient's planes further ahead
_CROWDED_REGISTERS, _VOLUME_SLOWDOWN = 215, 1.1
_PLANE_SLOWDOWN = 0.035  # for each further plane in a tile of targets
# A stream runs at the copy rate if its accesses are whole vectors, and a wave of its blocks stays in the L2 cache.
_CACHED_SHARE, _CACHED_REREAD = 0.534, 0.1
_UNCACHED_SLOWDOWN, _NARROW_SLOWDOWN = 1.2, 1.08


def _step_instructions(work: Work) -> int:
    step, channels, columns = work.step, work.channels, work.columns
    products = len(step.terms) * len(work.planes.terms) * len(columns.terms) * channels * work.roles
    accesses = work.loads * len(work.source_planes) + step.targets * work.row_targets * work.roles
    ring_moves = (len(step.ring) - step.targets) * work.row_targets * channels * work.with_gradient
    loop = 10 + 4 * (step.sources * len(work.source_planes) + step.targets * work.roles)
    return products + accesses * (_ACCESS + channels) + ring_moves + loop


def _volume_slowdown(work: Work) -> float:
    """A step over several planes waits more if it loads half words, or has no registers left to load ahead."""
    is_narrow = work.channels * work.conv.dtype.itemsize < 4
    is_crowded = not work.with_gradient and work.registers > _CROWDED_REGISTERS
    return _VOLUME_SLOWDOWN if len(work.source_planes) > 1 and (is_narrow or is_crowded) else 1


def _bytes(card: Card, work: Work, rereads: float, rounds: float) -> float:
    """What a pass moves, or costs as much as moving."""
    conv, itemsize = work.conv, work.conv.dtype.itemsize
    sources, targets = math.prod(conv.source_shape) * itemsize, math.prod(conv.target_shape) * itemsize * work.roles
    moved, cached = sources * rereads + targets, _CACHED_SHARE * card.l2_bytes
    if not work.streams or sources + targets <= cached:
        return moved
    narrow = _NARROW_SLOWDOWN if work.channels * itemsize < VECTOR_BYTES else 1
    if work.with_gradient:  # Short strips would leave it too many partial gradients.
        return moved * narrow
    if sources + targets <= rounds * cached:
        return (sources * (1 + _CACHED_REREAD * (rereads - 1)) + targets) * narrow
    return moved * narrow * _UNCACHED_SLOWDOWN


def cycles(card: Card, plan: RollingPlan) -> float:
    work, conv, rows = plan.work, plan.work.conv, plan.rows
    halo = max(0, rows.sources - rows.periods * conv.rows.down)
    real_rows = conv.rows.sources / conv.rows.pitch + (rows.per_phase - 1) * halo  # The padding costs nothing.
    sources = min(rows.sources, real_rows / rows.per_phase)
    steps = math.ceil(sources / work.step.sources) * plan.images
    setup = conv.taps * (work.channels + 2) * work.roles + _IMAGE * plan.images
    issuing = (steps * _step_instructions(work) + setup) * _CYCLES_PER_INSTRUCTION * _volume_slowdown(work)
    waiting = steps * len(work.source_planes) * _STEP_WAIT + plan.images * _IMAGE_WAIT

    parts = math.prod(plan.parts)
    blocks = ceil_div(parts * conv.copies * conv.groups // work.channels, WARPGROUP)
    spare = _EARLY_LOADS if work.with_gradient and len(work.source_planes) > 1 else 0
    resident = card.resident_blocks(WARPGROUP, work.registers + spare)
    running = waves(card, blocks, resident, issuing, issuing + waiting)
    rereads = max(1, sources * rows.count / conv.rows.sources)
    moved = _bytes(card, work, rereads, blocks / (resident * card.multiprocessors))
    summing = partials(card, conv, parts) * work.with_gradient
    slowdown = 1 + _PLANE_SLOWDOWN * (work.planes.periods - 1) * (not work.with_gradient)
    return smooth_max(running, moved / (_BYTES_PER_CYCLE * card.size), 1.6) * slowdown + summing

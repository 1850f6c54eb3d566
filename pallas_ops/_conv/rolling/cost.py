"""Estimates the cycles of the rolling kernel's plans."""

import math
from collections.abc import Sequence

from pallas_ops._conv.cost import ROLLING, blocks_cycles, partials_cycles, pass_cycles
from pallas_ops._conv.geometry import Tiling
from pallas_ops._conv.rolling.plan import RollingPlan, ThreadWork
from pallas_ops._core.card import VECTOR_BYTES, WARPGROUP, Card
from pallas_ops._core.integers import ceil_div

# Instructions of a thread
_ACCESS_INSTRUCTIONS = 9  # for one pixel's address, predicate and load or store
_ROW_INSTRUCTIONS = 4
_LOOP_INSTRUCTIONS = 10
_IMAGE_INSTRUCTIONS = 150  # to find a strip
_INSTRUCTION_CYCLES = 0.55

# Cycles that a thread waits
_PLANE_WAIT = 260  # in each iteration, for each source plane
_IMAGE_WAIT = 300

# In 3-D
_EARLY_LOAD_REGISTERS = 60  # that ptxas takes, where there are any, to load a gradient's planes further ahead
_CROWDED_REGISTERS = 215
_VOLUME_SLOWDOWN = 1.1
_PLANE_SLOWDOWN = 0.035  # for each further plane in a tile of targets

# A memory-bound pass runs at the copy rate if its accesses are whole vectors, and a wave of its blocks stays in L2.
_CACHED_SHARE = 0.534  # of the L2 cache
_CACHED_REREAD = 0.1  # the cost of reading a halo again from there
_UNCACHED_SLOWDOWN = 1.2
_NARROW_SLOWDOWN = 1.08


def _iteration_instructions(work: ThreadWork) -> int:
    iteration = work.iteration
    planes = len(work.source_planes)
    target_rows = iteration.targets * work.results  # to store or, for the gradient, to load
    products = len(iteration.terms) * len(work.planes.terms) * len(work.columns.terms) * work.channels * work.results
    accesses = work.plane_sources * planes + target_rows * work.row_targets
    # A product can write a sum to its next place in the ring, but a cotangent has to be moved there.
    ring_moves = len(iteration.kept) * work.row_targets * work.channels if work.goal.gradient else 0
    loop = _LOOP_INSTRUCTIONS + _ROW_INSTRUCTIONS * (iteration.sources * planes + target_rows)
    return products + accesses * (_ACCESS_INSTRUCTIONS + work.channels) + ring_moves + loop


def _volume_slowdown(work: ThreadWork) -> float:
    """An iteration over several planes waits more if it loads half words, or has no registers left to load ahead."""
    is_narrow = work.channels * work.conv.dtype.itemsize < 4
    is_crowded = not work.goal.gradient and work.registers > _CROWDED_REGISTERS
    return _VOLUME_SLOWDOWN if len(work.source_planes) > 1 and (is_narrow or is_crowded) else 1


def _source_rows(strips: Tiling) -> float:
    """That a strip reads, on average. The padding costs nothing."""
    axis = strips.axis
    halo = max(0, strips.sources - strips.periods * axis.down)
    in_phase = axis.sources / axis.spacing + (strips.per_phase - 1) * halo
    return min(strips.sources, in_phase / strips.per_phase)


def fewest_source_rows(tilings: Sequence[Tiling]) -> float:
    """That all the strips of an image read together, in the best of these tilings."""
    return min(_source_rows(strips) * strips.count for strips in tilings)


class Estimator:
    """For the plans of one `ThreadWork`, which differ only in their strips and images."""

    def __init__(self, card: Card, work: ThreadWork) -> None:
        conv = work.conv
        self.card = card
        self.work = work
        self._planes = len(work.source_planes)
        self._instructions = _iteration_instructions(work)
        self._tap_instructions = conv.taps * (work.channels + 2) * work.results  # to load the taps, or store their sums
        self._volume_slowdown = _volume_slowdown(work)
        self._plane_slowdown = 1 if work.goal.gradient else 1 + _PLANE_SLOWDOWN * (work.planes.periods - 1)
        early_loads = _EARLY_LOAD_REGISTERS if work.goal.gradient and self._planes > 1 else 0
        self._resident = card.resident_blocks(WARPGROUP, work.registers + early_loads)
        self._source_bytes = math.prod(conv.source_shape) * conv.dtype.itemsize
        self._target_bytes = math.prod(conv.target_shape) * conv.dtype.itemsize * work.results

    def cycles(self, plan: RollingPlan) -> float:
        card = self.card
        work = self.work
        conv = self.work.conv
        source_rows = _source_rows(plan.strips)
        iterations = math.ceil(source_rows / work.iteration.sources) * plan.images
        instructions = iterations * self._instructions + self._tap_instructions + plan.images * _IMAGE_INSTRUCTIONS
        busy = instructions * _INSTRUCTION_CYCLES * self._volume_slowdown
        waiting = iterations * self._planes * _PLANE_WAIT + plan.images * _IMAGE_WAIT

        tiles = plan.partials
        blocks = ceil_div(tiles * conv.copies * work.channel_threads, WARPGROUP)
        running = blocks_cycles(card, blocks, resident=self._resident, busy=busy, waiting=busy + waiting)
        rereads = max(1, source_rows * plan.strips.count / conv.rows.sources)
        moved = self._moved_bytes(rereads, waves=blocks / (self._resident * card.multiprocessors))
        summing = partials_cycles(card, conv, tiles) if work.goal.gradient else 0
        cycles = pass_cycles(card, conv, ROLLING, running=running, moved_bytes=moved, serial=summing)
        return cycles * self._plane_slowdown

    def floor(self, source_rows: float) -> float:
        """No plan that reads so many rows of each image takes less. It counts full waves, with no setup."""
        card = self.card
        work = self.work
        conv = self.work.conv
        iterations = source_rows / work.iteration.sources
        threads = work.planes.count * work.columns.count * conv.batch * conv.copies * work.channel_threads
        busy = iterations * self._instructions * _INSTRUCTION_CYCLES * self._volume_slowdown
        waiting = iterations * self._planes * _PLANE_WAIT
        blocks = threads / WARPGROUP / card.multiprocessors
        running = blocks * math.hypot(busy, (busy + waiting) / self._resident)
        moved = self._moved_bytes(rereads=1, waves=math.inf)
        return pass_cycles(card, conv, ROLLING, running=running, moved_bytes=moved) * self._plane_slowdown

    def _moved_bytes(self, rereads: float, waves: float) -> float:
        """What the pass moves, or costs as much as moving, if its halos make it read each source `rereads` times."""
        work = self.work
        sources = self._source_bytes
        targets = self._target_bytes
        cached = _CACHED_SHARE * self.card.l2_bytes
        moved = sources * rereads + targets
        if not work.is_memory_bound or sources + targets <= cached:
            return moved
        narrow = _NARROW_SLOWDOWN if work.channels * work.conv.dtype.itemsize < VECTOR_BYTES else 1
        if work.goal.gradient:  # Short strips would leave it too many partial gradients.
            return moved * narrow
        if sources + targets <= waves * cached:
            return (sources * (1 + _CACHED_REREAD * (rereads - 1)) + targets) * narrow
        return moved * narrow * _UNCACHED_SLOWDOWN

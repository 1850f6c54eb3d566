"""Tile plans for the rolling depthwise kernel."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

from pallas_ops._conv.geometry import Axis, Pass, Term, Tiling, ceil_div
from pallas_ops._core.hopper import MULTIPROCESSORS, WARP, WARPGROUP


@dataclasses.dataclass(frozen=True)
class Step:
    """One turn of the rolling loop, which takes in `sources` rows and finishes `targets` rows."""

    axis: Axis
    periods: int

    @property
    def sources(self) -> int:
        return self.periods * self.axis.down

    @property
    def targets(self) -> int:
        return self.periods * self.axis.up

    @functools.cached_property
    def terms(self) -> tuple[Term, ...]:
        """Every term of the step's source rows. Targets count from the step's own, so earlier ones are negative."""
        axis = self.axis
        targets = range(-axis.up - (axis.taps - 1) * axis.dilation // axis.pitch, self.targets)
        terms = (axis.term(target, tap) for target in targets for tap in range(axis.taps))
        return tuple(t for t in terms if t and 0 <= t.source < self.sources)

    @functools.cached_property
    def ring(self) -> range:
        """The target rows that are open during a step. It finishes the first `targets` of them."""
        first, last = self.terms[0].target, self.terms[-1].target
        return range(first, max(last + 1, first + self.targets))


@dataclasses.dataclass(frozen=True)
class Work:
    """What a thread does in a step, which settles its code."""

    conv: Pass
    with_target: bool
    with_gradient: bool
    channels: int
    columns: Tiling
    step: Step

    @functools.cached_property
    def _loads(self) -> int:
        return len({t.source for t in self.step.terms}) * len({t.source for t in self.columns.terms})

    @property
    def _words(self) -> int:
        return ceil_div(self.channels * self.conv.dtype.itemsize, 4)

    @functools.cached_property
    def registers(self) -> int:
        """ptxas's count, to within about 10."""
        kept, entering = len(self.step.ring) - self.step.targets, self.step.targets
        held = (self.conv.taps + kept * self.columns.targets) * self.channels * (self.with_target + self.with_gradient)
        loading = self._loads + self.with_gradient * entering * self.columns.targets
        return _OTHER_REGISTERS + held + loading * (self.channels + self._words)

    @functools.cached_property
    def instructions(self) -> float:
        """In a step."""
        step, channels, roles = self.step, self.channels, self.with_target + self.with_gradient
        products = len(step.terms) * len(self.columns.terms) * channels * roles
        accesses = self._loads + step.targets * self.columns.targets * roles
        ring_moves = (len(step.ring) - step.targets) * self.columns.targets * channels * self.with_gradient
        return products + accesses * (K[0] + channels) + ring_moves + 4 * (step.sources + step.targets * roles) + 10


K = [9, 0.55, 260, 620, 300, 1850, 1300, 1.6]


@dataclasses.dataclass(frozen=True)
class RollingPlan:
    work: Work
    rows: Tiling
    images: int  # that a thread does in turn
    ahead: int = 3

    @property
    def parts(self) -> tuple[int, int, int]:
        """The threads that share a channel."""
        return self.work.columns.count, self.rows.count, ceil_div(self.work.conv.batch, self.images)

    @property
    def cycles(self) -> float:
        """An estimate of the time, good enough to rank plans."""
        work, conv, rows, step = self.work, self.work.conv, self.rows, self.work.step
        parts = math.prod(self.parts) * conv.copies
        blocks = ceil_div(parts * conv.groups // work.channels, WARPGROUP)
        resident = _REGISTER_FILE // (WARPGROUP * ceil_div(min(work.registers, 255), 8) * 8)
        # Rows in the padding cost nothing.
        sources = min(rows.sources, (conv.rows.sources / conv.rows.pitch + (rows.per_phase - 1) * max(0, rows.sources - rows.periods * conv.rows.down)) / rows.per_phase)
        steps = math.ceil(sources / step.sources) * self.images
        setup = conv.taps * (work.channels + 2) * (work.with_target + work.with_gradient)
        issue = (steps * work.instructions + setup + 150 * self.images) * K[1]
        waiting = steps * (K[2] if self.ahead else K[3]) + self.images * K[4]

        def wave(blocks: int) -> float:
            return math.hypot(blocks * issue, issue + waiting) if blocks else 0

        full, rest = divmod(ceil_div(blocks, MULTIPROCESSORS), resident)
        source_bytes = math.prod(conv.source_shape) * conv.dtype.itemsize * max(1, sources * rows.count / conv.rows.sources)
        target_bytes = math.prod(conv.target_shape) * conv.dtype.itemsize * (work.with_target + work.with_gradient)
        memory = (source_bytes + target_bytes) / K[5]
        partials = parts * conv.weights * 4 * work.with_gradient / K[6]
        return ((full * wave(resident) + wave(rest)) ** K[7] + memory ** K[7]) ** (1 / K[7]) + partials


_OTHER_REGISTERS = 26
_REGISTER_FILE = 65536


def _works(conv: Pass, with_target: bool, with_gradient: bool) -> Iterator[Work]:
    widest = 16 // conv.dtype.itemsize
    tilings = dict.fromkeys(Tiling.even(conv.columns, most // conv.columns.up) for most in (1, 2, 4, 6, 8, 14))
    turns = (1, 2, 4, 8, 16) if conv.columns.targets == 1 or conv.rows.taps == 1 else (1, 2)
    steps = [Step(conv.rows, n) for n in turns if n == 1 or n <= conv.rows.periods]
    for channels, columns, step in itertools.product((1, 2, 4), tilings, steps):
        if conv.groups % channels == 0 and channels <= widest:
            work = Work(conv, with_target, with_gradient, channels, columns, step)
            if work.registers <= 225:
                yield work


def candidates(conv: Pass, *, with_target: bool, with_gradient: bool) -> Iterator[RollingPlan]:
    conv = conv.as_column()
    if conv.source_width * conv.target_width > 1 or max(conv.rows.up, conv.columns.up, conv.rows.down) > 4:
        return
    if conv.rows.up > 1 and conv.rows.dilation > 4:
        return
    counts = sorted({math.ceil(1.25**n) for n in range(90)} | {1, 2, 3, 4, 5, 6, 7})
    strips = dict.fromkeys(Tiling(conv.rows, ceil_div(conv.rows.periods, n)) for n in counts)
    for work in _works(conv, with_target, with_gradient):
        plans = [RollingPlan(work, rows, 1) for rows in strips]
        if with_gradient:
            plans += [RollingPlan(work, plans[0].rows, n) for n in counts[1:] if n <= conv.batch]
            plans = [plan for plan in plans if math.prod(plan.parts) <= conv.most_parts]
        yield from plans


def plan(conv: Pass, *, with_target: bool, with_gradient: bool) -> RollingPlan | None:
    plans = candidates(conv, with_target=with_target, with_gradient=with_gradient)
    return min(plans, key=lambda plan: plan.cycles, default=None)

"""Plans for the rolling kernel. A thread has a few channels of a tile of columns, and rolls down a *strip* of rows."""

import dataclasses
import functools
import math

from pallas_ops._conv.family import BOTH, Goal, has_slow_gradient, is_common
from pallas_ops._conv.geometry import Axis, Pass, Term, Tiling
from pallas_ops._core.card import Card, Needs
from pallas_ops._core.integers import ceil_div

_OTHER_REGISTERS = 26  # addresses, bounds and counters
_MEMORY_BOUND_TAPS = 5  # for each byte of an element. With more, the products take longer than the memory does.
_FEW_CHANNELS = 4  # With fewer, a warp's loads are mostly wasted.
_FEW_TAPS = 9  # Only with so few can XLA keep up.


@dataclasses.dataclass(frozen=True)
class Iteration:
    """One iteration of the loop down a strip, which takes in `sources` rows and finishes `targets` rows."""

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
        """Every term of its source rows. Targets count from the iteration's own, so earlier ones are negative."""
        axis = self.axis
        earliest = -axis.up - (axis.extent - 1) // axis.spacing
        return tuple(term for term in axis.terms(range(earliest, self.targets)) if 0 <= term.source < self.sources)

    @functools.cached_property
    def used_sources(self) -> list[int]:
        return sorted({term.source for term in self.terms})

    @functools.cached_property
    def ring(self) -> range:
        """The target rows that are open during an iteration."""
        first = self.terms[0].target
        return range(first, max(self.terms[-1].target + 1, first + self.targets))

    @property
    def finished(self) -> range:
        """The rows of the ring to which no later iteration adds."""
        return self.ring[: self.targets]

    @property
    def kept(self) -> range:
        """The rows of the ring that the previous iteration left open."""
        return self.ring[: -self.targets]

    @property
    def entering(self) -> range:
        """The other rows of the ring."""
        return self.ring[-self.targets :]


@dataclasses.dataclass(frozen=True)
class ThreadWork:
    """What a thread does in an iteration, which settles its code."""

    conv: Pass
    goal: Goal
    channels: int
    planes: Tiling
    columns: Tiling
    iteration: Iteration

    @property
    def results(self) -> int:
        """The target and the kernel gradient each take their own products, their own ring, and a register a tap."""
        return 2 if self.goal == BOTH else 1

    @property
    def is_memory_bound(self) -> bool:
        """Whether the pass has so few products that it can run at the speed of a copy."""
        return self.conv.taps <= _MEMORY_BOUND_TAPS * self.conv.dtype.itemsize

    @property
    def prefetch_distance(self) -> int:
        """In iterations. One cannot hide memory's latency, and three at the speed of a copy crowd the L2 cache."""
        return 2 if self.is_memory_bound else 3

    @property
    def source_planes(self) -> list[int]:
        """Which an iteration takes one after the other."""
        return self.planes.used_sources or [0]

    @property
    def row_targets(self) -> int:
        """The pixels that a thread has of each target row, in all its planes."""
        return self.planes.targets * self.columns.targets

    @property
    def plane_sources(self) -> int:
        """The pixels that an iteration loads from each source plane."""
        return len(self.iteration.used_sources) * len(self.columns.used_sources)

    @functools.cached_property
    def products(self) -> int:
        """In an iteration."""
        terms = len(self.iteration.terms) * len(self.planes.terms) * len(self.columns.terms)
        return terms * self.channels * self.results

    @property
    def channel_threads(self) -> int:
        """The threads between which a pixel's channels are divided."""
        return self.conv.groups // self.channels

    @functools.cached_property
    def registers(self) -> int:
        """ptxas's count, to within about 10."""
        iteration = self.iteration
        rows = len(iteration.kept)
        pixels_in_flight = self.plane_sources
        if self.goal.gradient:
            pixels_in_flight += iteration.targets * self.row_targets  # the entering rows of cotangents
        elif len(self.source_planes) > 1:
            rows += iteration.targets  # No row is stored before the last plane.
        held = (self.conv.taps + rows * self.row_targets) * self.channels * self.results
        raw_words = ceil_div(self.channels * self.conv.dtype.itemsize, 4)
        return _OTHER_REGISTERS + held + pixels_in_flight * (self.channels + raw_words)


@dataclasses.dataclass(frozen=True)
class RollingPlan:
    work: ThreadWork
    strips: Tiling  # of the rows
    images: int = 1  # that a thread does one after the other

    @property
    def tile_grid(self) -> tuple[int, int, int, int]:
        """The threads that have the same channels, fastest axis first. That is the planes, whose halo is largest."""
        work = self.work
        return work.planes.count, work.columns.count, self.strips.count, ceil_div(work.conv.batch, self.images)

    @property
    def partials(self) -> int:
        """Each of those threads writes its own partial gradient."""
        return math.prod(self.tile_grid)

    @property
    def gradient_terms(self) -> int:
        """That a thread adds for each tap."""
        return self.images * self.strips.targets * self.work.row_targets

    @property
    def needs(self) -> Needs:
        return Needs()

    def slower(self, card: Card) -> str | None:
        conv = self.work.conv
        goal = self.work.goal
        if conv.taps > _FEW_TAPS:
            return None
        if conv.groups < _FEW_CHANNELS and goal.target and is_common(conv):
            return f"a small window over {conv.groups} channels wastes our loads"
        is_plain = not has_slow_gradient(conv) and conv.rows.up == conv.rows.down == 1
        if is_plain and conv.dtype.itemsize == 4 and goal != BOTH:
            return card.too_close("a small float32 window")
        return None

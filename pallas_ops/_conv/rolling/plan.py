"""Tile plans for the rolling depthwise kernel."""

import dataclasses
import functools

import jax

from pallas_ops._conv.family import OneKernel, has_slow_gradient, is_common
from pallas_ops._conv.geometry import Axis, Pass, Term, Tiling
from pallas_ops._core.card import Card, Needs
from pallas_ops._core.integers import ceil_div

_OTHER_REGISTERS = 26  # addresses, bounds and counters
_STREAMING_TAPS = 5  # for each byte of an element. With more, the products take longer than the memory does.
_FEW_CHANNELS, _FEW_TAPS = 4, 9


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
        return tuple(t for t in axis.terms(targets) if 0 <= t.source < self.sources)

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
    planes: Tiling
    columns: Tiling
    step: Step

    @property
    def roles(self) -> int:
        return self.with_target + self.with_gradient

    @property
    def streams(self) -> bool:
        """Whether the pass has so few products that it can run at the speed of a copy."""
        return self.conv.taps <= _STREAMING_TAPS * self.conv.dtype.itemsize

    @property
    def prefetch_steps(self) -> int:
        """One step of loads in flight cannot hide memory's latency, and three of a stream's crowd the L2 cache."""
        return 2 if self.streams else 3

    @property
    def source_planes(self) -> list[int]:
        """Which a step takes one after the other."""
        return self.planes.read or [0]

    @property
    def row_targets(self) -> int:
        """That a thread has of each row, in all its planes."""
        return self.planes.targets * self.columns.targets

    @functools.cached_property
    def loads(self) -> int:
        """Of one plane's source pixels."""
        return len({t.source for t in self.step.terms}) * len(self.columns.read)

    @property
    def _words(self) -> int:
        return ceil_div(self.channels * self.conv.dtype.itemsize, 4)

    @functools.cached_property
    def registers(self) -> int:
        """ptxas's count, to within about 10."""
        kept, entering = len(self.step.ring) - self.step.targets, self.step.targets
        rows = kept + entering * (len(self.source_planes) > 1 and not self.with_gradient)
        held = (self.conv.taps + rows * self.row_targets) * self.channels * self.roles
        loading = self.loads + self.with_gradient * entering * self.row_targets
        return _OTHER_REGISTERS + held + loading * (self.channels + self._words)


@dataclasses.dataclass(frozen=True)
class RollingPlan(OneKernel):
    work: Work
    rows: Tiling
    images: int  # that a thread does in turn

    @property
    def parts(self) -> tuple[int, int, int, int]:
        """The threads that share a channel. Planes come first, since their halo is the largest."""
        work = self.work
        return work.planes.count, work.columns.count, self.rows.count, ceil_div(work.conv.batch, self.images)

    @property
    def gradient_terms(self) -> int:
        """That a thread adds for each tap."""
        return self.images * self.rows.targets * self.work.row_targets

    @property
    def needs(self) -> Needs:
        return Needs()

    def slower(self, card: Card) -> str | None:
        conv, work = self.work.conv, self.work
        if conv.groups < _FEW_CHANNELS and conv.taps <= _FEW_TAPS and work.with_target and is_common(conv):
            return f"a small window over {conv.groups} channels wastes our loads"
        is_plain = not has_slow_gradient(conv) and conv.rows.up * conv.rows.down == 1
        if is_plain and conv.taps <= _FEW_TAPS and conv.dtype.itemsize == 4 and work.roles == 1:
            return card.too_close("a small float32 window")
        return None

    def run(self, source: jax.Array, **arrays: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        from pallas_ops._conv.rolling import kernel

        return kernel.run(self, source, **arrays)

"""Which source pixel meets which target pixel through which tap.

The output and the input gradient are one kind of *pass*, from a source array to a target array: the gradient's pass
is the transpose, which reads the output's cotangent with the taps reversed. The kernel gradient can be taken from
either pass. It pairs that pass's source with the cotangent of its target, which for the transpose is the layer's input.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from pallas_ops._core.integers import ceil_div, even_share
from pallas_ops._core.precision import longest_sum

MOST_POSITIONS = 2**30  # along an axis, since they are int32
_SMALL_SCRATCH_BYTES = 4 * 2**20  # Small layers may exceed their input's size, or they could not fill the chip.


class Term(NamedTuple):
    """One product along an axis. Its target and its source are counted from the start of their tile."""

    target: int
    tap: int
    source: int


@dataclasses.dataclass(frozen=True)
class Axis:
    """Target `o` reads source `i` through tap `k` where `up * i == down * o + dilation * k - pad`."""

    sources: int
    targets: int
    taps: int
    dilation: int
    pad: int  # before the first source
    down: int  # a forward pass's stride, or a transposed pass's `lhs_dilation`
    up: int = 1  # the other of the two

    @classmethod
    def pointwise(cls, size: int) -> "Axis":
        """An axis on which each target reads its own source and no other."""
        return cls(sources=size, targets=size, taps=1, dilation=1, pad=0, down=1)

    def transposed(self) -> "Axis":
        pad = self.extent - 1 - self.pad
        return Axis(self.targets, self.sources, self.taps, self.dilation, pad, down=self.up, up=self.down)

    @property
    def is_trivial(self) -> bool:
        return self.sources == self.targets == self.taps == 1 and self.pad == 0

    @property
    def extent(self) -> int:
        """The length of the window, with its dilation."""
        return self.dilation * (self.taps - 1) + 1

    @property
    def period_targets(self) -> int:
        """The targets in a *period*, after which the same taps land on sources again. Without an `up` it is one."""
        return self.up // math.gcd(self.up, self.down)

    @property
    def period_sources(self) -> int:
        """How far the window moves in a period."""
        return self.down // math.gcd(self.up, self.down)

    @property
    def spacing(self) -> int:
        """Between a tile's pixels. Those one dilation apart share sources as neighbours would with no dilation."""
        return self.dilation if self.up == 1 else 1

    @property
    def phases(self) -> int:
        """The number of interleaved sets of targets that the spacing makes."""
        return min(self.spacing, self.targets)

    @property
    def periods(self) -> int:
        """In a phase."""
        return ceil_div(self.targets, self.spacing * self.period_targets)

    def terms(self, targets: range) -> list[Term]:
        """The terms of some targets of a tile, in order."""
        common = math.gcd(self.up, self.down)
        inverse = pow(self.period_sources, -1, self.period_targets)
        found = []
        for tap in range(self.taps):
            # The tap lands on a source if `up` divides `offset + down * target`. That holds for one target of each
            # period, or for none. Solving for it takes no longer with a huge `up`, as a search would.
            offset = -self.pad % self.up + self.dilation * tap
            if offset % common:
                continue
            first = -(offset // common * inverse + targets.start) % self.period_targets
            for target in targets[first :: self.period_targets]:
                source = (offset + self.spacing * self.down * target) // (self.up * self.spacing)
                found.append(Term(target, tap, source))
        return sorted(found)


TRIVIAL = Axis.pointwise(1)


class Starts(NamedTuple):
    """Where an axis's tiles start in an array. A start in the padding before it is negative."""

    first: int
    last: int
    step: int  # from a tile to the next one of its phase


@dataclasses.dataclass(frozen=True)
class Tiling:
    """An axis cut into tiles that all have the same terms. Tile `t` is in phase `t % axis.phases`."""

    axis: Axis
    periods: int  # in a tile

    @classmethod
    def even(cls, axis: Axis, most: int) -> "Tiling":
        """The fewest tiles of at most `most` periods, as small as that number allows."""
        return cls(axis, even_share(axis.periods, most))

    @functools.cached_property
    def per_phase(self) -> int:
        """The number of tiles in a phase."""
        return ceil_div(self.axis.periods, self.periods)

    @functools.cached_property
    def count(self) -> int:
        return self.per_phase * self.axis.phases

    @functools.cached_property
    def targets(self) -> int:
        """In a tile."""
        return self.periods * self.axis.period_targets

    @functools.cached_property
    def sources(self) -> int:
        """In a tile, halo included."""
        axis = self.axis
        last_window = -axis.pad % axis.up + axis.spacing * axis.down * (self.targets - 1)
        return (last_window + axis.extent - 1) // (axis.up * axis.spacing) + 1

    @property
    def own_sources(self) -> range:
        """The sources in the middle of a tile, between its halos."""
        count = self.periods * self.axis.period_sources
        first = max(0, self.sources - count) // 2
        return range(first, first + count)

    @functools.cached_property
    def source_starts(self) -> Starts:
        axis = self.axis
        return self._starts(-axis.pad // axis.up, self.periods * axis.period_sources, phase_step=axis.down)

    @functools.cached_property
    def target_starts(self) -> Starts:
        return self._starts(0, self.targets, phase_step=1)

    def _starts(self, first: int, pixels: int, *, phase_step: int) -> Starts:
        # The step must fit in an int32. No axis is so long that it has a second tile further away than that.
        step = min(pixels * self.axis.spacing, 2**31 - 1)
        last = first + (self.per_phase - 1) * step + (self.axis.phases - 1) * phase_step
        return Starts(first, last, step)

    @functools.cached_property
    def terms(self) -> tuple[Term, ...]:
        """A tile's terms, less those that fall outside the arrays in every tile."""
        axis = self.axis
        starts = self.source_starts
        targets = range(min(self.targets, ceil_div(axis.targets, axis.spacing)))
        inside = range(-starts.last, axis.sources - starts.first)
        return tuple(term for term in axis.terms(targets) if term.source * axis.spacing in inside)

    @functools.cached_property
    def used_sources(self) -> list[int]:
        """The sources of those terms."""
        return sorted({term.source for term in self.terms})


@dataclasses.dataclass(frozen=True)
class Pass:
    """Sources and targets are `[copies, batch, *space, channels]`, or `[copies, batch, channels, *space]`.

    A `vmap` over the weights makes *copies* of a layer, each with its own. The weights are always the forward pass's,
    `[copies, *window, inputs in a group, outputs]`.
    """

    copies: int
    batch: int
    axes: tuple[Axis, ...]  # rows and columns, after the planes of a 3-D pass. In 1-D, one of the two is trivial.
    groups: int
    source_width: int  # channels in a group
    target_width: int
    dtype: np.dtype
    is_exact: bool  # whether float32 products must be better than TF32's
    is_transposed: bool = False
    channels_first: bool = False
    is_widened: bool = False  # whether 16-bit sources give a float32 target

    @property
    def planes(self) -> Axis:
        return self.axes[0] if len(self.axes) == 3 else TRIVIAL

    @property
    def rows(self) -> Axis:
        return self.axes[-2]

    @property
    def columns(self) -> Axis:
        return self.axes[-1]

    @property
    def target_dtype(self) -> np.dtype:
        return np.dtype(np.float32) if self.is_widened else self.dtype

    def transposed(self) -> "Pass":
        return dataclasses.replace(
            self,
            axes=tuple(axis.transposed() for axis in self.axes),
            source_width=self.target_width,
            target_width=self.source_width,
            is_transposed=not self.is_transposed,
        )

    def as_column(self) -> "Pass":
        """A 1-D pass as one column, which is the same bytes as one row. Others stay as they are."""
        return self._swapped() if self.rows.is_trivial else self

    def as_row(self) -> "Pass":
        """A 1-D pass as one row. Others stay as they are."""
        return self._swapped() if self.columns.is_trivial else self

    def _swapped(self) -> "Pass":
        return dataclasses.replace(self, axes=(*self.axes[:-2], self.columns, self.rows))

    def flattened(self) -> "Pass":
        """A pass that takes each pixel alone, with its pixels in one row. Others stay as they are."""
        images = 1 if self.channels_first else self.batch  # whose pixels follow each other in memory
        pixels = images * math.prod(axis.sources for axis in self.axes)
        if pixels > MOST_POSITIONS or any(axis != Axis.pointwise(axis.sources) for axis in self.axes):
            return self
        return dataclasses.replace(self, batch=self.batch // images, axes=(TRIVIAL, Axis.pointwise(pixels)))

    @property
    def is_depthwise(self) -> bool:
        return self.source_width == self.target_width == 1

    @property
    def has_lhs_dilation(self) -> bool:
        """Whether the layer has one, whichever of its passes this is."""
        return any((axis.down if self.is_transposed else axis.up) > 1 for axis in self.axes)

    @functools.cached_property
    def tap_sets(self) -> int:
        """The number of sets of taps that the targets use: one for each target of a period along all the axes."""
        return math.prod(axis.period_targets for axis in self.axes)

    @property
    def width(self) -> int:
        """Of a group, on its narrower side."""
        return min(self.source_width, self.target_width)

    @property
    def longest_sum(self) -> int:
        """How many terms a thread may add in turn and stay accurate."""
        return longest_sum(exact=self.is_exact)

    @property
    def source_channels(self) -> int:
        return self.groups * self.source_width

    @property
    def target_channels(self) -> int:
        return self.groups * self.target_width

    @functools.cached_property
    def source_shape(self) -> tuple[int, ...]:
        return self._shape([axis.sources for axis in self.axes], self.source_channels)

    @functools.cached_property
    def target_shape(self) -> tuple[int, ...]:
        return self._shape([axis.targets for axis in self.axes], self.target_channels)

    def _shape(self, space: list[int], channels: int) -> tuple[int, ...]:
        if self.channels_first:
            return self.copies, self.batch, channels, *space
        return self.copies, self.batch, *space, channels

    @functools.cached_property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def tap_rows(self) -> int:
        """The rows of the window, which are numbered through all of its planes."""
        return self.planes.taps * self.rows.taps

    @functools.cached_property
    def weights(self) -> int:
        """In one copy."""
        return self.taps * self.source_width * self.target_channels

    @functools.cached_property
    def most_partials(self) -> int:
        """How many float32 partial kernel gradients fit in the scratch memory that a pass may take."""
        inputs = math.prod(self.target_shape if self.is_transposed else self.source_shape)
        allowed = max(_SMALL_SCRATCH_BYTES, inputs * self.dtype.itemsize * 3 // 4)
        return max(1, allowed // (4 * self.copies * self.weights))

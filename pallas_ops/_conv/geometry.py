"""Which source pixel meets which target pixel through which tap.

The output and the input gradient are one kind of *pass*, from a source array to a target array: the gradient's pass
is the transpose, with the cotangent as source and the taps reversed. The kernel gradient pairs the source of either
pass with a *partner* array shaped like its target.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from pallas_ops._core.integers import ceil_div, even_share
from pallas_ops._core.precision import longest_sum

MOST_POSITIONS = 2**30  # along an axis, since they are int32
_SMALL_SCRATCH_BYTES = 4 * 2**20  # Small layers may exceed their input's size, or they could not fill the chip.


class Term(NamedTuple):
    """One product along an axis, in a tile's own numbering."""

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
    pad: int
    down: int  # a forward pass's stride, or a transposed pass's `lhs_dilation`
    up: int = 1  # the other of the two

    def transposed(self) -> "Axis":
        pad = self.dilation * (self.taps - 1) - self.pad
        return Axis(self.targets, self.sources, self.taps, self.dilation, pad, self.up, self.down)

    @property
    def is_trivial(self) -> bool:
        return self.sources == self.targets == self.taps == 1 and self.pad == 0

    @property
    def period_targets(self) -> int:
        """The targets after which the pattern of taps repeats."""
        return self.up // math.gcd(self.up, self.down)

    @property
    def period_sources(self) -> int:
        return self.down // math.gcd(self.up, self.down)

    @property
    def pitch(self) -> int:
        """The spacing of a tile's pixels. Those one dilation apart share sources as if there were no dilation."""
        return self.dilation if self.up == 1 else 1

    @property
    def phases(self) -> int:
        """The interleaved sets of targets that the pitch makes."""
        return min(self.pitch, self.targets)

    @property
    def periods(self) -> int:
        """In a phase."""
        return ceil_div(self.targets, self.pitch * self.period_targets)

    def terms(self, targets: range) -> list[Term]:
        """Those of some targets, in order. A tap lands on a source for one target of a period, or for none."""
        found, period, shared = [], self.period_targets, math.gcd(self.up, self.down)
        inverse = pow(self.period_sources, -1, period)
        for tap in range(self.taps):
            offset = -self.pad % self.up + self.dilation * tap
            first = -(offset // shared * inverse + targets.start) % period
            for target in () if offset % shared else targets[first::period]:
                found.append(Term(target, tap, (offset + self.pitch * self.down * target) // (self.up * self.pitch)))
        return sorted(found)


def _pointwise(size: int) -> Axis:
    return Axis(size, size, 1, 1, 0, 1)


TRIVIAL = _pointwise(1)


def _step(distance: int) -> int:
    """Between two tiles, as an int32. No axis is so long that it has a second tile further away."""
    return min(distance, 2**31 - 1)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """An axis cut into tiles that all have the same terms. Tile `t` is in phase `t % axis.phases`."""

    axis: Axis
    periods: int  # in a tile

    @classmethod
    def even(cls, axis: Axis, most: int) -> "Tiling":
        """The fewest tiles of at most `most` periods, as small as that number allows."""
        return cls(axis, even_share(axis.periods, most))

    @property
    def per_phase(self) -> int:
        return ceil_div(self.axis.periods, self.periods)

    @property
    def count(self) -> int:
        return self.per_phase * self.axis.phases

    @property
    def targets(self) -> int:
        """In a tile."""
        return self.periods * self.axis.period_targets

    @property
    def sources(self) -> int:
        """In a tile, halo included."""
        axis = self.axis
        last = -axis.pad % axis.up + axis.pitch * axis.down * (self.targets - 1) + axis.dilation * (axis.taps - 1)
        return last // (axis.up * axis.pitch) + 1

    @property
    def own_sources(self) -> range:
        """The sources in the middle of a tile, between its halos."""
        count = self.periods * self.axis.period_sources
        first = max(0, self.sources - count) // 2
        return range(first, first + count)

    def first_target(self, number: Any, phase: Any) -> Any:
        """Where the tile with this number in its phase starts."""
        return number * _step(self.targets * self.axis.pitch) + phase

    def first_source(self, number: Any, phase: Any) -> Any:
        axis = self.axis
        step = _step(self.periods * axis.period_sources * axis.pitch)
        return number * step + phase * axis.down + -axis.pad // axis.up

    @functools.cached_property
    def terms(self) -> tuple[Term, ...]:
        """A tile's terms, less those that fall outside the arrays in every tile."""
        axis = self.axis
        first, last = self.first_source(0, 0), self.first_source(self.per_phase - 1, axis.phases - 1)
        terms = axis.terms(range(min(self.targets, ceil_div(axis.targets, axis.pitch))))
        return tuple(t for t in terms if -last <= t.source * axis.pitch < axis.sources - first)

    @functools.cached_property
    def read(self) -> list[int]:
        """The sources of those terms."""
        return sorted({term.source for term in self.terms})


@dataclasses.dataclass(frozen=True)
class Pass:
    """Sources and targets are `[copies, batch, *space, channels]`, or `[copies, batch, channels, *space]`.

    Each copy has its own weights. They are always the forward pass's, `[copies, *window, inputs in a group, outputs]`.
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
        return self._swapped() if self.columns.is_trivial else self

    def flattened(self) -> "Pass":
        """A pass that takes each pixel alone, with its pixels in one row. Others stay as they are."""
        images = 1 if self.channels_first else self.batch
        pixels = images * math.prod(axis.sources for axis in self.axes)
        if pixels > MOST_POSITIONS or any(axis != _pointwise(axis.sources) for axis in self.axes):
            return self
        return dataclasses.replace(self, batch=self.batch // images, axes=(TRIVIAL, _pointwise(pixels)))

    def _swapped(self) -> "Pass":
        return dataclasses.replace(self, axes=(*self.axes[:-2], self.columns, self.rows))

    @property
    def is_depthwise(self) -> bool:
        return self.source_width == self.target_width == 1

    @property
    def is_spread(self) -> bool:
        """Whether the layer has an `lhs_dilation`."""
        return any((axis.down if self.is_transposed else axis.up) > 1 for axis in self.axes)

    @property
    def kinds(self) -> int:
        """The sets of targets that share their taps. Only an `up` makes more than one."""
        return math.prod(axis.period_targets for axis in self.axes)

    @property
    def width(self) -> int:
        return min(self.source_width, self.target_width)

    @property
    def longest_sum(self) -> int:
        return longest_sum(exact=self.is_exact)

    @property
    def source_channels(self) -> int:
        return self.groups * self.source_width

    @property
    def target_channels(self) -> int:
        return self.groups * self.target_width

    @property
    def source_shape(self) -> tuple[int, ...]:
        return self._shape([axis.sources for axis in self.axes], self.source_channels)

    @property
    def target_shape(self) -> tuple[int, ...]:
        return self._shape([axis.targets for axis in self.axes], self.target_channels)

    def _shape(self, space: list[int], channels: int) -> tuple[int, ...]:
        return self.copies, self.batch, *((channels, *space) if self.channels_first else (*space, channels))

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def weights(self) -> int:
        """In one copy."""
        return self.taps * self.source_width * self.target_channels

    @property
    def most_parts(self) -> int:
        """How many float32 partial kernel gradients fit in the scratch memory that a pass may take."""
        inputs = math.prod(self.target_shape if self.is_transposed else self.source_shape)
        allowed = max(_SMALL_SCRATCH_BYTES, inputs * self.dtype.itemsize * 3 // 4)
        return max(1, allowed // (4 * self.copies * self.weights))

    def weight_index(self, row_tap: Any, column_tap: Any, source: Any = 0, target: Any = 0) -> Any:
        """Where a weight is, from its group's `first_weight`. `source` and `target` are channels of the group.

        The window's rows are numbered through all of its planes.
        """
        tap = row_tap * self.columns.taps + column_tap
        if self.is_transposed:
            return target * self.source_channels + source - tap * (self.weights // self.taps)
        return source * self.target_channels + target + tap * (self.weights // self.taps)

    def first_weight(self, group: Any) -> Any:
        """Where a group's first tap is in a copy's weights."""
        if self.is_transposed:
            return group * self.source_width + (self.weights - self.weights // self.taps)
        return group * self.target_width

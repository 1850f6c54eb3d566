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

from pallas_ops._core.integers import ceil_div
from pallas_ops._core.precision import longest_sum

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
    down: int  # the stride of a forward pass, else 1
    up: int = 1  # the stride of a transposed pass, else 1

    def transposed(self) -> "Axis":
        pad = self.dilation * (self.taps - 1) - self.pad
        return Axis(self.targets, self.sources, self.taps, self.dilation, pad, self.up, self.down)

    @property
    def is_trivial(self) -> bool:
        return self.sources == self.targets == self.taps == 1 and self.pad == 0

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
        """The length of a phase, in runs of `up` targets. The pattern of taps repeats from run to run."""
        return ceil_div(self.targets, self.pitch * self.up)

    def terms(self, targets: range) -> list[Term]:
        """Those of some targets, in order. A tap lands on a source for one target in every `up`."""
        found = []
        for tap in range(self.taps):
            offset = -self.pad % self.up + self.dilation * tap
            for target in targets[-(offset + targets.start) % self.up :: self.up]:
                found.append(Term(target, tap, (offset + self.pitch * self.down * target) // (self.up * self.pitch)))
        return sorted(found)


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
        return cls(axis, ceil_div(axis.periods, ceil_div(axis.periods, max(most, 1))))

    @property
    def per_phase(self) -> int:
        return ceil_div(self.axis.periods, self.periods)

    @property
    def count(self) -> int:
        return self.per_phase * self.axis.phases

    @property
    def targets(self) -> int:
        """In a tile."""
        return self.periods * self.axis.up

    @property
    def sources(self) -> int:
        """In a tile, halo included."""
        axis = self.axis
        last = -axis.pad % axis.up + axis.pitch * axis.down * (self.targets - 1) + axis.dilation * (axis.taps - 1)
        return last // (axis.up * axis.pitch) + 1

    @property
    def own_sources(self) -> range:
        """The sources in the middle of a tile, between its halos."""
        count = self.periods * self.axis.down
        first = max(0, self.sources - count) // 2
        return range(first, first + count)

    def first_target(self, number: Any, phase: Any) -> Any:
        """Where the tile with this number in its phase starts."""
        return number * _step(self.targets * self.axis.pitch) + phase

    def first_source(self, number: Any, phase: Any) -> Any:
        axis = self.axis
        return number * _step(self.periods * axis.down * axis.pitch) + phase * axis.down + -axis.pad // axis.up

    @functools.cached_property
    def terms(self) -> tuple[Term, ...]:
        """A tile's terms, less those that fall outside the arrays in every tile."""
        axis = self.axis
        first, last = self.first_source(0, 0), self.first_source(self.per_phase - 1, axis.phases - 1)
        terms = axis.terms(range(min(self.targets, ceil_div(axis.targets, axis.pitch))))
        return tuple(t for t in terms if -last <= t.source * axis.pitch < axis.sources - first)


@dataclasses.dataclass(frozen=True)
class Pass:
    """Sources and targets are `[copies, batch, rows, columns, channels]`. Each copy has its own weights.

    The weights are always the forward pass's, `[copies, kh, kw, inputs in a group, outputs]`.
    """

    copies: int
    batch: int
    rows: Axis
    columns: Axis
    groups: int
    source_width: int  # channels in a group
    target_width: int
    dtype: np.dtype
    is_exact: bool  # whether float32 products must be better than TF32's
    is_transposed: bool = False

    def transposed(self) -> "Pass":
        return dataclasses.replace(
            self,
            rows=self.rows.transposed(),
            columns=self.columns.transposed(),
            source_width=self.target_width,
            target_width=self.source_width,
            is_transposed=not self.is_transposed,
        )

    def as_column(self) -> "Pass":
        """A 1-D pass as one column, which is the same bytes as one row. Others stay as they are."""
        return dataclasses.replace(self, rows=self.columns, columns=self.rows) if self.rows.is_trivial else self

    def as_row(self) -> "Pass":
        return dataclasses.replace(self, rows=self.columns, columns=self.rows) if self.columns.is_trivial else self

    @property
    def is_depthwise(self) -> bool:
        return self.source_width == self.target_width == 1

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
        return self.copies, self.batch, self.rows.sources, self.columns.sources, self.source_channels

    @property
    def target_shape(self) -> tuple[int, ...]:
        return self.copies, self.batch, self.rows.targets, self.columns.targets, self.target_channels

    @property
    def taps(self) -> int:
        return self.rows.taps * self.columns.taps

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
        """Where a weight is, from its group's `first_weight`. `source` and `target` are channels of the group."""
        tap = row_tap * self.columns.taps + column_tap
        if self.is_transposed:
            return target * self.source_channels + source - tap * (self.weights // self.taps)
        return source * self.target_channels + target + tap * (self.weights // self.taps)

    def first_weight(self, group: Any) -> Any:
        """Where a group's first tap is in a copy's weights."""
        if self.is_transposed:
            return group * self.source_width + (self.weights - self.weights // self.taps)
        return group * self.target_width

"""Which source positions each target position gathers.

In the forward pass the source is the input, and a target gathers its window. In the backward pass the source is the
cotangent, and an input gathers the windows that hold it. Those are consecutive too, so one kernel serves both passes.

Along either kind of axis the windows repeat: `period` targets later, they lie `advance` sources further on.
"""

import dataclasses
import enum
import math
from typing import NamedTuple

import numpy as np

from pallas_ops._core.integers import ceil_div

_MOST_MERGED_CHANNELS = 2**30  # that axes which pool nothing may make, since a channel's number is an int32


@dataclasses.dataclass(frozen=True)
class Adaptive:
    """Cut one interval into `source` equal cells, and again into `target`. A window is what a target's cell overlaps.

    Overlap is symmetric, so the gradient has the same rule with the sizes swapped. Neighbouring windows share at most
    one position.
    """

    source: int
    target: int

    @property
    def swapped(self) -> "Adaptive":
        return Adaptive(self.target, self.source)

    @property
    def advance(self) -> int:
        return self.source // math.gcd(self.source, self.target)

    @property
    def period(self) -> int:
        return self.target // math.gcd(self.source, self.target)

    def start[Position: (int, np.ndarray)](self, target: Position) -> Position:
        return target * self.source // self.target

    def stop(self, target: int) -> int:
        return ceil_div((target + 1) * self.source, self.target)

    @property
    def shortest(self) -> int:
        """The length of the shortest window. The longest has at most one position more."""
        return ceil_div(self.source, self.target)

    @property
    def longest(self) -> int:
        return self.span(1)

    def span(self, targets: int) -> int:
        """The most source positions that this many consecutive windows cover."""
        return min(self.source, ceil_div(self.period - 1 + targets * self.advance, self.period))


@dataclasses.dataclass(frozen=True)
class Fixed:
    """Windows of one size at one stride, which may reach into padding on both sides of the source.

    The stride is `advance` in the forward pass and `period` in the backward pass, and the other is 1.
    """

    source: int
    target: int
    size: int
    advance: int
    period: int
    offset: int  # in the forward pass, the start of the first window

    @property
    def swapped(self) -> "Fixed":
        offset = self.advance * self.period - self.size - self.offset
        return Fixed(self.target, self.source, self.size, self.period, self.advance, offset)

    def start[Position: (int, np.ndarray)](self, target: Position) -> Position:
        return (target * self.advance + self.offset) // self.period

    def stop(self, target: int) -> int:
        return (target * self.advance + self.offset + self.size) // self.period

    @property
    def shortest(self) -> int:
        return self.size // self.period

    @property
    def longest(self) -> int:
        return self.span(1)

    def span(self, targets: int) -> int:
        return ceil_div((targets - 1) * self.advance + self.size, self.period)


type Axis = Adaptive | Fixed

UNIT = Adaptive(1, 1)


def is_padded(axis: Axis) -> bool:
    """Whether some window reaches outside the source."""
    return axis.start(0) < 0 or axis.stop(axis.target - 1) > axis.source


def is_identity(axis: Axis) -> bool:
    return axis.source == axis.target and axis.longest == axis.advance == axis.period == 1 and axis.start(0) == 0


def shared_cut(axis: Axis, start: int, stop: int) -> int:
    """Where to cut a run of a window's positions, so that overlapping windows have most of their pieces in common.

    Divide the axis into blocks as long as a window. A window is then the end of one block and the start of the next.
    Each such piece is a shorter one and one more position, so a window of any length takes at most three new joins
    for each position that it advances.
    """
    into_block = (start - axis.start(0)) % axis.longest
    block_end = start - into_block + axis.longest
    if block_end < stop:
        return block_end
    return start + 1 if block_end == stop else stop - 1


def position_bits(axis: Axis) -> int:
    """How many low bits of a position tell it from the others in a window."""
    return (axis.longest - 1).bit_length()


class Sliding(NamedTuple):
    """A fixed window along one axis, as a caller gives it."""

    size: int
    stride: int
    before: int  # the padding
    after: int


type Window = Sliding | int  # An int is the output size of adaptive windows.


def axis_of(window: Window, source: int) -> Axis:
    """The forward pass's axis."""
    if not isinstance(window, Sliding):
        return Adaptive(source, window)
    target = (window.before + source + window.after - window.size) // window.stride + 1
    return Fixed(source, target, window.size, advance=window.stride, period=1, offset=-window.before)


class Reduction(enum.Enum):
    SUM = enum.auto()
    MEAN = enum.auto()  # Padding counts, as zeros.
    MEAN_OF_INPUTS = enum.auto()  # Padding does not count.
    MAXIMUM = enum.auto()
    ARGMAX = enum.auto()  # The maximum, and a *code* for where it was. The backward pass reads the codes.


class ByAxis[T](NamedTuple):
    """Something for each pooled axis, from the slowest to the fastest. An image has no `lines`."""

    rows: T
    lines: T
    columns: T


ROWS, LINES, COLUMNS = range(3)


@dataclasses.dataclass(frozen=True)
class Gather:
    """One pass, from `[planes, rows, lines, columns, channels]` of the source sizes to the same of the target sizes.

    A *plane* is all that is pooled together: one example or, with channels first, one channel of it.
    """

    planes: int
    axes: ByAxis[Axis]
    channels: int
    itemsize: int
    reduction: Reduction
    backward: bool = False

    @classmethod
    def of(cls, planes: int, axes: list[Axis], channels: int, itemsize: int, reduction: Reduction) -> "Gather":
        """A forward pass over up to three axes. Those at the end that pool nothing become channels."""
        axes = list(axes)
        while len(axes) > 1 and is_identity(axes[-1]) and axes[-1].source * channels < _MOST_MERGED_CHANNELS:
            channels *= axes.pop().source
        # Threads walk along rows, and tiles split them, so that is the place for a lone axis.
        rows, *inner = [axis for axis in axes if not (is_identity(axis) and axis.source == 1)] or [UNIT]
        lines, columns = [UNIT, UNIT, *inner][-2:]
        return cls(planes, ByAxis(rows, lines, columns), channels, itemsize, reduction)

    def transposed(self) -> "Gather":
        axes = ByAxis(*(axis.swapped for axis in self.axes))
        return dataclasses.replace(self, axes=axes, backward=not self.backward)

    @property
    def source_pitches(self) -> ByAxis[int]:
        """The elements from one source position to the next."""
        line = self.axes.columns.source * self.channels
        return ByAxis(self.axes.lines.source * line, line, self.channels)

    @property
    def target_pitches(self) -> ByAxis[int]:
        return self.transposed().source_pitches

    @property
    def source_plane(self) -> int:
        """The elements in a source plane."""
        return self.axes.rows.source * self.source_pitches.rows

    @property
    def target_plane(self) -> int:
        return self.axes.rows.target * self.target_pitches.rows

    @property
    def pixel_bytes(self) -> int:
        return self.channels * self.itemsize

    @property
    def compares(self) -> bool:
        """Whether the pass looks for maxima. Any other adds."""
        return self.reduction in (Reduction.MAXIMUM, Reduction.ARGMAX) and not self.backward

    @property
    def routes(self) -> bool:
        """Whether the pass is the gradient of a maximum, in which what a source gives depends on the target."""
        return self.reduction is Reduction.ARGMAX and self.backward

    @property
    def saves_codes(self) -> bool:
        return self.reduction is Reduction.ARGMAX and not self.backward

    @property
    def code_bits(self) -> ByAxis[int]:
        """A code holds the low bits of an input's position along each axis, with those of its column lowest."""
        return ByAxis(*(position_bits(axis.swapped if self.backward else axis) for axis in self.axes))

    @property
    def code_dtype(self) -> np.dtype:
        return np.dtype(np.uint8 if sum(self.code_bits) <= 8 else np.uint16)

    @property
    def source_itemsizes(self) -> list[int]:
        """Of the values, and then of the codes if there are any."""
        return [self.itemsize, self.code_dtype.itemsize] if self.routes else [self.itemsize]

    @property
    def target_itemsizes(self) -> list[int]:
        return self.transposed().source_itemsizes

    @property
    def name(self) -> str:
        return "pool_backward" if self.backward else "pool_forward"

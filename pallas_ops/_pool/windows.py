"""Which source positions each target position gathers.

Cut one interval into `source` equal cells, and again into `target` equal cells. A target's window is the source
cells that its own cell overlaps. Overlap is symmetric, so the gradient gathers by the same rule with the two sizes
swapped, and one kernel serves both passes. Neighbouring windows share at most one position.
"""

import dataclasses
import math

from pallas_ops._core.integers import ceil_div


@dataclasses.dataclass(frozen=True)
class Axis:
    source: int
    target: int

    @property
    def swapped(self) -> "Axis":
        return Axis(self.target, self.source)

    @property
    def ratio(self) -> tuple[int, int]:
        """`source / target` in lowest terms."""
        common = math.gcd(self.source, self.target)
        return self.source // common, self.target // common

    @property
    def shortest(self) -> int:
        """The length of the shortest window. The longest has at most one position more."""
        return ceil_div(self.source, self.target)

    @property
    def longest(self) -> int:
        return self.span(1)

    def span(self, targets: int) -> int:
        """The most source positions that this many consecutive windows cover."""
        n, m = self.ratio
        return min(self.source, ceil_div(m - 1 + targets * n, m))


@dataclasses.dataclass(frozen=True)
class Gather:
    """One pass, from `[planes, rows.source, columns.source, channels]` to the same with the target sizes."""

    planes: int
    rows: Axis
    columns: Axis
    channels: int
    itemsize: int
    backward: bool  # Forward, each sum is divided by its window's area. Backward, each term is, by its own window's.

    @property
    def source_pitch(self) -> int:
        """The elements in a source row."""
        return self.columns.source * self.channels

    @property
    def target_pitch(self) -> int:
        return self.columns.target * self.channels

    @property
    def source_plane(self) -> int:
        """The elements in a source plane."""
        return self.rows.source * self.source_pitch

    @property
    def target_plane(self) -> int:
        return self.rows.target * self.target_pitch

    @property
    def name(self) -> str:
        return "pool_backward" if self.backward else "pool_forward"

    def transposed(self) -> "Gather":
        return dataclasses.replace(self, rows=self.rows.swapped, columns=self.columns.swapped, backward=True)

    def simplified(self) -> "Gather":
        """The same pass over the same memory, with an axis that keeps its size merged into a neighbour."""
        gather = self
        unit = Axis(1, 1)
        if self.columns.source == self.columns.target and self.source_pitch < 2**30:
            gather = dataclasses.replace(self, columns=unit, channels=self.source_pitch)
        if gather.rows == unit:  # Threads walk along rows, and tiles split them, so that is the place for a long axis.
            gather = dataclasses.replace(gather, rows=gather.columns, columns=unit)
        return gather

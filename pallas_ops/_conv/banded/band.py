"""A row of taps as a banded matrix, and the tiles of an axis that it connects."""

import dataclasses
import functools
from typing import NamedTuple

from pallas_ops._conv.geometry import Axis
from pallas_ops._core.integers import ceil_div, round_up

OCTET = 8  # target columns in one product


def extent(axis: Axis) -> int:
    """Of the window, with its dilation."""
    return axis.dilation * (axis.taps - 1) + 1


class Patch(NamedTuple):
    """A part of the band. Its source `i` meets its target `j` at `offset + up * i - down * j` in the dilated window."""

    piece: int  # of the sources
    octet: int  # of the targets
    offset: int


@dataclasses.dataclass(frozen=True)
class Cut:
    """An axis in tiles of `targets`. Each has a multiple of `unit` sources.

    They start on a multiple of it too, so that copies are aligned, or with `is_flush` just where the window does.
    """

    axis: Axis
    targets: int
    unit: int = 1
    is_flush: bool = False

    @functools.cached_property
    def count(self) -> int:
        return ceil_div(self.axis.targets, self.targets)

    @property
    def step(self) -> int:
        """From one tile's sources to the next one's."""
        return self.targets * self.axis.down // self.axis.up

    @property
    def is_regular(self) -> bool:
        """Whether every tile has the same taps in the same places."""
        return self.count == 1 or self.targets * self.axis.down % (self.axis.up * self.unit) == 0

    @functools.cached_property
    def first(self) -> int:
        """The first tile's first source. An aligned tile that is the whole axis leaves out the padding."""
        first = ceil_div(-self.axis.pad, self.axis.up)
        if self.is_flush:
            return first
        return (first if self.count > 1 else max(first, 0)) // self.unit * self.unit

    @functools.cached_property
    def sources(self) -> int:
        axis = self.axis
        last = (axis.down * (min(self.targets, axis.targets) - 1) + extent(axis) - 1 - axis.pad) // axis.up
        last = last if self.count > 1 else min(last, axis.sources - 1)
        return round_up(max(last + 1 - self.first, 1), self.unit)

    def offsets(self, width: int) -> range:
        """Of all the patches with `width` sources that overlap the window, whether or not a tile has them."""
        axis = self.axis
        least = -axis.up * (width - 1)
        return range(
            least + (axis.up * self.first + axis.pad - least) % width, extent(axis) + axis.down * (OCTET - 1), width
        )


@functools.lru_cache(maxsize=256)
def patches(cut: Cut, width: int) -> tuple[Patch, ...]:
    """Those that hold a tap, in a tile whose sources are in pieces of `width`."""
    axis = cut.axis
    places = range(0, extent(axis), axis.dilation)
    within = {axis.up * i - axis.down * j for i in range(width) for j in range(OCTET)}
    offsets = {offset for offset in cut.offsets(width) if any(offset + n in places for n in within)}
    return tuple(
        Patch(piece, octet, offset)
        for piece in range(cut.sources // width)
        for octet in range(cut.targets // OCTET)
        if (offset := axis.up * (cut.first + piece * width) - axis.down * OCTET * octet + axis.pad) in offsets
    )

"""A row of taps as a banded matrix, and the tiles of an axis that it connects.

A depthwise layer has no channels to sum over, so it is no matrix product as it stands. But one row of its window takes
a *line* of sources, some adjacent columns of one row, to a line of targets through a Toeplitz matrix, the *band*:

                          targets
                         | a . . . |
    [ s0 s1 ... s5 ]  @  | b a . . |        for the taps a, b, c
                         | c b a . |
                         | . c b a |
                         | . . c b |
                         | . . . c |

Every line of a channel meets the same band, so the tensor cores multiply 16 lines by it at once. They take it in
*patches* of a few sources by 8 targets, and skip those that are all zeros.
"""

import dataclasses
import functools
from typing import NamedTuple

from pallas_ops._conv.family import MMA_N
from pallas_ops._conv.geometry import Axis
from pallas_ops._core.integers import ceil_div, round_up


@dataclasses.dataclass(frozen=True)
class DenseTiling:
    """An axis in tiles of adjacent targets. Unlike a `Tiling`, it leaves a dilation to the band's zeros.

    A tile has a multiple of `alignment` sources. They start on a multiple of it too, so that copies are aligned, or
    with `is_flush` just where the window does.
    """

    axis: Axis
    targets: int  # in a tile
    alignment: int = 1
    is_flush: bool = False

    @functools.cached_property
    def count(self) -> int:
        return ceil_div(self.axis.targets, self.targets)

    @functools.cached_property
    def step(self) -> int:
        """From one tile's sources to the next one's."""
        return self.targets * self.axis.down // self.axis.up

    @property
    def is_regular(self) -> bool:
        """Whether every tile has the same taps in the same places."""
        return self.count == 1 or self.targets * self.axis.down % (self.axis.up * self.alignment) == 0

    @functools.cached_property
    def first(self) -> int:
        """The first tile's first source, which is negative in the padding."""
        first = ceil_div(-self.axis.pad, self.axis.up)
        if self.is_flush:
            return first
        if self.count == 1:  # A tile that is the whole axis leaves out the padding.
            first = max(first, 0)
        return first // self.alignment * self.alignment

    @functools.cached_property
    def sources(self) -> int:
        """In a tile, halo included."""
        axis = self.axis
        last_target = min(self.targets, axis.targets) - 1
        last = (axis.down * last_target + axis.extent - 1 - axis.pad) // axis.up
        if self.count == 1:
            last = min(last, axis.sources - 1)
        return round_up(max(last + 1 - self.first, 1), self.alignment)


class Patch(NamedTuple):
    """A part of the band. Patches with the same offset hold the same taps.

    Its source `i` meets its target `j` at the *position* `offset + up * i - down * j` of the dilated window.
    """

    source: int  # its first, in the line
    fragment: int  # which 8 targets of the line it has
    offset: int


@dataclasses.dataclass(frozen=True)
class Band:
    """The band of a line, in patches of `patch_sources` by 8 targets."""

    line: DenseTiling
    patch_sources: int

    @functools.cached_property
    def overlapping_offsets(self) -> range:
        """Of all the patches that overlap the window, whether or not a line is long enough to have them."""
        axis = self.line.axis
        least = -axis.up * (self.patch_sources - 1)
        first_patch = axis.up * self.line.first + axis.pad
        start = least + (first_patch - least) % self.patch_sources
        return range(start, axis.extent + axis.down * (MMA_N - 1), self.patch_sources)

    @functools.cached_property
    def patches(self) -> list[Patch]:
        """Those of a line that hold a tap, source by source."""
        axis = self.line.axis
        taps = range(0, axis.extent, axis.dilation)
        inside = {axis.up * i - axis.down * j for i in range(self.patch_sources) for j in range(MMA_N)}
        with_taps = {offset for offset in self.overlapping_offsets if any(offset + n in taps for n in inside)}
        found = []
        for source in range(0, self.line.sources, self.patch_sources):
            for fragment in range(self.line.targets // MMA_N):
                offset = axis.up * (self.line.first + source) - axis.down * MMA_N * fragment + axis.pad
                if offset in with_taps:
                    found.append(Patch(source, fragment, offset))
        return found

    @functools.cached_property
    def sources(self) -> list[int]:
        """The different first sources of those patches."""
        return sorted({patch.source for patch in self.patches})

    @functools.cached_property
    def offsets(self) -> list[int]:
        """Their different offsets."""
        return sorted({patch.offset for patch in self.patches})

    def positions(self, first_offset: int, last_offset: int, last_source: int) -> range:
        """Those that the patches between two offsets reach with their sources up to `last_source`."""
        axis = self.line.axis
        return range(first_offset - axis.down * (MMA_N - 1), last_offset + axis.up * last_source + 1)


@functools.lru_cache(maxsize=256)
def band_of(line: DenseTiling, patch_sources: int) -> Band:
    """The same object for all the candidate tiles with this line, so that its patches are found once."""
    return Band(line, patch_sources)

"""Tile plans for the banded kernel."""

import dataclasses
import functools
import math

import jax

from pallas_ops._conv.banded.band import OCTET, Cut, Patch, patches
from pallas_ops._conv.banded.layout import Place, Planes, View
from pallas_ops._conv.family import OneKernel
from pallas_ops._conv.geometry import Pass
from pallas_ops._core.card import LINE_BYTES, REGISTERS, VECTOR_BYTES, WARP, Card, Needs
from pallas_ops._core.integers import ceil_div

RUN = 16  # lines in one product of the target
BATCH_WORDS = 32  # that a thread has in flight, where a whole tile does not fit in registers

_OTHER_REGISTERS = 40  # addresses, bounds and counters
_RUN_REGISTERS = 12  # those of each further run in a sheaf, with its sources in flight
_MOST_REGISTERS = 240
_SPARE_REGISTERS = 1.12, 1.27  # ptxas takes more than it needs where it can, and most for the target.


@dataclasses.dataclass(frozen=True)
class Tile:
    """What a block has in shared memory at a time. Its targets are lines, each of `octets` times 8 columns."""

    view: View
    channels: int
    images: int
    height: int
    segments: int  # the lines in a row
    octets: int
    depth: int
    is_flush: bool

    @functools.cached_property
    def depths(self) -> Cut:
        return Cut(self.view.depths, self.depth)

    @functools.cached_property
    def rows(self) -> Cut:
        return Cut(self.view.rows, self.height)

    @functools.cached_property
    def line(self) -> Cut:
        return Cut(self.view.columns, self.octets * OCTET, OCTET, self.is_flush)

    @property
    def lines(self) -> int:
        return math.prod(self.line_grid)

    @property
    def line_grid(self) -> tuple[int, int, int, int]:
        return self.segments, self.height, self.depth, self.images

    @functools.cached_property
    def grid(self) -> Place:
        conv = self.view.conv
        slabs, batches = ceil_div(conv.groups, self.channels), ceil_div(conv.batch, self.images)
        return Place(slabs, ceil_div(self.line.count, self.segments), self.rows.count, self.depths.count, batches)

    @property
    def count(self) -> int:
        """In a slab of channels."""
        return math.prod(self.grid[1:])

    @functools.cached_property
    def sources(self) -> Planes:
        width = (self.segments - 1) * self.line.step + self.line.sources
        size = Place(self.channels, width, self.rows.sources, self.depths.sources, self.images)
        return Planes(self.view, True, size, self.segments, self.line.step)

    @functools.cached_property
    def targets(self) -> Planes:
        size = Place(self.channels, self.segments * self.line.targets, self.height, self.depth, self.images)
        return Planes(self.view, False, size, self.segments, self.line.targets)

    @property
    def chunk(self) -> int:
        """The columns in a row of `ldmatrix`."""
        return VECTOR_BYTES // self.view.conv.dtype.itemsize

    @functools.cached_property
    def target_patches(self) -> tuple[Patch, ...]:
        return patches(self.line, self.chunk)

    @functools.cached_property
    def gradient_patches(self) -> tuple[Patch, ...]:
        return patches(self.line, OCTET)

    def _positions(self, offsets: range, last_source: int) -> range:
        axis = self.view.columns
        return range(offsets[0] - axis.down * (OCTET - 1), offsets[-1] + axis.up * last_source + 1)

    @functools.cached_property
    def table_row(self) -> range:
        """The places in the dilated window at which some lane's word of the band starts."""
        offsets = [patch.offset for patch in self.target_patches]
        return self._positions(range(min(offsets), max(offsets) + 1), self.chunk * 3 // 4)

    @property
    def table_pitch(self) -> int:
        """The words of a channel's bands. It is odd, so that neighbouring channels lie in different banks."""
        return self.view.row_taps * len(self.table_row) | 1

    @property
    def diagonals(self) -> range:
        """The places in the dilated window of all the gradient's sums."""
        return self._positions(self.line.offsets(OCTET), OCTET - 1)


@dataclasses.dataclass(frozen=True)
class Work:
    """What the warps of a block do with a tile, which settles the kernel's code."""

    tile: Tile
    with_target: bool
    with_gradient: bool
    warps: int
    shares: int = 1  # the warps between which the gradient's rows of taps are divided
    teams: int = 1  # the blocks between which they are divided
    sheaf: int = 1  # the runs of the target that a warp does at once, with one load of the band

    @property
    def conv(self) -> Pass:
        return self.tile.view.conv

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def sheaves(self) -> int:
        """In a tile."""
        return self.tile.channels * ceil_div(self.tile.lines, RUN * self.sheaf)

    @property
    def held(self) -> int:
        """The channels whose gradients a warp sums."""
        return ceil_div(self.tile.channels, self.warps)

    @property
    def pairs(self) -> int:
        """Of rows of taps, whose gradients a warp sums."""
        return ceil_div(self.tile.view.row_taps, 2 * self.shares * self.teams)

    @property
    def splits(self) -> int:
        """The warps that sum the same weights' gradients over different lines."""
        return self.warps * self.held // (self.tile.channels * self.shares)

    @property
    def gradient_runs(self) -> int:
        """The most that a warp does in a tile. Each has as many lines as a product is deep."""
        return ceil_div(self.tile.lines, 2 * self.tile.chunk * self.splits)

    @property
    def fetched(self) -> tuple[Planes, ...]:
        return (self.tile.sources, self.tile.targets)[: 1 + self.with_gradient]

    @functools.cached_property
    def tile_words(self) -> int:
        """That a thread fetches."""
        return sum(planes.sweep(self.threads).moves * planes.parcel_words for planes in self.fetched)

    @functools.cached_property
    def sum_registers(self) -> int:
        offsets = {patch.offset for patch in self.tile.gradient_patches}
        return 4 * self.held * self.pairs * len(offsets) * self.with_gradient

    @functools.cached_property
    def _product_registers(self) -> int:
        tile = self.tile
        target = 4 * tile.octets * self.sheaf + _RUN_REGISTERS * (self.sheaf - 1)
        target += len({patch.offset for patch in tile.target_patches})
        return _OTHER_REGISTERS + self.sum_registers + (target if self.with_target else 2 * tile.octets)

    @property
    def most_registers(self) -> int:
        return min(_MOST_REGISTERS, REGISTERS // self.threads)

    @property
    def fetches_ahead(self) -> bool:
        """Whether the next tile waits in registers while the warps multiply."""
        return self._product_registers + self.tile_words <= self.most_registers

    @property
    def registers(self) -> int:
        if self.fetches_ahead:
            return self._product_registers + self.tile_words
        return max(self._product_registers, _OTHER_REGISTERS + self.sum_registers + BATCH_WORDS)

    @functools.cached_property
    def buffers(self) -> dict[str, int]:
        """The bytes of each, in order. The zeros start in the first bank."""
        tile, itemsize = self.tile, self.conv.dtype.itemsize
        return {
            "zeros": max(tile.line.sources, tile.line.targets) * itemsize + LINE_BYTES,
            "sources": tile.sources.elements * itemsize,
            "targets": tile.targets.elements * tile.targets.dtype.itemsize,
            "table": 4 * tile.channels * tile.table_pitch * self.with_target,
            "bias": 4 * tile.channels * self.with_target,
        }

    @functools.cached_property
    def shared_bytes(self) -> int:
        """The gradient's diagonals are summed last, in the place of the buffers."""
        return max(sum(self.buffers.values()), 4 * self.warps * OCTET * len(self.tile.diagonals) * self.with_gradient)

    def resident(self, card: Card) -> int:
        taken = min(self.most_registers, int(self.registers * _SPARE_REGISTERS[self.with_target]))
        return card.resident_blocks(self.threads, taken, self.shared_bytes)


@dataclasses.dataclass(frozen=True)
class BandedPlan(OneKernel):
    work: Work
    workers: int  # the blocks that take turns at a slab's tiles

    @property
    def turns(self) -> int:
        return ceil_div(self.work.tile.count, self.workers)

    @property
    def block_grid(self) -> tuple[int, int, int, int]:
        """Neighbouring slabs share cache lines, so they start together."""
        return self.work.tile.grid.channel, self.work.teams, self.workers, self.work.conv.copies

    @property
    def parts(self) -> int:
        return self.workers * self.work.splits

    @property
    def needs(self) -> Needs:
        return Needs(self.work.shared_bytes)

    def slower(self, card: Card) -> str | None:
        return None

    def run(self, source: jax.Array, **arrays: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        from pallas_ops._conv.banded import kernel

        return kernel.run(self, source, **arrays)

"""Tile plans for the banded kernel."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator

import jax

from pallas_ops._conv.banded.band import OCTET, Cut, Patch, extent, patches
from pallas_ops._conv.banded.layout import Place, Planes, View
from pallas_ops._conv.family import OneKernel
from pallas_ops._conv.geometry import Pass
from pallas_ops._core.card import VECTOR_BYTES, WARP, Card, Needs
from pallas_ops._core.integers import ceil_div, round_up

RUN = 16  # lines in one product of the target
BATCH_WORDS = 32  # that a thread has in flight, where a whole tile does not fit in registers

_MOST_STRIDE, _MOST_EXTENT = 4, 320  # Beyond these, the band is mostly zeros.
_FEW_TAPS = 25  # Channels last, the rolling kernel does that many at about the speed of a copy.
_MOST_OCTETS = 8  # in a line
_MOST_MOVES = 32  # of a tile, which are unrolled
_OTHER_REGISTERS = 40  # addresses, bounds and counters
_MOST_REGISTERS = 240
_SPARE_REGISTERS = 1.12, 1.27  # ptxas takes more than it needs where it can, and most for the target.
_TRUNCATION = 4  # The tensor cores' sums lose this many times as much at each step as rounded ones do.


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

    @property
    def conv(self) -> Pass:
        return self.tile.view.conv

    @property
    def threads(self) -> int:
        return self.warps * WARP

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
        target = 4 * tile.octets + len({patch.offset for patch in tile.target_patches})
        return _OTHER_REGISTERS + self.sum_registers + (target if self.with_target else 2 * tile.octets)

    @property
    def most_registers(self) -> int:
        return min(_MOST_REGISTERS, 65536 // self.threads)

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
        """The bytes of each, in order."""
        tile, itemsize = self.tile, self.conv.dtype.itemsize
        return {
            "sources": tile.sources.elements * itemsize,
            "targets": tile.targets.elements * tile.targets.dtype.itemsize,
            "zeros": max(tile.line.sources, tile.line.targets) * itemsize,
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


def _views(conv: Pass) -> Iterator[View]:
    """The band follows the longer side of the window, if that side is contiguous or no side is."""
    for is_swapped in (False, True)[: 1 + (len(conv.axes) == 2)]:
        view = View(conv, is_swapped)
        rows, columns = view.rows, view.columns
        if conv.channels_first:
            is_wanted = not is_swapped or rows.is_trivial
        else:
            is_wanted = not is_swapped or columns.taps > rows.taps
        is_narrow = max(map(extent, conv.axes)) <= _MOST_EXTENT
        if is_wanted and is_narrow and min(columns.up, columns.down) == 1:
            yield view


def _even(size: int, mosts: tuple[int, ...], multiple: int = 1) -> list[int]:
    """For each of `mosts`, the smallest tile that covers `size` in as few tiles as that one does."""
    found = (round_up(ceil_div(size, ceil_div(size, most)), multiple) for most in mosts)
    return list(dict.fromkeys(min(size, each) for each in found))


def _shapes(view: View) -> Iterator[tuple[int, int, int, int, int]]:
    """Images, rows, segments, octets and depth. A run's lines are rows where there are enough, and else segments."""
    rows, across, up = view.rows, ceil_div(view.columns.targets, OCTET), view.columns.up
    lines = [(1, octets) for octets in _even(across, (_MOST_OCTETS, _MOST_OCTETS // 2)[: len(view.conv.axes) - 1], up)]
    if rows.targets * view.depths.targets < RUN and across > _MOST_OCTETS:
        lengths = (round_up(octets, up) for octets in (3, 5, 7))  # An odd one has no bank conflicts.
        lines = [(n, octets) for octets in lengths for n in _even(ceil_div(across, octets), (RUN, 2 * RUN, 4 * RUN))]
    heights = _even(rows.targets, (RUN, 2 * RUN, 4 * RUN), rows.up)
    depths = _even(view.depths.targets, (1, 2, 4, 8, 16), view.depths.up)
    for (segments, octets), height, depth in itertools.product(lines, heights, depths):
        counts = {max(1, n * RUN // (depth * height * segments)) for n in (1, 2, 4, 7, 8, 16)}
        is_whole = (depth, height) == (view.depths.targets, rows.targets)
        for images in _even(view.conv.batch, (1, *sorted(counts)) if is_whole else (1,)):
            yield images, height, segments, octets, depth


def _works(card: Card, tile: Tile, with_target: bool, with_gradient: bool) -> Iterator[Work]:
    """For each size of block, the rows of taps are divided no more than the registers demand, or twice as much."""
    for warps in (4, 8, 16):
        divisions = [(1, 1)]
        if with_gradient:
            spare, pairs = max(1, warps // tile.channels), ceil_div(tile.view.row_taps, 2)
            divisions = [(min(n, spare), ceil_div(n, spare)) for n in (1, 2, 4, 8, 16, 32) if n < 2 * pairs]
        works = (Work(tile, with_target, with_gradient, warps, *division) for division in divisions)
        if tile.sources.sweep(warps * WARP).moves <= _MOST_MOVES >= tile.targets.sweep(warps * WARP).moves:
            for work in itertools.islice((work for work in works if work.registers <= work.most_registers), 2):
                if work.shared_bytes <= card.shared_bytes and not (with_target and work.teams > 1):
                    yield work


def _plans(card: Card, work: Work) -> Iterator[BandedPlan]:
    """Workers for a few whole waves of blocks, as far as the partial gradients' size and accuracy allow."""
    conv, tile = work.conv, work.tile
    least, most = 1, tile.count
    if work.with_gradient:
        turns = conv.longest_sum // (_TRUNCATION * work.gradient_runs * tile.octets)
        least, most = ceil_div(tile.count, turns), min(most, conv.most_parts // work.splits)
    wave = card.multiprocessors * work.resident(card) / (tile.grid.channel * work.teams * conv.copies)
    if least <= most:
        for workers in dict.fromkeys(min(max(least, int(n * wave)), most) for n in (1, 2, 3, 4)):
            yield BandedPlan(work, ceil_div(tile.count, ceil_div(tile.count, workers)))


def candidates(card: Card, conv: Pass, *, with_target: bool, with_gradient: bool) -> Iterator[BandedPlan]:
    stride = max(max(axis.up, axis.down) for axis in conv.axes)
    if not conv.is_depthwise or conv.is_exact or stride > _MOST_STRIDE:
        return
    if conv.taps <= _FEW_TAPS and not conv.channels_first:
        return
    slabs = [n for n in (1, 2, 4, 8, 16, 32, 64) if n < 2 * conv.groups]
    for view in _views(conv):
        # A flush start spares the gradient some sums. It needs channels last, where any column is aligned.
        aligned, flush = (len(Cut(view.columns, OCTET, OCTET, flag).offsets(OCTET)) for flag in (False, True))
        starts = (False, True) if flush < aligned and with_gradient and not conv.channels_first else (False,)
        for shape, channels, is_flush in itertools.product(_shapes(view), slabs, starts):
            tile = Tile(view, channels, *shape, is_flush)
            fits = (tile.sources.elements + tile.targets.elements) * conv.dtype.itemsize <= card.shared_bytes
            if fits and all(cut.is_regular for cut in (tile.depths, tile.rows, tile.line)) and tile.target_patches:
                for work in _works(card, tile, with_target, with_gradient):
                    yield from _plans(card, work)

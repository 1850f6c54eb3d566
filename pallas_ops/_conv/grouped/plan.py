"""Plans for the grouped kernels: what a block's warps do, its tile, and how many blocks there are.

The tensor cores take channels in eights. A *pack* is the fewest groups whose source and target channels both come in
eights, with block-diagonal weights. Or it is one group, padded with zeros. A block owns a few adjacent packs.
A *run* is the 16 pixels that one product takes.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from pallas_ops._conv.family import FULL_WIDTH, GRADIENT, MMA_M, MMA_N, Goal, cudnn_wins, has_slow_gradient
from pallas_ops._conv.geometry import Pass, Tiling
from pallas_ops._conv.grouped.buffer import CHUNK_BYTES, Buffer
from pallas_ops._core.card import WARP, WARPGROUP, Card, Needs
from pallas_ops._core.integers import ceil_div, round_up

FULL_BLOCK = 8  # warps
MOST_SUM_REGISTERS = 144  # of a thread, for its part of the kernel gradient
STREAM_AHEAD = 2  # products whose streamed weights are loading
_FEW_TAPS = 3  # In so short a row of the window, a stride's bank conflicts hide behind the memory's time.
_MOST_INTERLEAVE = 8  # the largest stride for which a tile's columns are interleaved
_WIDEST = 192  # Wider groups fill cuDNN's tiles well enough, whatever their width.
_LEAST_FILL = 0.6  # the share of the multiprocessors that a kernel gradient needs to beat XLA's

# Registers for addresses, bounds and counters
_TARGET_REGISTERS = 52
_GRADIENT_REGISTERS = 44
_CHANNELS_FIRST_REGISTERS = 24
_FUSED_REGISTERS = 5  # in a block that gives both results, for each byte of an element


class Box[T](NamedTuple):
    """A value for each axis of a tile."""

    plane: T
    row: T
    column: T


@dataclasses.dataclass(frozen=True)
class BlockWork:
    """How a block's warps divide the products, whatever the tile."""

    conv: Pass
    goal: Goal
    pack_groups: int = 1  # the groups in a pack
    packs: int = 1  # in a block
    n_fragments: int = 1  # of 8 target channels, in a warp
    pixel_warps: int = 1  # that do the same work on different pixels
    tap_warps: int = 1  # that share a pack's taps and source channels, for the kernel gradient
    tap_blocks: int = 1  # that do so
    is_streamed: bool = False  # whether the weights come from global memory for each use, or stay in registers
    runs_at_once: int = 1  # that a warp multiplies by one load of streamed weights
    # For the kernel gradient, a wide group may be cut into slices, with a block for each pair. Its pack is those two.
    source_slices: int = 1
    target_slices: int = 1

    @property
    def mma_k(self) -> int:
        """The depth of one product, in elements."""
        return 2 * CHUNK_BYTES // self.conv.dtype.itemsize

    @property
    def source_width(self) -> int:
        """A pack's source channels."""
        return self.pack_groups * self.conv.source_width // self.source_slices

    @property
    def target_width(self) -> int:
        return self.pack_groups * self.conv.target_width // self.target_slices

    @functools.cached_property
    def pack_sources(self) -> int:
        """A pack's source channels, with their padding. A streamed product has channels of one tap only."""
        return round_up(self.source_width, self.mma_k if self.is_streamed else MMA_N)

    @property
    def warp_targets(self) -> int:
        """The target channels of a warp."""
        return self.n_fragments * MMA_N

    @functools.cached_property
    def pack_targets(self) -> int:
        """A pack's target channels, with their padding."""
        return round_up(self.target_width, self.warp_targets)

    @property
    def is_padded(self) -> bool:
        return self.pack_sources > self.source_width or self.pack_targets > self.target_width

    @property
    def channel_tiles(self) -> int:
        """The blocks between which the packs are divided."""
        return self.conv.groups // (self.pack_groups * self.packs)

    @property
    def pack_grid(self) -> tuple[int, int, int]:
        """The blocks between which the gradient of the same groups is divided, fastest axis first."""
        return self.tap_blocks, self.source_slices, self.target_slices

    @property
    def is_large(self) -> bool:
        """Whether a group's weights, or their gradient, do not fit in a block's registers."""
        if self.goal.target:
            return self.is_streamed
        return self.conv.weights // self.conv.groups > FULL_BLOCK * WARP * MOST_SUM_REGISTERS

    @property
    def channel_warps(self) -> int:
        """The warps between which a pack's target channels are divided."""
        return self.pack_targets // self.warp_targets

    @property
    def warp_grid(self) -> tuple[int, int, int, int]:
        """A block's warps, fastest axis first. Any further warps only help to copy."""
        return self.channel_warps, self.tap_warps, self.packs, self.pixel_warps

    @functools.cached_property
    def warps(self) -> int:
        """That multiply."""
        return math.prod(self.warp_grid)

    @functools.cached_property
    def m_fragments(self) -> int:
        """Of 16 rows of the kernel gradient, in a warp. A row is a source channel at some tap."""
        return ceil_div(self.conv.taps * self.pack_sources, MMA_M * self.tap_warps * self.tap_blocks)

    @functools.cached_property
    def fragment_registers(self) -> int:
        """For a warp's part of the gradient, for its sums and the weights that stream past, or for its weights."""
        if self.goal.gradient:
            return 4 * self.m_fragments * self.n_fragments
        if self.is_streamed:
            sums = 4 * self.runs_at_once * self.n_fragments
            weights = 2 * (STREAM_AHEAD + 1) * self.n_fragments
            return sums + weights + 5 * self.runs_at_once  # A run also has four words of sources, and their address.
        return self.conv.taps * self.pack_sources * self.conv.dtype.itemsize // CHUNK_BYTES * self.n_fragments

    @functools.cached_property
    def registers(self) -> int:
        """ptxas's count, roughly."""
        if self.goal.gradient:
            others = _GRADIENT_REGISTERS + 3 * self.m_fragments
        elif self.is_streamed:
            others = _TARGET_REGISTERS
        else:
            others = _TARGET_REGISTERS + 8 * self.n_fragments
        if self.conv.channels_first:
            others += _CHANNELS_FIRST_REGISTERS
        return self.fragment_registers + others


def registers_of(works: Sequence[BlockWork]) -> int:
    """A warp with one work still keeps some addresses of the other."""
    others = _FUSED_REGISTERS * works[0].conv.dtype.itemsize if len(works) > 1 else 0
    return max(work.registers for work in works) + others


def threads_of(works: Sequence[BlockWork]) -> int:
    """Of a block that has warps for each."""
    return round_up(sum(work.warps for work in works) * WARP, WARPGROUP)


@dataclasses.dataclass(frozen=True)
class GroupedPlan:
    works: tuple[BlockWork, ...]  # for the target, for the kernel gradient, or for both, each with its own warps
    tilings: Box[Tiling]
    stages: int  # tiles that are loading or loaded
    workers: int = 1  # the blocks that share out the tiles with the same channels
    is_staggered: bool = False  # whether half the warps load before their products, and the others store after theirs

    @property
    def work(self) -> BlockWork:
        """The first. They have the same packs."""
        return self.works[0]

    @property
    def goal(self) -> Goal:
        return Goal(target=self.works[0].goal.target, gradient=self.works[-1].goal.gradient)

    @property
    def gradient(self) -> BlockWork | None:
        """The work for the kernel gradient, if the plan has one."""
        return self.works[-1] if self.goal.gradient else None

    @functools.cached_property
    def threads(self) -> int:
        return threads_of(self.works)

    @property
    def copying_threads(self) -> int:
        """That share a tile's loads, or its stores."""
        return self.threads // 2 if self.is_staggered else self.threads

    @property
    def block_grid(self) -> tuple[int, int, int, int]:
        """Fastest axis first."""
        return math.prod(self.work.pack_grid), self.work.channel_tiles, self.workers, self.work.conv.copies

    @property
    def blocks(self) -> int:
        return math.prod(self.block_grid)

    @property
    def tile_grid(self) -> tuple[int, int, int, int]:
        """The tiles that have the same channels, fastest axis first."""
        return self.tilings.column.count, self.tilings.row.count, self.tilings.plane.count, self.work.conv.batch

    @functools.cached_property
    def pixels(self) -> int:
        """The targets in a tile that use one set of taps. Unless the pass has an `up`, that is all of them."""
        return math.prod(tiling.periods for tiling in self.tilings)

    @functools.cached_property
    def runs(self) -> int:
        """That cover those pixels."""
        return round_up(ceil_div(self.pixels, MMA_M), self.work.runs_at_once)

    @functools.cached_property
    def source_buffer(self) -> Buffer:
        work = self.work
        conv = work.conv
        stride = conv.columns.period_sources
        return Buffer(
            planes=self.tilings.plane.sources,
            rows=self.tilings.row.sources,
            columns=self.tilings.column.sources,
            run_columns=self.tilings.column.periods,
            packs=work.packs,
            width=work.source_width,
            padded_width=work.pack_sources,
            itemsize=conv.dtype.itemsize,
            access_bytes=MMA_N * conv.dtype.itemsize if self.goal == GRADIENT else CHUNK_BYTES,
            channels_first=conv.channels_first,
            interleave=stride if conv.columns.taps > _FEW_TAPS and stride <= _MOST_INTERLEAVE else 1,
        )

    @functools.cached_property
    def target_buffer(self) -> Buffer:
        """For the targets or their cotangents. It is one row, with whole runs for each set of taps in turn."""
        work = self.work
        conv = work.conv
        pixels = conv.tap_sets * self.runs * MMA_M
        return Buffer(
            columns=pixels,
            run_columns=pixels,
            packs=work.packs,
            width=work.target_width,
            padded_width=max(work.pack_targets for work in self.works),
            itemsize=conv.target_dtype.itemsize,
            access_bytes=MMA_N * conv.target_dtype.itemsize,
            channels_first=conv.channels_first,
        )

    @property
    def stage_elements(self) -> int:
        """Shared memory starts with a ring of stages. Each has sources and, for the kernel gradient, cotangents."""
        if self.goal.gradient:
            return self.source_buffer.elements + self.target_buffer.elements
        return self.source_buffer.elements

    @property
    def ring_elements(self) -> int:
        return self.stages * self.stage_elements

    @functools.cached_property
    def shared_bytes(self) -> int:
        """After the ring come the targets. The kernel gradient's warps add up their sums in the place of both."""
        size = self.ring_elements * self.work.conv.dtype.itemsize
        if self.goal.target:
            size += (2 if self.is_staggered else 1) * self.target_buffer.elements * self.target_buffer.itemsize
        work = self.gradient
        if work is None or work.pixel_warps == 1:
            return size
        return max(size, 4 * work.fragment_registers * WARP * (work.warps // work.pixel_warps))

    def resident(self, card: Card) -> int:
        """The blocks that fit on a multiprocessor."""
        return card.resident_blocks(self.threads, registers_of(self.works), self.shared_bytes)

    @property
    def needs(self) -> Needs:
        return Needs(self.shared_bytes)

    def slower(self, card: Card) -> str | None:
        work = self.work
        conv = work.conv
        widest = 2 * FULL_WIDTH - 1 if conv.channels_first else _WIDEST
        if conv.width > widest or (len(conv.axes) == 3 and conv.width % FULL_WIDTH == 0):
            return cudnn_wins(conv)
        # The limit on partial gradients leaves too few blocks to fill the card.
        is_starved = self.workers == conv.most_partials and self.blocks < _LEAST_FILL * card.multiprocessors
        if work.is_large and is_starved and not has_slow_gradient(conv):
            return "the gradient of so large a kernel would need more scratch memory to fill the card"
        if conv.width in (FULL_WIDTH, 2 * FULL_WIDTH):
            return _slower_at_full_width(card, work)
        return None


def _slower_at_full_width(card: Card, work: BlockWork) -> str | None:
    """At the widths that fill cuDNN's tiles, the kernels win only the cases that it does badly, and most narrowly."""
    conv = work.conv
    if work.is_large and len(conv.axes) == 2 and conv.rows.is_trivial and conv.taps > _FEW_TAPS:
        return None  # a long 1-D window
    too_close = card.too_close(f"a group of {conv.width} channels")
    if conv.source_width != conv.target_width:
        return too_close if conv.width > FULL_WIDTH else None
    if work.is_large and (work.goal.gradient or conv.width > FULL_WIDTH):
        return cudnn_wins(conv)
    if conv.taps == 1:
        return too_close
    if work.goal.gradient and has_slow_gradient(conv):
        return None

    has_up = any(axis.up > 1 for axis in conv.axes)
    is_strided = has_up or any(axis.down > 1 for axis in conv.axes)
    is_16_bit = conv.dtype.itemsize == 2
    if work.goal.gradient:
        return too_close if is_strided or not is_16_bit else cudnn_wins(conv)
    return too_close if has_up or (is_strided and is_16_bit) else cudnn_wins(conv)

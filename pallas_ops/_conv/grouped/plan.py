"""Tile plans for the tensor-core kernels.

A *unit* is the fewest groups whose source and target channels both come in eights, the tensor cores' width. Narrow
groups are packed into one block-diagonal unit. A block's *slab* is a few adjacent units.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import jax

from pallas_ops._conv.family import FULL_WIDTH, cudnn_wins, has_slow_gradient
from pallas_ops._conv.geometry import Pass, Tiling
from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES, WARP, WARPGROUP, Card, Needs
from pallas_ops._core.integers import ceil_div, round_up

OCTET = 8  # channels
CHUNK_BYTES = VECTOR_BYTES  # of one asynchronous copy, and of one row of `ldmatrix`
RUN = 16  # pixels in one product
_MOST_WARPS = 16  # More would leave a thread fewer than 128 registers.
_MOST_STRIDE = 4  # An input gradient has code for each of a stride's sets of targets.


def groups_per_unit(conv: Pass) -> int:
    return OCTET // math.gcd(OCTET, conv.source_width, conv.target_width)


@dataclasses.dataclass(frozen=True)
class Buffer:
    """Pixels of a slab in shared memory."""

    rows: int
    columns: int
    run_columns: int  # after which a run of pixels goes on in the next row
    channels: int
    itemsize: int
    access_bytes: int  # that a warp reads or writes of each pixel at once

    @property
    def pitch(self) -> int:
        """In elements: an odd number of accesses, so that adjacent pixels fall in different banks."""
        return (ceil_div(self.channels * self.itemsize, self.access_bytes) | 1) * self.access_bytes // self.itemsize

    @property
    def row_pitch(self) -> int:
        """In elements: padded so that a run which wraps to the next row goes on in the next banks."""
        padding = (self.run_columns - self.columns) * self.pitch % (LINE_BYTES // self.itemsize)
        return self.columns * self.pitch + padding

    @property
    def pixels(self) -> int:
        return self.rows * self.columns

    @property
    def size(self) -> int:
        return self.rows * self.row_pitch


@dataclasses.dataclass(frozen=True)
class GroupedPlan:
    conv: Pass
    is_gradient: bool
    rows: Tiling
    columns: Tiling
    units: int  # in a slab
    octets: int  # of target channels, for one warp
    tap_splits: int  # warps that share a unit's taps and source channels; 1 except for the kernel gradient
    pixel_splits: int  # warps that do the same work on different pixels
    stages: int  # tiles that are loading or loaded
    workers: int  # blocks that share a slab's tiles

    @property
    def unit_sources(self) -> int:
        return groups_per_unit(self.conv) * self.conv.source_width

    @property
    def unit_targets(self) -> int:
        return groups_per_unit(self.conv) * self.conv.target_width

    @property
    def slabs(self) -> int:
        return self.conv.groups // (groups_per_unit(self.conv) * self.units)

    @property
    def warp_grid(self) -> tuple[int, int, int, int]:
        """A block's warps, fastest axis first. Any further warps only help to copy."""
        return self.unit_targets // (OCTET * self.octets), self.tap_splits, self.units, self.pixel_splits

    @property
    def threads(self) -> int:
        return round_up(math.prod(self.warp_grid) * WARP, WARPGROUP)

    @property
    def tile_grid(self) -> tuple[int, int, int]:
        return self.columns.count, self.rows.count, self.conv.batch

    @property
    def pixels(self) -> int:
        """In a tile or, for a strided transposed pass, in each of its sets of targets that share their taps."""
        return self.rows.periods * self.columns.periods

    @property
    def runs(self) -> int:
        return ceil_div(self.pixels, RUN)

    @property
    def octet_pairs(self) -> int:
        """The kernel gradient's rows for one warp: source channels at some tap, 16 at a time."""
        return ceil_div(self.conv.taps * self.unit_sources, 2 * OCTET * self.tap_splits)

    @property
    def source_buffer(self) -> Buffer:
        itemsize = self.conv.dtype.itemsize
        access = OCTET * itemsize if self.is_gradient else CHUNK_BYTES
        shape = self.rows.sources, self.columns.sources, self.columns.periods
        return Buffer(*shape, self.units * self.unit_sources, itemsize, access)

    @property
    def target_buffer(self) -> Buffer:
        itemsize, pixels = self.conv.dtype.itemsize, self.runs * RUN * self.conv.rows.up * self.conv.columns.up
        return Buffer(1, pixels, pixels, self.units * self.unit_targets, itemsize, OCTET * itemsize)

    @property
    def stage_size(self) -> int:
        """Shared memory is a ring of stages, each a source buffer and, for the gradient, then a target buffer."""
        return self.source_buffer.size + self.target_buffer.size * self.is_gradient

    @property
    def results_start(self) -> int:
        """After the ring comes the buffer for a target. The gradient's final sums reuse the ring."""
        return self.stages * self.stage_size

    @property
    def shared_bytes(self) -> int:
        itemsize = self.conv.dtype.itemsize
        if not self.is_gradient:
            return (self.results_start + self.target_buffer.size) * itemsize
        sums = math.prod(self.warp_grid[:-1]) * self.octet_pairs * self.octets * RUN * OCTET
        return max(self.results_start * itemsize, 4 * sums * (self.pixel_splits > 1))

    @property
    def fragment_registers(self) -> int:
        """For a warp's weights, or for its part of the gradient."""
        if self.is_gradient:
            return self.octet_pairs * self.octets * 4
        return self.conv.taps * self.unit_sources * self.conv.dtype.itemsize // CHUNK_BYTES * self.octets

    def resident(self, card: Card) -> int:
        """The blocks that fit on a multiprocessor."""
        others = 44 + 3 * self.octet_pairs if self.is_gradient else 52 + 8 * self.octets  # ptxas's count, roughly
        return card.resident_blocks(self.threads, self.fragment_registers + others, self.shared_bytes)

    @property
    def needs(self) -> Needs:
        return Needs(self.shared_bytes)

    def slower(self, card: Card) -> str | None:
        conv = self.conv
        if conv.width % FULL_WIDTH or (self.is_gradient and has_slow_gradient(conv)):
            return None
        is_narrow, is_strided = conv.dtype.itemsize == 2, any(a.up * a.down > 1 for a in (conv.rows, conv.columns))
        keeps = not is_narrow if self.is_gradient else is_strided and (is_narrow or conv.is_transposed)
        return card.too_close(f"a group of {conv.width} channels") if keeps or conv.taps == 1 else cudnn_wins(conv)

    def target(self, source: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
        from pallas_ops._conv.grouped import convolve

        return convolve.run(self, source, weights, bias)

    def partial_gradients(self, source: jax.Array, partner: jax.Array) -> jax.Array:
        from pallas_ops._conv.grouped import correlate

        return correlate.run(self, source, partner)


def _divisors(n: int) -> list[int]:
    return [d for d in range(1, min(n, 16) + 1) if n % d == 0]


def _warp_shares(card: Card, conv: Pass, is_gradient: bool) -> Iterator[GroupedPlan]:
    """The ways to share a slab among a block's warps, with tiles of one pixel for now."""
    packed = groups_per_unit(conv)
    rows, columns = Tiling(conv.rows, 1), Tiling(conv.columns, 1)
    all_octets = packed * conv.target_width // OCTET
    tap_choices = (1, 2, 3, 4, 6, 9, 12) if is_gradient else (1,)
    choices = itertools.product(_divisors(conv.groups // packed), _divisors(all_octets), tap_choices, (1, 2, 4))
    for units, octets, tap_splits, pixel_splits in choices:
        plan = GroupedPlan(conv, is_gradient, rows, columns, units, octets, tap_splits, pixel_splits, 2, 1)
        warps = math.prod(plan.warp_grid)
        chunks = max(plan.source_buffer.channels, plan.target_buffer.channels) * conv.dtype.itemsize // CHUNK_BYTES
        fits = plan.fragment_registers <= (144 if is_gradient else 168) and chunks <= plan.threads
        if fits and warps <= _MOST_WARPS and warps * WARP >= 0.75 * plan.threads and plan.resident(card):
            yield plan


def candidates(card: Card, conv: Pass, is_gradient: bool) -> Iterator[GroupedPlan]:
    conv = conv.as_row()
    if conv.groups % groups_per_unit(conv) or max(conv.rows.up, conv.columns.up) > _MOST_STRIDE:
        return
    widths = (16, 32, 64, 128, 256) if conv.rows.targets == 1 else (8, 16, 32)
    heights = dict.fromkeys(Tiling.even(conv.rows, most) for most in (1, 2, 4, 7, 10, 16))
    tiles = list(itertools.product(heights, dict.fromkeys(Tiling.even(conv.columns, most) for most in widths)))
    for share, (rows, columns) in itertools.product(_warp_shares(card, conv, is_gradient), tiles):
        plan = dataclasses.replace(share, rows=rows, columns=columns)
        for resident in range(1, min(plan.resident(card), 4) + 1):
            most = max(1, resident * card.multiprocessors // (plan.slabs * conv.copies))
            count = math.prod(plan.tile_grid)
            if is_gradient:  # A run is up to two products, and the tensor cores truncate, which doubles their error.
                most = max(min(most, conv.most_parts), ceil_div(4 * count * plan.runs, conv.longest_sum))
            yield dataclasses.replace(plan, workers=ceil_div(count, ceil_div(count, most)))

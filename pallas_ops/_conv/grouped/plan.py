"""Tile plans for the tensor-core kernels.

A *unit* is the fewest groups whose source and target channels both come in eights, the tensor cores' width: narrow
groups are packed into one block-diagonal unit. Or it is one group, padded with zeros. A block's *slab* is a few
adjacent units.
"""

import dataclasses
import functools
import math

import jax

from pallas_ops._conv.family import FULL_WIDTH, cudnn_wins, has_slow_gradient
from pallas_ops._conv.geometry import Pass, Tiling
from pallas_ops._conv.grouped.buffer import CHUNK_BYTES, Buffer
from pallas_ops._core.card import WARP, WARPGROUP, Card, Needs
from pallas_ops._core.integers import ceil_div, round_up

OCTET = 8  # channels
RUN = 16  # pixels in one product
STREAM_DEPTH = 2  # products whose weights are loading
_FEW_TAPS = 3  # In so short a row of the window, a stride's bank conflicts hide behind the memory's time.
_MOST_BANK_STRIDE = 8
_WIDEST = 192  # Wider groups fill cuDNN's tiles well enough, whatever their width.
_LEAST_FILL = 0.6  # the share of the multiprocessors that a kernel gradient needs to beat XLA's


@dataclasses.dataclass(frozen=True)
class GroupedPlan:
    conv: Pass
    is_gradient: bool
    packed: int  # groups in a unit
    units: int  # in a slab
    octets: int  # of target channels, for one warp
    pixel_splits: int  # warps that do the same work on different pixels
    tap_splits: int = 1  # warps that share a unit's taps and source channels, for the kernel gradient
    window_parts: int = 1  # blocks that do so
    streamed_runs: int = 0  # that a warp multiplies at once by weights from global memory; 0 if they stay in registers
    tilings: tuple[Tiling, ...] = ()  # of planes, rows and columns
    stages: int = 2  # tiles that are loading or loaded
    workers: int = 1  # blocks that share a slab's tiles

    @property
    def depth(self) -> int:
        """The source channels in one product."""
        return 2 * CHUNK_BYTES // self.conv.dtype.itemsize

    @property
    def unit_sources(self) -> int:
        return round_up(self.packed * self.conv.source_width, self.depth if self.streamed_runs else OCTET)

    @property
    def unit_targets(self) -> int:
        return round_up(self.packed * self.conv.target_width, OCTET * self.octets)

    @property
    def is_padded(self) -> bool:
        return self.unit_sources * self.unit_targets > self.packed**2 * self.conv.source_width * self.conv.target_width

    @property
    def slabs(self) -> int:
        return self.conv.groups // (self.packed * self.units)

    @property
    def block_grid(self) -> tuple[int, int, int, int]:
        return self.window_parts, self.slabs, self.workers, self.conv.copies

    @property
    def blocks(self) -> int:
        return math.prod(self.block_grid)

    @property
    def warp_grid(self) -> tuple[int, int, int, int]:
        """A block's warps, fastest axis first. Any further warps only help to copy."""
        return self.unit_targets // (OCTET * self.octets), self.tap_splits, self.units, self.pixel_splits

    @property
    def threads(self) -> int:
        return round_up(math.prod(self.warp_grid) * WARP, WARPGROUP)

    @property
    def tile_grid(self) -> tuple[int, ...]:
        return *(tiling.count for tiling in self.tilings[::-1]), self.conv.batch

    @functools.cached_property
    def pixels(self) -> int:
        """In a tile, of each of the pass's `kinds`."""
        return math.prod(tiling.periods for tiling in self.tilings)

    @property
    def runs(self) -> int:
        return round_up(ceil_div(self.pixels, RUN), self.streamed_runs or 1)

    @property
    def octet_pairs(self) -> int:
        """The kernel gradient's rows for one warp: source channels at some tap, 16 at a time."""
        return ceil_div(self.conv.taps * self.unit_sources, 2 * OCTET * self.tap_splits * self.window_parts)

    @functools.cached_property
    def source_buffer(self) -> Buffer:
        conv, (planes, rows, columns), itemsize = self.conv, self.tilings, self.conv.dtype.itemsize
        shape = planes.sources, rows.sources, columns.sources, columns.periods
        channels = self.units, self.packed * conv.source_width, self.unit_sources
        access = OCTET * itemsize if self.is_gradient else CHUNK_BYTES
        has_conflicts = conv.columns.taps > _FEW_TAPS and conv.columns.period_sources <= _MOST_BANK_STRIDE
        stride = conv.columns.period_sources if has_conflicts else 1
        return Buffer(*shape, *channels, itemsize, access, conv.channels_first, stride)

    @functools.cached_property
    def target_buffer(self) -> Buffer:
        conv, itemsize = self.conv, self.conv.target_dtype.itemsize
        pixels = self.runs * RUN * conv.kinds
        channels = self.units, self.packed * conv.target_width, self.unit_targets
        return Buffer(1, 1, pixels, pixels, *channels, itemsize, OCTET * itemsize, conv.channels_first)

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
            return self.results_start * itemsize + self.target_buffer.size * self.target_buffer.itemsize
        sums = math.prod(self.warp_grid[:-1]) * self.octet_pairs * self.octets * RUN * OCTET
        return max(self.results_start * itemsize, 4 * sums * (self.pixel_splits > 1))

    @property
    def fragment_registers(self) -> int:
        """For a warp's weights, for its part of the gradient, or for its sums and the weights that stream past."""
        if self.is_gradient:
            return self.octet_pairs * self.octets * 4
        if self.streamed_runs:
            return (4 * self.streamed_runs + 2 * (STREAM_DEPTH + 1)) * self.octets + 5 * self.streamed_runs
        return self.conv.taps * self.unit_sources * self.conv.dtype.itemsize // CHUNK_BYTES * self.octets

    @property
    def registers(self) -> int:
        """ptxas's count, roughly."""
        others = 44 + 3 * self.octet_pairs if self.is_gradient else 52 + 8 * self.octets * (not self.streamed_runs)
        return self.fragment_registers + others + 24 * self.conv.channels_first

    def resident(self, card: Card) -> int:
        """The blocks that fit on a multiprocessor."""
        return card.resident_blocks(self.threads, self.registers, self.shared_bytes)

    @property
    def needs(self) -> Needs:
        return Needs(self.shared_bytes)

    def slower(self, card: Card) -> str | None:
        conv = self.conv
        is_large, is_line = self.streamed_runs or self.window_parts > 1, conv.rows.is_trivial and len(conv.axes) == 2
        widest = 2 * FULL_WIDTH - 1 if conv.channels_first else _WIDEST
        if conv.width > widest or (len(conv.axes) == 3 and conv.width % FULL_WIDTH == 0):
            return cudnn_wins(conv)
        is_starved = self.workers == conv.most_parts and self.blocks < _LEAST_FILL * card.multiprocessors
        if self.window_parts > 1 and is_starved and not has_slow_gradient(conv):
            return "the gradient of so large a kernel would need more scratch memory to fill the card"
        if conv.width not in (FULL_WIDTH, 2 * FULL_WIDTH) or (is_line and is_large and conv.taps > _FEW_TAPS):
            return None
        too_close = card.too_close(f"a group of {conv.width} channels")
        if conv.source_width != conv.target_width:
            return too_close if conv.width > FULL_WIDTH else None
        if self.window_parts > 1 or (is_large and conv.width > FULL_WIDTH):
            return cudnn_wins(conv)
        if self.is_gradient and has_slow_gradient(conv) and conv.taps > 1:
            return None
        is_strided, is_spread = any(a.up * a.down > 1 for a in conv.axes), any(a.up > 1 for a in conv.axes)
        is_narrow = conv.dtype.itemsize == 2
        keeps = is_strided or not is_narrow if self.is_gradient else is_spread or (is_strided and is_narrow)
        return too_close if keeps or conv.taps == 1 else cudnn_wins(conv)

    def target(self, source: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
        from pallas_ops._conv.grouped import convolve

        return convolve.run(self, source, weights, bias)

    def partial_gradients(self, source: jax.Array, partner: jax.Array) -> jax.Array:
        from pallas_ops._conv.grouped import correlate

        return correlate.run(self, source, partner)

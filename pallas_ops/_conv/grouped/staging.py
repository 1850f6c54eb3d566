"""Moves a block's tiles between global and shared memory, for the tensor-core kernels."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_ops._conv.grid import Tile, pixel
from pallas_ops._conv.grouped import moves
from pallas_ops._conv.grouped.buffer import Buffer
from pallas_ops._conv.grouped.plan import RUN, GroupedPlan
from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Pointer, Scalar

_PREFETCH_BYTES = 64  # that the L2 cache takes from memory at once


class Staging:
    """A block's walk over its tiles: those numbered `worker`, `worker + plan.workers` and so on, in one slab."""

    def __init__(self, plan: GroupedPlan, thread: simt.Thread):
        self.plan, self.conv, self.thread = plan, plan.conv, thread
        self.window_part, self.slab, self.worker, self.copy = simt.digits(thread.block, plan.block_grid)
        self.count = simt.divide(math.prod(plan.tile_grid) + (plan.workers - 1) - self.worker, plan.workers)[0]

    def pipeline[T](self, fetch: Callable[[Scalar, Scalar], None]) -> Callable[[Callable[..., T], T], T]:
        """Starts `fetch(turn, stage)` for the first tiles, and returns the loop over `use(turn, stage, carry)`.

        The loop's barrier publishes this turn's stage, and frees the one that the last turn used. A lone stage
        needs a barrier for each.
        """
        stages = self.plan.stages

        def start(turn: Scalar, _: None = None) -> None:
            pl.when(turn < self.count)(lambda: fetch(turn, simt.divide(turn, stages)[1]))
            simt.commit_copies()

        def loop(use: Callable[..., T], carry: T) -> T:
            def one_tile(turn: Scalar, carry: T) -> T:
                if stages == 1:
                    simt.sync_block()
                    start(turn)
                simt.wait_copies(max(stages - 2, 0))
                simt.sync_block()
                if stages > 1:
                    start(turn + (stages - 1))
                return use(turn, simt.divide(turn, stages)[1], carry)

            return lax.fori_loop(0, self.count, one_tile, carry)

        if stages > 1:
            lax.fori_loop(0, stages - 1, start, None)
        return loop

    def fetch_sources(self, turn: Scalar, array: Pointer, shared: Pointer) -> None:
        """Starts to copy a tile with its halo. The padding becomes zeros."""
        buffer = self.plan.source_buffer
        locate = self._locator(turn, array, buffer, is_source=True)

        def one_bundle(number: Scalar, channel: Scalar) -> None:
            position = _position(number, (buffer.planes, buffer.rows, buffer.columns))
            moves.fetch(buffer, shared + (buffer.offset(position, simt.divide) + channel), locate(position, channel))

        self._each_bundle(buffer.pixels, buffer, one_bundle)
        self._prefetch(turn + 1, array, buffer, is_source=True)

    def fetch_partners(self, turn: Scalar, array: Pointer, shared: Pointer) -> None:
        """Starts to copy a tile of targets, with zeros to fill its last run of pixels."""
        buffer, plan = self.plan.target_buffer, self.plan
        locate = self._locator(turn, array, buffer, is_source=False)

        def one_bundle(slot: Scalar, channel: Scalar) -> None:
            position = _position(slot, [tiling.targets for tiling in plan.tilings])
            place = locate(position, channel, buffer.pixels == plan.pixels or slot < plan.pixels)
            moves.fetch(buffer, shared + (slot * buffer.pitch + channel), place)

        self._each_bundle(buffer.pixels, buffer, one_bundle)
        self._prefetch(turn + 1, array, buffer, is_source=False)

    def _prefetch(self, turn: Scalar, array: Pointer, buffer: Buffer, *, is_source: bool) -> None:
        """Channels first has no second stage, so the next tile waits in the L2 cache."""
        if not buffer.channels_first:
            return
        *outer, columns = (tiling.sources if is_source else tiling.targets for tiling in self.plan.tilings)
        spacing = min(_PREFETCH_BYTES // buffer.itemsize, columns)
        sizes = *outer, ceil_div(columns, spacing)
        locate = self._locator(turn, array, buffer, is_source=is_source)

        def advance(number: Scalar) -> Scalar:
            channel, point = simt.divide(number, math.prod(sizes))
            plane, row, column = _position(point, sizes)
            place = locate([plane, row, column * spacing + spacing // 2], channel)
            simt.prefetch(place.first, place.has(0))
            return number + self.plan.threads

        stop = jnp.where(turn < self.count, math.prod(sizes) * buffer.channels, 0)
        lax.while_loop(lambda number: number < stop, advance, self.thread.index)

    def store_targets(self, turn: Scalar, shared: Pointer, array: Pointer) -> None:
        """Copies a tile out. In shared memory, the targets of a kind lie together."""
        buffer, plan = self.plan.target_buffer, self.plan
        locate, sizes = self._locator(turn, array, buffer, is_source=False), [t.targets for t in plan.tilings]

        def one_bundle(number: Scalar, channel: Scalar) -> None:
            position, kind, slot = _position(number, sizes), 0, 0
            for tiling, index in zip(plan.tilings, position, strict=True):
                period, own = simt.divide(index, tiling.axis.period_targets)
                kind, slot = kind * tiling.axis.period_targets + own, slot * tiling.periods + period
            at = shared + ((kind * (plan.runs * RUN) + slot) * buffer.pitch + channel)
            moves.store(buffer, at, locate(position, channel))

        self._each_bundle(math.prod(sizes), buffer, one_bundle)

    def window_start(self, number: Scalar) -> Scalar:
        """Where the window of a tile's pixel starts in the source buffer. Pixels past the end repeat the last."""
        plan, buffer = self.plan, self.plan.source_buffer
        if plan.pixels < plan.runs * RUN:
            number = jnp.minimum(number, plan.pixels - 1)
        position = _position(number, [tiling.periods for tiling in plan.tilings])
        # A stride beyond the buffer, which may not fit in an int32, has a tile of one pixel.
        deep, down, across = (min(tiling.axis.period_sources, tiling.sources) for tiling in plan.tilings)
        steps = buffer.offset((deep, 0, 0)), buffer.offset((0, down, 0)), max(across // buffer.stride, 1) * buffer.pitch
        return sum(index * step for index, step in zip(position, steps, strict=True))

    def _locator(self, turn: Scalar, array: Pointer, buffer: Buffer, *, is_source: bool) -> Callable[..., moves.Place]:
        """A function from a position in this turn's tile, and a channel of the buffer, to their place in `array`."""
        plan, conv, rank = self.plan, self.conv, len(self.conv.axes)
        *numbers, image = simt.digits(self.worker + turn * plan.workers, plan.tile_grid)
        tiles = list(map(Tile, plan.tilings, numbers[::-1]))[-rank:]
        shape = conv.source_shape if is_source else conv.target_shape
        strides = [math.prod(shape[axis + 1 :]) for axis in range(2, len(shape))]
        channel_stride, sizes = strides.pop(0 if conv.channels_first else -1), shape[2 + conv.channels_first :][:rank]
        origin = pixel(array, shape, self.copy, image).at(self.slab * (buffer.units * buffer.width), channel_stride)

        def locate(position: list[Scalar], channel: Scalar, exists: Scalar = True) -> moves.Place:
            index = [
                (tile.source if is_source else tile.target) + i * tile.axis.pitch
                for tile, i in zip(tiles, position[-rank:], strict=True)
            ]
            exists, left = simt.both(*map(simt.within, index, sizes), exists), None
            if buffer.is_padded:
                unit, own = simt.divide(channel, buffer.padded_width)
                channel, left = unit * buffer.width + own, buffer.width - own
            if math.prod(shape[2:]) < 2**31:
                number = 0
                for i, size in zip(index, sizes, strict=True):
                    number = number * size + i
                at = origin + (number * strides[-1] + channel * channel_stride)
            else:
                at = origin.at(channel, channel_stride)
                for i, stride in zip(index, strides, strict=True):
                    at = at.at(i, stride)
            return moves.Place(at, channel_stride, exists, left)

        return locate

    def _each_bundle(self, pixels: int, buffer: Buffer, action: Callable[[Scalar, Scalar], None]) -> None:
        """Shares out `action(pixel, channel)`, so that adjacent threads have adjacent addresses."""
        bundles, threads = buffer.channels // buffer.bundle, self.plan.threads
        if buffer.channels_first:
            first, step, stop = self.thread.index, threads, pixels * bundles
        else:  # A thread keeps its channel and steps over pixels.
            (first, bundle), step, stop = simt.divide(self.thread.index, bundles), threads // bundles, pixels
            first = jnp.where(first < step, first, pixels)

        def advance(number: Scalar) -> Scalar:
            own, place = simt.divide(number, pixels) if buffer.channels_first else (bundle, number)
            action(place, own * buffer.bundle)
            return number + step

        lax.while_loop(lambda number: number < stop, advance, first)


def _position(number: Scalar, sizes: Sequence[int]) -> list[Scalar]:
    """The plane, row and column of a pixel of a box."""
    planes, rows, columns = sizes
    row, column = simt.divide(number, columns)
    return [*(simt.divide(row, rows) if planes > 1 else (0, row)), column]

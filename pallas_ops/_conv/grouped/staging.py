"""Moves a block's tiles between global and shared memory, for the tensor-core kernels."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_ops._conv.grid import Tile, pixel
from pallas_ops._conv.grouped.plan import CHUNK_BYTES, RUN, Buffer, GroupedPlan
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar


class Staging:
    """A block's walk over its tiles: those numbered `worker`, `worker + plan.workers` and so on, in one slab."""

    def __init__(self, plan: GroupedPlan, thread: simt.Thread):
        self.plan, self.conv, self.thread = plan, plan.conv, thread
        self.slab, self.worker, self.copy = simt.digits(thread.block, (plan.slabs, plan.workers, plan.conv.copies))
        self.count = simt.divide(math.prod(plan.tile_grid) + (plan.workers - 1) - self.worker, plan.workers)[0]
        self.chunk = CHUNK_BYTES // plan.conv.dtype.itemsize

    def pipeline[T](self, fetch: Callable[[Scalar, Scalar], None]) -> Callable[[Callable[..., T], T], T]:
        """Starts `fetch(turn, stage)` for the first tiles, and returns the loop over `use(turn, stage, carry)`.

        The loop's barrier publishes this turn's stage, and frees the one that the last turn used.
        """
        stages = self.plan.stages

        def start(turn: Scalar, _: None = None) -> None:
            pl.when(turn < self.count)(lambda: fetch(turn, simt.divide(turn, stages)[1]))
            simt.commit_copies()

        def loop(use: Callable[..., T], carry: T) -> T:
            def one_tile(turn: Scalar, carry: T) -> T:
                simt.wait_copies(stages - 2)
                simt.sync_block()
                start(turn + (stages - 1))
                return use(turn, simt.divide(turn, stages)[1], carry)

            return lax.fori_loop(0, self.count, one_tile, carry)

        lax.fori_loop(0, stages - 1, start, None)
        return loop

    def fetch_sources(self, turn: Scalar, array: Pointer, shared: Pointer) -> None:
        """Starts to copy a tile with its halo. The padding becomes zeros."""
        buffer = self.plan.source_buffer
        locate = self._locator(turn, array, buffer, is_source=True)

        def one_chunk(number: Scalar, channel: Scalar) -> None:
            row, column = simt.divide(number, buffer.columns)
            at, exists = locate(row, column, channel)
            simt.copy_async(shared + (row * buffer.row_pitch + column * buffer.pitch + channel), at, self.chunk, exists)

        self._each_chunk(buffer.pixels, buffer, one_chunk)

    def fetch_partners(self, turn: Scalar, array: Pointer, shared: Pointer) -> None:
        """Starts to copy a tile of targets, with zeros to fill its last run of pixels."""
        buffer, plan = self.plan.target_buffer, self.plan
        locate = self._locator(turn, array, buffer, is_source=False)

        def one_chunk(slot: Scalar, channel: Scalar) -> None:
            at, exists = locate(*simt.divide(slot, plan.columns.targets), channel)
            exists = simt.both(exists, buffer.pixels == plan.pixels or slot < plan.pixels)
            simt.copy_async(shared + (slot * buffer.pitch + channel), at, self.chunk, exists)

        self._each_chunk(buffer.pixels, buffer, one_chunk)

    def store_targets(self, turn: Scalar, shared: Pointer, array: Pointer) -> None:
        """Copies a tile out. In shared memory, targets that share their taps lie together."""
        buffer, plan, conv = self.plan.target_buffer, self.plan, self.conv
        locate = self._locator(turn, array, buffer, is_source=False)

        def one_chunk(number: Scalar, channel: Scalar) -> None:
            row, column = simt.divide(number, plan.columns.targets)
            (y, row_kind), (x, column_kind) = simt.divide(row, conv.rows.up), simt.divide(column, conv.columns.up)
            slot = (row_kind * conv.columns.up + column_kind) * (plan.runs * RUN) + y * plan.columns.periods + x
            at, exists = locate(row, column, channel)
            simt.store_words(at, simt.load_words(shared + (slot * buffer.pitch + channel), self.chunk), exists)

        self._each_chunk(plan.rows.targets * plan.columns.targets, buffer, one_chunk)

    def window_start(self, number: Scalar) -> Scalar:
        """Where the window of a tile's pixel starts in the source buffer. Pixels past the end repeat the last."""
        plan, conv, buffer = self.plan, self.conv, self.plan.source_buffer
        if plan.pixels < plan.runs * RUN:
            number = jnp.minimum(number, plan.pixels - 1)
        row, column = simt.divide(number, plan.columns.periods)
        # A stride beyond the buffer, which may not fit in an int32, has a tile of one pixel.
        down, across = min(conv.rows.down, buffer.rows), min(conv.columns.down, buffer.columns)
        return row * (down * buffer.row_pitch) + column * (across * buffer.pitch)

    def _locator(self, turn: Scalar, array: Pointer, buffer: Buffer, *, is_source: bool) -> Callable[..., Any]:
        """A function from a place in this turn's tile to its address in `array`, and whether it is inside."""
        plan, conv = self.plan, self.conv
        column_tile, row_tile, image = simt.digits(self.worker + turn * plan.workers, plan.tile_grid)
        rows, columns = Tile(plan.rows, row_tile), Tile(plan.columns, column_tile)
        top, left = (rows.source, columns.source) if is_source else (rows.target, columns.target)
        *_, height, width, channels = shape = conv.source_shape if is_source else conv.target_shape
        origin = pixel(array, shape, self.copy, image, 0, 0) + self.slab * buffer.channels

        def locate(row: Scalar, column: Scalar, channel: Scalar) -> tuple[Pointer, Scalar]:
            row, column = top + row * conv.rows.pitch, left + column * conv.columns.pitch
            if height * width * channels < 2**31:
                at = origin + ((row * width + column) * channels + channel)
            else:
                at = origin.at(row, width * channels).at(column, channels) + channel
            return at, simt.within(row, height) & simt.within(column, width)

        return locate

    def _each_chunk(self, pixels: int, buffer: Buffer, action: Callable[[Scalar, Scalar], None]) -> None:
        """Shares out `action(pixel, channel)`. A thread keeps its channel and steps over pixels."""
        chunks, threads = buffer.channels // self.chunk, self.plan.threads
        step = threads // chunks
        first, chunk = simt.divide(self.thread.index, chunks)

        def advance(number: Scalar) -> Scalar:
            action(number, chunk * self.chunk)
            return number + step

        lax.while_loop(lambda number: number < pixels, advance, jnp.where(first < step, first, pixels))

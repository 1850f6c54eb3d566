"""The target's products: 16 lines × their source columns, times a band, for each row of taps.

The bands are never built. Every patch is a shifted view of the same row of taps, so a small table in shared memory has
one word for each position in the dilated window, and a lane reads its word of any patch from there.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._conv.banded.block import Block, SourceLines
from pallas_ops._conv.banded.exact import redo_if_not_finite
from pallas_ops._conv.banded.indexing import weight_index
from pallas_ops._conv.banded.layout import Dims
from pallas_ops._conv.family import MMA_M, MMA_N
from pallas_ops._conv.fragments import Accumulator, Lane, joined
from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Bool, Float, Int, Pointer, Registers, Word, plus, times

_ENTRIES_IN_FLIGHT = 8  # of the table, in each thread
_UNROLLED_PRODUCTS = 128  # about as many in a loop's body, so that loads run ahead of the products
_MOST_UNROLLED_ROWS = 8

type _Sums = Registers[Accumulator]  # [run, fragment of its lines]


class _Entry(NamedTuple):
    """A word of the table, on its way there."""

    address: Pointer
    taps: list[Word]  # one load for each element of the word
    exists: Bool


class Convolver:
    """Fills the buffer of targets from the buffer of sources."""

    def __init__(self, block: Block, source: Pointer, weights: Pointer, bias: Pointer | None) -> None:
        self.block = block
        self.work = block.work
        self.tile = block.tile
        self.view = block.tile.view
        self.dtype = block.work.conv.dtype
        self.lane = Lane(block.thread.lane)
        self.source = source
        self.weights = weights
        self.bias = bias

    def fill_table(self) -> None:
        """Writes the table, `[channel, row of taps, position]`, and the bias. They need a barrier before their use."""
        block = self.block
        tile = self.tile
        threads = self.work.threads
        index = block.thread.index
        entries = tile.channels * len(tile.table_positions) * self.view.tap_rows
        batches = ceil_div(entries, threads * _ENTRIES_IN_FLIGHT)
        batch_size = ceil_div(entries, threads * batches)

        def one_batch(batch: Int, _: None) -> None:
            # All of a batch's loads start before the first store waits for one.
            first = batch * batch_size
            numbers = (plus(index, times(plus(first, i), threads)) for i in range(batch_size))
            loading = [self._load_entry(number, entries) for number in numbers]
            for entry in loading:
                simt.store_words(entry.address, [joined(entry.taps)], entry.exists)

        simt.fori_loop(0, batches, one_batch, None)

        if self.bias is not None:
            in_tile = index < tile.channels
            channel = block.first_channel + index
            value = simt.load(self.bias + channel, 1, in_tile & (channel < self.view.conv.groups))
            simt.store(block.shared.bias + index, value, in_tile)

    def _load_entry(self, number: Int, entries: int) -> _Entry:
        """A word holds the taps that neighbouring sources meet, with zeros where they meet none."""
        tile = self.tile
        axis = self.view.columns
        positions = tile.table_positions
        # Neighbouring threads take neighbouring channels, which are adjacent in the weights.
        channel, entry, tap_row = simt.digits(number, (tile.channels, len(positions), self.view.tap_rows))
        exists = number < entries
        layer_channel = self.block.first_channel + channel
        has_weights = exists & (layer_channel < self.view.conv.groups)
        taps = []
        for source in range(4 // self.dtype.itemsize):
            tap, between = simt.divide(plus(entry, positions.start + source * axis.up), axis.dilation)
            is_tap = simt.both(has_weights, simt.within(tap, axis.taps), between == 0)
            taps += simt.load_words(self.weights + weight_index(self.view, layer_channel, tap_row, tap), 1, is_tap)
        in_table = plus(times(channel, tile.table_pitch), times(tap_row, len(positions)), entry)
        return _Entry(self.block.shared.table + in_table, taps, exists)

    def convolve(self, iteration: Int) -> None:
        """Computes an iteration's tile. The warps take its tasks in turn, with the channel changing fastest."""
        work = self.work

        def one_task(task: jax.Array) -> jax.Array:
            number, channel = simt.divide(task, self.tile.channels)
            first_lines = [number * (work.runs_at_once * MMA_M) + run * MMA_M for run in range(work.runs_at_once)]
            sums = self._multiply(channel, [first + self.lane.in_half for first in first_lines])
            upper_line = first_lines[0] + self.lane.quad
            column = self.lane.in_quad * 2
            self._store(sums, channel, upper_line, column)
            self._redo_spoiled(sums, iteration, channel, upper_line, column)
            return task + work.warps

        first_task = simt.unknown(self.block.thread.warp)  # or its addresses would take registers between the tiles
        simt.while_loop(lambda task: task < work.target_tasks, one_task, first_task)

    def _bias(self, channel: Int) -> Float:
        return np.float32(0) if self.bias is None else simt.load(self.block.shared.bias + channel)[0]

    def _table(self, channel: Int) -> Pointer:
        """Where this lane has its word of a patch at offset 0, in the first row of taps. An offset may be negative."""
        axis = self.view.columns
        # That word is for target `quad`, and starts at the source that `in_quad` words come before.
        position = self.lane.in_quad * (axis.up * 4 // self.dtype.itemsize) - self.lane.quad * axis.down
        return self.block.shared.table + (channel * self.tile.table_pitch + position) + -self.tile.table_positions.start

    def _multiply(self, channel: Int, lines: Sequence[Int]) -> _Sums:
        """Sums over all the rows of taps. `lines` has, for each run, the line at which this lane points `ldmatrix`."""
        tile = self.tile
        tap_rows = self.view.tap_rows
        table = self._table(channel)

        def add_tap_rows(first: Int, count: int, sums: _Sums) -> _Sums:
            runs = [SourceLines(self.block, channel, line) for line in lines]
            for i in range(count):
                sums = self._add_tap_row(sums, runs, table, first + i)
            return sums

        bias = self._bias(channel)
        sums = Registers.full((len(lines), tile.fragments), Accumulator.of_columns(bias, bias))
        # The rows of taps go through a loop of a few at a time, and the rest follow it. A short window needs no loop.
        unroll = _UNROLLED_PRODUCTS // (len(tile.target_band.patches) * len(lines))
        unroll = min(max(unroll, 1), _MOST_UNROLLED_ROWS)
        trips = tap_rows // unroll
        if trips < 2:
            return add_tap_rows(0, tap_rows, sums)
        sums = simt.fori_loop(0, trips, lambda trip, sums: add_tap_rows(trip * unroll, unroll, sums), sums)
        return add_tap_rows(trips * unroll, tap_rows % unroll, sums)

    def _add_tap_row(self, sums: _Sums, runs: Sequence[SourceLines], table: Pointer, tap_row: Int) -> _Sums:
        lines = [run.through(tap_row) for run in runs]
        own_row = table + tap_row * len(self.tile.table_positions)

        @functools.cache  # One load serves every patch with this offset, in all the runs.
        def band_word(offset: int) -> Word:
            return simt.load_words(own_row + offset, 1)[0]

        return Registers.stack([self._add_run(own, line, band_word) for own, line in zip(sums, lines, strict=True)])

    def _add_run(self, sums: _Sums, line: Pointer, band_word: Callable[[int], Word]) -> _Sums:
        """Adds one run's sources times one band to that run's fragments."""
        band = self.tile.target_band
        offsets = {(patch.source, patch.fragment): patch.offset for patch in band.patches}
        fragments = sums.flat
        own_chunk = functools.cache(lambda distance: line.at(self.lane.half, distance))  # traced once for each
        # A product is two chunks deep. Lanes 0 to 15 point `ldmatrix` at one chunk, and the others at the next.
        for chunks in itertools.batched(band.sources, 2):
            distance = chunks[1] - chunks[0] if len(chunks) == 2 else self.tile.chunk
            words = simt.load_matrices(own_chunk(distance) + chunks[0], 2 * len(chunks))
            sources = dict(zip(chunks, itertools.batched(words, 2), strict=True))
            for fragment in range(self.tile.fragments):
                # If one of the two patches is all zeros, a product half as deep does.
                used = [chunk for chunk in chunks if (chunk, fragment) in offsets]
                if used:
                    a = [word for chunk in used for word in sources[chunk]]
                    b = [band_word(offsets[chunk, fragment]) for chunk in used]
                    fragments[fragment] = fragments[fragment].plus(a, b, self.dtype)
        return Registers(fragments)

    def _store(self, sums: _Sums, channel: Int, upper_line: Int, column: Int) -> None:
        """Writes a lane's sums to the buffer. It has one line in each half of each run."""
        for run, half in itertools.product(range(len(sums)), range(2)):
            line, exists = self.block.target_line(channel, upper_line + (run * MMA_M + half * (MMA_M // 2)))
            line += column
            for fragment in range(self.tile.fragments):
                simt.store(line + fragment * self.tile.fragment_pitch, sums[run, fragment].row(half), exists)

    def _moved(self, index: Dims[Int], fragments: Int) -> Dims[Int]:
        """A target's index, some fragments further along its line."""
        return index._replace(column=index.column + fragments * MMA_N)

    def _redo_spoiled(self, sums: _Sums, iteration: Int, channel: Int, upper_line: Int, column: Int) -> None:
        """The band's zeros spread a NaN or an infinity beyond its windows. A lane that has one checks each result."""
        results = 2, 2 * len(sums), self.tile.fragments  # a lane's columns, its lines, and the fragments

        def redo(number: Int, _: None) -> None:
            right, half, fragment = simt.digits(number, results)
            line = upper_line + half * (MMA_M // 2)
            start, exists = self.block.target_line(channel, line)
            # This is rare, so none of its arithmetic may be hoisted to take registers from the products.
            in_first_fragment = self.block.target_index(simt.unknown(iteration), channel, line, column + right)
            index = self._moved(in_first_fragment, fragment)
            result = start + (column + fragment * self.tile.fragment_pitch + right)
            redo_if_not_finite(self.view, self.source, self.weights, self._bias(channel), index, result, exists)

        is_clean = simt.is_finite(sum(accumulator.witness() for accumulator in sums.flat))
        simt.fori_loop(0, jnp.where(is_clean, 0, math.prod(results)), redo, None)

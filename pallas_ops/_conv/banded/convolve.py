"""The target's products: 16 lines × their source columns, times a band, for each row of taps."""

import functools
import itertools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._conv.banded import exact
from pallas_ops._conv.banded.band import OCTET
from pallas_ops._conv.banded.plan import RUN
from pallas_ops._conv.banded.staging import Walk
from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Pointer, Scalar

_ENTRIES_IN_FLIGHT = 8  # of the table, in each thread
_UNROLLED_PRODUCTS = 128  # about as many in a loop's body, so that loads run ahead of the products

Sums = list[list[Scalar]]  # a run's 16×8 fragment for each octet


class Convolver:
    def __init__(self, walk: Walk, sources: Pointer, weights: Pointer, bias: Pointer | None):
        self.walk, self.tile, self.view, self.lane = walk, walk.tile, walk.tile.view, walk.thread.lane
        self.sources, self.weights, self.bias = sources, weights, bias
        self.table, self.starts = walk.buffers["table"].view(jnp.uint32), walk.buffers["bias"].view(jnp.float32)
        self.dtype = self.view.conv.dtype

    def fill_table(self) -> None:
        """Every patch is a shifted view of one row of the table, whose words hold the taps of neighbouring sources."""
        tile, walk, axis, index = self.tile, self.walk, self.view.columns, self.walk.thread.index
        sizes, threads = (tile.channels, len(tile.table_row), self.view.row_taps), walk.work.threads
        entries = math.prod(sizes)
        steps = ceil_div(entries, threads * _ENTRIES_IN_FLIGHT)
        batch = ceil_div(entries, threads * steps)

        def request(number: Scalar) -> tuple[Pointer, list[Scalar], Scalar]:
            channel, place, row_tap = simt.digits(number, sizes)
            wanted, halves = (number < entries) & (walk.channel + channel < self.view.conv.groups), []
            for i in range(4 // self.dtype.itemsize):
                position = place + (tile.table_row.start + i * axis.up)
                tap, rest = simt.divide(position, axis.dilation)
                is_tap = simt.both(wanted, simt.within(tap, axis.taps), axis.dilation == 1 or rest == 0)
                weight = self.weights + self.view.weight(walk.channel + channel, row_tap, tap)
                halves += simt.load_words(weight, 1, is_tap)
            return self.table + (channel * tile.table_pitch + row_tap * sizes[1] + place), halves, number < entries

        def step(n: Scalar, _: None) -> None:
            for at, (low, *high), where in [request(index + (n * batch + i) * threads) for i in range(batch)]:
                simt.store_words(at, [low | high[0] << 16 if high else low], where)

        lax.fori_loop(0, steps, step, None)
        if self.bias:
            is_own, channel = index < tile.channels, walk.channel + index
            value = simt.load(self.bias + channel, 1, is_own & (channel < self.view.conv.groups))
            simt.store(self.starts + index, value, is_own)

    def convolve(self, turn: Scalar) -> None:
        """Fills the planes of targets. The warps take turns at the sheaves of runs of 16 lines."""
        work = self.walk.work

        def one_sheaf(number: Scalar) -> Scalar:
            sheaf, channel = simt.divide(number, self.tile.channels)
            firsts = [sheaf * (work.sheaf * RUN) + i * RUN for i in range(work.sheaf)]
            runs = self._multiply(channel, [first + (self.lane & 15) for first in firsts])
            self._store(turn, channel, firsts[0] + (self.lane >> 2), runs)
            return number + work.warps

        lax.while_loop(lambda number: number < work.sheaves, one_sheaf, simt.unknown(self.walk.thread.warp))

    def _start(self, channel: Scalar) -> Scalar:
        return simt.load(self.starts + channel)[0] if self.bias else np.float32(0)

    def _multiply(self, channel: Scalar, lines: list[Scalar]) -> list[Sums]:
        """Lanes 0 to 15 point `ldmatrix` at one chunk of a run's lines, and the others at the next."""
        tile, axis, lane, taps = self.tile, self.view.columns, self.lane, self.view.row_taps
        place = (lane & 3) * (axis.up * 4 // self.dtype.itemsize) - (lane >> 2) * axis.down
        table = self.table + (channel * tile.table_pitch + place) + -tile.table_row.start
        offsets = {(patch.piece, patch.octet): patch.offset for patch in tile.target_patches}
        chunks = sorted({patch.piece for patch in tile.target_patches})

        def add(sums: Sums, sources: Pointer, band: Callable[[int], Scalar]) -> Sums:
            sums = list(sums)
            for pair in itertools.batched(chunks, 2):
                own = sources.at(lane >> 4, max(1, pair[-1] - pair[0]) * tile.chunk) + pair[0] * tile.chunk
                pixels = simt.load_matrices(own, 2 * len(pair))
                for octet in range(tile.octets):
                    if used := [i for i, chunk in enumerate(pair) if (chunk, octet) in offsets]:
                        words = [band(offsets[pair[i], octet]) for i in used]
                        sums[octet] = simt.mma(sums[octet], pixels[2 * used[0] : 2 * used[-1] + 2], words, self.dtype)
            return sums

        def one_row(row_tap: Scalar, runs: list[Sums]) -> list[Sums]:
            sources = [self.walk.source_line(channel, line, row_tap) for line in lines]
            row = table + row_tap * len(tile.table_row)
            band = functools.cache(lambda offset: simt.load_words(row + offset, 1)[0])
            return [add(*run, band) for run in zip(runs, sources, strict=True)]

        def rows(first: Scalar, count: int, runs: list[Sums]) -> list[Sums]:
            return functools.reduce(lambda runs, i: one_row(first + i, runs), range(count), runs)

        unroll = min(8, max(1, _UNROLLED_PRODUCTS // (len(offsets) * len(lines))))
        runs, steps = [[[self._start(channel)] * 4] * tile.octets] * len(lines), taps // unroll * (taps >= 2 * unroll)
        if steps:
            runs = lax.fori_loop(0, steps, lambda n, runs: rows(n * unroll, unroll, runs), runs)
        return rows(steps * unroll, taps - steps * unroll, runs)

    def _store(self, turn: Scalar, channel: Scalar, line: Scalar, runs: list[Sums]) -> None:
        """A source that is not finite spoils all the columns of each product that reads it, so one in two tells."""
        walk, view, column, halves = self.walk, self.view, (self.lane & 3) * 2, 2 * len(runs)
        for half in range(halves):
            at, where = walk.target_line(channel, line + half * (RUN // 2))
            at += column
            for octet, own in enumerate(runs[half // 2]):
                simt.store(at + octet * OCTET, own[half % 2 * 2 :][:2], where)

        def redo(number: Scalar, _: None) -> None:
            odd, half, octet = simt.digits(number, (2, halves, self.tile.octets))
            own_line, own_column = line + half * (RUN // 2), column + octet * OCTET + odd
            at, where = walk.target_line(channel, own_line)
            target = walk.target_of(simt.unknown(turn), channel, own_line, own_column)
            exact.redo(view, self.sources, self.weights, target, self._start(channel), at + own_column, where)

        is_clean = simt.is_finite(sum(own[0] + own[2] for sums in runs for own in sums))
        lax.fori_loop(0, jnp.where(is_clean, 0, 2 * halves * self.tile.octets), redo, None)

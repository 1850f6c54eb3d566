"""The kernel gradient's products: 8 source columns × lines for each of two rows of taps, times lines × 8 partners.

That gives a patch of the band's gradient. Patches with the same offset share their sums, over all of a block's tiles,
and each tap's gradient is the sum of a diagonal.
"""

import itertools
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._conv.banded.band import OCTET
from pallas_ops._conv.banded.staging import Walk
from pallas_ops._core import simt
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Pointer, Scalar

Sums = dict[tuple[int, int, int], list[Scalar]]  # for each of the warp's channels and pairs, and each offset
_NO_SUMS = [np.float32(0)] * 4


class Correlator:
    def __init__(self, walk: Walk):
        self.walk, self.work, self.tile, self.view = walk, walk.work, walk.tile, walk.tile.view
        work, self.lane, self.dtype, self.depth = walk.work, walk.thread.lane, walk.work.conv.dtype, 2 * walk.tile.chunk
        self.channel, share, self.split = simt.digits(
            walk.thread.warp, (self.tile.channels // work.held, work.shares, work.splits)
        )
        self.row_tap = (walk.team * work.shares + share) * (2 * work.pairs)

    def start(self) -> Sums:
        offsets = {patch.offset for patch in self.tile.gradient_patches}
        return dict.fromkeys(itertools.product(range(self.work.held), range(self.work.pairs), offsets), _NO_SUMS)

    def _channel(self, held: int) -> Scalar:
        return self.channel + held * self.work.warps

    def correlate(self, sums: Sums) -> Sums:
        def one_run(state: tuple[Scalar, Sums]) -> tuple[Scalar, Sums]:
            line, sums = state[0], dict(state[1])
            for held in range(self.work.held):
                partners = self._partners(self._channel(held), line)
                for pair in range(self.work.pairs):
                    load = self._source_loader(self._channel(held), line, self.row_tap + 2 * pair)
                    for piece, patches in itertools.groupby(self.tile.gradient_patches, lambda patch: patch.piece):
                        pixels = load(piece * OCTET)
                        for _, octet, offset in patches:
                            key = held, pair, offset
                            sums[key] = simt.mma(sums[key], pixels, partners[octet], self.dtype)
            return line + self.work.splits * self.depth, sums

        return lax.while_loop(
            lambda state: state[0] < self.tile.lines, one_run, (simt.unknown(self.split * self.depth), sums)
        )[1]

    def _float_lines(self, first: Scalar) -> list[Scalar]:
        """`ldmatrix` cannot transpose float32. Lanes that read every other line meet no bank conflicts."""
        return [first + (self.lane & 3) * 2 + i for i in range(2)]

    def _partners(self, channel: Scalar, first: Scalar) -> list[list[Scalar]]:
        """The second operand for each octet of a run."""
        walk, lane, columns = self.walk, self.lane, range(0, self.tile.line.targets, OCTET)
        if self.dtype.itemsize == 4:
            lines = [walk.or_zeros(*walk.target_line(channel, n)) + (lane >> 2) for n in self._float_lines(first)]
            return [[simt.load_words(line + column, 1)[0] for line in lines] for column in columns]
        line = walk.or_zeros(*walk.target_line(channel, first + (lane & 15))) + (lane >> 4) * OCTET
        loaded = [
            simt.load_matrices(line + two[0], 2 * len(two), transposed=True) for two in itertools.batched(columns, 2)
        ]
        return [list(own) for words in loaded for own in itertools.batched(words, 2)]

    def _source_loader(self, channel: Scalar, first: Scalar, row_tap: Scalar) -> Callable[[int], list[Scalar]]:
        """A function from a column to the first operand, whose upper half is for the next row of taps."""
        walk, lane = self.walk, self.lane
        if self.dtype.itemsize == 4:
            places = itertools.product(self._float_lines(first), (row_tap, row_tap + 1))
            lines = [walk.source_line(channel, *place) + (lane >> 2) for place in places]
            return lambda column: [simt.load_words(line + column, 1)[0] for line in lines]
        line = walk.source_line(channel, first + (lane & 7) + (lane >> 4) * 8, row_tap + (lane >> 3 & 1))
        return lambda column: simt.load_matrices(line + column, transposed=True)

    def finish(self, sums: Sums, shared: Pointer, partials: Pointer) -> None:
        """Stores the warp's part. Each row of taps passes through shared memory, with its diagonals as columns."""
        work, axis, lane, diagonals = self.work, self.view.columns, self.lane, self.tile.diagonals
        width = len(diagonals)
        scratch = shared.view(jnp.float32).at(self.walk.thread.warp, OCTET * width) + -diagonals.start
        # A diagonal has one term for each index of the side that has no stride.
        across, down = (width - axis.down, axis.up) if axis.up == 1 else (-axis.down, width + axis.up)
        own = scratch + ((lane >> 2) * down + (lane & 3) * (2 * across))
        part = (self.walk.copy * self.walk.plan.workers + self.walk.worker) * work.splits + self.split
        partials = partials.at(part, work.conv.weights)

        for held, row in itertools.product(range(work.held), range(min(2 * work.pairs, self.view.row_taps))):
            for offset, i in itertools.product(self.tile.line.offsets(OCTET), range(2)):
                value = sums.get((held, row // 2, offset), _NO_SUMS)[row % 2 * 2 + i]
                simt.store(own + (offset + i * across), [value])
            simt.sync_warp()
            channel, row_tap = self.walk.channel + self._channel(held), self.row_tap + row
            for tap in (first + lane for first in range(0, axis.taps, WARP)):
                where = (channel < work.conv.groups) & (row_tap < self.view.row_taps) & (tap < axis.taps)
                diagonal = scratch.at(tap, axis.dilation)
                total = sum(simt.load(diagonal + i * width, 1, where)[0] for i in range(OCTET))
                simt.store(partials + self.view.weight(channel, row_tap, tap), [total], where)
            simt.sync_warp()

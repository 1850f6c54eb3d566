"""The target's products: 16 pixels × (taps × source channels), times (taps × source channels) × 8.

Each warp has the weights of some of one pack's target channels, and `ldmatrix` reads each tap's pixels straight from
the tile of sources.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_ops._conv.family import MMA_M, MMA_N
from pallas_ops._conv.fragments import ZEROS, Accumulator, Lane
from pallas_ops._conv.grouped.block import Block, window_start
from pallas_ops._conv.grouped.weights import HeldWeights, StreamedWeights, Sums, TapSet, tap_sets
from pallas_ops._core import simt
from pallas_ops._core.simt import Float, Int, Pointer, Registers, Word

_WHOLE_WARP = (1, 2, 4, 8, 16)  # the bits of a lane's number


class _Progress(NamedTuple):
    run: Int  # the warp's next
    witness: Float  # a sum with a term from each of the lane's pixels so far


class Convolver:
    """A warp's products with the runs of 16 pixels that are its share of a tile."""

    def __init__(self, block: Block, weights: Pointer, bias: Pointer | None) -> None:
        work = block.work
        self.plan = block.plan
        self.work = work
        self.lane = Lane(block.thread.lane)
        channel_warp, _, self.pack, self.pixel_warp = simt.digits(block.thread.warp, work.warp_grid)
        layer_pack = block.channel_tile * work.packs + self.pack
        weights_class = StreamedWeights if work.is_streamed else HeldWeights
        self.weights = weights_class(block, weights, layer_pack, channel_warp)
        self.channel = channel_warp * work.warp_targets + self.lane.in_quad * 2  # in the pack, of this lane's first sum

        starts = [ZEROS] * work.n_fragments
        if bias is not None:
            bias = bias.at(block.copy, work.conv.target_channels)
            bias += layer_pack * self.plan.target_buffer.width + self.channel
            starts = [
                Accumulator.of_columns(self._bias(bias, offset), self._bias(bias, offset + 1))
                for offset in range(0, work.warp_targets, MMA_N)
            ]
        self.starts = Registers.stack([Registers(starts)] * work.runs_at_once)

    def _bias(self, first: Pointer, offset: int) -> Float:
        """Of the channel that is `offset` after this lane's first. In the padding it is zero."""
        exists = self.channel < self.plan.target_buffer.width - offset if self.work.is_padded else True
        return simt.load(first + offset, 1, exists)[0]

    def load_weights(self) -> list[Word]:
        """Those that the warp holds throughout."""
        return self.weights.load() if isinstance(self.weights, HeldWeights) else []

    def convolve(self, held: Sequence[Word], sources: Pointer, results: Pointer) -> None:
        """Fills this warp's part of the buffer of results."""
        witness = self._all_runs(held, sources, results)
        if self.work.pack_groups == 1:
            return
        # Zero weights keep a pack's groups apart, unless a source is NaN or infinite. Then each group is redone alone,
        # by the whole warp, since `mma` needs all its lanes.
        is_clean = simt.is_finite(simt.across_lanes(witness, _WHOLE_WARP))

        def redo(group: Int, _: None) -> None:
            self._all_runs(held, sources, results, group)

        simt.fori_loop(0, jnp.where(is_clean, 0, self.work.pack_groups), redo, None)

    def _all_runs(self, held: Sequence[Word], sources: Pointer, results: Pointer, group: Int | None = None) -> Float:
        """Stores the results of all the pack's groups, or of one. Returns what is finite only if their sources are."""
        plan = self.plan
        work = self.work
        pitch = plan.target_buffer.pixel_pitch
        sources += self.pack * work.pack_sources
        results += self.lane.quad * pitch + self.pack * plan.target_buffer.padded_width + self.channel

        def some_runs(progress: _Progress) -> _Progress:
            first, witness = progress
            runs = range(work.runs_at_once)
            windows = [sources + window_start(plan, (first + run) * MMA_M + self.lane.in_half) for run in runs]
            products: Iterable[Sums] = (self._multiply(held, windows, tap_set, group) for tap_set in tap_sets(plan))
            if not work.is_streamed:
                # Held weights leave registers for the sums of every set of taps, so no store comes between products.
                products = list(products)
            for tap_set, sums in enumerate(products):
                for run in runs:
                    place = results.at(first, MMA_M * pitch) + (tap_set * plan.runs + run) * MMA_M * pitch
                    self._store(place, sums.part(run), group)
                    witness += sums[run, 0].witness()
            return _Progress(first + work.pixel_warps * work.runs_at_once, witness)

        # A warp that has no part in the target starts past the end.
        first = jnp.where(self.pixel_warp < work.pixel_warps, self.pixel_warp * work.runs_at_once, plan.runs)
        return simt.while_loop(lambda state: state.run < plan.runs, some_runs, _Progress(first, np.float32(0))).witness

    def _multiply(self, held: Sequence[Word], windows: Sequence[Pointer], tap_set: TapSet, group: Int | None) -> Sums:
        if isinstance(self.weights, HeldWeights):
            return self.weights.multiply(held, self.starts, windows, tap_set, group)
        return self.weights.multiply(self.starts, windows, tap_set)  # A streamed pack has one group.

    def _store(self, place: Pointer, fragments: Registers[Accumulator], group: Int | None) -> None:
        """Writes a lane's sums of one run, or those that belong to `group`."""
        width = self.work.conv.target_width
        half_pitch = MMA_M // 2 * self.plan.target_buffer.pixel_pitch
        # A lane's two columns are one store, unless an odd width can put them in two groups.
        count = 1 if group is not None and width % 2 else 2
        for fragment, half, column in itertools.product(range(len(fragments)), range(2), range(0, 2, count)):
            offset = fragment * MMA_N + column
            is_wanted = True if group is None else simt.within(self.channel - group * width + offset, width)
            values = fragments[fragment].row(half)[column : column + count]
            simt.store(place + (half * half_pitch + offset), values, is_wanted)

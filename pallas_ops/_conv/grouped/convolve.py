"""A grouped pass on the tensor cores: 16 pixels × (taps × source channels), times (taps × source channels) × 8.

A block owns a slab of channels and walks over tiles of pixels. Each warp keeps the weights of some of one unit's
target channels in registers throughout. Source tiles, with their halos, arrive in a ring of shared-memory stages, and
`ldmatrix` reads each tap's pixels straight from there. Results go through one more buffer, so that they leave in
whole 16-byte chunks.

Each tile has two barriers. The first publishes its sources, and frees the previous tile's stage and the result
buffer. The second publishes its results.
"""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._conv.grouped.plan import CHUNK_BYTES, OCTET, RUN, GroupedPlan, groups_per_unit
from pallas_ops._conv.grouped.staging import Staging
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar

_NO_WORD = np.uint32(0)


class _Chunk(NamedTuple):
    """16 bytes of a unit's source channels at one tap: half the depth of one product."""

    row_tap: int
    column_tap: int
    channel: int
    offset: int  # in the source buffer, from the window's start


def _chunks(plan: GroupedPlan) -> list[list[_Chunk]]:
    """For each set of targets that share their taps, the chunks that reach them. No stride's zeros are among them."""
    conv, buffer = plan.conv, plan.source_buffer
    channels = range(0, plan.unit_sources, CHUNK_BYTES // conv.dtype.itemsize)
    rows, columns = ([axis.terms(range(i, i + 1)) for i in range(axis.up)] for axis in (conv.rows, conv.columns))
    return [
        [
            _Chunk(y.tap, x.tap, c, y.source * buffer.row_pitch + x.source * buffer.pitch + c)
            for y, x, c in itertools.product(row_terms, column_terms, channels)
        ]
        for row_terms, column_terms in itertools.product(rows, columns)
    ]


def _load_weights(plan: GroupedPlan, weights: Pointer, unit: Scalar, target: Scalar, lane: Scalar) -> dict:
    """The lane's word of each chunk's weights, for one target channel of a unit. Other groups' weights are zeros."""
    conv, per_word, packed = plan.conv, 4 // plan.conv.dtype.itemsize, groups_per_unit(plan.conv)
    group, own = simt.divide(target, conv.target_width)
    source = (lane & 3) * per_word - group * conv.source_width
    first = weights + (conv.first_weight(unit * packed + group) + conv.weight_index(0, 0, source, own))
    count = per_word if conv.is_transposed and conv.source_width % 2 == 0 else 1  # adjacent in memory

    @functools.cache
    def in_group(channel: int) -> Scalar:
        return packed == 1 or simt.within(source + channel, conv.source_width)

    def word(chunk: _Chunk) -> Scalar:
        low, *high = (
            simt.load_words(first + conv.weight_index(chunk.row_tap, chunk.column_tap, c), count, in_group(c))[0]
            for c in range(chunk.channel, chunk.channel + per_word, count)
        )
        return low | high[0] << 16 if high else low

    return {chunk: word(chunk) for chunks in _chunks(plan) for chunk in chunks}


class _Warp:
    """A warp's weights, and its products with the runs of 16 pixels that are its share of a tile."""

    def __init__(self, plan: GroupedPlan, staging: Staging, thread: simt.Thread, weights: Pointer, bias: Any):
        self.plan, self.conv, self.staging, self.lane = plan, plan.conv, staging, thread.lane
        share, _, self.unit, self.split = simt.digits(thread.warp, plan.warp_grid)
        unit, first = staging.slab * plan.units + self.unit, share * (plan.octets * OCTET)
        channels = range(0, plan.octets * OCTET, OCTET)
        weights = weights.at(staging.copy, self.conv.weights)
        self.filters = [_load_weights(plan, weights, unit, first + (self.lane >> 2) + c, self.lane) for c in channels]
        self.channel = first + (self.lane & 3) * 2  # in the unit, of the first sum that this lane holds
        self.starts = [[np.float32(0)] * 4] * plan.octets
        if bias:
            bias = bias.at(staging.copy, self.conv.target_channels) + (unit * plan.unit_targets + self.channel)
            self.starts = [simt.load(bias + c, 2) * 2 for c in channels]

    def convolve(self, tile: Pointer, results: Pointer) -> None:
        """Zero weights keep packed groups apart, unless a source is NaN or infinite. Then each is redone alone."""
        total, packed = self._all_runs(tile, results, None), groups_per_unit(self.conv)
        if packed > 1:
            total = simt.across_lanes(total, (1, 2, 4, 8, 16))

            def redo(group: Scalar, _: None) -> None:
                self._all_runs(tile, results, group)

            lax.fori_loop(0, jnp.where(jnp.abs(total) < np.inf, 0, packed), redo, None)

    def _all_runs(self, tile: Pointer, results: Pointer, group: Scalar | None) -> Scalar:
        """Stores the results of one group, or of all. Returns a sum that has a term from each of the lane's pixels."""
        plan, lane, pitch = self.plan, self.lane, self.plan.target_buffer.pitch
        tile += self.unit * plan.unit_sources
        results += (lane >> 2) * pitch + self.unit * plan.unit_targets + self.channel

        def one_run(state: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            number, total = state
            window = tile + self.staging.window_start(number * RUN + (lane & 15))
            for kind, sums in enumerate([self._multiply(window, chunks, group) for chunks in _chunks(plan)]):
                self._store(results.at(number, RUN * pitch) + kind * plan.runs * RUN * pitch, sums, group)
                total += sums[0][0] + sums[0][2]
            return number + plan.pixel_splits, total

        first = jnp.where(self.split < plan.pixel_splits, self.split, plan.runs)
        return lax.while_loop(lambda state: state[0] < plan.runs, one_run, (first, np.float32(0)))[1]

    def _multiply(self, window: Pointer, chunks: list[_Chunk], group: Scalar | None) -> list[list[Scalar]]:
        """Lanes 0 to 15 point `ldmatrix` at one chunk of the run's pixels, and the others at the next."""
        sums, masks = (
            self.starts,
            {} if group is None else {c: self._mask(c, group) for c in {c.channel for c in chunks}},
        )
        for pair in itertools.batched(chunks, 2):
            row = window.at(self.lane >> 4, pair[-1].offset - pair[0].offset) + pair[0].offset
            words = simt.load_matrices(row, 2 * len(pair))
            if masks:
                words = [word & masks[pair[i // 2].channel] for i, word in enumerate(words)]
            pixels = [*words, _NO_WORD, _NO_WORD][:4]
            taps = [[*(weights[chunk] for chunk in pair), _NO_WORD][:2] for weights in self.filters]
            sums = [simt.mma(old, pixels, own, self.conv.dtype) for old, own in zip(sums, taps, strict=True)]
        return sums

    def _mask(self, channel: int, group: Scalar) -> Scalar:
        """The bits that belong to `group` in this lane's word of a chunk."""
        parts = [0xFFFFFFFF] if self.conv.dtype.itemsize == 4 else [0xFFFF, 0xFFFF0000]
        first = channel + (self.lane & 3) * len(parts) - group * self.conv.source_width
        return sum(
            jnp.where(simt.within(first + i, self.conv.source_width), np.uint32(bits), _NO_WORD)
            for i, bits in enumerate(parts)
        )

    def _store(self, at: Pointer, sums: list[list[Scalar]], group: Scalar | None) -> None:
        width, lower = self.conv.target_width, RUN // 2 * self.plan.target_buffer.pitch
        count = 2 if group is None else 2 - width % 2
        for n, half, i in itertools.product(range(self.plan.octets), range(2), range(0, 2, count)):
            is_own = group is None or simt.within(self.channel - group * width + (n * OCTET + i), width)
            simt.store(at + (half * lower + n * OCTET + i), sums[n][2 * half + i :][:count], is_own)


def run(plan: GroupedPlan, source: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
    conv, stage_size = plan.conv, plan.stage_size

    def body(thread: simt.Thread, inputs: Any, target: Pointer, shared: Pointer) -> None:
        source, weights, bias = inputs
        staging, stages = Staging(plan, thread), shared.view(conv.dtype)
        results = stages + plan.results_start
        each_tile = staging.pipeline(lambda turn, i: staging.fetch_sources(turn, source, stages.at(i, stage_size)))
        warp = _Warp(plan, staging, thread, weights, bias)

        def one_tile(turn: Scalar, stage: Scalar, _: None) -> None:
            warp.convolve(stages.at(stage, stage_size), results)
            simt.sync_block()
            staging.store_targets(turn, results, target)

        each_tile(one_tile, None)

    return simt.launch(
        body,
        name="conv_grouped",
        blocks=plan.slabs * plan.workers * conv.copies,
        threads=plan.threads,
        shared_bytes=plan.shared_bytes,
        inputs=(source, weights, bias),
        outputs=jax.ShapeDtypeStruct(conv.target_shape, conv.dtype),
    )

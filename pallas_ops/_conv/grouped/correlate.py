"""A grouped kernel gradient on the tensor cores: (taps × source channels) × pixels, times pixels × target channels.

A block owns a slab of channels and walks over tiles of pixels. Each warp keeps part of one unit's gradient in
registers throughout, and a gradient too large for one block has several. Tiles of the source, with their halos, and of
the cotangent arrive in a ring of shared-memory stages. Each tile's barrier publishes it and frees the previous stage.

At the end, warps that took different pixels add up their sums in a fixed order through the same memory, with a
barrier before and after each write. The block then stores one partial gradient.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_ops._conv.grouped.plan import OCTET, RUN, GroupedPlan
from pallas_ops._conv.grouped.staging import Staging
from pallas_ops._core import simt
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Pointer, Scalar

Sums = dict[tuple[int, int], list[Scalar]]  # a 16×8 fragment for each pair of source octets and each target octet


class _Warp:
    """A warp's part of the gradient. Its rows are the unit's source octets at every tap, numbered tap by tap."""

    def __init__(self, plan: GroupedPlan, staging: Staging, thread: simt.Thread):
        self.plan, self.conv, self.staging, self.lane = plan, plan.conv, staging, thread.lane
        share, tap_split, self.unit, self.split = simt.digits(thread.warp, plan.warp_grid)
        tap_split += staging.window_part * plan.tap_splits
        self.first_octet, self.first_target = tap_split * (2 * plan.octet_pairs), share * (plan.octets * OCTET)
        self.octets_per_tap = plan.unit_sources // OCTET
        self.is_wide = plan.conv.dtype.itemsize == 4
        # Which octet of each pair this lane reads.
        self.half = self.lane >> 4 if self.is_wide else self.lane >> 3 & 1
        self.offsets = [self._offset(self.first_octet + 2 * pair + self.half) for pair in range(plan.octet_pairs)]

    def _offset(self, number: Scalar) -> Scalar:
        """Where an octet is in the source buffer, from the window's start. Octets past the end repeat the last."""
        plan, conv, buffer = self.plan, self.conv, self.plan.source_buffer
        number = jnp.minimum(number, conv.taps * self.octets_per_tap - 1)
        octet, column, row = simt.digits(number, (self.octets_per_tap, conv.columns.taps, conv.rows.taps))
        plane, row = simt.divide(row, conv.rows.taps) if conv.planes.taps > 1 else (0, row)
        return buffer.offset((plane, row, column), simt.divide) + octet * OCTET + self.unit * plan.unit_sources

    def add_run(self, sums: Sums, sources: Pointer, partners: Pointer, first: Scalar) -> Sums:
        """Adds the products of the 16 pixels from number `first`."""
        partners += self.unit * self.plan.unit_targets + self.first_target
        read = self._read_wide if self.is_wide else self._read_narrow
        for start in range(0, RUN, RUN // 2 if self.is_wide else RUN):
            left, right = read(sources, partners, first + start)
            sums = {(m, n): simt.mma(old, left[m], right[n], self.conv.dtype) for (m, n), old in sums.items()}
        return sums

    def _read_narrow(self, sources: Pointer, partners: Pointer, first: Scalar) -> tuple[list, list]:
        """Both operands of 16 pixels in 16 bits, which `ldmatrix` transposes."""
        plan, lane = self.plan, self.lane
        window = sources + self.staging.window_start(first + (lane & 7) + (lane >> 4) * 8)
        partner = partners.at(first + (lane & 15), plan.target_buffer.pitch)
        right = [simt.load_matrices(partner + n * OCTET, 2, transposed=True) for n in range(plan.octets)]
        return [simt.load_matrices(window + offset, 4, transposed=True) for offset in self.offsets], right

    def _read_wide(self, sources: Pointer, partners: Pointer, first: Scalar) -> tuple[list, list]:
        """Both operands of 8 pixels in float32. A lane's two rows are adjacent channels, so one load has both."""
        plan, quad, number = self.plan, self.lane >> 2, first + (self.lane & 3)
        pitch = plan.target_buffer.pitch
        windows = [sources + (self.staging.window_start(number + i) + (quad & 3) * 2) for i in (0, 4)]
        partner = partners + (number * pitch + quad)
        right = [[simt.load_words(partner + (i * pitch + n * OCTET), 1)[0] for i in (0, 4)] for n in range(plan.octets)]
        return [[word for at in windows for word in simt.load_words(at + offset, 2)] for offset in self.offsets], right

    def store(self, sums: Sums, partial: Pointer) -> None:
        """Stores the sums whose two channels are in one group."""
        plan, conv, quad = self.plan, self.conv, self.lane >> 2
        target = self.first_target + (self.lane & 3) * 2
        first_group = (self.staging.slab * plan.units + self.unit) * plan.packed
        is_whole = plan.packed == 1 and not plan.is_padded
        count = 1 if conv.is_transposed else 2 - conv.target_width % 2  # adjacent in memory
        for pair, row in itertools.product(range(plan.octet_pairs), range(2)):
            half, channel = (self.half, (quad & 3) * 2 + row) if self.is_wide else (row, quad)
            tap, octet = simt.divide(self.first_octet + half + 2 * pair, self.octets_per_tap)
            group, source = simt.divide(octet * OCTET + channel, conv.source_width)
            own = target - group * conv.target_width
            at = partial + (conv.first_weight(first_group + group) + conv.weight_index(0, tap, source, own))
            has_row = simt.both(tap < conv.taps, not plan.is_padded or group == 0)
            for n, i in itertools.product(range(plan.octets), range(0, 2, count)):
                exists = simt.both(has_row, is_whole or simt.within(own + (n * OCTET + i), conv.target_width))
                simt.store(at + conv.weight_index(0, 0, 0, n * OCTET + i), sums[pair, n][2 * row + i :][:count], exists)


def _sum_over_splits(plan: GroupedPlan, sums: Sums, thread: simt.Thread, split: Scalar, shared: Pointer) -> Sums:
    """Leaves the total in the warps of split 0."""
    warps = math.prod(plan.warp_grid[:-1])
    own = shared.view(jnp.float32).at(thread.index - split * (warps * WARP), 4)
    slots = {key: own + i * (4 * warps * WARP) for i, key in enumerate(sums)}

    def take(giver: Scalar, sums: Sums) -> Sums:
        simt.sync_block()
        gives = split == giver
        for key, at in slots.items():
            simt.store(at, sums[key], gives)
        simt.sync_block()
        takes = split == 0
        return {key: simt.fma(simt.load(at, 4, takes), [1.0] * 4, sums[key]) for key, at in slots.items()}

    return lax.fori_loop(1, plan.pixel_splits, take, sums) if plan.pixel_splits > 1 else sums


def run(plan: GroupedPlan, source: jax.Array, cotangent: jax.Array) -> jax.Array:
    """Returns `[copies, workers, weights]` partial gradients."""
    conv, source_size, stage_size = plan.conv, plan.source_buffer.size, plan.stage_size

    def body(thread: simt.Thread, inputs: Any, partials: Pointer, shared: Pointer) -> None:
        staging, stages = Staging(plan, thread), shared.view(conv.dtype)

        def fetch(turn: Scalar, stage: Scalar) -> None:
            staging.fetch_sources(turn, inputs[0], stages.at(stage, stage_size))
            staging.fetch_partners(turn, inputs[1], stages.at(stage, stage_size) + source_size)

        each_tile, warp = staging.pipeline(fetch), _Warp(plan, staging, thread)

        def one_tile(_turn: Scalar, stage: Scalar, sums: Sums) -> Sums:
            tile = stages.at(stage, stage_size)

            def one_run(state: tuple[Scalar, Sums]) -> tuple[Scalar, Sums]:
                number, sums = state
                return number + plan.pixel_splits, warp.add_run(sums, tile, tile + source_size, number * RUN)

            first = jnp.where(warp.split < plan.pixel_splits, warp.split, plan.runs)
            return lax.while_loop(lambda state: state[0] < plan.runs, one_run, (first, sums))[1]

        fragments = itertools.product(range(plan.octet_pairs), range(plan.octets))
        sums = each_tile(one_tile, {key: [np.float32(0)] * 4 for key in fragments})
        sums = _sum_over_splits(plan, sums, thread, warp.split, shared)
        partial = partials.at(staging.copy * plan.workers + staging.worker, conv.weights)
        pl.when(warp.split == 0)(lambda: warp.store(sums, partial))

    return simt.launch(
        body,
        name="conv_grouped_gradient",
        blocks=plan.blocks,
        threads=plan.threads,
        shared_bytes=plan.shared_bytes,
        inputs=(source, cotangent),
        outputs=jax.ShapeDtypeStruct((conv.copies, plan.workers, conv.weights), jnp.float32),
    )

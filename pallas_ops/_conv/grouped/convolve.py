"""A grouped pass on the tensor cores: 16 pixels × (taps × source channels), times (taps × source channels) × 8.

A block owns a slab of channels and walks over tiles of pixels. Each warp has the weights of some of one unit's target
channels. Source tiles, with their halos, arrive in a ring of shared-memory stages, and `ldmatrix` reads each tap's
pixels straight from there. Results go through one more buffer, so that they leave in the order of the array.

Each tile has two barriers. The first publishes its sources, and frees the previous tile's stage and the result
buffer. The second publishes its results.
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._conv.grouped.plan import OCTET, RUN, GroupedPlan
from pallas_ops._conv.grouped.staging import Staging
from pallas_ops._conv.grouped.weights import Held, Streamed, in_stream_order, kinds
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar


class _Warp:
    """A warp's products with the runs of 16 pixels that are its share of a tile."""

    def __init__(self, plan: GroupedPlan, staging: Staging, thread: simt.Thread, weights: Pointer, bias: Any):
        self.plan, self.conv, self.staging, self.lane = plan, plan.conv, staging, thread.lane
        share, _, self.unit, self.split = simt.digits(thread.warp, plan.warp_grid)
        unit, width = staging.slab * plan.units + self.unit, plan.target_buffer.width
        self.weights: Any = (Streamed if plan.streamed_runs else Held)(plan, weights, unit, share, self.lane)
        self.channel = share * (plan.octets * OCTET) + (self.lane & 3) * 2  # in the unit, of this lane's first sum
        self.starts = [[np.float32(0)] * 4] * plan.octets
        if bias:
            bias = bias.at(staging.copy, self.conv.target_channels) + (unit * width + self.channel)
            self.starts = [
                [simt.load(bias + c, 1, not plan.is_padded or self.channel < width - c)[0] for c in (first, first + 1)]
                * 2
                for first in range(0, plan.octets * OCTET, OCTET)
            ]

    def convolve(self, tile: Pointer, results: Pointer) -> None:
        """Zero weights keep packed groups apart, unless a source is NaN or infinite. Then each is redone alone."""
        total, packed = self._all_runs(tile, results, None), self.plan.packed
        if packed > 1:
            total = simt.across_lanes(total, (1, 2, 4, 8, 16))

            def redo(group: Scalar, _: None) -> None:
                self._all_runs(tile, results, group)

            lax.fori_loop(0, jnp.where(simt.is_finite(total), 0, packed), redo, None)

    def _all_runs(self, tile: Pointer, results: Pointer, group: Scalar | None) -> Scalar:
        """Stores the results of one group, or of all. Returns a sum that has a term from each of the lane's pixels."""
        plan, lane, pitch = self.plan, self.lane, self.plan.target_buffer.pitch
        tile += self.unit * plan.unit_sources
        results += (lane >> 2) * pitch + self.unit * plan.unit_targets + self.channel

        count = plan.streamed_runs or 1

        def one_turn(state: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
            number, total = state
            windows = [tile + self.staging.window_start((number + i) * RUN + (lane & 15)) for i in range(count)]
            products = (self.weights.multiply(windows, kind, self.starts, group) for kind in kinds(plan))
            # Held weights leave registers for every kind's sums, so that no store comes between their products.
            for kind, runs in enumerate(products if plan.streamed_runs else list(products)):
                for i, sums in enumerate(runs):
                    self._store(results.at(number, RUN * pitch) + (kind * plan.runs + i) * RUN * pitch, sums, group)
                    total += sums[0][0] + sums[0][2]
            return number + plan.pixel_splits * count, total

        first = jnp.where(self.split < plan.pixel_splits, self.split * count, plan.runs)
        return lax.while_loop(lambda state: state[0] < plan.runs, one_turn, (first, np.float32(0)))[1]

    def _store(self, at: Pointer, sums: list[list[Scalar]], group: Scalar | None) -> None:
        width, lower = self.conv.target_width, RUN // 2 * self.plan.target_buffer.pitch
        count = 2 if group is None else 2 - width % 2
        for n, half, i in itertools.product(range(self.plan.octets), range(2), range(0, 2, count)):
            is_own = group is None or simt.within(self.channel - group * width + (n * OCTET + i), width)
            simt.store(at + (half * lower + n * OCTET + i), sums[n][2 * half + i :][:count], is_own)


def run(plan: GroupedPlan, source: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
    conv, stage_size = plan.conv, plan.stage_size
    weights = in_stream_order(plan, weights) if plan.streamed_runs else weights
    copy_size = weights.size // conv.copies

    def body(thread: simt.Thread, inputs: Any, target: Pointer, shared: Pointer) -> None:
        source, weights, bias = inputs
        staging, stages = Staging(plan, thread), shared.view(conv.dtype)
        results = (stages + plan.results_start).view(conv.target_dtype)
        each_tile = staging.pipeline(lambda turn, i: staging.fetch_sources(turn, source, stages.at(i, stage_size)))
        warp = _Warp(plan, staging, thread, weights.at(staging.copy, copy_size), bias)

        def one_tile(turn: Scalar, stage: Scalar, _: None) -> None:
            warp.convolve(stages.at(stage, stage_size), results)
            simt.sync_block()
            staging.store_targets(turn, results, target)

        each_tile(one_tile, None)

    return simt.launch(
        body,
        name="conv_grouped",
        blocks=plan.blocks,
        threads=plan.threads,
        shared_bytes=plan.shared_bytes,
        inputs=(source, weights, bias),
        outputs=jax.ShapeDtypeStruct(conv.target_shape, conv.target_dtype),
    )

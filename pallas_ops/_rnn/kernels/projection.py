"""Multiplies the inputs by their weights inside the forward kernel, so that the gates never go through memory.

Each thread fetches a few features of one sequence, and *stages* them in shared memory as a tensor-core operand, one
step before every warp multiplies them. Two buffers alternate. Only a lone block projects, and the `sync_block` of its
exchange completes one buffer and frees the other.

In float32, each row of the weights has its own scale. A feature is divided by that, which leaves the size of its
largest term, and then each sequence is scaled to fit float16 in every step.
"""

import functools
from typing import Any

import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._rnn.kernels.exchange import Shared
from pallas_ops._rnn.kernels.ownership import Owner, Stream
from pallas_ops._rnn.kernels.prefetch import Prefetcher
from pallas_ops._rnn.kernels.weights import Fragments, inverse, scale_for, unscales
from pallas_ops._rnn.tiling import QUAD, WARP_UNITS


class Projector:
    """Takes the place of a `Prefetcher` of the input gates."""

    def __init__(self, owner: Owner, shared: Shared, weights: Fragments, x: Pointer, row_sizes: Pointer | None) -> None:
        plan = owner.plan
        self.plan, self.owner, self.shared, self.weights = plan, owner, shared, weights
        layer, count = plan.layer, plan.staged_features
        self.place, part = simt.divide(owner.thread.index, plan.threads // plan.tile_sequences)
        self.feature, sequence = part * count, owner.batch_tile * plan.tile_sequences + self.place
        has_features = self.feature < layer.features
        first, step_stride, _ = owner.row_of(x, sequence, layer.features)
        steps = jnp.where(has_features & (sequence < layer.batch), layer.steps, 0)
        stream = Stream(owner, first + self.feature, step_stride, [[0]], count, [steps])
        self.prefetcher = Prefetcher(owner, shared["ring"], [stream])
        if row_sizes:
            self.row_unscales = unscales(row_sizes.at(owner.group, layer.features) + self.feature, count, has_features)
        self._stage(0)
        simt.sync_block()

    def _buffers(self, step: Scalar) -> tuple[Pointer, Pointer]:
        plan = self.plan
        staged = self.shared["staged"].view(plan.layer.operand_dtype)
        scales = self.shared["scales"].view(jnp.float32).at(step & 1, plan.tile_sequences)
        return staged.at(step & 1, plan.tile_sequences * plan.staged_pitch), scales

    def _stage(self, step: Scalar) -> None:
        plan, ((values,),), (staged, scales) = self.plan, self.prefetcher.read(step), self._buffers(step)
        if plan.layer.scaled:
            values = [value * unscale for value, unscale in zip(values, self.row_unscales, strict=True)]
            masks = [1 << bit for bit in range((plan.threads // plan.tile_sequences).bit_length() - 1)]
            (largest,) = simt.across_lanes([functools.reduce(jnp.maximum, map(jnp.abs, values))], masks, jnp.maximum)
            scale = scale_for(largest)
            values = [value * scale for value in values]
            simt.store(scales + self.place, [inverse(scale)], self.feature == 0)
        simt.store(staged.at(self.place, plan.staged_pitch) + self.feature, values)

    def read(self, step: Scalar) -> list[list[list[Scalar]]]:
        """The input gates of `step`, as a `Prefetcher` gives them."""
        plan, (staged, scales), gates = self.plan, self._buffers(step), self.plan.layer.cell.gates
        matrix, row = simt.divide(self.owner.thread.lane, 8)
        rows = staged.at((row >> 1) + QUAD * (row & (plan.columns - 1)), plan.staged_pitch).at(matrix, 8)
        acc: Any = [[0.0] * 4] * gates
        for k in range(plan.projected // WARP_UNITS):
            if k % 2 == 0:
                words = simt.load_matrices(rows + k * WARP_UNITS)
            for gate in range(gates):
                fragment = self.weights[plan.fragments + gates * k + gate]
                acc[gate] = simt.mma(acc[gate], fragment, words[2 * (k % 2) :][:2], staged.dtype)
        results = [[acc[gate][2 * i + j] for gate in range(gates) for i in range(2)] for j in range(plan.columns)]
        if plan.layer.scaled:
            factors = [simt.load(scales + self.owner.quad + QUAD * j)[0] for j in range(plan.columns)]
            results = [[value * factor for value in own] for own, factor in zip(results, factors, strict=True)]
        self._stage(step + 1)
        return [results]

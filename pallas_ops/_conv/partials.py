"""Adds up many partial gradients, which takes XLA up to three times as long.

A block takes a few adjacent weights. Its rows of threads share out the partial gradients, and then add up their sums in
pairs through shared memory, always in the same order.
"""

import math

import jax
import numpy as np
from jax.typing import DTypeLike

from pallas_ops._core import simt
from pallas_ops._core.card import VECTOR_BYTES
from pallas_ops._core.integers import ceil_div, power_of_two
from pallas_ops._core.simt import Float, Int, Pointer

_THREADS = 256
_MOST_ROWS = 128  # With more, a row of threads would read less than a sector.
_IN_FLIGHT = 8  # loads of a thread


def total(partials: jax.Array, dtype: DTypeLike) -> jax.Array:
    """From `[copies, partials, weights]` to `[copies, weights]`."""
    copies, count, weights = partials.shape
    vector = math.gcd(weights, VECTOR_BYTES // 4)
    rows = min(power_of_two(ceil_div(count, _IN_FLIGHT)), _MOST_ROWS)
    lanes = _THREADS // rows
    weight_tiles = ceil_div(weights, lanes * vector)

    def add(sums: list[Float], more: Pointer, exists: simt.Bool) -> list[Float]:
        return [*simt.fma(simt.load(more, vector, exists), [1.0] * vector, sums)]

    def body(thread: simt.Thread, partials: Pointer, gradient: Pointer, shared: Pointer) -> None:
        copy, weight_tile = simt.divide(thread.block, weight_tiles)
        row, lane = simt.divide(thread.index, lanes)
        weight = (weight_tile * lanes + lane) * vector
        exists = weight < weights

        def add_batch(batch: Int, sums: list[Float]) -> list[Float]:
            first = batch * (rows * _IN_FLIGHT) + row
            own = partials.at(copy * count + first, weights) + weight
            for later in range(0, rows * _IN_FLIGHT, rows):
                sums = add(sums, own + later * weights, exists & (first < count - later))
            return sums

        zeros: list[Float] = [np.float32(0)] * vector
        sums = simt.fori_loop(0, ceil_div(count, rows * _IN_FLIGHT), add_batch, zeros)

        # In each step, the second half of the rows that are left give their sums to the first half.
        slot = shared.view(np.float32).at(thread.index, vector)
        for step in range(1, rows.bit_length()):
            half = rows >> step
            simt.store(slot, sums, simt.within(row - half, half))
            simt.sync_block()  # publishes them. No slot is written twice.
            sums = add(sums, slot + half * lanes * vector, row < half)
        simt.store(gradient.at(copy, weights) + weight, sums, exists & (row == 0))

    return simt.launch(
        body,
        name="conv_partials",
        blocks=copies * weight_tiles,
        threads=_THREADS,
        shared_bytes=_THREADS * VECTOR_BYTES,
        inputs=partials,
        outputs=jax.ShapeDtypeStruct((copies, weights), dtype),
    )

"""Adds up *partial gradients*, which blocks write apart because atomic additions would not give the same bits each run.

XLA takes up to three times as long over them, and a launch or two for each array. Importing this imports Pallas.

A block takes a few adjacent weights of one array. Its rows of threads share out the partial gradients, and then add up
their sums in pairs through shared memory, always in the same order.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence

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


@dataclasses.dataclass(frozen=True)
class _Tiling:
    """Of one array."""

    groups: int
    count: int  # of partial gradients
    weights: int

    @property
    def vector(self) -> int:
        """The weights of a thread."""
        return math.gcd(self.weights, VECTOR_BYTES // 4)

    @property
    def rows(self) -> int:
        return min(power_of_two(ceil_div(self.count, _IN_FLIGHT)), _MOST_ROWS)

    @property
    def lanes(self) -> int:
        """The threads in a row."""
        return _THREADS // self.rows

    @property
    def weight_tiles(self) -> int:
        return ceil_div(self.weights, self.lanes * self.vector)

    @property
    def blocks(self) -> int:
        return self.groups * self.weight_tiles


def totals(partials: Sequence[jax.Array], dtypes: Sequence[DTypeLike], *, name: str) -> list[jax.Array]:
    """From float32 `[groups, partials, ...]` to `[groups, ...]` in its own dtype, for each array, in one launch."""
    tilings = [_Tiling(groups=len(x), count=x.shape[1], weights=math.prod(x.shape[2:])) for x in partials]
    types = [jax.ShapeDtypeStruct((len(x), *x.shape[2:]), dtype) for x, dtype in zip(partials, dtypes, strict=True)]

    def body(thread: simt.Thread, sources: list[Pointer], targets: list[Pointer], shared: Pointer) -> None:
        first_block = 0
        for tiling, source, target in zip(tilings, sources, targets, strict=True):
            block = simt.plus(thread.block, -first_block)
            is_own = len(tilings) == 1 or simt.within(block, tiling.blocks)
            simt.when(is_own)(functools.partial(_add_up, tiling, block, thread.index, source, target, shared))
            first_block += tiling.blocks

    return simt.launch(
        body,
        name=name,
        blocks=sum(tiling.blocks for tiling in tilings),
        threads=_THREADS,
        shared_bytes=_THREADS * VECTOR_BYTES,
        inputs=list(partials),
        outputs=types,
    )


def _add_up(tiling: _Tiling, block: Int, thread: Int, partials: Pointer, gradient: Pointer, shared: Pointer) -> None:
    rows = tiling.rows
    vector = tiling.vector
    group, weight_tile = simt.divide(block, tiling.weight_tiles)
    row, lane = simt.divide(thread, tiling.lanes)
    weight = (weight_tile * tiling.lanes + lane) * vector
    exists = weight < tiling.weights

    def add(sums: list[Float], more: Pointer, where: simt.Bool) -> list[Float]:
        return [*simt.fma(simt.load(more, vector, where), [1.0] * vector, sums)]

    def add_batch(batch: Int, sums: list[Float]) -> list[Float]:
        first = batch * (rows * _IN_FLIGHT) + row
        own = partials.at(group * tiling.count + first, tiling.weights) + weight
        for later in range(0, rows * _IN_FLIGHT, rows):
            sums = add(sums, own + later * tiling.weights, exists & (first < tiling.count - later))
        return sums

    zeros: list[Float] = [np.float32(0)] * vector
    sums = simt.fori_loop(0, ceil_div(tiling.count, rows * _IN_FLIGHT), add_batch, zeros)

    # In each step, the second half of the rows that are left give their sums to the first half.
    slot = shared.view(np.float32).at(thread, vector)
    for step in range(1, rows.bit_length()):
        half = rows >> step
        simt.store(slot, sums, simt.within(row - half, half))
        simt.sync_block()  # publishes them. No slot is written twice.
        sums = add(sums, slot + half * tiling.lanes * vector, row < half)
    simt.store(gradient.at(group, tiling.weights) + weight, sums, exists & (row == 0))

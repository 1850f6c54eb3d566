"""The weights' gradients, in one launch. Each block sums one tile over its share of the positions.

Positions stream through a ring in shared memory. One `sync_block` a turn completes this turn's stage, and frees the
one that the last turn used.
"""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core import simt
from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._rnn.outer import WARP_GRID, OuterPlan, Rows
from pallas_ops._rnn.reference import select

_SIDE = 16  # the features or columns of an operand
_LINE_LANES = LINE_BYTES // VECTOR_BYTES
_ROUNDING = 1 + 0.75 * 2**-11  # The tensor cores truncate float32, and this makes the mean error about zero.


def weight_gradients(plan: OuterPlan, rows: Rows) -> list[jax.Array]:
    """Of `recurrent_kernel` and, if the plan has it, of `kernel`, in float32."""
    layer = plan.layer
    shape = layer.groups, plan.workers, sum(plan.widths), layer.cell.gates * layer.hidden
    partials = simt.launch(
        lambda thread, rows, partials, shared: _Block(plan, thread, rows, shared).run(partials),
        name=f"{layer.cell.name}_weights",
        blocks=plan.tiles * plan.workers * layer.groups,
        threads=plan.threads,
        shared_bytes=plan.needs.shared_bytes,
        inputs=rows,
        outputs=jax.ShapeDtypeStruct(shape, jnp.float32),
    )
    return [own.sum(1) for own in jnp.split(partials, plan.widths[:-1], 2)]


class _Source(NamedTuple):
    """A vector that a thread copies from each of its positions."""

    first: Pointer
    width: Scalar  # of the array's rows
    exists: Scalar


class _Block:
    def __init__(self, plan: OuterPlan, thread: simt.Thread, rows: Rows, shared: Pointer) -> None:
        layer, self.plan, self.thread, self.ring = plan.layer, plan, thread, shared.view(plan.layer.dtype)
        across, down, self.worker, self.group = simt.digits(thread.block, [*plan.tile_grid, plan.workers, layer.groups])
        self.vector, self.gates = VECTOR_BYTES // layer.dtype.itemsize, layer.cell.gates * layer.hidden
        of_state = ceil_div(layer.hidden, plan.features)
        self.is_state = not plan.with_x or down < of_state
        self.feature = select(self.is_state, down, down - of_state) * plan.features
        self.column = across * plan.columns
        self.position, lane = simt.divide(thread.index, _LINE_LANES)
        self.place, line = lane * self.vector, _LINE_LANES * self.vector
        self.sources = [self._features(rows, self.feature + self.place + n) for n in range(0, plan.features, line)]
        self.sources += [self._columns(rows, self.column + self.place + n) for n in range(0, plan.columns, line)]
        self.warp_row, self.warp_column = simt.divide(thread.warp, WARP_GRID[1])
        self.height, self.width = plan.features // WARP_GRID[0], plan.columns // WARP_GRID[1]  # of a warp's part

    def _source(self, array: Pointer, width: int, index: Scalar) -> _Source:
        first = array.at(self.group, self.plan.positions * width).at(self.worker, self.plan.depth * width)
        return _Source(first + (self.position * width + index), jnp.int32(width), index < width)

    def _features(self, rows: Rows, feature: Scalar) -> _Source:
        state, *x = (self._source(array, width, feature) for array, width in zip(rows, self.plan.widths, strict=False))
        return select(self.is_state, state, *x)

    def _columns(self, rows: Rows, column: Scalar) -> _Source:
        inputs = self._source(rows.d_inputs, self.gates, column)
        if not (apart := self.plan.layer.rewritten * self.plan.layer.hidden):
            return inputs
        own = column - (self.gates - apart)
        return select(simt.both(self.is_state, own >= 0), self._source(rows.d_products, apart, own), inputs)

    def _stage(self, turn: Scalar) -> Pointer:
        return self.ring.at(simt.divide(turn, self.plan.stages)[1], self.plan.depth * self.plan.pitch)

    def _fetch(self, turn: Scalar) -> None:
        """Positions past the last read as zeros."""
        plan, together = self.plan, self.plan.threads // _LINE_LANES
        target, left = self._stage(turn).at(self.position, plan.pitch) + self.place, plan.positions - self.position
        start, strides = (
            (turn * plan.workers + self.worker) * plan.depth,
            turn * (plan.workers * plan.depth // together),
        )
        for offset, (line, source) in itertools.product(range(0, plan.depth, together), enumerate(self.sources)):
            at = source.first.at((strides + offset // together) * source.width, together)
            place = offset * plan.pitch + line * _LINE_LANES * self.vector
            simt.copy_async(target + place, at, self.vector, source.exists & (start + offset < left))
        simt.commit_copies()

    def _operands(self, first: Pointer, size: int, *, is_left: bool) -> list[Any]:
        """The left or right operands of one product's positions, for `size` features or columns.

        In float32 a lane loads two neighbours at once, so they take the places that are 8 apart in 16 bits.
        """
        lane, pitch, starts = self.thread.lane, self.plan.pitch, range(0, size, _SIDE)
        if self.plan.layer.scaled:
            own = first.at(lane & 3, pitch).at(lane >> 2, 2)
            values = [value for n in starts for k in (0, 4) for value in simt.load(own + (k * pitch + n), 2)]
            words = simt.pack([value * _ROUNDING for value in values], jnp.float32)
            fours = [words[i : i + 4] for i in range(0, len(words), 4)]
            return fours if is_left else [four[i::2] for four in fours for i in range(2)]
        position, half = ((lane & 7) + (lane >> 4) * 8, (lane >> 3) & 1) if is_left else (lane & 15, lane >> 4)
        fours = [simt.load_matrices(first.at(position, pitch).at(half, 8) + n, transposed=True) for n in starts]
        return fours if is_left else [four[i : i + 2] for four in fours for i in (0, 2)]

    def _turn(self, turn: Scalar, sums: Any) -> Any:
        plan, stage = self.plan, self._stage(turn)
        simt.wait_copies(plan.stages - 2)
        simt.sync_block()
        features, columns = stage.at(self.warp_row, self.height), stage.at(self.warp_column, self.width) + plan.features
        for position in range(0, plan.depth, 2 * self.vector):
            left = self._operands(features + position * plan.pitch, self.height, is_left=True)
            right = self._operands(columns + position * plan.pitch, self.width, is_left=False)
            sums = [
                [simt.mma(acc, a, b, plan.layer.dtype) for acc, b in zip(row, right, strict=True)]
                for row, a in zip(sums, left, strict=True)
            ]
            if position == 0:  # The tensor cores have work while the copies are issued.
                self._fetch(turn + (plan.stages - 1))
        return sums

    def run(self, partials: Pointer) -> None:
        plan = self.plan
        for turn in range(plan.stages - 1):
            self._fetch(turn)
        zeros = [[[np.float32(0)] * 4] * (self.width // 8)] * (self.height // _SIDE)
        sums = lax.fori_loop(0, ceil_div(plan.positions, plan.depth * plan.workers), self._turn, zeros)
        simt.wait_copies(0)
        self._store(partials.at(self.group * plan.workers + self.worker, sum(plan.widths) * self.gates), sums)

    def _store(self, partial: Pointer, sums: Any) -> None:
        plan, (row, quad), is_wide = self.plan, simt.divide(self.thread.lane, 4), self.plan.layer.scaled
        feature = self.feature + self.warp_row * self.height + row * (2 if is_wide else 1)
        column = self.column + self.warp_column * self.width + quad * (4 if is_wide else 2)
        start, count = select(self.is_state, (0, plan.widths[0]), (plan.widths[0], plan.widths[-1]))
        first = partial.at(start + feature, self.gates) + column
        for (m, own), i in itertools.product(enumerate(sums), range(2)):
            down, runs = m * _SIDE + i * (1 if is_wide else 8), [acc[2 * i : 2 * i + 2] for acc in own]
            if is_wide:
                runs = [[a[0], b[0], a[1], b[1]] for a, b in zip(runs[::2], runs[1::2], strict=True)]
            for n, values in enumerate(runs):
                across = n * 4 * len(values)
                exists = (feature + down < count) & (column + across < self.gates)
                simt.store(first + (down * self.gates + across), values, exists)

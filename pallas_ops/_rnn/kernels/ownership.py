"""Which part of the state a thread owns, and how it reads and writes its part of the sequences.

A thread owns two neighbouring hidden units of a few sequences: those that a tensor-core product leaves in its
accumulator, given that rows `r` and `r + 8` of the weights hold units `2r` and `2r + 1`. Values are nested lists,
indexed by sequence and then by unit. No other thread touches those elements in global memory.
"""

import dataclasses
from collections.abc import Sequence

import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._rnn.tiling import QUAD, WARP_UNITS, Plan, interleaved_count


class Owner:
    def __init__(self, plan: Plan, thread: simt.Thread, lengths: Pointer | None, reverse: Pointer | None) -> None:
        layer = plan.layer
        self.plan, self.thread = plan, thread
        self.group, self.batch_tile = simt.divide(thread.block, plan.batch_tiles)
        self.descending: Scalar = layer.reverse != plan.backward
        if reverse is not None:
            self.descending = simt.load(reverse + self.group)[0] != int(plan.backward)
        self.split: Scalar
        self.split, self.unit_warp = simt.divide(thread.warp, plan.unit_warps) if plan.splits > 1 else (0, thread.warp)
        self.row, self.quad = simt.divide(thread.lane, QUAD)
        self.unit = (thread.rank * plan.unit_warps + self.unit_warp) * WARP_UNITS + 2 * self.row
        # With fewer columns than splits, the other splits only multiply.
        self.has_column = plan.columns >= plan.splits or self.split < plan.columns
        self.column = self.split & 1 if plan.columns == 2 else 0
        self.place = self.quad + QUAD * self.column  # of its first sequence, among the team's
        self.sequence = self.batch_tile * (plan.tile_sequences * plan.tiles) + self.place

        self.has_units = layer.hidden == plan.padded_hidden or self.unit < layer.hidden
        whole = layer.batch % (plan.tile_sequences * plan.tiles) == 0
        self.exists = [
            self.has_column & self.has_units & (whole or self.sequence + offset < layer.batch)
            for offset in plan.sequence_offsets
        ]
        if lengths is None:
            self.lengths = [jnp.where(exists, layer.steps, 0) for exists in self.exists]
        else:
            self.lengths = [length for (length,) in self.load(lengths, width=1)]

    def time(self, step: Scalar) -> Scalar:
        back = self.plan.layer.steps - 1 - step
        if isinstance(self.descending, bool):
            return back if self.descending else step
        return jnp.where(self.descending, back, step)

    def valid(self, step: Scalar, lengths: Sequence[Scalar]) -> list[Scalar]:
        """Whether sequences of these lengths reach this step, which may be past the last."""
        time = jnp.asarray(self.time(step)).astype(jnp.uint32)
        return [time < length.astype(jnp.uint32) for length in lengths]

    def operand_offset(self, column: int) -> Scalar:
        """Where its units of one of its columns lie in its warp's operand in shared memory.

        An operand is `[sequence, unit]`. The halves of the last four rows are swapped, against bank conflicts.
        """
        return (self.place + QUAD * column) * WARP_UNITS + ((2 * self.row) ^ (8 * (self.column + column)))

    def matrix_offset(self) -> Scalar:
        """The row that this lane points at to load two consecutive operands with `load_matrices`."""
        matrix, row = simt.divide(self.thread.lane, 8)
        operand, half = simt.divide(matrix, 2)
        quad, column = row >> 1, row & (self.plan.columns - 1)  # An unused column repeats its neighbour.
        return operand * self.plan.operand + (quad + QUAD * column) * WARP_UNITS + 8 * (half ^ column)

    def _per_sequence(self, array: Pointer, width: int) -> list[Pointer]:
        first = array.at(self.group, self.plan.layer.batch * width).at(self.sequence, width)
        first = first + self.unit if width > 1 else first
        return [first + offset * width for offset in self.plan.sequence_offsets]

    def load(self, array: Pointer, width: int) -> list[list[Scalar]]:
        """Reads its part of a `[groups, batch, width]` array, where `width` is H or 1."""
        pointers = self._per_sequence(array, width)
        return [simt.load(p, min(2, width), exists) for p, exists in zip(pointers, self.exists, strict=True)]

    def load_states(self, arrays: Sequence[Pointer]) -> list[list[list[Scalar]]]:
        """Reads a `[groups, batch, H]` array for each state, by sequence, unit and state."""
        loaded = zip(*(self.load(array, self.plan.layer.hidden) for array in arrays), strict=True)
        return [[list(unit) for unit in zip(*pairs, strict=True)] for pairs in loaded]

    def store_states(self, arrays: Sequence[Pointer], states: Sequence[Sequence[Sequence[Scalar]]]) -> None:
        for k, array in enumerate(arrays):
            pointers = self._per_sequence(array, self.plan.layer.hidden)
            for pointer, pair, exists in zip(pointers, states, self.exists, strict=True):
                simt.store(pointer, [unit[k] for unit in pair], exists)

    def stream(self, array: Pointer, per_unit: int, *, interleaved: bool = False) -> "Stream":
        """Its part of a sequence array with `per_unit * H` features.

        The features are `per_unit` runs of H. If `interleaved`, each thread's are gathered into vectors.
        """
        layer = self.plan.layer
        width = per_unit * layer.hidden
        count = interleaved_count(per_unit, array.dtype) if interleaved else 2
        first, step_stride, stride = self.row_of(array, self.sequence, width)
        pieces = list(range(0, width, count * layer.hidden // 2))
        offsets = [[s * stride + piece for piece in pieces] for s in self.plan.sequence_offsets]
        return Stream(self, first.at(self.unit, count // 2), step_stride, offsets, count, self.lengths)

    def row_of(self, array: Pointer, sequence: Scalar, width: int) -> tuple[Pointer, int, int]:
        """Where a sequence starts in an array of `width` features, and the strides of steps and of sequences."""
        layer = self.plan.layer
        step_rows, sequence_rows = (layer.batch, 1) if layer.time_major else (1, layer.steps)
        first = array.at(self.group, layer.batch * layer.steps * width).at(sequence, sequence_rows * width)
        return first, step_rows * width, sequence_rows * width


@dataclasses.dataclass(frozen=True)
class Stream:
    """A thread's part of one sequence array: for each step and sequence, some pieces of `count` elements."""

    owner: Owner
    first: Pointer
    step_stride: int
    offsets: list[list[int]]
    count: int
    lengths: Sequence[Scalar]  # 0 for a sequence that does not exist

    def pieces(self, step: Scalar) -> list[list[Pointer]]:
        start = self.first.at(self.owner.time(step), self.step_stride)
        return [[start + offset for offset in offsets] for offsets in self.offsets]

    def write(self, step: Scalar, values: Sequence[Sequence[Scalar]], where: Sequence[Scalar] | None = None) -> None:
        """Writes each sequence's values, which are ordered by gate and then by unit."""
        for pieces, own, flag in zip(self.pieces(step), values, where or self.owner.exists, strict=True):
            for i, piece in enumerate(pieces):
                simt.store(piece, own[i * self.count : (i + 1) * self.count], flag)


def by_value(pair: Sequence[Sequence[Scalar]]) -> list[Scalar]:
    """Two units' values in the order that streams have them: the first value of both, then the second of both."""
    return [value for both in zip(*pair, strict=True) for value in both]


def total(terms: Sequence[Scalar]) -> Scalar:
    """Adds as a tree, for a short chain of dependent instructions."""
    half = len(terms) // 2
    return total(terms[:half]) + total(terms[half:]) if half else terms[0]

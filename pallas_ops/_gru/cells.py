"""Which part of the state a thread owns, and how it reads and writes its part of the sequences.

A thread owns two neighbouring hidden units of a few sequences: the *cells* that a tensor-core product leaves in its
accumulator, given that rows `r` and `r + 8` of the weights hold units `2r` and `2r + 1`. Values are nested lists,
indexed by sequence and then by unit. No other thread touches those cells in global memory.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.card import VECTOR_BYTES
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._gru.plan import QUAD, WARP_UNITS, Plan


class Cells:
    def __init__(self, plan: Plan, thread: simt.Thread, lengths: Pointer | None, *, descending: bool) -> None:
        layer = plan.layer
        self.plan, self.thread, self.descending = plan, thread, descending
        self.group, self.batch_tile = simt.divide(thread.block, plan.batch_tiles)
        self.split: Scalar
        self.split, self.unit_warp = simt.divide(thread.warp, plan.unit_warps) if plan.splits > 1 else (0, thread.warp)
        self.row, self.quad = simt.divide(thread.lane, QUAD)
        self.unit = (thread.rank * plan.unit_warps + self.unit_warp) * WARP_UNITS + 2 * self.row
        # With fewer columns than splits, the second split only multiplies.
        self.has_column = plan.columns >= plan.splits or self.split == 0
        self.column = self.split if plan.columns == 2 else 0
        self.place = self.quad + QUAD * self.column  # of its first sequence, among the cluster's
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
        return self.plan.layer.steps - 1 - step if self.descending else step

    def valid(self, step: Scalar) -> list[Scalar]:
        """Whether each sequence exists and reaches this step, which may be past the last."""
        time = jnp.asarray(self.time(step)).astype(jnp.uint32)
        return [time < length.astype(jnp.uint32) for length in self.lengths]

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

    def store(self, array: Pointer, values: Sequence[Sequence[Scalar]]) -> None:
        """Writes its part of a `[groups, batch, H]` array."""
        pointers = self._per_sequence(array, self.plan.layer.hidden)
        for pointer, pair, exists in zip(pointers, values, self.exists, strict=True):
            simt.store(pointer, pair, exists)

    def stream(self, array: Pointer, per_unit: int, *, interleaved: bool = False) -> "Stream":
        """Its part of a sequence array with `per_unit * H` features.

        The features are `per_unit` runs of H. If `interleaved`, each thread's are gathered into 16-byte vectors.
        """
        layer = self.plan.layer
        width = per_unit * layer.hidden
        count = VECTOR_BYTES // array.dtype.itemsize if interleaved else 2
        step_rows, sequence_rows = (layer.batch, 1) if layer.time_major else (1, layer.steps)
        first = array.at(self.group, layer.batch * layer.steps * width).at(self.sequence, sequence_rows * width)
        first = first.at(self.unit, count // 2)
        pieces = list(range(0, width, count * layer.hidden // 2))
        offsets = [[s * sequence_rows * width + piece for piece in pieces] for s in self.plan.sequence_offsets]
        return Stream(self, first, step_rows * width, offsets, count)


@dataclasses.dataclass(frozen=True)
class Stream:
    """A thread's part of one sequence array: for each step and sequence, some pieces of `count` elements."""

    cells: Cells
    first: Pointer
    step_stride: int
    offsets: list[list[int]]
    count: int

    def pieces(self, step: Scalar) -> list[list[Pointer]]:
        start = self.first.at(self.cells.time(step), self.step_stride)
        return [[start + offset for offset in offsets] for offsets in self.offsets]

    def write(self, step: Scalar, values: Sequence[Sequence[Scalar]], where: Sequence[Scalar] | None = None) -> None:
        """Writes each sequence's values, which are ordered by gate and then by unit."""
        for pieces, own, flag in zip(self.pieces(step), values, where or self.cells.exists, strict=True):
            for i, piece in enumerate(pieces):
                simt.store(piece, own[i * self.count : (i + 1) * self.count], flag)


class Prefetcher:
    """Reads streams `stages - 1` steps ahead, through a ring in shared memory. Padding reads as zeros.

    Each thread copies what it will read itself, so no barrier is needed.
    """

    def __init__(self, cells: Cells, ring: Pointer, streams: Sequence[Stream]) -> None:
        self.cells, self.ring, self.streams, self.stages = cells, ring, streams, cells.plan.stages
        sizes = [sum(map(len, s.offsets)) * s.count * s.first.dtype.itemsize * cells.plan.threads for s in streams]
        *self.starts, self.stage_bytes = itertools.accumulate(sizes, initial=0)
        for step in range(self.stages - 1):
            self._request(step)

    def _slots(self, step: Scalar) -> Iterator[tuple[Stream, list[list[Pointer]]]]:
        """Each stream, with the place in the ring of each of its pieces."""
        stage = self.ring.at(step & (self.stages - 1), self.stage_bytes)
        for stream, start in zip(self.streams, self.starts, strict=True):
            first = (stage + start).view(stream.first.dtype).at(self.cells.thread.index, stream.count)
            places = itertools.count(0, self.cells.plan.threads * stream.count)
            yield stream, [[first + next(places) for _ in offsets] for offsets in stream.offsets]

    def _request(self, step: Scalar) -> None:
        valid = self.cells.valid(step)
        for stream, every in self._slots(step):
            for slots, pieces, flag in zip(every, stream.pieces(step), valid, strict=True):
                for slot, piece in zip(slots, pieces, strict=True):
                    simt.copy_async(slot, piece, stream.count, flag)
        simt.commit_copies()

    def read(self, step: Scalar) -> list[list[list[Scalar]]]:
        """Each stream's values for `step`, by sequence. Call it once for each step, in order."""
        simt.wait_copies(self.stages - 2)
        values = [
            [[value for slot in slots for value in simt.load(slot, stream.count)] for slots in every]
            for stream, every in self._slots(step)
        ]
        self._request(step + (self.stages - 1))
        return values


def total(terms: Sequence[Scalar]) -> Scalar:
    """Adds as a tree, for a short chain of dependent instructions."""
    half = len(terms) // 2
    return total(terms[:half]) + total(terms[half:]) if half else terms[0]

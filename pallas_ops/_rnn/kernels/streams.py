"""A thread's reads and writes of the arrays that have a time axis."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_ops._core import simt
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Bool, Int, Pointer, Registers
from pallas_ops._rnn.cell import THREAD_UNITS
from pallas_ops._rnn.kernels.ownership import Owner
from pallas_ops._rnn.layer import residual_vector
from pallas_ops._rnn.tiling import QUAD, QUADS, WORD_BYTES


class SequenceRows(NamedTuple):
    """Where one sequence lies in an array shaped as `Layer.sequence_shape`."""

    first: Pointer  # its row at time 0
    step_stride: int
    sequence_stride: int

    @classmethod
    def of(cls, owner: Owner, array: Pointer, sequence: Int, width: int) -> "SequenceRows":
        layer = owner.plan.layer
        step_stride = layer.batch * width if layer.time_major else width
        sequence_stride = width if layer.time_major else layer.steps * width
        first = array.at(owner.group, layer.batch * layer.steps * width).at(sequence, sequence_stride)
        return cls(first, step_stride, sequence_stride)


@dataclasses.dataclass(frozen=True)
class Stream:
    """A thread's part of one array: for each step and each of its sequences, some vectors of consecutive elements."""

    owner: Owner
    first: Pointer  # at time 0
    step_stride: int
    offsets: Registers[int]  # [sequence, vector], from `first`
    vector: int  # elements
    lead: int = 0  # A read for one step gives the values of the step that is so many later.

    @classmethod
    def of_gates(cls, owner: Owner, array: Pointer, gates: int) -> "Stream":
        """Its units' values in an array whose features are `[gates, H]`."""
        return cls._of_units(owner, array, gates, vector=THREAD_UNITS)

    @classmethod
    def of_residual(cls, owner: Owner, array: Pointer, per_unit: int) -> "Stream":
        """The same in a residual, whose features are `[vector, pair of units, value, unit]`."""
        return cls._of_units(owner, array, per_unit, residual_vector(per_unit, array.dtype))

    @classmethod
    def of_sequences(cls, owner: Owner, array: Pointer) -> "Stream":
        """In an array of one 32-bit value for each step of each sequence, which all units share."""
        rows = SequenceRows.of(owner, array, owner.sequence, width=1)
        offsets = Registers((own.offset * rows.sequence_stride for own in owner.plan.own_sequences), (-1, 1))
        return cls(owner, rows.first, rows.step_stride, offsets, vector=1)

    @classmethod
    def _of_units(cls, owner: Owner, array: Pointer, per_unit: int, vector: int) -> "Stream":
        hidden = owner.plan.layer.hidden
        values = vector // THREAD_UNITS  # of each unit in one vector
        rows = SequenceRows.of(owner, array, owner.sequence, width=per_unit * hidden)
        offsets = Registers(
            own.offset * rows.sequence_stride + value * hidden
            for own in owner.plan.own_sequences
            for value in range(0, per_unit, values)
        )
        first = rows.first.at(owner.unit, values)
        return cls(owner, first, rows.step_stride, offsets.reshape(len(owner.exists), -1), vector)

    def pointers(self, step: Int) -> Registers[Pointer]:
        """`[sequence, vector]`."""
        start = self.first.at(self.owner.time(step), self.step_stride)
        return self.offsets.map(lambda offset: start + offset)

    def write(self, step: Int, values: Registers[jax.Array], where: Sequence[Bool]) -> None:
        """Writes `[sequence, value, unit]`, for the sequences in `where`."""
        pointers = self.pointers(step)
        vectors = values.reshape(*pointers.shape, self.vector)
        for sequence, vector in np.ndindex(pointers.shape):
            simt.store(pointers[sequence, vector], vectors.part(sequence, vector).flat, where[sequence])


class Prefetcher:
    """Reads streams `stages - 1` steps ahead, since a load from global memory takes longer than a step.

    Asynchronous copies fill a ring in shared memory, and so hold no registers while they are on their way. Each warp
    copies what it will read itself, so no block's barrier is needed. Steps past a sequence's length read as zeros.
    """

    def __init__(
        self,
        owner: Owner,
        ring: Pointer,
        streams: Sequence[Stream],
        lengths: Sequence[jax.Array],
        *,
        by_sequence: bool = True,
    ) -> None:
        """`by_sequence` says that the lanes of a quad read different sequences, as they do of their own units."""
        self._owner = owner
        self._ring = ring
        self._stages = owner.plan.stages
        self._copier: Int = owner.thread.index  # the thread that copies what this one reads
        has_wide_accesses = any(s.vector * s.first.dtype.itemsize > WORD_BYTES for s in streams)
        self._regroups = by_sequence and has_wide_accesses and owner.plan.quad_lanes == QUAD
        if self._regroups:
            self._copier, reader = _regrouped(owner)
            from_reader = functools.partial(simt.shuffle, source=reader, width=WARP)
            streams = [dataclasses.replace(s, first=jax.tree.map(from_reader, s.first)) for s in streams]
            lengths = list(map(from_reader, lengths))
        self._streams = streams
        self._lengths = lengths
        # A stage holds one stream after another.
        sizes = [len(s.offsets.flat) * owner.plan.threads * s.vector * s.first.dtype.itemsize for s in streams]
        *self._starts, self._stage_bytes = itertools.accumulate(sizes, initial=0)
        for step in range(self._stages - 1):
            self._request(step)

    def read(self, step: Int) -> list[Registers[jax.Array]]:
        """Each stream's `[sequence, value, unit]` for `step`. Call it once for each step, in order."""
        simt.wait_copies(self._stages - 2)  # All but the later steps' copies.
        if self._regroups:
            simt.sync_warp()
        stage = self._stage(step)
        results = []
        for stream, start in zip(self._streams, self._starts, strict=True):
            slots = self._slots(stream, stage + start, self._copier)
            values = Registers(value for slot in slots.flat for value in simt.load(slot, stream.vector))
            results.append(values.reshape(len(slots), -1, min(stream.vector, THREAD_UNITS)))
        self._request(step + (self._stages - 1))  # It takes the stage that the last step read.
        if self._owner.plan.through_l2:
            self._request_in_l2(step + (self._stages + 1))
        return results

    def _request_in_l2(self, step: Int) -> None:
        """A multiprocessor's loads return in order, so one that went to memory would hold up the polls behind it."""
        valid = self._owner.valid(step, self._lengths)
        for stream in self._streams:
            for is_valid, sources in zip(valid, stream.pointers(step), strict=True):
                for source in sources.flat:
                    simt.prefetch(source, is_valid)

    def _request(self, step: Int) -> None:
        stage = self._stage(step)
        for stream, start in zip(self._streams, self._starts, strict=True):
            slots = self._slots(stream, stage + start, self._owner.thread.index)
            own_step = step + stream.lead if stream.lead else step
            valid = self._owner.valid(own_step, self._lengths)
            sources = stream.pointers(own_step)
            for sequence, vector in np.ndindex(slots.shape):
                simt.copy_async(slots[sequence, vector], sources[sequence, vector], stream.vector, valid[sequence])
        simt.commit_copies()  # One group a step, since `wait_copies` counts groups.

    def _stage(self, step: Int) -> Pointer:
        # The stages are a power of two, so this needs no division.
        return self._ring.at(step & (self._stages - 1), self._stage_bytes)

    def _slots(self, stream: Stream, start: Pointer, copier: Int) -> Registers[Pointer]:
        """A thread's `[sequence, vector]` in the ring. Threads lie side by side, which avoids bank conflicts."""
        first = start.view(stream.first.dtype).at(copier, stream.vector)
        stride = self._owner.plan.threads * stream.vector
        return Registers((first + n * stride for n in range(len(stream.offsets.flat))), stream.offsets.shape)


def _regrouped(owner: Owner) -> tuple[Int, Int]:
    """The thread that copies for this one, and the lane that this one copies for.

    A wide access goes to memory in parts of 8 or 16 lanes, with a request for each cache line in a part. So eight
    neighbouring lanes copy one sequence. Each sequence has the quads in another order, which avoids bank conflicts.
    """
    copier = owner.thread.warp * WARP + owner.quad_lane * QUADS + (owner.quad ^ (2 * owner.quad_lane))
    quad_lane, place = simt.divide(owner.thread.lane, QUADS)
    return copier, (place ^ (2 * quad_lane)) * QUAD + quad_lane

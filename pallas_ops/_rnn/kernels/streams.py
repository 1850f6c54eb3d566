"""A thread's reads and writes of the arrays that have a time axis."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_ops._core import simt
from pallas_ops._core.simt import Bool, Int, Pointer, Registers
from pallas_ops._rnn.cell import THREAD_UNITS
from pallas_ops._rnn.kernels.ownership import Owner
from pallas_ops._rnn.layer import residual_vector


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

    Asynchronous copies fill a ring in shared memory, and so hold no registers while they are on their way. Each thread
    copies what it will read itself, so no barrier is needed. Steps past a sequence's length read as zeros.
    """

    def __init__(self, owner: Owner, ring: Pointer, streams: Sequence[Stream], lengths: Sequence[jax.Array]) -> None:
        self._owner = owner
        self._ring = ring
        self._streams = streams
        self._lengths = lengths
        self._stages = owner.plan.stages
        # A stage holds one stream after another.
        sizes = [len(s.offsets.flat) * owner.plan.threads * s.vector * s.first.dtype.itemsize for s in streams]
        *self._starts, self._stage_bytes = itertools.accumulate(sizes, initial=0)
        for step in range(self._stages - 1):
            self._request(step)

    def read(self, step: Int) -> list[Registers[jax.Array]]:
        """Each stream's `[sequence, value, unit]` for `step`. Call it once for each step, in order."""
        simt.wait_copies(self._stages - 2)  # All but the later steps' copies.
        stage = self._stage(step)
        results = []
        for stream, start in zip(self._streams, self._starts, strict=True):
            slots = self._slots(stream, stage + start)
            values = Registers(value for slot in slots.flat for value in simt.load(slot, stream.vector))
            results.append(values.reshape(len(slots), -1, min(stream.vector, THREAD_UNITS)))
        self._request(step + (self._stages - 1))  # It takes the stage that the last step read.
        return results

    def _request(self, step: Int) -> None:
        stage = self._stage(step)
        for stream, start in zip(self._streams, self._starts, strict=True):
            slots = self._slots(stream, stage + start)
            own_step = step + stream.lead if stream.lead else step
            valid = self._owner.valid(own_step, self._lengths)
            sources = stream.pointers(own_step)
            for sequence, vector in np.ndindex(slots.shape):
                simt.copy_async(slots[sequence, vector], sources[sequence, vector], stream.vector, valid[sequence])
        simt.commit_copies()  # One group a step, since `wait_copies` counts groups.

    def _stage(self, step: Int) -> Pointer:
        # The stages are a power of two, so this needs no division.
        return self._ring.at(step & (self._stages - 1), self._stage_bytes)

    def _slots(self, stream: Stream, start: Pointer) -> Registers[Pointer]:
        """This thread's `[sequence, vector]` in the ring. Threads lie side by side, which avoids bank conflicts."""
        first = start.view(stream.first.dtype).at(self._owner.thread.index, stream.vector)
        stride = self._owner.plan.threads * stream.vector
        return Registers((first + n * stride for n in range(len(stream.offsets.flat))), stream.offsets.shape)

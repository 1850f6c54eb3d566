"""Reads a thread's part of the sequences some steps before it needs them."""

import itertools
from collections.abc import Iterator, Sequence

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._rnn.kernels.ownership import Owner, Stream


class Prefetcher:
    """Reads streams `stages - 1` steps ahead, through a ring in shared memory. Padding reads as zeros.

    Each thread copies what it will read itself, so no barrier is needed.
    """

    def __init__(self, owner: Owner, ring: Pointer, streams: Sequence[Stream]) -> None:
        self.owner, self.ring, self.streams, self.stages = owner, ring, streams, owner.plan.stages
        sizes = [sum(map(len, s.offsets)) * s.count * s.first.dtype.itemsize * owner.plan.threads for s in streams]
        *self.starts, self.stage_bytes = itertools.accumulate(sizes, initial=0)
        for step in range(self.stages - 1):
            self._request(step)

    def _slots(self, step: Scalar) -> Iterator[tuple[Stream, list[list[Pointer]]]]:
        """Each stream, with the place in the ring of each of its pieces."""
        stage = self.ring.at(step & (self.stages - 1), self.stage_bytes)
        for stream, start in zip(self.streams, self.starts, strict=True):
            first = (stage + start).view(stream.first.dtype).at(self.owner.thread.index, stream.count)
            places = itertools.count(0, self.owner.plan.threads * stream.count)
            yield stream, [[first + next(places) for _ in offsets] for offsets in stream.offsets]

    def _request(self, step: Scalar) -> None:
        for stream, every in self._slots(step):
            valid = self.owner.valid(step, stream.lengths)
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

"""Copies one *atom*, the few channels of a pixel that a thread takes at once, between an array and shared memory."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pallas_ops._conv.fragments import joined
from pallas_ops._conv.grouped.buffer import Buffer
from pallas_ops._core import simt
from pallas_ops._core.simt import Bool, Int, Pointer


class Atom(NamedTuple):
    """As it lies in the array."""

    buffer: Buffer
    first: Pointer
    stride: int  # between its channels
    has_pixel: Bool
    channels_left: Int | None  # from the first to the end of its group, if the buffer pads the group

    def has(self, channel: int) -> Bool:
        if self.channels_left is None:
            return self.has_pixel
        return simt.both(self.has_pixel, self.channels_left > channel)

    def _elements(self) -> Iterator[tuple[Pointer, Bool]]:
        return ((self.first + channel * self.stride, self.has(channel)) for channel in range(self.buffer.atom))

    def load(self, shared: Pointer) -> None:
        """What does not exist becomes zeros. The copy is done after `wait_copies`."""
        if not self.buffer.is_gathered:
            simt.copy_async(shared, self.first, self.buffer.atom, self.has(0))
            return
        elements = [simt.load_words(address, 1, exists)[0] for address, exists in self._elements()]
        simt.store_words(shared, [joined(word) for word in itertools.batched(elements, 4 // self.buffer.itemsize)])

    def store(self, shared: Pointer) -> None:
        words = simt.load_words(shared, self.buffer.atom)
        if not self.buffer.is_gathered:
            simt.store_words(self.first, words, self.has(0))
            return
        if self.buffer.itemsize == 2:  # A 16-bit store takes the low half of a word.
            words = [half for word in words for half in (word, word >> 16)]
        for word, (address, exists) in zip(words, self._elements(), strict=True):
            simt.store_words(address, [word], exists, size=self.buffer.itemsize)

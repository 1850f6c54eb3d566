"""Moves one bundle of a pixel's channels between an array and shared memory."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from pallas_ops._conv.grouped.buffer import Buffer
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar


class Place(NamedTuple):
    """Of a bundle in an array."""

    first: Pointer
    stride: int  # between its channels
    exists: Scalar  # whether the pixel does
    left: Scalar | None  # the channels from the first to the end of its group, if the group is padded

    def has(self, channel: int) -> Scalar:
        return simt.both(self.exists, self.left is None or self.left > channel)

    def elements(self, count: int) -> Iterator[tuple[Pointer, Scalar]]:
        return ((self.first + channel * self.stride, self.has(channel)) for channel in range(count))


def fetch(buffer: Buffer, shared: Pointer, place: Place) -> None:
    """What does not exist becomes zeros. The copy is done after `wait_copies`."""
    if not buffer.is_gathered:
        return simt.copy_async(shared, place.first, buffer.bundle, place.has(0))
    words = [simt.load_words(at, 1, exists)[0] for at, exists in place.elements(buffer.bundle)]
    if buffer.itemsize == 2:
        words = [low | high << 16 for low, high in itertools.batched(words, 2)]
    simt.store_words(shared, words)


def store(buffer: Buffer, shared: Pointer, place: Place) -> None:
    words = simt.load_words(shared, buffer.bundle)
    if not buffer.is_gathered:
        return simt.store_words(place.first, words, place.has(0))
    if buffer.itemsize == 2:
        words = [half for word in words for half in (word, word >> 16)]
    for word, (at, exists) in zip(words, place.elements(buffer.bundle), strict=True):
        simt.store_words(at, [word], exists, size=buffer.itemsize)

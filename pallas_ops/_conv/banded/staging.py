"""Copies a block's tiles between global and shared memory, through registers.

`cp.async` would need no registers, but it cannot transpose, and with channels last a tile has to be transposed.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp

from pallas_ops._conv import addresses
from pallas_ops._conv.banded.block import Block
from pallas_ops._conv.banded.layout import Buffer, Dims
from pallas_ops._core import simt
from pallas_ops._core.simt import Bool, Int, Pointer, Word, plus, times


class Vector(NamedTuple):
    """One access to global memory."""

    address: Pointer
    exists: Bool


class Atom(NamedTuple):
    """What one thread copies in one round."""

    shared: Pointer  # its first channel
    in_tile: Bool
    vectors: list[Vector]  # one or, for 16-bit channels last, one for each of its two columns


class Copier:
    """Copies the tiles of one array. A thread always has the same places in the buffer, whichever way the data goes."""

    def __init__(
        self, block: Block, buffer: Buffer, shared: Pointer, array: Pointer, corner: Callable[[Int], Dims[Int]]
    ) -> None:
        """`corner` gives the index in `array` at which an iteration's tile starts."""
        self.buffer = buffer
        self._shared = shared
        self._array = array
        self._corner = corner
        self._is_transposing = not buffer.view.conv.channels_first
        self._vector = buffer.atom.channel if self._is_transposing else buffer.atom.column  # in elements

        box = buffer.thread_layout(block.work.threads).box
        self._box = buffer.view.from_copy_order(box)
        self._own = buffer.view.from_copy_order(simt.digits(block.thread.index, box))  # this thread's place in the box
        self._in_box = True if math.prod(box) == block.work.threads else block.thread.index < math.prod(box)

    @classmethod
    def of_sources(cls, block: Block, array: Pointer) -> "Copier":
        return cls(block, block.tile.sources, block.shared.sources, array, block.first_source)

    @classmethod
    def of_targets(cls, block: Block, array: Pointer) -> "Copier":
        """Or of their cotangents."""
        return cls(block, block.tile.targets, block.shared.targets, array, block.first_target)

    def atoms(self, iteration: Int) -> Iterator[Atom]:
        """This thread's, in an iteration's tile. Each lies a constant offset from the first, which costs nothing."""
        buffer = self.buffer
        box = self._box
        own = self._own
        corner = self._corner(iteration)
        first = Dims(*map(plus, corner, map(times, own, buffer.atom)))
        first_global = addresses.element(self._array, first, buffer.array.strides)
        first_shared = self._shared + functools.reduce(plus, map(times, own, buffer.atom_pitches))

        # Many atoms make the same test along an axis, so each test is traced once.
        @functools.cache
        def in_tile(axis: int, shift: int) -> Bool:
            left = buffer.atoms[axis] - shift
            return True if box[axis] <= left else own[axis] < left

        @functools.cache
        def in_array(axis: int, distance: int) -> Bool:
            return simt.within(plus(first[axis], distance), buffer.array.shape[axis])

        # In each round the whole box shifts by some atoms along each axis.
        along_axes = [range(0, count, side) for count, side in zip(buffer.atoms, box, strict=True)]
        for shifts in itertools.product(*along_axes):
            is_in_tile = simt.both(self._in_box, *itertools.starmap(in_tile, enumerate(shifts)))
            start = Dims(*(shift * size for shift, size in zip(shifts, buffer.atom, strict=True)))
            vectors = []
            for column in range(buffer.atom.column if self._is_transposing else 1):
                distances = start._replace(column=start.column + column)
                exists = simt.both(*itertools.starmap(in_array, enumerate(distances)), is_in_tile)
                vectors.append(Vector(addresses.element(first_global, distances, buffer.array.strides), exists))
            yield Atom(addresses.element(first_shared, shifts, buffer.atom_pitches), is_in_tile, vectors)

    def load(self, atom: Atom) -> list[Word]:
        """Starts to load an atom into registers. The padding becomes zeros."""
        return [word for address, exists in atom.vectors for word in simt.load_words(address, self._vector, exists)]

    def stage(self, atom: Atom, words: Sequence[Word]) -> None:
        """Waits for what `load` gave, and puts it in the buffer."""
        if not self._is_transposing:
            simt.store_words(atom.shared, words, atom.in_tile, size=self._vector * self._array.dtype.itemsize)
            return
        if len(atom.vectors) == 2:  # from words of two channels to words of two columns
            half = len(words) // 2
            words = simt.swap_halves(words[:half], words[half:])
        for channel in range(self._vector):
            simt.store_words(atom.shared + channel * self.buffer.channel_pitch, [words[channel]], atom.in_tile)

    def store(self, iteration: Int) -> None:
        """Copies a tile from the buffer to the array."""
        buffer = self.buffer
        for atom in self.atoms(iteration):
            words: list[Word] = []
            for channel in range(buffer.atom.channel):
                words += simt.load_words(atom.shared + channel * buffer.channel_pitch, buffer.atom.column, atom.in_tile)
            contents = [words]
            if len(atom.vectors) == 2:  # back to words of two channels. A lone channel is paired with zeros.
                odd_channels = words[1::2] if len(words) > 1 else [jnp.uint32(0)]
                words = simt.swap_halves(words[::2], odd_channels)
                contents = [words[::2], words[1::2]]
            for (address, exists), content in zip(atom.vectors, contents, strict=True):
                simt.store_words(address, content, exists, size=self._vector * self._array.dtype.itemsize)

"""Finds a block's tiles, and moves them between global memory and their planes."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_ops._conv.banded.layout import Place, Planes, View
from pallas_ops._conv.banded.plan import BandedPlan
from pallas_ops._conv.geometry import Axis
from pallas_ops._core import simt
from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES
from pallas_ops._core.simt import Pointer, Scalar


def element(view: View, is_source: bool, array: Pointer, place: Place) -> Pointer:
    """In one copy of the sources or the targets."""
    for index, stride in zip(place, view.strides(is_source), strict=True):
        array = array + index * stride if isinstance(index, int) else array.at(index, stride)
    return array


def source_of(axis: Axis, target: Scalar, tap: Scalar, first: int, count: int) -> tuple[Scalar, Scalar]:
    """The source that a tap joins to a target, counted from `first`, and whether it is one of the next `count`."""
    position = axis.down * target + (axis.dilation * tap - axis.pad - axis.up * first)
    source, rest = simt.divide(position, axis.up)
    return source, simt.both(simt.within(position, axis.up * count), axis.up == 1 or rest == 0)


class Walk:
    """A block's tiles: those numbered `worker`, `worker + plan.workers` and so on, in one slab of channels."""

    def __init__(self, plan: BandedPlan, thread: simt.Thread, shared: Pointer):
        self.plan, self.work, self.tile, self.thread = plan, plan.work, plan.work.tile, thread
        slab, self.team, self.worker, self.copy = simt.digits(thread.block, plan.block_grid)
        self.channel = slab * self.tile.channels
        self.turns = simt.divide(self.tile.count + (plan.workers - 1) - self.worker, plan.workers)[0]
        self.buffers = {name: at.view(self.work.conv.dtype) for name, at in shared.carve(self.work.buffers).items()}

    def corner(self, turn: Scalar, is_source: bool) -> Place:
        """Where a tile starts in its array. After the block's last turn, that is past the last image."""
        tile = self.tile
        across, down, deep, batch = simt.digits(self.worker + turn * self.plan.workers, tile.grid[1:])
        column, row, depth = (
            cut.first + n * cut.step if is_source else n * cut.targets
            for cut, n in ((tile.line, across * tile.segments), (tile.rows, down), (tile.depths, deep))
        )
        return Place(self.channel, column, row, depth, batch * tile.images)

    def target_of(self, turn: Scalar, channel: Scalar, line: Scalar, column: Scalar) -> Place:
        """Where a column of a line is in the array of targets."""
        tile, corner = self.tile, self.corner(turn, False)
        segment, *rest = simt.digits(line, tile.line_grid)
        column += segment * tile.line.targets
        return Place(*(start + own for start, own in zip(corner, (channel, column, *rest), strict=True)))

    def plane(self, planes: Planes, channel: Scalar) -> Pointer:
        parcel, own = simt.divide(channel, planes.parcel.channel)
        start = self.buffers["sources" if planes.is_source else "targets"].view(planes.dtype)
        return start + (parcel * planes.parcel_pitch + own * planes.plane)

    def target_line(self, channel: Scalar, line: Scalar) -> tuple[Pointer, Scalar]:
        """A line in shared memory, and whether the tile has that many."""
        planes = self.tile.targets
        row, segment = simt.divide(line, self.tile.segments)
        at = self.plane(planes, channel) + (row * planes.row_pitch + segment * planes.line_pitch)
        return at, line < self.tile.lines

    def source_line(self, channel: Scalar, line: Scalar, row_tap: Scalar) -> Pointer:
        """What a row of taps reads for a line of targets."""
        tile, planes = self.tile, self.tile.sources
        segment, row, depth, image = simt.digits(line, tile.line_grid)
        start = self.plane(planes, channel) + (image * planes.pitches.image + segment * planes.line_pitch)
        exists = line < tile.lines
        if not tile.view.depths.is_trivial:
            depth_tap, row_tap = simt.divide(row_tap, tile.view.rows.taps)
            depth, has_depth = source_of(tile.view.depths, depth, depth_tap, tile.depths.first, planes.size.depth)
            start, exists = start + depth * planes.pitches.depth, exists & has_depth
        row, has_row = source_of(tile.view.rows, row, row_tap, tile.rows.first, planes.size.row)
        return self.or_zeros(start + row * planes.row_pitch, exists & has_row)

    def or_zeros(self, line: Pointer, exists: Scalar) -> Pointer:
        """Rows of padding take no room. One line of zeros stands for them all.

        It is read in the banks that the row would have had, which no other row of the same access is in.
        """
        zeros, own = self.buffers["zeros"], line.words[0] + line.offset
        stand_in = zeros.words[0] + zeros.offset + (own & (LINE_BYTES - VECTOR_BYTES))
        return Pointer((jnp.where(exists, own, stand_in),), line.dtype, "shared")


class Move(NamedTuple):
    """One thread's parcel at one position of the box."""

    shared: Pointer
    in_tile: Scalar
    pieces: list[tuple[Pointer, Scalar]]  # its vectors in global memory, and whether each exists


class Mover:
    """Moves tiles of one array. A thread always has the same places in the planes, whichever way the data goes."""

    def __init__(self, walk: Walk, planes: Planes, array: Pointer):
        self.walk, self.planes, self.view, self.array = walk, planes, planes.view, array
        self.is_transposing = not self.view.conv.channels_first
        self.vector = planes.parcel.channel * (1 if self.is_transposing else planes.parcel.column)
        box = planes.sweep(walk.work.threads).box
        digits = simt.digits(walk.thread.index, box)
        self.box, self.own = (
            Place(*(each[planes.order.index(axis)] for axis in range(len(box)))) for each in (box, digits)
        )
        self.is_active = math.prod(box) == walk.work.threads or walk.thread.index < math.prod(box)

    def moves(self, turn: Scalar) -> Iterator[Move]:
        planes, own, is_source = self.planes, self.own, self.planes.is_source
        corner, shape = self.walk.corner(turn, is_source), self.view.shape(is_source)
        first = Place(*(start + i * n for start, i, n in zip(corner, own, planes.parcel, strict=True)))
        origin = element(self.view, is_source, self.array, first)
        pitches = planes.pitches
        shared = self.walk.plane(planes, 0) + sum(i * pitch for i, pitch in zip(own, pitches, strict=True))

        @functools.cache
        def in_tile(axis: int, step: int) -> Scalar:
            return step + self.box[axis] <= planes.parcels[axis] or own[axis] < planes.parcels[axis] - step

        @functools.cache
        def in_array(axis: int, distance: int) -> Scalar:
            return simt.within(first[axis] + distance, shape[axis])

        for steps in itertools.product(*(range(0, n, side) for n, side in zip(planes.parcels, self.box, strict=True))):
            inside, pieces = simt.both(self.is_active, *itertools.starmap(in_tile, enumerate(steps))), []
            for column in range(planes.parcel.column if self.is_transposing else 1):
                place = Place(*(step * n for step, n in zip(steps, planes.parcel, strict=True)))
                place = place._replace(column=place.column + column)
                exists = simt.both(*itertools.starmap(in_array, enumerate(place)), inside)
                pieces.append((element(self.view, is_source, origin, place), exists))
            yield Move(shared + sum(step * pitch for step, pitch in zip(steps, pitches, strict=True)), inside, pieces)

    def request(self, move: Move) -> list[Scalar]:
        """Starts to load a parcel. The padding becomes zeros."""
        return [word for at, exists in move.pieces for word in simt.load_words(at, self.vector, exists)]

    def deposit(self, move: Move, words: Sequence[Scalar]) -> None:
        if not self.is_transposing:
            simt.store_words(move.shared, words, move.in_tile, size=self.vector * self.array.dtype.itemsize)
            return
        if len(move.pieces) == 2:
            words = simt.swap_halves(words[: len(words) // 2], words[len(words) // 2 :])
        for channel in range(self.vector):
            simt.store_words(move.shared + channel * self.planes.plane, [words[channel]], move.in_tile)

    def drain(self, turn: Scalar) -> None:
        """Copies a tile out."""
        planes = self.planes
        for move in self.moves(turn):
            places = (move.shared + channel * planes.plane for channel in range(planes.parcel.channel))
            words = [word for at in places for word in simt.load_words(at, planes.parcel.column, move.in_tile)]
            vectors = [words]
            if len(move.pieces) == 2:
                words = simt.swap_halves(words[::2], words[1::2] or [np.uint32(0)])
                vectors = [words[::2], words[1::2]]
            for (at, exists), vector in zip(move.pieces, vectors, strict=True):
                simt.store_words(at, vector, exists, size=self.vector * self.array.dtype.itemsize)

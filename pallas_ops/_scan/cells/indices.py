"""Which element of an array belongs to a given unit of a given sequence.

The operand's axes are the *coordinates*: one counts the units, and the others the sequences. An `Index` says for each
axis of an array which coordinate runs along it, and from where. In `gates[b, 2 * H + u]`, they are `b` from 0 and `u`
from `2 * H`.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from pallas_ops._core.steps.moves import Unsupported
from pallas_ops._core.steps.translate import type_of
from pallas_ops._core.trees import Arrays, Shape

# The sequences' coordinates are numbered from 0.
UNIT = -1
TIME = -2
SUMMED = -3  # along the rows of a matrix

type Sizes = Mapping[int, int]  # of each coordinate


class Position(NamedTuple):
    coordinate: int | None = None  # None if every unit of every sequence has the same element
    start: int = 0

    def moved(self, distance: int) -> "Position":
        return Position(self.coordinate, self.start + distance)

    def length(self, sizes: Sizes) -> int:
        return 1 if self.coordinate is None else sizes[self.coordinate]


type Index = tuple[Position, ...]


def coordinates(index: Index) -> list[int]:
    return [position.coordinate for position in index if position.coordinate is not None]


def broadcast_from(index: Index, shape: Shape) -> Index:
    """In an operand whose last axes broadcast to the result's."""
    last = index[len(index) - len(shape) :]
    return tuple(Position() if size == 1 else position for position, size in zip(last, shape, strict=True))


def _with(index: Index, axis: int, position: Position) -> Index:
    return *index[:axis], position, *index[axis + 1 :]


def parts(index: Index, shape: Shape, sizes: Sizes) -> np.ndarray:
    """The indices like this one that cover a whole array, as an array of the same rank."""
    has_remainder = any(size % position.length(sizes) for position, size in zip(index, shape, strict=True))
    if has_remainder or sorted(coordinates(index)) != sorted(sizes):
        raise Unsupported("a state or an output that does not have a value for each unit of each sequence")
    grid = np.empty([size // position.length(sizes) for position, size in zip(index, shape, strict=True)], object)
    for place in np.ndindex(grid.shape):
        grid[place] = tuple(Position(p.coordinate, n * p.length(sizes)) for p, n in zip(index, place, strict=True))
    return grid


# For each primitive that only moves elements: from an index in one of its results to an operand and the index there.


class Move(NamedTuple):
    equation: JaxprEqn
    result: int  # its number
    target: Index  # in that result
    sizes: Sizes

    @property
    def shape(self) -> Shape:
        """Of the first operand."""
        return type_of(self.equation.invars[0]).shape


class Source(NamedTuple):
    operand: int  # its number
    place: Index  # in that operand


def _broadcast(move: Move) -> Source:
    kept = tuple(move.target[axis] for axis in move.equation.params["broadcast_dimensions"])
    return Source(0, broadcast_from(kept, move.shape))


def _transpose(move: Move) -> Source:
    return Source(0, tuple(move.target[axis] for axis in np.argsort(move.equation.params["permutation"])))


def _slice(move: Move) -> Source:
    params = move.equation.params
    if any(stride != 1 for stride in params["strides"] or ()):
        raise Unsupported("a stride")
    return Source(0, tuple(map(Position.moved, move.target, map(int, params["start_indices"]))))


def _split(move: Move) -> Source:
    axis = move.equation.params["axis"]
    before = int(sum(move.equation.params["sizes"][: move.result]))
    return Source(0, _with(move.target, axis, move.target[axis].moved(before)))


def _unstack(move: Move) -> Source:
    axis = move.equation.params["axis"]
    return Source(0, (*move.target[:axis], Position(None, move.result), *move.target[axis:]))


def _concatenate(move: Move) -> Source:
    axis = move.equation.params["dimension"]
    position = move.target[axis]
    edges = itertools.accumulate((type_of(piece).shape[axis] for piece in move.equation.invars), initial=0)
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        if start <= position.start and position.start + position.length(move.sizes) <= stop:
            return Source(number, _with(move.target, axis, position.moved(-start)))
    raise Unsupported("units that come from different arrays")


def _stack(move: Move) -> Source:
    axis = move.equation.params["axis"]
    if move.target[axis].coordinate is not None:
        raise Unsupported("units that come from different arrays")
    return Source(move.target[axis].start, (*move.target[:axis], *move.target[axis + 1 :]))


def _strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _reshape(move: Move) -> Source:
    """Each coordinate must still run along one axis."""
    if move.equation.primitive is lax.reshape_p and move.equation.params["dimensions"] is not None:
        raise Unsupported
    strides = _strides(type_of(move.equation.outvars[0]).shape)
    offset = sum(position.start * stride for position, stride in zip(move.target, strides, strict=True))
    by_stride = {n: p.coordinate for p, n in zip(move.target, strides, strict=True) if p.coordinate is not None}
    index = tuple(
        Position(by_stride.pop(stride, None) if size > 1 else None, offset // stride % size)
        for size, stride in zip(move.shape, _strides(move.shape), strict=True)
    )
    if by_stride or any(p.start + p.length(move.sizes) > size for p, size in zip(index, move.shape, strict=True)):
        raise Unsupported("a change of shape that mixes units or sequences")
    return Source(0, index)


MOVES: dict[str, Callable[[Move], Source]] = {
    "broadcast_in_dim": _broadcast,
    "transpose": _transpose,
    "slice": _slice,
    "split": _split,
    "unstack": _unstack,
    "concatenate": _concatenate,
    "stack": _stack,
    "reshape": _reshape,
    "squeeze": _reshape,
}


# Between the user's arrays, and arrays with an axis for each coordinate in a given order.


def gathered(array: jax.Array, index: Index, order: Sequence[int], sizes: Sizes) -> jax.Array:
    """It is broadcast along the coordinates that `index` lacks."""
    starts = [position.start for position in index]
    stops = [position.start + position.length(sizes) for position in index]
    if any(starts) or tuple(stops) != array.shape:
        array = lax.slice(array, starts, stops)
    array = lax.squeeze(array, [axis for axis, position in enumerate(index) if position.coordinate is None])
    places = list(map(order.index, coordinates(index)))
    array = lax.transpose(array, np.argsort(places).tolist())
    return lax.broadcast_in_dim(array, [sizes[coordinate] for coordinate in order], sorted(places))


def assembled(pieces: Arrays, grid: np.ndarray, order: Sequence[int]) -> jax.Array:
    """The whole array, from what `gathered` would give for each of its `parts`. A time axis goes first."""
    index: Index = grid.flat[0]
    if TIME in order:
        index = Position(TIME), *index
        grid = grid[None]
    blocks = np.empty(grid.shape, object)
    for place, piece in zip(np.ndindex(grid.shape), pieces, strict=True):
        moved = lax.transpose(piece, list(map(order.index, coordinates(index))))
        blocks[place] = lax.expand_dims(moved, [axis for axis, own in enumerate(index) if own.coordinate is None])
    return blocks.flat[0] if blocks.size == 1 else jnp.block(blocks.tolist())

"""Which lane a thread has, and how it reads and writes the arrays that have no time axis."""

import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core import simt
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Bool, Int, Pointer, Scalar
from pallas_ops._scan.lanes.axes import ROW
from pallas_ops._scan.lanes.layout import Axis, Layout
from pallas_ops._scan.lanes.plan import Plan


class Position:
    """Lists have an entry for each lane of the launch."""

    def __init__(self, plan: Plan, thread: simt.Thread) -> None:
        self.plan = plan
        self.number = thread.index
        self.is_worker: Bool = plan.workers == plan.threads or _first_of_warp(thread) < plan.workers
        self.block = simt.digits(thread.block, plan.grid[::-1])[::-1]
        # Neighbouring threads share a lane, and then come the neighbours along the last lane.
        self.part, *in_tile, surplus = simt.digits(thread.index, [plan.spread, *plan.tile[::-1], 1])
        self.in_tile = in_tile[::-1]
        self.index = [block * size + own for block, size, own in zip(self.block, plan.tile, self.in_tile, strict=True)]

        # A thread that is past the tile, or past the arrays, computes like the others, and its results are dropped.
        self.is_in_tile: Bool = surplus == 0
        sizes = zip(self.index, plan.problem.lanes, plan.tile, strict=True)
        self.exists = simt.both(self.is_in_tile, *(index < size for index, size, extent in sizes if size % extent))

    def is_first_along(self, lanes: Sequence[int]) -> Bool:
        return simt.both(*(self.index[lane] == 0 for lane in lanes))

    def is_first_part(self, layout: Layout) -> Bool:
        """The threads of a lane all have the whole of an array that has no row, and the first of them writes it."""
        return layout.has_row or self.part == 0

    def start_in_box(self, axis: Axis) -> Int:
        if axis.role == ROW:
            return self.part * axis.held
        return self.in_tile[axis.role] if axis.role >= 0 and axis.extent > 1 else 0

    def _elements(self, array: Pointer, layout: Layout) -> list[tuple[Pointer, Bool]]:
        """The address of each of the thread's elements, and whether it exists."""
        for axis, stride in zip(layout.axes, layout.strides, strict=True):
            array = advanced(array, self.index[axis.role] if axis.role >= 0 else self.start_in_box(axis), stride)

        def element(index: Sequence[int]) -> tuple[Pointer, Bool]:
            along = zip(layout.axes, index, strict=True)
            in_row = (
                self.start_in_box(axis) < axis.size - i for axis, i in along if axis.role == ROW and axis.is_ragged
            )
            return array + offset(index, layout.strides), simt.both(self.exists, *in_row)

        return list(map(element, layout.own_indices()))

    def load(self, array: Pointer, layout: Layout) -> list[jax.Array]:
        return [simt.load(address, 1, exists)[0] for address, exists in self._elements(array, layout)]

    def store(self, array: Pointer, layout: Layout, values: Sequence[Scalar]) -> None:
        is_own = simt.both(self.is_first_part(layout), self.is_first_along(layout.shared_lanes))
        for (address, exists), value in zip(self._elements(array, layout), values, strict=True):
            simt.store(address, [value], simt.both(exists, is_own))


def _first_of_warp(thread: simt.Thread) -> jax.Array:
    """From a shuffle, the compiler sees that a warp branches as one. Else it gathers the warp before every shuffle."""
    return simt.shuffle(thread.index, 0, width=WARP)


def offset(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(operator.mul, index, strides))


def advanced(pointer: Pointer, index: Int, stride: int) -> Pointer:
    return pointer + index * stride if isinstance(index, int) else pointer.at(index, stride)


def kept_if(
    condition: Bool, values: Sequence[jax.Array], otherwise: Sequence[jax.Array] | None = None
) -> list[jax.Array]:
    """`values` where the condition holds, and elsewhere `otherwise`, which is zeros by default."""
    if condition is True:
        return list(values)
    otherwise = otherwise or [jnp.float32(0)] * len(values)
    return [lax.select(condition, new, old) for new, old in zip(values, otherwise, strict=True)]

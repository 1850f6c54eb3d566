"""Where a block's part of an array lies, in global memory and in shared memory.

A launch has the step's own lanes, and three before them: the segments of time, the groups and the batch. A block owns a
*tile* of lanes, and takes a *chunk* of steps at a time. Its part of an array for one chunk is a *box*, which passes
through shared memory in vectors along the array's last axis, whatever that axis is.
"""

import dataclasses
import functools
import itertools
import math
from typing import NamedTuple

import jax
import numpy as np

from pallas_ops._core.card import VECTOR_BYTES
from pallas_ops._core.integers import round_up
from pallas_ops._core.trees import Shape
from pallas_ops._scan.lanes.axes import HELD, ROW, Role

TIME: Role = -3
SEGMENT, GROUP, BATCH = 0, 1, 2
OUTER_LANES = 3


class Axis(NamedTuple):
    role: Role
    size: int  # in the array
    extent: int  # in a box. It is a power of two, so a box may stick out of the array.
    held: int = 1  # how many consecutive positions a thread has

    @property
    def is_ragged(self) -> bool:
        return self.size % self.extent != 0


@dataclasses.dataclass(frozen=True)
class Layout:
    shape: Shape  # of the array
    dtype: np.dtype
    axes: tuple[Axis, ...]  # those of `shape` that are time, or longer than 1
    shared_lanes: tuple[int, ...]  # the lanes whose threads have the same elements
    # For a gradient that is a sum over those lanes: the bits of a thread's number that tell its terms apart, within
    # a warp and between warps. Each warp leaves its own copy of a box.
    lane_bits: tuple[int, ...] = ()
    warp_bits: tuple[int, ...] = ()
    is_summed: bool = False
    is_complex: bool = False  # Then `dtype` is that of its two parts, and the last of `axes` is theirs.

    @property
    def array_type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, np.complex64 if self.is_complex else self.dtype)

    @property
    def copies(self) -> int:
        return 2 ** len(self.warp_bits)

    @property
    def has_row(self) -> bool:
        return any(axis.role == ROW for axis in self.axes)

    @functools.cached_property
    def strides(self) -> list[int]:
        """In global memory, in elements."""
        return [math.prod(axis.size for axis in self.axes[number + 1 :]) for number in range(len(self.axes))]

    @property
    def vector(self) -> int:
        """The elements that move between global and shared memory at once."""
        last = self.axes[-1]
        return math.gcd(last.size, last.extent, VECTOR_BYTES // self.dtype.itemsize)

    @property
    def own_vector(self) -> int:
        """The elements that a thread reads from a box at once, or writes."""
        last = self.axes[-1]
        if last.role == TIME and self.lane_bits:  # The sum over a warp deals the steps out among its threads.
            return 1
        return min(last.extent if last.role == HELD else last.held, VECTOR_BYTES // self.dtype.itemsize)

    @functools.cached_property
    def box_strides(self) -> list[int]:
        """In shared memory, in elements."""
        *others, last = self.axes
        pitch = last.extent
        # Where each thread has a line of its own, a gap after each keeps neighbours out of each other's banks.
        if last.role in (TIME, HELD) and last.extent * self.dtype.itemsize > VECTOR_BYTES:
            pitch += VECTOR_BYTES // self.dtype.itemsize
        return [*(pitch * math.prod(axis.extent for axis in others[n + 1 :]) for n in range(len(others))), 1]

    @property
    def box_bytes(self) -> int:
        """Of one copy."""
        return round_up(self.axes[0].extent * self.box_strides[0] * self.dtype.itemsize, VECTOR_BYTES)

    def own_indices(self, step: int = 0) -> list[Shape]:
        """A thread's elements for one step of a chunk, in the order of its registers, counted from its first."""
        ranges = ([step] if axis.role == TIME else range(axis.held) for axis in self.axes)
        return list(itertools.product(*ranges))

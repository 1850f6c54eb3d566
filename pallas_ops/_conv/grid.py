"""Finds a thread's work: its tile, and which of the tile's pixels exist."""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp

from pallas_ops._conv.geometry import Tiling
from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Pointer, Scalar


class Tile:
    """One tile of an axis. `source` and `target` are where it starts, which for the source may be in the padding."""

    def __init__(self, tiling: Tiling, index: Scalar):
        self.tiling, self.axis = tiling, tiling.axis
        self._number, phase = simt.divide(index, self.axis.phases)
        self.source, self.target = tiling.first_source(self._number, phase), tiling.first_target(self._number, phase)

    def has_source(self, i: int) -> Scalar:
        return self._exists(self.source, self.tiling.first_source, i, self.axis.sources)

    def has_target(self, i: int) -> Scalar:
        return self._exists(self.target, self.tiling.first_target, i, self.axis.targets)

    def _exists(self, start: Scalar, start_of: Callable[[int, int], int], i: int, size: int) -> Scalar:
        """Tests only the edges that some tile crosses, in a form that neighbouring pixels can share."""
        offset = i * self.axis.pitch
        first, last = start_of(0, 0) + offset, start_of(self.tiling.per_phase - 1, self.axis.phases - 1) + offset
        if self.axis.phases > 1:
            return simt.both(first >= 0 or start >= -offset, last < size or start < size - offset)
        step = start_of(1, 0) - start_of(0, 0)
        return simt.both(
            first >= 0 or self._number >= ceil_div(-first, step),
            last < size or self._number < ceil_div(size - first, step),
        )

    def source_range(self) -> tuple[Scalar, Scalar]:
        """The tile's sources that exist, as `start <= i < stop`."""
        return self._steps_to(-self.source), jnp.minimum(
            self._steps_to(self.axis.sources - self.source), self.tiling.sources
        )

    def target_count(self) -> Scalar:
        return jnp.minimum(self._steps_to(self.axis.targets - self.target), self.tiling.targets)

    def _steps_to(self, distance: Scalar) -> Scalar:
        return simt.divide(jnp.maximum(distance, 0) + (self.axis.pitch - 1), self.axis.pitch)[0]


def pixel(array: Pointer, shape: Sequence[int], copy: Scalar, image: Scalar, *position: Scalar) -> Pointer:
    """The first channel of a pixel of a `[copies, batch, *space, channels]` array."""
    for axis, index in enumerate((copy, image, *position)):
        stride = math.prod(shape[axis + 1 :])
        if axis > 1 or shape[axis] > 1:
            array = array + index * stride if isinstance(index, int) else array.at(index, stride)
    return array

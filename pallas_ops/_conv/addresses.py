"""Finds a pixel, a source or a weight in its array, inside a kernel. An index that is a Python int costs nothing."""

import math
from collections.abc import Iterable, Sequence

from pallas_ops._conv.geometry import Axis, Pass
from pallas_ops._core import simt
from pallas_ops._core.simt import Bool, Int, Pointer


def element(array: Pointer, index: Iterable[Int], strides: Iterable[int]) -> Pointer:
    """It moves along one axis at a time, since a whole offset may not fit in an int32."""
    for steps, stride in zip(index, strides, strict=True):
        array = array + steps * stride if isinstance(steps, int) else array.at(steps, stride)
    return array


def pixel(array: Pointer, shape: Sequence[int], copy: Int, image: Int, *position: Int) -> Pointer:
    """The first element at `[copy, image, *position]` of a row-major array."""
    copies, batch = shape[:2]
    index = (copy if copies > 1 else 0, image if batch > 1 else 0, *position)
    return element(array, index, [math.prod(shape[axis + 1 :]) for axis in range(len(index))])


def source_at(axis: Axis, position: Int, count: int) -> tuple[Int, Bool]:
    """The source on which a tap lands, and whether that is one of the first `count`.

    `position` is `down * target + dilation * tap - pad`. With an `up`, it may fall between two sources.
    """
    source, between = simt.divide(position, axis.up)
    return source, simt.both(simt.within(position, count * axis.up), between == 0)


def first_weight(conv: Pass, group: Int) -> Int:
    """Where a group's first tap is in a copy's weights. A transposed pass starts from the window's last."""
    if conv.is_transposed:
        return group * conv.source_width + (conv.weights - conv.weights // conv.taps)
    return group * conv.target_width


def weight_offset(conv: Pass, tap_row: Int = 0, tap_column: Int = 0, *, source: Int = 0, target: Int = 0) -> Int:
    """Where a weight is, from its group's `first_weight`. `source` and `target` are channels of the group."""
    tap = tap_row * conv.columns.taps + tap_column
    tap_stride = conv.weights // conv.taps
    if conv.is_transposed:
        return target * conv.source_channels + source - tap * tap_stride
    return source * conv.target_channels + target + tap * tap_stride

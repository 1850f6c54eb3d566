"""Finds a source or a weight for the banded kernel, whose view of a pass may have rows and columns swapped."""

from pallas_ops._conv import addresses
from pallas_ops._conv.banded.layout import View
from pallas_ops._conv.geometry import Axis
from pallas_ops._core.simt import Bool, Int, plus, times


def source_of(axis: Axis, target: Int, tap: Int, first: int, count: int) -> tuple[Int, Bool]:
    """The source that a tap joins to a target, counted from `first`, and whether it is one of the next `count`."""
    from_tap = times(tap, axis.dilation) - axis.pad - axis.up * first  # a constant, if the tap is one
    return addresses.source_at(axis, plus(times(target, axis.down), from_tap), count)


def weight_index(view: View, channel: Int, tap_row: Int, tap_column: Int) -> Int:
    """Where a weight is in a copy's."""
    conv = view.conv
    if view.is_swapped:
        tap = plus(times(tap_column, view.rows.taps), tap_row)
    else:
        tap = plus(times(tap_row, view.columns.taps), tap_column)
    if conv.is_transposed:
        tap = conv.taps - 1 - tap
    return plus(times(tap, conv.groups), channel)

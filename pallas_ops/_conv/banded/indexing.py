"""Finds a source or a weight for the banded kernel, whose view of a pass may have rows and columns swapped."""

from pallas_ops._conv import addresses
from pallas_ops._conv.banded.layout import View
from pallas_ops._conv.geometry import Axis
from pallas_ops._core.simt import Bool, Int


def source_of(axis: Axis, target: Int, tap: Int, first: int, count: int) -> tuple[Int, Bool]:
    """The source that a tap joins to a target, counted from `first`, and whether it is one of the next `count`."""
    # Where the tap is known at trace time, the bracket is one constant.
    position = axis.down * target + (axis.dilation * tap - axis.pad - axis.up * first)
    return addresses.source_at(axis, position, count)


def weight_index(view: View, channel: Int, tap_row: Int, tap_column: Int) -> Int:
    """Where a weight is in a copy's."""
    conv = view.conv
    tap = tap_column * view.rows.taps + tap_row if view.is_swapped else tap_row * view.columns.taps + tap_column
    if conv.is_transposed:
        tap = conv.taps - 1 - tap
    return tap * conv.groups + channel

"""What the two direct kernels share: finding a row of an array, and loading one channel of it."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax

from pallas_ops._conv import addresses
from pallas_ops._conv.geometry import Axis, Pass
from pallas_ops._core import simt
from pallas_ops._core.simt import Bool, Int, Pointer
from pallas_ops._core.simt.products import unpack_each


def source_row(conv: Pass, row: Int, tap_row: Int) -> tuple[Int, Bool]:
    """The source row that a target row reads through a row of the window, and whether there is one.

    All three kinds of row are numbered through their planes.
    """
    if len(conv.axes) == 2:
        return _source(conv.rows, row, tap_row)
    plane, row = simt.divide(row, conv.rows.targets)
    tap_plane, tap_row = simt.divide(tap_row, conv.rows.taps)
    plane, has_plane = _source(conv.planes, plane, tap_plane)
    row, has_row = _source(conv.rows, row, tap_row)
    return plane * conv.rows.sources + row, has_plane & has_row


def _source(axis: Axis, target: Int, tap: Int) -> tuple[Int, Bool]:
    return addresses.source_at(axis, target * axis.down + tap * axis.dilation - axis.pad, axis.sources)


def pixel(array: Pointer, shape: Sequence[int], copy: Int, image: Int, row: Int, column: Int) -> Pointer:
    """The first channel of a pixel whose row is numbered through the planes."""
    copies, batch, *rows, columns, channels = shape
    return addresses.pixel(array, (copies, batch, math.prod(rows), columns, channels), copy, image, row, column)


def column_offsets(conv: Pass, columns: Iterable[int], channels: int) -> dict[int, int]:
    """How far each of some columns of a tile is from its first, in an array with so many channels."""
    return {column: column * conv.columns.spacing * channels for column in sorted(set(columns))}


def load_each(
    first: Pointer, offsets: Mapping[int, Int], exists: Callable[[int], Bool] = lambda _: True
) -> dict[int, jax.Array]:
    """For each key, the element at its offset as float32, or zero where `exists(key)` is False."""
    words = {key: simt.load_words(first + offset, 1, exists(key)) for key, offset in offsets.items()}
    return {key: value for key, (value,) in unpack_each(words, first.dtype, 1).items()}

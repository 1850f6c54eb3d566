"""What the two direct kernels share: a thread's channel, and its tile of one row."""

import math
from collections.abc import Iterable
from typing import Any

from pallas_ops._conv.geometry import Axis, Pass
from pallas_ops._conv.grid import Tile
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._core.simt.products import unpack_each


def source_row(conv: Pass, row: Scalar, tap: Scalar) -> tuple[Scalar, Scalar]:
    """The source row that a target row reads through a row of the window, and whether there is one."""
    if len(conv.axes) == 2:
        return _source(conv.rows, row, tap)
    planes, rows = zip(simt.divide(row, conv.rows.targets), simt.divide(tap, conv.rows.taps), strict=True)
    (plane, has_plane), (row, has_row) = _source(conv.planes, *planes), _source(conv.rows, *rows)
    return plane * conv.rows.sources + row, has_plane & has_row


def _source(axis: Axis, target: Scalar, tap: Scalar) -> tuple[Scalar, Scalar]:
    position = target * axis.down + tap * axis.dilation - axis.pad
    source, between = simt.divide(position, axis.up)
    return source, simt.both(simt.within(position, axis.sources * axis.up), axis.up == 1 or between == 0)


def by_rows(shape: tuple[int, ...]) -> tuple[int, ...]:
    """With the rows numbered through all planes."""
    return *shape[:2], math.prod(shape[2:-2]), *shape[-2:]


def load_values(first: Pointer, offsets: dict[int, int], exists: Any = lambda _: True) -> dict[int, Scalar]:
    """One element at each offset, as float32, and zero where `exists(key)` is False."""
    words = {key: simt.load_words(first + offset, 1, exists(key)) for key, offset in offsets.items()}
    return {key: value for key, (value,) in unpack_each(words, first.dtype, 1).items()}


def spaced(columns: Iterable[int], tile: Tile, channels: int) -> dict[int, int]:
    """The offset of each of a tile's columns."""
    return {column: column * tile.axis.pitch * channels for column in sorted(set(columns))}

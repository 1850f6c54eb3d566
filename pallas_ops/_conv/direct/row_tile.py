"""What the two direct kernels share: a thread's channel, and its tile of one row."""

from collections.abc import Iterable
from typing import Any

from pallas_ops._conv.geometry import Pass
from pallas_ops._conv.grid import Tile
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._core.simt.products import unpack_each


def source_row(conv: Pass, row: Scalar, tap: Scalar) -> tuple[Scalar, Scalar]:
    """The source row that a target row reads through a tap, and whether there is one."""
    axis = conv.rows
    position = row * axis.down + tap * axis.dilation - axis.pad
    source, between = simt.divide(position, axis.up)
    return source, simt.both(simt.within(position, axis.sources * axis.up), axis.up == 1 or between == 0)


def load_values(first: Pointer, offsets: dict[int, int], exists: Any = lambda _: True) -> dict[int, Scalar]:
    """One element at each offset, as float32, and zero where `exists(key)` is False."""
    words = {key: simt.load_words(first + offset, 1, exists(key)) for key, offset in offsets.items()}
    return {key: value for key, (value,) in unpack_each(words, first.dtype, 1).items()}


def spaced(columns: Iterable[int], tile: Tile, channels: int) -> dict[int, int]:
    """The offset of each of a tile's columns."""
    return {column: column * tile.axis.pitch * channels for column in sorted(set(columns))}

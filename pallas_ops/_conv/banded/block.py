"""What a block of the banded kernel owns: its channels, its tiles, and their lines in shared memory."""

import functools
from typing import NamedTuple

from jax import lax

from pallas_ops._conv.banded.indexing import source_of
from pallas_ops._conv.banded.layout import Buffer, Dims
from pallas_ops._conv.banded.plan import BandedPlan, Regions
from pallas_ops._conv.grid import TileScheduler
from pallas_ops._core import simt
from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES
from pallas_ops._core.simt import Bool, Int, Pointer, plus, times


class Block:
    """The block, as one of its threads sees it. Its channels and lines are numbered within its tile."""

    def __init__(self, plan: BandedPlan, thread: simt.Thread, shared: Pointer) -> None:
        self.plan = plan
        self.work = plan.work
        self.tile = plan.work.tile
        self.thread = thread
        channel_tile, self.tap_block, self.worker, self.copy = simt.digits(thread.block, plan.block_grid)
        self.first_channel = channel_tile * self.tile.channels
        self.scheduler = TileScheduler(self.tile.grid, self.worker, plan.workers)

        view = self.tile.view
        regions = Regions(**shared.carve(self.work.region_bytes._asdict()))
        self.shared = Regions(
            zeros=regions.zeros.view("uint32"),
            sources=regions.sources.view(view.sources.dtype),
            targets=regions.targets.view(view.targets.dtype),
            table=regions.table.view("uint32"),
            bias=regions.bias.view("float32"),
        )

    def first_source(self, iteration: Int) -> Dims[Int]:
        """Where an iteration's tile starts in the array. After the block's last, that is past the last image."""
        tile = self.tile
        column_tile, row_tile, plane_tile, image_tile = self.scheduler.tile(iteration)
        return Dims(
            channel=self.first_channel,
            column=tile.line.first + column_tile * tile.row_lines * tile.line.step,
            row=tile.rows.first + row_tile * tile.rows.step,
            plane=tile.planes.first + plane_tile * tile.planes.step,
            image=image_tile * tile.images,
        )

    def first_target(self, iteration: Int) -> Dims[Int]:
        """The same for its targets, and for their cotangents."""
        tile = self.tile
        column_tile, row_tile, plane_tile, image_tile = self.scheduler.tile(iteration)
        return Dims(
            channel=self.first_channel,
            column=column_tile * tile.row_lines * tile.line.targets,
            row=row_tile * tile.rows.targets,
            plane=plane_tile * tile.planes.targets,
            image=image_tile * tile.images,
        )

    def target_index(self, iteration: Int, channel: Int, line: Int, column: Int) -> Dims[Int]:
        """Where a column of the first row of one of a tile's lines is in the array of targets."""
        first = self.first_target(iteration)
        line_in_row, row, plane, image = simt.digits(line, self.tile.line_grid)
        in_tile = Dims(channel, column + line_in_row * self.tile.line.targets, row * self.tile.stack, plane, image)
        return Dims(*(start + own for start, own in zip(first, in_tile, strict=True)))

    def target_line(self, channel: Int, line: Int) -> tuple[Pointer, Bool]:
        """A line of targets or cotangents in shared memory, and whether the tile has that many lines."""
        buffer = self.tile.targets
        row, line_in_row = simt.divide(line, self.tile.row_lines)
        start = self.shared.targets + _channel_offset(buffer, channel)
        offset = plus(times(row, buffer.stack * buffer.row_pitch), times(line_in_row, buffer.line_pitch))
        return start + offset, line < self.tile.lines

    def or_zeros(self, line: Pointer, exists: Bool) -> Pointer:
        """`line`, or if it does not exist the one line of zeros, so that rows of padding take no room.

        The zeros are read in the banks that the line would have had, which no other line of the same access is in.
        """
        zeros = self.shared.zeros
        address = plus(line.words[0], line.offset)
        # The mask keeps the bits of the address that choose its banks.
        stand_in = plus(zeros.words[0], zeros.offset, address & (LINE_BYTES - VECTOR_BYTES))
        return Pointer((lax.select(exists, address, stand_in),), line.dtype, "shared")


def _channel_offset(buffer: Buffer, channel: Int) -> Int:
    """Where a channel starts in a buffer, which has padding after each atom's channels."""
    atom, in_atom = simt.divide(channel, buffer.atom.channel)
    return plus(times(atom, buffer.atom_pitches.channel), times(in_atom, buffer.channel_pitch))


class _LineStart(NamedTuple):
    image: Pointer  # the first source row of its image, at the line's columns
    row: Int  # of the line in the tile
    plane: Int
    exists: Bool


class SourceLines:
    """The lines of sources in shared memory that one line of targets reads: one through each row of taps.

    What they share is traced once, on first use. So an object must not outlive the body of the loop that made it.
    """

    def __init__(self, block: Block, channel: Int, line: Int) -> None:
        self._block = block
        self._channel = channel
        self._line = line

    @functools.cached_property
    def _start(self) -> _LineStart:
        tile = self._block.tile
        buffer = tile.sources
        line_in_row, row, plane, image = simt.digits(self._line, tile.line_grid)
        start = self._block.shared.sources + _channel_offset(buffer, self._channel)
        start += image * buffer.atom_pitches.image + line_in_row * buffer.line_pitch
        return _LineStart(start, times(row, tile.stack), plane, exists=self._line < tile.lines)

    def through(self, tap_row: Int) -> Pointer:
        """The line that a row of taps reads. It is zeros where that row lands in the padding, or between sources."""
        tile = self._block.tile
        view = tile.view
        buffer = tile.sources
        start, row, plane, exists = self._start
        if not view.planes.is_trivial:
            tap_plane, tap_row = simt.divide(tap_row, view.rows.taps)
            plane, has_plane = source_of(view.planes, plane, tap_plane, tile.planes.first, buffer.size.plane)
            start += plane * buffer.atom_pitches.plane
            exists = simt.both(exists, has_plane)
        row, has_row = source_of(view.rows, row, tap_row, tile.rows.first, buffer.size.row)
        return self._block.or_zeros(start + times(row, buffer.row_pitch), simt.both(exists, has_row))

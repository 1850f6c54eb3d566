"""The products of a narrow 16-bit window, with lines that run down the rows.

Eight targets of such a window read 16 sources, the depth of one product. So a line may be one fragment wide, and a
*stack* of several rows tall. One load of a row of sources then serves all the rows of the stack that meet it, each
through another row of taps. That halves the reads of shared memory, which otherwise set the pace.
"""

from collections.abc import Iterator, Sequence

from pallas_ops._conv.banded.block import SourceLines
from pallas_ops._conv.banded.convolve import Convolver
from pallas_ops._conv.banded.correlate import Correlator
from pallas_ops._conv.banded.layout import Dims
from pallas_ops._conv.banded.plan import Tile
from pallas_ops._conv.fragments import ZEROS, Accumulator
from pallas_ops._core import simt
from pallas_ops._core.simt import Float, Int, Registers


def _source_rows(tile: Tile) -> Iterator[tuple[int, range]]:
    """Each row of sources that a stack reads, and the rows of taps through which it does."""
    tap_rows = tile.view.tap_rows
    for row in range(tile.stack + tap_rows - 1):
        yield row, range(max(0, row - tile.stack + 1), min(row + 1, tap_rows))


class StackedConvolver(Convolver):
    """A line's fragments are the rows of its stack, and a warp takes one run at a time."""

    def _multiply(self, channel: Int, lines: Sequence[Int]) -> Registers[Accumulator]:
        tile = self.tile
        (line,) = lines
        source_lines = SourceLines(self.block, channel, line)
        table = self._table(channel)
        bias = self._bias(channel)
        sums = [Accumulator.of_columns(bias, bias)] * tile.stack
        bands = []
        for row, tap_rows in _source_rows(tile):
            if row in tap_rows:  # This is the first use of that row of taps.
                own = table + row * len(tile.table_positions)
                bands.append([simt.load_words(own + offset, 1)[0] for offset in tile.target_band.offsets])
            sources = simt.load_matrices(source_lines.through(row).at(self.lane.half, tile.chunk))
            for tap_row in tap_rows:
                sums[row - tap_row] = sums[row - tap_row].plus(sources, bands[tap_row], self.dtype)
        return Registers(sums, (1, tile.stack))

    def _moved(self, index: Dims[Int], fragments: Int) -> Dims[Int]:
        return index._replace(row=index.row + fragments)


class StackedCorrelator(Correlator):
    """A product has both patches of one row of taps, so the sums are `[the warp's channel, row of taps]`."""

    def zeros(self) -> Registers[Accumulator]:
        return Registers.full((self.work.warp_channels, self.view.tap_rows), ZEROS)

    def _add_run(self, sums: Registers[Accumulator], channel: Int, first_line: Int) -> Registers[Accumulator]:
        cotangents = self._load_cotangents(channel, first_line)
        (source_lines,) = self._source_lines(channel, first_line)
        added = sums.flat
        for row, tap_rows in _source_rows(self.tile):
            own_chunk = source_lines.through(row).at(self.lane.transposed_half, self.tile.chunk)
            sources = simt.load_matrices(own_chunk, transposed=True)
            for tap_row in tap_rows:
                added[tap_row] = added[tap_row].plus(sources, cotangents[row - tap_row], self.dtype)
        return Registers(added)

    def _of_tap_row(self, sums: Registers[Accumulator], row: int) -> dict[int, tuple[Float, Float]]:
        return {offset: sums[row].row(half) for half, offset in enumerate(self.band.offsets)}

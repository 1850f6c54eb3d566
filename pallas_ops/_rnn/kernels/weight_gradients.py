"""The weights' gradients, `[h, x].T @ d_gates`, in one launch. `weight_plan.py` says why, and how it is tiled.

Each block sums one tile over its share of the positions, and each of its warps keeps a part of that tile in registers.
The positions stream through a ring in shared memory, whose stages are `[position, the tile's features and columns]`.
One `sync_block` an iteration completes this iteration's stage, and frees the one that the last iteration used.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core import simt
from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Bool, Float, Int, Pointer, Registers, Word
from pallas_ops._rnn.masking import select
from pallas_ops._rnn.tiling import QUAD
from pallas_ops._rnn.weight_plan import WARPS_ACROSS, WARPS_DOWN, Rows, WeightPlan

_MMA_ROWS = 16  # the features of one tensor-core product
_MMA_COLUMNS = 8
_LINE_LANES = LINE_BYTES // VECTOR_BYTES  # the threads that copy one cache line together
_ROUNDING = 1 + 0.75 * 2**-11  # The tensor cores truncate float32, and this makes the mean error about zero.

type _Sums = Registers[Sequence[Float]]  # [down, across]: a lane's four sums of each of its warp's products


def weight_gradients(plan: WeightPlan, rows: Rows[jax.Array]) -> list[jax.Array]:
    """Each split's partial gradient of `recurrent_kernel` and, if the plan has it, of `kernel`."""
    layer = plan.layer
    shapes = [(layer.groups, plan.splits, width, layer.gate_columns) for width in plan.widths]
    return simt.launch(
        functools.partial(_kernel, plan),
        name=f"{layer.cell.name}_weights",
        blocks=plan.tiles * plan.splits * layer.groups,
        threads=plan.threads,
        shared_bytes=plan.needs.shared_bytes,
        inputs=rows,
        outputs=[jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
    )


class _Tile(NamedTuple):
    """A block's work."""

    group: Int
    split: Int
    is_of_h: Bool  # whether its features are those of `h`, and not of `x`
    feature: Int  # the first
    column: Int  # the first

    @classmethod
    def of(cls, plan: WeightPlan, block: Int) -> "_Tile":
        # Blocks that read the same positions have neighbouring numbers, so they start together and share the L2 cache.
        sizes = plan.tiles_across, plan.tiles_down, plan.splits, plan.layer.groups
        across, down, split, group = simt.digits(block, sizes)
        tiles_of_h = ceil_div(plan.layer.hidden, plan.features)
        is_of_h = down < tiles_of_h if plan.with_x else True
        feature = select(is_of_h, down, down - tiles_of_h) * plan.features
        return cls(group, split, is_of_h, feature, column=across * plan.columns)


def _kernel(
    plan: WeightPlan, thread: simt.Thread, rows: Rows[Pointer], partials: list[Pointer], shared: Pointer
) -> None:
    layer = plan.layer
    tile = _Tile.of(plan, thread.block)
    ring = _Ring(plan, thread, tile, rows, shared)
    warp_down, warp_across = simt.divide(thread.warp, WARPS_ACROSS)
    height = plan.features // WARPS_DOWN  # of a warp's part of the tile
    width = plan.columns // WARPS_ACROSS
    layout = _Layout32(plan, thread.lane) if layer.scaled else _Layout16(plan, thread.lane)

    def iteration(number: jax.Array, sums: _Sums) -> _Sums:
        stage = ring.stage(number)
        simt.wait_copies(plan.stages - 2)  # All but the later iterations' copies.
        simt.sync_block()
        features = stage.at(warp_down, height)
        columns = stage.at(warp_across, width) + plan.features
        for position in range(0, plan.depth, layout.depth):
            left = layout.load_left(features + position * plan.pitch, height)
            right = layout.load_right(columns + position * plan.pitch, width)
            sums = sums.map(lambda acc, a, b: simt.mma(acc, a, b, layer.dtype), left.reshape(-1, 1), right)
            if position == 0:  # The tensor cores have work while the copies are issued.
                ring.request(number + (plan.stages - 1))
        return sums

    for number in range(plan.stages - 1):
        ring.request(number)
    zeros: _Sums = Registers.full((height // _MMA_ROWS, width // _MMA_COLUMNS), [np.float32(0)] * 4)
    sums = simt.fori_loop(0, ceil_div(plan.positions, plan.depth * plan.splits), iteration, zeros)
    simt.wait_copies(0)  # Requests past the last position still write to shared memory.

    gradient, features = select(tile.is_of_h, (partials[0], plan.widths[0]), (partials[-1], plan.widths[-1]))
    partial = gradient.at((tile.group * plan.splits + tile.split) * features, layer.gate_columns)
    quad, quad_lane = simt.divide(thread.lane, QUAD)
    feature = tile.feature + warp_down * height + quad * layout.quad_stride
    column = tile.column + warp_across * width + quad_lane * layout.run_length
    first = partial.at(feature, layer.gate_columns) + column
    runs = layout.in_runs(sums)  # A *run* is a lane's consecutive columns, which one store writes.
    for down, row, run in np.ndindex(runs.shape[:-1]):
        feature_offset = down * _MMA_ROWS + row * layout.row_stride
        column_offset = run * QUAD * layout.run_length
        exists = (feature + feature_offset < features) & (column + column_offset < layer.gate_columns)
        target = first + (feature_offset * layer.gate_columns + column_offset)
        simt.store(target, runs.part(down, row, run).flat, exists)


class _Source(NamedTuple):
    """A vector that a thread copies from each of its positions."""

    first: Pointer
    width: jax.Array  # of the array's rows
    exists: Bool


class _Ring:
    """Copies the block's positions to shared memory. The splits take `depth` positions each, in rotation.

    Eight neighbouring threads copy a cache line of one position, and then that position's other lines.
    """

    def __init__(
        self, plan: WeightPlan, thread: simt.Thread, tile: _Tile, rows: Rows[Pointer], shared: Pointer
    ) -> None:
        self._plan = plan
        self._tile = tile
        self._rows = rows
        self._stages = shared.view(plan.layer.dtype)
        self._position, lane = simt.divide(thread.index, _LINE_LANES)  # its first in a stage
        self._in_line = lane * plan.vector
        self._line = _LINE_LANES * plan.vector  # elements
        self._sources = [
            *(self._features(tile.feature + self._in_line + n) for n in range(0, plan.features, self._line)),
            *(self._columns(tile.column + self._in_line + n) for n in range(0, plan.columns, self._line)),
        ]

    def _source(self, array: Pointer, width: int, index: Int) -> _Source:
        plan = self._plan
        start = array.at(self._tile.group, plan.positions * width).at(self._tile.split, plan.depth * width)
        return _Source(start + (self._position * width + index), jnp.int32(width), exists=index < width)

    def _features(self, feature: Int) -> _Source:
        layer = self._plan.layer
        of_h = self._source(self._rows.previous_h, layer.hidden, feature)
        if self._rows.x is None:
            return of_h
        return select(self._tile.is_of_h, of_h, self._source(self._rows.x, layer.features, feature))

    def _columns(self, column: Int) -> _Source:
        """`h` meets the gradients of the products. Only the last gates' are stored apart from those of the inputs."""
        layer = self._plan.layer
        of_inputs = self._source(self._rows.d_inputs, layer.gate_columns, column)
        if self._rows.d_products is None:
            return of_inputs
        width = layer.product_gradients * layer.hidden
        index = column - (layer.gate_columns - width)
        is_of_products = simt.both(self._tile.is_of_h, index >= 0)
        return select(is_of_products, self._source(self._rows.d_products, width, index), of_inputs)

    def stage(self, iteration: Int) -> Pointer:
        _, number = simt.divide(iteration, self._plan.stages)
        return self._stages.at(number, self._plan.depth * self._plan.pitch)

    def request(self, iteration: Int) -> None:
        """Starts the copies for an iteration. What lies past the last position, feature or column reads as zeros."""
        plan = self._plan
        at_once = plan.threads // _LINE_LANES  # positions
        first_target = self.stage(iteration).at(self._position, plan.pitch) + self._in_line
        limit = plan.positions - self._position
        start = (iteration * plan.splits + self._tile.split) * plan.depth
        # Distances count `at_once` positions, so that their product with a width fits an int32.
        distance = iteration * (plan.splits * plan.depth // at_once)
        for position in range(0, plan.depth, at_once):
            for line, source in enumerate(self._sources):
                pointer = source.first.at((distance + position // at_once) * source.width, at_once)
                target = first_target + (position * plan.pitch + line * self._line)
                simt.copy_async(target, pointer, plan.vector, source.exists & (start + position < limit))
        simt.commit_copies()


class _Layout16:
    """Which elements a lane holds in 16 bits: just those that `simt.mma` describes.

    Shared memory has the positions along its rows and the tensor cores want them along a word, so the loads transpose.
    Each takes four 8×8 matrices: 16 positions of 16 features or columns.
    """

    depth = 16  # the positions in one product
    quad_stride = 1  # the features from one quad's sums to the next's
    row_stride = 8  # the features from a lane's first row of sums to its second
    run_length = 2  # the consecutive columns of a lane's sums

    def __init__(self, plan: WeightPlan, lane: Int) -> None:
        self._pitch = plan.pitch
        self._lane = lane

    def load_left(self, first: Pointer, features: int) -> Registers[Sequence[Word]]:
        """An operand for every 16 features. Its words are both halves of those at 8 positions, then at the next 8."""
        position = (self._lane & 7) + (self._lane >> 4) * 8
        half = (self._lane >> 3) & 1
        return Registers(self._load(first, position, half, features))

    def load_right(self, first: Pointer, columns: int) -> Registers[Sequence[Word]]:
        """An operand for every 8 columns, so each load gives two."""
        position = self._lane & 15
        half = self._lane >> 4
        loads = self._load(first, position, half, columns)
        return Registers(operand for words in loads for operand in (words[:2], words[2:]))

    def _load(self, first: Pointer, position: Int, half: Int, size: int) -> list[Sequence[Word]]:
        row = first.at(position, self._pitch).at(half, 8)
        return [simt.load_matrices(row + start, transposed=True) for start in range(0, size, 16)]

    def in_runs(self, sums: _Sums) -> Registers[Float]:
        """`[down, row, run, element]`."""
        return _by_row(sums)


class _Layout32:
    """Which elements a lane holds in float32, for which no load transposes.

    The tensor cores give a lane two features that are 8 apart. It loads two neighbours in their place, in one access,
    and likewise one column each for two products. Only `in_runs` and the strides need to know.
    """

    depth = 8
    quad_stride = 2
    row_stride = 1
    run_length = 4

    def __init__(self, plan: WeightPlan, lane: Int) -> None:
        self._pitch = plan.pitch
        self._lane = lane

    def load_left(self, first: Pointer, features: int) -> Registers[Sequence[Word]]:
        """An operand for every 16 features."""
        return Registers(words.flat for words in self._load(first, features))

    def load_right(self, first: Pointer, columns: int) -> Registers[Sequence[Word]]:
        """For every 16 columns, an operand of the even ones and one of the odd ones."""
        by_neighbour = self._load(first, columns).transpose(0, 2, 1)
        return Registers(words.flat for words in by_neighbour.reshape(-1, 2))

    def _load(self, first: Pointer, size: int) -> Registers[Word]:
        """`[16 features or columns, position, neighbour]`. Lane `4r + c` has positions `c` and `c + 4`."""
        own = first.at(self._lane & 3, self._pitch).at(self._lane >> 2, 2)
        pairs = [own + (position * self._pitch + start) for start in range(0, size, 16) for position in (0, 4)]
        values = [value for pair in pairs for value in simt.load(pair, 2)]
        return Registers(simt.pack([value * _ROUNDING for value in values], jnp.float32), (-1, 2, 2))

    def in_runs(self, sums: _Sums) -> Registers[Float]:
        """`[down, row, run, element]`. A run interleaves the sums of an even and an odd operand."""
        down = len(sums)
        by_parity = _by_row(sums).reshape(down, 2, -1, 2, 2)  # [down, row, run, even or odd, column]
        return by_parity.transpose(0, 1, 2, 4, 3).reshape(down, 2, -1, self.run_length)


def _by_row(sums: _Sums) -> Registers[Float]:
    """`[down, row, across, column]`: a lane has two rows and two columns of each product."""
    down, across = sums.shape
    return Registers.tabulate((down, 2, across, 2), lambda m, row, n, column: sums[m, n][2 * row + column])

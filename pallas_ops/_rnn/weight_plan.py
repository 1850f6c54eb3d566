"""Plans the weights' gradients: sums, over every step of every sequence, of the outer product of two rows.

That is a matrix product, `[h, x].T @ d_gates`, whose contracted axis is the *positions*: the steps of all sequences.
The result is small and the sums are long, so the work is bound by reading the rows. XLA reads `d_gates` once for each
weight. Here `h` and `x` are one matrix, and the blocks that share a row read it at about the same time.
"""

import dataclasses
from typing import NamedTuple

from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES, WARP, Card, Needs
from pallas_ops._core.integers import ceil_div, round_up
from pallas_ops._rnn.layer import Layer

WARPS_DOWN = 2  # along a tile's features
WARPS_ACROSS = 4  # along its columns

_LEAST_POSITIONS = 2048  # Fewer do not pay for the sum of the splits' shares.
_POSITION_LIMIT = 2**30  # An int32 counts them, and runs a few stages past the last.
_LEAST_ITERATIONS = 4  # A block with fewer would write more than it reads.
_MOST_STAGES = 4


class Rows[Leaf](NamedTuple):
    """The product's operands. Each is `[groups, ..., width]`, with the positions in the same order."""

    previous_h: Leaf  # that each step started from
    x: Leaf | None
    d_inputs: Leaf  # These two are as `backward.Gradients` has them.
    d_products: Leaf | None


@dataclasses.dataclass(frozen=True)
class WeightPlan:
    """The result is cut into tiles. Several blocks, its *splits*, each sum a tile over their share of the positions."""

    card: Card
    layer: Layer
    with_x: bool  # whether the tiles of `kernel`'s gradient follow those of `recurrent_kernel`'s
    features: int  # the rows of a tile, among the features of `h` or of `x`
    columns: int  # of a tile, among the gates' gradients
    depth: int  # the positions that a block multiplies in one iteration

    threads = WARP * WARPS_DOWN * WARPS_ACROSS

    @property
    def widths(self) -> tuple[int, ...]:
        """Of `h` and, if the plan has it, of `x`."""
        return (self.layer.hidden, self.layer.features) if self.with_x else (self.layer.hidden,)

    @property
    def tiles_across(self) -> int:
        return ceil_div(self.layer.gate_columns, self.columns)

    @property
    def tiles_down(self) -> int:
        return sum(ceil_div(width, self.features) for width in self.widths)

    @property
    def tiles(self) -> int:
        return self.tiles_across * self.tiles_down

    @property
    def positions(self) -> int:
        return self.layer.batch * self.layer.steps

    @property
    def splits(self) -> int:
        """As many as fill the card once, if each then has enough to do."""
        at_once = self.card.multiprocessors // (self.tiles * self.layer.groups)
        return max(1, min(at_once, self.positions // (_LEAST_ITERATIONS * self.depth)))

    @property
    def vector(self) -> int:
        """The elements in a thread's widest access."""
        return VECTOR_BYTES // self.layer.dtype.itemsize

    @property
    def pitch(self) -> int:
        """Of a position in shared memory: its features, its columns, and a gap against bank conflicts."""
        return self.features + self.columns + 8

    @property
    def stage_bytes(self) -> int:
        return self.depth * self.pitch * self.layer.dtype.itemsize

    @property
    def stages(self) -> int:
        return min(_MOST_STAGES, self.card.shared_bytes // self.stage_bytes)

    @property
    def needs(self) -> Needs:
        return Needs(self.stages * self.stage_bytes)


def best(card: Card, layer: Layer, wants_kernel: bool) -> WeightPlan | None:
    """None where XLA's products are as fast, or the rows of `h` are not whole vectors."""
    vector = VECTOR_BYTES // layer.dtype.itemsize
    if layer.hidden % vector:
        return None
    plan = _tiled(card, layer, with_x=wants_kernel and layer.features % vector == 0)
    has_room_to_split = 2 * plan.tiles * layer.groups <= card.multiprocessors
    is_long_enough = _LEAST_POSITIONS <= plan.positions < _POSITION_LIMIT
    return plan if plan.tiles <= _most_tiles(layer) and has_room_to_split and is_long_enough else None


def _tiled(card: Card, layer: Layer, *, with_x: bool) -> WeightPlan:
    """Takes the widest tile of those that waste least. The largest, 128×256, is 128 registers of sums a thread."""
    widest = max(layer.hidden, layer.features) if with_x else layer.hidden
    return WeightPlan(
        card,
        layer,
        with_x,
        features=128 if widest > 64 else 64,
        columns=min((256, 192, 128), key=lambda columns: round_up(layer.gate_columns, columns)),
        depth=LINE_BYTES // layer.dtype.itemsize,  # four tensor-core products deep
    )


def _most_tiles(layer: Layer) -> int:
    """With more, the products take longer than the reading, and XLA's are faster."""
    if layer.scaled:
        return 16
    # In 16 bits XLA is slower only where a gate kept apart costs it a third product.
    return 8 if layer.cell.apart else 0

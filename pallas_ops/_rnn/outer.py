"""Plans the weights' gradients: sums, over every step of every sequence, of the outer product of two rows.

The results are small and the sums are long, so the work is bound by reading the rows. XLA reads them once for each
weight. Here `x` and the state are one matrix, and the blocks that share a row read it at about the same time.
"""

import dataclasses
from typing import Any, NamedTuple

from pallas_ops._core.card import LINE_BYTES, VECTOR_BYTES, WARP, Card, Needs
from pallas_ops._core.integers import ceil_div, round_up
from pallas_ops._rnn.tiling import Layer

WARP_GRID = 2, 4  # along a tile's features and its columns
_POSITIONS = range(2048, 2**30)  # Fewer do not pay for the sum of the workers' shares. An int32 counts them.
_LEAST_TURNS = 4  # A worker with fewer would write more than it reads.
_MOST_STAGES = 4


class Rows(NamedTuple):
    """Each is `[groups, ..., width]`, with the positions in the same order."""

    previous: Any  # the `h` that each step started from
    x: Any  # or None
    d_inputs: Any
    d_products: Any  # as `backward.Gradients` has them


@dataclasses.dataclass(frozen=True)
class OuterPlan:
    """A *position* is one step of one sequence. A tile's workers take turns at `depth` positions each."""

    card: Card
    layer: Layer
    with_x: bool  # whether the tiles of `kernel`'s gradient follow those of `recurrent_kernel`'s
    features: int  # of a tile
    columns: int  # of a tile, among the gates' gradients
    depth: int

    threads = WARP * WARP_GRID[0] * WARP_GRID[1]

    @property
    def widths(self) -> tuple[int, ...]:
        """Of the state and of `x`."""
        return (self.layer.hidden, self.layer.features)[: 1 + self.with_x]

    @property
    def tile_grid(self) -> tuple[int, int]:
        across = ceil_div(self.layer.cell.gates * self.layer.hidden, self.columns)
        return across, sum(ceil_div(width, self.features) for width in self.widths)

    @property
    def tiles(self) -> int:
        return self.tile_grid[0] * self.tile_grid[1]

    @property
    def positions(self) -> int:
        return self.layer.batch * self.layer.steps

    @property
    def workers(self) -> int:
        at_once = self.card.multiprocessors // (self.tiles * self.layer.groups)
        return max(1, min(at_once, self.positions // (_LEAST_TURNS * self.depth)))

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


def tiled(card: Card, layer: Layer, with_x: bool) -> OuterPlan:
    """The widest tile of those that waste least."""
    features = 128 if max(layer.hidden, layer.features * with_x) > 64 else 64
    columns = min((256, 192, 128), key=lambda n: round_up(layer.cell.gates * layer.hidden, n))
    return OuterPlan(card, layer, with_x, features, columns, LINE_BYTES // layer.dtype.itemsize)


def best(card: Card, layer: Layer, wants_kernel: bool) -> OuterPlan | None:
    """None where XLA's products are as fast, or the state's rows are not whole vectors."""
    vector = VECTOR_BYTES // layer.dtype.itemsize
    plan = tiled(card, layer, wants_kernel and layer.features % vector == 0)
    # With more tiles the products take longer than the reading, and XLA's are faster. In 16 bits it is slower only
    # where a gate kept apart costs it a third product.
    most = 16 if layer.scaled else 8 * bool(layer.cell.apart)
    fits = plan.tiles <= most and 2 * plan.tiles * layer.groups <= card.multiprocessors
    return plan if fits and layer.hidden % vector == 0 and plan.positions in _POSITIONS else None

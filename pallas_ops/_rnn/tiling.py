"""How a recurrent layer is spread over warps, blocks and teams. `plan.py` chooses the numbers.

A *team* of blocks runs 4 to 16 sequences from start to end. Each block owns `16 * unit_warps` hidden units and their
gates' columns of the recurrent weights, as 16×16 tensor-core *fragments*. A team is one block, a cluster, or blocks
that meet in the L2 cache.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp

from pallas_ops._core.card import VECTOR_BYTES, WARP, WARPGROUP, Card, Needs
from pallas_ops._core.integers import ceil_div
from pallas_ops._rnn.cell import Cell

WARP_UNITS = 16  # the rows of a tensor-core product
QUAD = 4  # the lanes that hold a row of its result. Each has two of the eight columns.
FRAGMENT_BYTES = 16  # in each thread
_CONTROL_BYTES = 128  # for mailboxes or a ticket. 16 would do, but this keeps the buffers after them aligned.


def interleaved_count(per_unit: int, dtype: Any) -> int:
    """The elements in one access to a residual that has `per_unit` values for each of a thread's two units."""
    return min(2 * per_unit, VECTOR_BYTES // dtype.itemsize)


@dataclasses.dataclass(frozen=True)
class Layer:
    """One call of a kernel. Sequence arrays are `[groups, batch, steps, ...]`, or steps first if `time_major`."""

    cell: Cell
    groups: int
    batch: int
    steps: int
    hidden: int  # even
    dtype: Any
    time_major: bool = False
    reverse: bool = False
    features: int = 0  # of the input, or 0 if that holds the gates

    @property
    def scaled(self) -> bool:
        """float32 goes through the tensor cores as scaled float16: TF32's mantissa in half the registers."""
        return self.dtype == jnp.float32

    @property
    def operand_dtype(self) -> Any:
        return jnp.dtype(jnp.float16 if self.scaled else self.dtype)

    @property
    def rewritten(self) -> int:
        """How many of the products' gradients the backward kernel writes beside the inputs' gradients.

        Those of the gates kept apart are enough. A wide layer takes all, because a copy costs it less than the
        columns that its matrix product would waste.
        """
        return self.cell.gates if self.cell.apart and self.hidden > 512 else self.cell.apart

    def sequence_shape(self, per_unit: int) -> tuple[int, ...]:
        rows = (self.steps, self.batch) if self.time_major else (self.batch, self.steps)
        return self.groups, *rows, per_unit * self.hidden


@dataclasses.dataclass(frozen=True)
class Plan:
    card: Card
    layer: Layer
    backward: bool
    team: int  # blocks
    through_l2: bool  # whether they exchange their results there, and not as a cluster
    unit_warps: int  # warps of a block with different units
    splits: int  # warps with the same units. They share out the weights, and the first ones take a column each.
    columns: int  # of its two columns of a product, how many a lane uses: 2 for 8 sequences a tile, or 1 for 4
    tiles: int  # for each team
    stages: int  # of the prefetch ring, a power of two
    held: int  # the most fragments that a thread keeps in registers
    chains: int  # accumulators that one sum alternates between, to hide the tensor cores' latency
    projected: int = 0  # the input's padded features, if the kernel does the product with their weights itself

    @property
    def threads(self) -> int:
        return WARP * self.unit_warps * self.splits

    @property
    def padded_hidden(self) -> int:
        return WARP_UNITS * self.unit_warps * self.team

    @property
    def fragments(self) -> int:
        """Of the recurrent weights, for each warp, in either pass."""
        return self.layer.cell.gates * self.unit_warps * self.team // self.splits

    @property
    def all_fragments(self) -> int:
        return self.fragments + self.layer.cell.gates * self.projected // WARP_UNITS

    @property
    def unroll(self) -> int:
        """The steps in a turn of the loop. Two share their addresses' arithmetic, which counts if a step is short."""
        is_short = self.threads == WARPGROUP and self.fragments <= 32 and not (self.projected or self.through_l2)
        return 2 if is_short and (self.team == 1 or self.layer.scaled) and self.layer.steps >= 16 else 1

    @property
    def staged_features(self) -> int:
        """Those that a thread fetches in each step of a projection."""
        return self.projected * self.tile_sequences // self.threads

    @property
    def staged_pitch(self) -> int:
        """From one sequence's features to the next in shared memory. The gap avoids bank conflicts."""
        return self.projected + 8

    @property
    def tile_sequences(self) -> int:
        return QUAD * self.columns

    @property
    def operand(self) -> int:
        """The elements of a product's right operand: 16 units of a tile's sequences."""
        return WARP_UNITS * self.tile_sequences

    @property
    def batch_tiles(self) -> int:
        """The teams of one group."""
        return ceil_div(self.layer.batch, self.tile_sequences * self.tiles)

    @property
    def teams(self) -> int:
        return self.layer.groups * self.batch_tiles

    @property
    def own_columns(self) -> list[tuple[int, int]]:
        """The tile of each of a thread's sequences, and its column counted from the thread's first."""
        return [(tile, j) for tile in range(self.tiles) for j in range(self.columns if self.splits == 1 else 1)]

    @property
    def sequence_offsets(self) -> list[int]:
        """A thread's sequences, counted from its first."""
        return [self.tile_sequences * tile + QUAD * j for tile, j in self.own_columns]

    @property
    def inbox(self) -> int:
        """The elements that a block receives in a step.

        Forward they are the state, `[tile, 16 units, operand]`. Backward they are every block's share of its own
        units' gradient, `[sender, tile, unit_warp, lane, sequence, unit]`.
        """
        return self.padded_hidden * self.tile_sequences * self.tiles

    @property
    def inbox_dtype(self) -> Any:
        return self.layer.dtype if self.backward else self.layer.operand_dtype

    @property
    def published(self) -> int:
        """Backward: the gradients that each unit gives to the block's products."""
        return self.layer.cell.gates + self.layer.cell.apart * bool(self.projected)

    @property
    def gates_bytes(self) -> int:
        """Backward: `[tile, unit_warp, published, operand]` in 16 bits."""
        return self.tiles * self.unit_warps * self.published * self.operand * 2

    @property
    def scales_bytes(self) -> int:
        """Backward: `[sequence, unit_warp]` in float32."""
        return self.tiles * self.tile_sequences * self.unit_warps * 4

    @property
    def shared(self) -> dict[str, int]:
        """The bytes of each buffer in shared memory. Fragments that registers cannot hold get what is left."""
        cell, inboxes = self.layer.cell, 1 if self.through_l2 else 2 * (self.team > 1 or not self.backward)
        sizes = {"control": _CONTROL_BYTES, "inbox": inboxes * self.inbox * self.inbox_dtype.itemsize}
        if self.backward:
            sizes |= {"gates": 2 * self.gates_bytes, "scales": 2 * self.scales_bytes * self.layer.scaled}
        elif self.splits > 1:
            sizes["swap"] = self.tiles * self.columns * cell.gates * 8 * self.threads
        units, read = self.threads * len(self.own_columns) * 2, 1 + sum(cell.saved) if self.backward else cell.gates
        sizes["ring"] = self.stages * units * read * self.layer.dtype.itemsize
        if self.projected and not self.backward:
            sizes["ring"] = self.stages * self.threads * self.staged_features * self.layer.dtype.itemsize
            sizes |= {"staged": 2 * self.tile_sequences * self.staged_pitch * 2, "scales": 2 * self.tile_sequences * 4}
        each = FRAGMENT_BYTES * self.threads
        room = (self.card.shared_bytes - sum(sizes.values())) // each
        return sizes | {"weights": each * max(0, min(self.all_fragments - self.held, room))}

    @property
    def cached(self) -> int:
        """The fragments that a thread has room for nowhere, and reads from the L2 cache in every step."""
        return max(0, self.all_fragments - self.held) - self.shared["weights"] // (FRAGMENT_BYTES * self.threads)

    @property
    def needs(self) -> Needs:
        total = sum(self.shared.values())
        return Needs(total, together=self.team) if self.through_l2 else Needs(total, cluster=self.team)

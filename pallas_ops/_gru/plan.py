"""How a GRU layer is spread over warps, blocks and clusters.

A cluster runs 4 to 16 sequences from start to end. Each of its blocks owns `16 * unit_warps` hidden units and
their three gates' columns of the recurrent weights, as 16×16 tensor-core *fragments*. The plan for H <= 64 is a
cluster of one, and so is every plan on a card that has no clusters.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp

from pallas_ops._core.card import WARP, Card, Needs
from pallas_ops._core.integers import ceil_div

WARP_UNITS = 16  # the rows of a tensor-core product
QUAD = 4  # the lanes that hold a row of its result. Each has two of the eight columns.
SAVED_GATES = 4  # r, 1 - z, n and b_n
FRAGMENT_BYTES = 16  # in each thread
_MAILBOX_BYTES = 128  # 16 would do, but this keeps the buffers after them aligned
_MIN_STEPS = 4  # Arranging and loading the weights takes as long as two or three of XLA's steps.


@dataclasses.dataclass(frozen=True)
class Layer:
    """One call of a kernel. Sequence arrays are `[groups, batch, steps, ...]`, or steps first if `time_major`."""

    groups: int
    batch: int
    steps: int
    hidden: int  # even
    dtype: Any
    time_major: bool = False
    reverse: bool = False

    @property
    def scaled(self) -> bool:
        """float32 goes through the tensor cores as scaled float16: TF32's mantissa in half the registers."""
        return self.dtype == jnp.float32

    @property
    def operand_dtype(self) -> Any:
        return jnp.dtype(jnp.float16 if self.scaled else self.dtype)

    def sequence_shape(self, features: int) -> tuple[int, ...]:
        return (self.groups, *((self.steps, self.batch) if self.time_major else (self.batch, self.steps)), features)


@dataclasses.dataclass(frozen=True)
class Plan:
    card: Card
    layer: Layer
    backward: bool
    cluster: int  # blocks
    unit_warps: int  # warps of a block with different units
    splits: int  # warps with the same units, 1 or 2. They halve the weights, and take a column each.
    columns: int  # of its two columns of a product, how many a lane uses: 2 for 8 sequences a tile, or 1 for 4
    tiles: int  # for each cluster
    stages: int  # of the prefetch ring, a power of two
    held: int  # the most fragments that a thread keeps in registers
    chains: int  # accumulators that one sum alternates between, to hide the tensor cores' latency

    @property
    def threads(self) -> int:
        return WARP * self.unit_warps * self.splits

    @property
    def padded_hidden(self) -> int:
        return WARP_UNITS * self.unit_warps * self.cluster

    @property
    def fragments(self) -> int:
        """For each warp, in either pass."""
        return 3 * self.unit_warps * self.cluster // self.splits

    @property
    def tile_sequences(self) -> int:
        return QUAD * self.columns

    @property
    def operand(self) -> int:
        """The elements of a product's right operand: 16 units of a tile's sequences."""
        return WARP_UNITS * self.tile_sequences

    @property
    def batch_tiles(self) -> int:
        """The clusters of one group."""
        return ceil_div(self.layer.batch, self.tile_sequences * self.tiles)

    @property
    def own_columns(self) -> list[tuple[int, int]]:
        """The tile of each of a thread's sequences, and its column counted from the thread's first."""
        return [(tile, j) for tile in range(self.tiles) for j in range(self.columns if self.splits == 1 else 1)]

    @property
    def sequence_offsets(self) -> list[int]:
        """A thread's sequences, counted from its first."""
        return [self.tile_sequences * tile + QUAD * j for tile, j in self.own_columns]

    @property
    def state_bytes(self) -> int:
        """Forward: `[tile, 16 units, operand]` in 16 bits."""
        return 2 * self.padded_hidden * self.tile_sequences * self.tiles

    @property
    def gates_bytes(self) -> int:
        """Backward: `[tile, unit_warp, gate, operand]` in 16 bits."""
        return self.tiles * self.unit_warps * 3 * self.operand * 2

    @property
    def scales_bytes(self) -> int:
        """Backward: `[sequence, unit_warp]` in float32."""
        return self.tiles * self.tile_sequences * self.unit_warps * 4

    @property
    def inbox_bytes(self) -> int:
        """Backward: `[sender, tile, unit_warp, lane, sequence, unit]` in the layer's dtype."""
        return self.cluster * self.tiles * self.unit_warps * self.operand * self.layer.dtype.itemsize

    @property
    def shared(self) -> dict[str, int]:
        """The bytes of each buffer in shared memory. Fragments that registers cannot hold get what is left."""
        if self.backward:
            scales, inbox = self.scales_bytes * self.layer.scaled, self.inbox_bytes * (self.cluster > 1)
            sizes = {"gates": 2 * self.gates_bytes, "scales": 2 * scales, "inbox": 2 * inbox}
        else:
            sizes = {"state": 2 * self.state_bytes, "swap": (self.splits > 1) * self.tiles * 3 * 8 * self.threads}
        cells, read = self.threads * len(self.own_columns) * 2, SAVED_GATES + 2 if self.backward else 3
        sizes = {"mailboxes": _MAILBOX_BYTES, **sizes, "ring": self.stages * cells * read * self.layer.dtype.itemsize}
        each = FRAGMENT_BYTES * self.threads
        room = (self.card.shared_bytes - sum(sizes.values())) // each
        return sizes | {"weights": each * max(0, min(self.fragments - self.held, room))}

    @property
    def needs(self) -> Needs:
        return Needs(sum(self.shared.values()), self.cluster)


def limit(card: Card, hidden: int) -> str | None:
    """Why the kernels cannot take this layer, if they cannot."""
    most = max(128, 64 * card.largest_cluster)
    return f"the kernels take at most {most} hidden units on {card.name}, not {hidden}" if hidden > most else None


def slower(card: Card, layer: Layer) -> str | None:
    """Why XLA is faster at this size, if it is."""
    batch, steps, hidden = layer.batch, layer.steps, layer.hidden
    if steps < _MIN_STEPS:
        return f"loading the weights on chip pays from {_MIN_STEPS} steps, and there are {steps}"
    if layer.scaled:
        is_large = hidden > 896 and batch >= 2048
    else:
        # Above 512 units only seven clusters run at once. Up to 768 they keep pace if their last blocks are full.
        is_large = batch * hidden > 700_000 and (hidden > 768 or (hidden > 512 and -hidden % 128 >= 64))
    if is_large:
        return f"XLA's large matrix products are faster for {batch} sequences of {hidden} units"
    return card.too_close(f"a batch of {batch} at {hidden} units") if hidden > 512 and batch >= 512 else None


def _shaped(
    card: Card, layer: Layer, backward: bool, unit_warps: int, splits: int, columns: int, tiles: int = 1
) -> Plan:
    cluster = splits * ceil_div(layer.hidden, WARP_UNITS * unit_warps * splits)
    # Loads are requested about a microsecond ahead, and a wider layer's steps are longer.
    stages = 8 if layer.hidden <= 128 and columns == 1 else 4 if layer.hidden <= 512 and tiles == 1 else 2
    # Of a thread's 255 registers a fragment takes 4, and each sequence about 40 for its cells and addresses.
    held = 32 if tiles > 1 else 40 if splits == 1 else 48 if columns == 1 and not backward else 44
    # More accumulators pay where one warp has a scheduler to itself, or waits for its weights with registers to spare.
    alone, waits = unit_warps * splits == 4, backward and columns == 1
    chains = 2 if alone or waits else 1
    plan = Plan(card, layer, backward, cluster, unit_warps, splits, columns, tiles, stages, held, chains)
    while plan.stages > 2 and plan.needs.shared_bytes > card.shared_bytes:
        plan = dataclasses.replace(plan, stages=plan.stages // 2)
    return plan


def make_plan(card: Card, layer: Layer, *, backward: bool) -> Plan:
    """A step is as slow as its busiest block, so the work is spread as thinly as lets every cluster run at once."""
    hidden, shaped = layer.hidden, functools.partial(_shaped, card, layer, backward)
    # Up to 128 units, a warp's weights are too few to be worth splitting. Blocks of 32 units cover at most 512.
    narrow = (8, 1) if hidden > 64 and card.largest_cluster == 1 else (4, 1)
    blocks = [narrow] if hidden <= 128 else [(2, 2), (4, 2)] if hidden <= 512 else [(4, 2)]
    thin = [shaped(*block, columns) for block in blocks for columns in (1, 2)]
    at_once = [plan for plan in thin if layer.groups * plan.batch_tiles <= card.resident_clusters(plan.cluster)]
    # Where clusters take turns, what counts is to keep a multiprocessor busy while a state is on its way: with a
    # second block if its registers allow one, or else with more sequences if the weights leave room for them.
    in_turns = shaped(*narrow, 2) if hidden <= 256 else shaped(4, 2, 2, 2 if hidden <= 768 else 1)
    return next(plan for plan in (*at_once, in_turns, *reversed(thin)) if not card.lacks(plan.needs))

"""How a GRU layer is spread over warps, blocks and clusters.

A cluster runs 4 to 16 sequences from start to end. Each of its blocks owns `16 * unit_warps` hidden units and
their three gates' columns of the recurrent weights, as 16×16 tensor-core *fragments*. The plan for H <= 128 is a
cluster of one.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp

from pallas_ops._core import hopper

MAX_HIDDEN = 1024
WARP_UNITS = 16  # the rows of a tensor-core product
QUAD = 4  # the lanes that hold a row of its result. Each has two of the eight columns.
SAVED_GATES = 4  # r, 1 - z, n and b_n
FRAGMENT_BYTES = 16  # in each thread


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
    layer: Layer
    cluster: int  # blocks
    unit_warps: int  # warps of a block with different units
    splits: int  # warps with the same units, 1 or 2. They halve the weights, and take a column each.
    columns: int  # of its two columns of a product, how many a lane uses: 2 for 8 sequences a tile, or 1 for 4
    tiles: int  # for each cluster
    stages: int  # of the prefetch ring, a power of two
    held: int  # the most fragments that a thread keeps in registers
    chains: int = 1

    @property
    def threads(self) -> int:
        return hopper.WARP * self.unit_warps * self.splits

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
        return -(-self.layer.batch // (self.tile_sequences * self.tiles))

    @property
    def own_columns(self) -> list[tuple[int, int]]:
        """The tile of each of a thread's sequences, and its column counted from the thread's first."""
        return [(tile, j) for tile in range(self.tiles) for j in range(self.columns if self.splits == 1 else 1)]

    @property
    def sequence_offsets(self) -> list[int]:
        """A thread's sequences, counted from its first."""
        return [self.tile_sequences * tile + QUAD * j for tile, j in self.own_columns]


def limit(hidden: int) -> str | None:
    """Why the kernels cannot take this layer, if they cannot."""
    return f"the kernels take at most {MAX_HIDDEN} hidden units, not {hidden}" if hidden > MAX_HIDDEN else None


def slower(groups: int, batch: int, steps: int, hidden: int, dtype: Any) -> str | None:
    """Why XLA is faster at this size, if it is."""
    return None


def make_plan(layer: Layer, *, backward: bool) -> Plan:
    cluster = -(-layer.hidden // 64)
    splits = 1 if cluster <= 4 else 2
    cluster += cluster % splits
    return Plan(layer, cluster, 4, splits, 2, 1, 8 if cluster == 1 else 4 if cluster <= 4 else 2, 42)

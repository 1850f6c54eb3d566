"""How a GRU layer is spread over warps, blocks and clusters.

A cluster runs 4 to 16 sequences from start to end. Each of its blocks owns `16 * unit_warps` hidden units and
their three gates' columns of the recurrent weights, as 16×16 tensor-core *fragments*. The plan for H <= 64 is a
cluster of one.
"""

import dataclasses
import functools
from typing import Any

import jax.numpy as jnp

from pallas_ops._core import hopper
from pallas_ops._core.integers import ceil_div

MAX_HIDDEN = 1024
WARP_UNITS = 16  # the rows of a tensor-core product
QUAD = 4  # the lanes that hold a row of its result. Each has two of the eight columns.
SAVED_GATES = 4  # r, 1 - z, n and b_n
FRAGMENT_BYTES = 16  # in each thread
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
    layer: Layer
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
        return ceil_div(self.layer.batch, self.tile_sequences * self.tiles)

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
    if steps < _MIN_STEPS:
        return f"loading the weights on chip pays from {_MIN_STEPS} steps, and there are {steps}"
    if dtype == jnp.float32:
        is_large = hidden > 896 and batch >= 2048
    else:
        # Above 512 units only seven clusters run at once. Up to 768 they keep pace if their last blocks are full.
        is_large = batch * hidden > 700_000 and (hidden > 768 or (hidden > 512 and -hidden % 128 >= 64))
    if is_large:
        return f"XLA's large matrix products are faster for {batch} sequences of {hidden} units"
    return None


def _resident_clusters(cluster: int) -> int:
    """How many clusters run at once with a multiprocessor for each block.

    A cluster must fit in one of the card's processing groups, of which seven have 16 multiprocessors or more.
    """
    return hopper.MULTIPROCESSORS // cluster if cluster <= 2 else 7 * (hopper.MAX_CLUSTER // cluster)


def _shaped(layer: Layer, backward: bool, unit_warps: int, splits: int, columns: int, tiles: int = 1) -> Plan:
    cluster = splits * ceil_div(layer.hidden, WARP_UNITS * unit_warps * splits)
    # Loads are requested about a microsecond ahead, and a wider layer's steps are longer.
    stages = 8 if layer.hidden <= 128 and columns == 1 else 4 if layer.hidden <= 512 and tiles == 1 else 2
    # Of a thread's 255 registers a fragment takes 4, and each sequence about 40 for its cells and addresses.
    held = 32 if tiles > 1 else 40 if splits == 1 else 48 if columns == 1 and not backward else 44
    # More accumulators pay where one warp has a scheduler to itself, or waits for its weights with registers to spare.
    alone, waits = unit_warps * splits == 4, backward and columns == 1
    chains = 2 if alone or waits else 1
    return Plan(layer, cluster, unit_warps, splits, columns, tiles, stages, held, chains)


def make_plan(layer: Layer, *, backward: bool) -> Plan:
    """A step is as slow as its busiest block, so the work is spread as thinly as lets every cluster run at once."""
    hidden, shaped = layer.hidden, functools.partial(_shaped, layer, backward)
    # Up to 128 units, a warp's weights are too few to be worth splitting. Blocks of 32 units cover at most 512.
    blocks = [(4, 1)] if hidden <= 128 else [(2, 2), (4, 2)] if hidden <= 512 else [(4, 2)]
    for plan in (shaped(*block, columns) for block in blocks for columns in (1, 2)):
        if layer.groups * plan.batch_tiles <= _resident_clusters(plan.cluster):
            return plan
    # Clusters now take turns, and what counts is to keep a multiprocessor busy while a state is on its way: with a
    # second block if its registers allow one, or else with more sequences if the weights leave room for them.
    return shaped(4, 1, 2) if hidden <= 256 else shaped(4, 2, 2, 2 if hidden <= 768 else 1)

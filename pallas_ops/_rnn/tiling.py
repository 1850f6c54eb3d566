"""How a recurrent layer is spread over blocks, warps and lanes. `plan.py` chooses the numbers.

A *team* of blocks runs 1 to 16 sequences from start to end. It is one block, a cluster, or blocks that meet in the L2
cache. Each block owns `16 * unit_warps` hidden units and their gates' columns of the recurrent weights, which it keeps
as 16×16 tensor-core *fragments*. One product gives a warp 16 units of a *tile* of 4 or 8 sequences.
`kernels/ownership.py` has a picture.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from pallas_ops._core.card import WARP, WARPGROUP, Card, Needs
from pallas_ops._core.integers import ceil_div
from pallas_ops._rnn.cell import THREAD_UNITS, Outline
from pallas_ops._rnn.layer import Layer

WARP_UNITS = 16  # the rows of a tensor-core product, and also its depth
QUAD = 4  # the lanes that hold a row of its result. Each has two of the eight columns.
QUADS = WARP // QUAD
FRAGMENT_ELEMENTS = WARP_UNITS * WARP_UNITS // WARP  # in each thread
WORD_BYTES = 4  # a register: one float32, or two 16-bit values
MANY_STEPS = 16  # With fewer, the start of a launch counts for more than a slightly shorter step.

_OPERAND_BYTES = 2  # of an element that the tensor cores multiply
_CONTROL_BYTES = 128  # 16 would do, but this keeps the buffers after them aligned.
_FEW_FRAGMENTS = 32  # of a warp: an LSTM's at 128 units
_DOUBLE = 2  # buffers that alternate, so that one step's can be written while the last step's is read


class OwnSequence(NamedTuple):
    """One of the sequences that a thread owns."""

    tile: int
    column: int  # counted from the thread's first
    offset: int  # in the batch, counted from the thread's first sequence


class Buffers[T](NamedTuple):
    """A block's shared memory in order, as bytes or as pointers. Those that a plan does not use are empty."""

    control: T  # a cluster's mailboxes, or the ticket of a block that meets its team in the L2 cache
    inbox: T  # what the team sends to this block: see `Plan.inbox`
    d_gates: T  # backward: the gates' gradients as operands, `[2, tile, gradient, unit_warp, operand]`
    d_gate_unscales: T  # backward in float32: `[2, sequence, unit_warp]`
    split_sums: T  # forward: each split's share of the products
    ring: T  # what has been prefetched for the next steps
    x: T  # forward with a projection: the input as operands, `[2, sequence, x_pitch]`
    x_unscales: T  # and, for float32, `[2, sequence]`
    fragments: T  # those that registers do not hold


@dataclasses.dataclass(frozen=True)
class Plan[Kind: Outline]:
    card: Card
    layer: Layer[Kind]
    backward: bool
    team: int  # blocks
    through_l2: bool  # whether they exchange their results there, and not as a cluster
    unit_warps: int  # warps of a block with different units
    splits: int  # warps with the same units. They share out the weights, and the first ones own a column each.
    columns: int  # of its two columns of a product, how many a lane uses: 2 for 8 sequences a tile, or 1 for 4
    tiles: int  # for each team
    quad_lanes: int  # of a quad, how many have a sequence. Fewer than four only with one column and one tile.
    stages: int  # of the prefetch ring, a power of two
    register_fragments: int  # the most fragments that a thread keeps in registers
    accumulators: int  # that one sum alternates between, to hide the tensor cores' latency
    projected_features: int = 0  # padded, if the kernel does the *projection*, `x @ kernel`, or its transpose itself
    rescales: bool = False  # forward in float32: whether `h` gets a new scale in every step. See `forward_product.py`.

    # Units and sequences

    @property
    def warps(self) -> int:
        return self.unit_warps * self.splits

    @property
    def threads(self) -> int:
        return WARP * self.warps

    @property
    def team_warps(self) -> int:
        """Those with different units."""
        return self.unit_warps * self.team

    @property
    def padded_hidden(self) -> int:
        return WARP_UNITS * self.team_warps

    @property
    def tile_sequences(self) -> int:
        return QUAD * self.columns

    @property
    def team_sequences(self) -> int:
        """Those that its products and buffers have room for."""
        return self.tile_sequences * self.tiles

    @property
    def served_sequences(self) -> int:
        """Those that it takes from the batch."""
        return self.quad_lanes * self.columns * self.tiles

    @property
    def teams_per_group(self) -> int:
        return ceil_div(self.layer.batch, self.served_sequences)

    @property
    def teams(self) -> int:
        return self.layer.groups * self.teams_per_group

    @property
    def own_columns(self) -> int:
        """How many sequences of each tile a thread owns. Splits share out the columns."""
        return self.columns if self.splits == 1 else 1

    @property
    def own_sequences(self) -> list[OwnSequence]:
        return [
            OwnSequence(tile, column, offset=self.tile_sequences * tile + QUAD * column)
            for tile in range(self.tiles)
            for column in range(self.own_columns)
        ]

    @property
    def has_short_steps(self) -> bool:
        """Whether a step takes so little time that its addresses' arithmetic counts, and leaves registers free."""
        has_few_products = self.threads == WARPGROUP and self.fragments <= _FEW_FRAGMENTS and not self.projects
        return has_few_products and not self.through_l2

    @property
    def unroll(self) -> int:
        """The steps in one iteration. Two share their addresses' arithmetic."""
        return 2 if self.has_short_steps and not self.rescales and self.layer.steps >= MANY_STEPS else 1

    @property
    def sends_first(self) -> bool:
        """Backward: whether the gates' gradients wait in registers, to be written after the shares have left."""
        return self.through_l2 or (self.has_short_steps and not self.layer.scaled)

    # Weights

    @property
    def depth(self) -> int:
        """A warp's fragments of the recurrent weights for each gate, in either pass."""
        return self.team_warps // self.splits

    @property
    def fragments(self) -> int:
        """Of the recurrent weights, for each warp."""
        return self.layer.cell.gates * self.depth

    @property
    def all_fragments(self) -> int:
        """With those of a projection."""
        return self.fragments + self.layer.cell.gates * self.projected_features // WARP_UNITS

    @property
    def shared_fragments(self) -> int:
        """Those that a thread keeps in shared memory."""
        return self.shared.fragments // self._fragment_bytes

    @property
    def l2_fragments(self) -> int:
        """Those that a thread has room for nowhere, and reads from the L2 cache in every step."""
        return self._fragments_beyond_registers - self.shared_fragments

    @property
    def _fragments_beyond_registers(self) -> int:
        return max(0, self.all_fragments - self.register_fragments)

    @property
    def _fragment_bytes(self) -> int:
        """Of one fragment for each warp of a block."""
        return self.threads * FRAGMENT_ELEMENTS * _OPERAND_BYTES

    # The projection

    @property
    def projects(self) -> bool:
        return self.projected_features > 0

    @property
    def thread_features(self) -> int:
        """Forward: the features of one sequence that a thread fetches in each step."""
        return self.projected_features * self.tile_sequences // self.threads

    @property
    def x_pitch(self) -> int:
        """Forward: from one sequence's features to the next in shared memory. The gap avoids bank conflicts."""
        return self.projected_features + 8

    # Shared memory

    @property
    def operand(self) -> int:
        """The elements of a product's right operand: 16 units of a tile's sequences."""
        return WARP_UNITS * self.tile_sequences

    @property
    def pairs_operands(self) -> bool:
        """Whether two operands of four sequences are loaded as one of eight. See `tensor_cores.py`.

        The two go into neighbouring accumulators, and must have the same scale.
        """
        return self.columns == 1 and self.accumulators > 1 and not self.rescales

    @property
    def inbox(self) -> int:
        """The elements that a block receives in a step: values, and then any unscales."""
        unscale_bytes = self.unscale_copies * self.inbox_unscales * WORD_BYTES
        return self.inbox_values + unscale_bytes // self.inbox_dtype.itemsize

    @property
    def inbox_unscales(self) -> int:
        """If the plan `rescales`: those of `h`, as `[sequence, every warp of units in the team]`."""
        return self.team_sequences * self.team_warps if self.rescales else 0

    @property
    def unscale_copies(self) -> int:
        """The threads that poll an inbox in the L2 cache share it out evenly. So many copies keep their loads wide."""
        if not self.through_l2 or not self.inbox_unscales:
            return 1
        words = self.inbox_values * _OPERAND_BYTES // WORD_BYTES
        one_load = math.gcd(words, 4 * self.threads)  # in all threads together
        return one_load // math.gcd(one_load, self.inbox_unscales)

    @property
    def inbox_values(self) -> int:
        """How many the team sends to a block.

        Forward they are `h`, as `[tile, every warp of units in the team, operand]`. Backward they are every block's
        share of its own units' gradient, `[sender, tile, unit_warp, lane, column, unit]`.
        """
        return self.padded_hidden * self.team_sequences

    @property
    def inbox_dtype(self) -> np.dtype:
        return self.layer.dtype if self.backward else self.layer.operand_dtype

    @property
    def inbox_words(self) -> int:
        return self.inbox * self.inbox_dtype.itemsize // WORD_BYTES

    @property
    def polled_words(self) -> int:
        """Through L2: the most in one load that share an inbox out evenly among the threads."""
        return math.gcd(self.inbox_words // self.threads, 4)

    @property
    def received_values(self) -> int:
        """Backward: how many are left for their owners to add up. Through L2, each thread adds up what it polls."""
        if self.through_l2:
            return self.threads * self.polled_words * WORD_BYTES // self.inbox_dtype.itemsize
        return self.inbox_values

    @property
    def unit_gradients(self) -> int:
        """Backward: the gradients that each unit gives to its block's products. A projection needs the inputs' too."""
        cell = self.layer.cell
        return cell.sum_count if self.projects else cell.gates

    @property
    def d_gates_bytes(self) -> int:
        """Backward: of one of the two buffers."""
        return self.tiles * self.unit_warps * self.unit_gradients * self.operand * _OPERAND_BYTES

    @property
    def d_gate_unscales_bytes(self) -> int:
        """Backward: of one of the two buffers."""
        return self.team_sequences * self.unit_warps * WORD_BYTES

    @property
    def _inbox_bytes(self) -> int:
        if self.backward and self.team == 1:
            return 0  # Each thread's products are the gradients of its own units.
        if self.backward and self.through_l2:
            return self.received_values * WORD_BYTES
        # A forward pass in float32 has a second launch, which needs the same room.
        words = dataclasses.replace(self, rescales=self.layer.scaled and not self.backward).inbox_words
        copies = 1 if self.through_l2 else _DOUBLE  # Through L2, the two that alternate are in global memory.
        return copies * words * WORD_BYTES

    @property
    def _prefetched_bytes(self) -> int:
        """What a thread reads from global memory for each step."""
        layer = self.layer
        if self.projects and not self.backward:
            return self.thread_features * layer.dtype.itemsize
        return len(self.own_sequences) * layer.cell.read_bytes(layer.dtype, backward=self.backward)

    @property
    def shared(self) -> Buffers[int]:
        layer = self.layer
        adds_splits = self.splits > 1 and not self.backward
        projects_x = self.projects and not self.backward
        thread_sums = self.tiles * self.columns * THREAD_UNITS * layer.cell.gates
        sizes = Buffers(
            control=_CONTROL_BYTES,
            inbox=self._inbox_bytes,
            d_gates=_DOUBLE * self.d_gates_bytes if self.backward else 0,
            d_gate_unscales=_DOUBLE * self.d_gate_unscales_bytes if self.backward and layer.scaled else 0,
            split_sums=self.threads * thread_sums * WORD_BYTES if adds_splits else 0,
            ring=self.stages * self.threads * self._prefetched_bytes,
            x=_DOUBLE * self.tile_sequences * self.x_pitch * _OPERAND_BYTES if projects_x else 0,
            x_unscales=_DOUBLE * self.tile_sequences * WORD_BYTES if projects_x else 0,
            fragments=0,
        )
        # The fragments get what is left.
        room = max(0, (self.card.shared_bytes - sum(sizes)) // self._fragment_bytes)
        return sizes._replace(fragments=min(self._fragments_beyond_registers, room) * self._fragment_bytes)

    @property
    def needs(self) -> Needs:
        if self.through_l2:
            return Needs(sum(self.shared), together=self.team)
        return Needs(sum(self.shared), cluster=self.team)

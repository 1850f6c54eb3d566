"""The forward pass's product, `h @ recurrent_kernel`, across a team.

Each warp needs the whole `h` of its sequences, so every thread sends its units to every block, as operands. With
several splits, warps multiply a part of `h` each, and add up their sums through shared memory.
"""

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Int, Pointer, Registers
from pallas_ops._rnn.arrays import Sequences
from pallas_ops._rnn.kernels import scaling, tensor_cores
from pallas_ops._rnn.kernels.fragments import Fragments
from pallas_ops._rnn.kernels.launch import Context
from pallas_ops._rnn.kernels.ownership import Owner
from pallas_ops._rnn.kernels.tensor_cores import Accumulator, tree_sum
from pallas_ops._rnn.layer import THREAD_UNITS, Layer
from pallas_ops._rnn.masking import select


def largest_initial_h(layer: Layer, data: Sequences[jax.Array]) -> jax.Array | None:
    """Before the launch, the magnitude `[groups, batch]` that each sequence's scale must allow for, if it has one."""
    if not layer.scaled or data.initial_carry is None:
        return None
    magnitude = jnp.abs(layer.cell.h(data.initial_carry).astype(jnp.float32))
    # A reset may clear an infinity or a NaN, and the steps after it need a sound scale.
    return jnp.where(jnp.isfinite(magnitude), magnitude, 0).max(-1)


class ForwardProduct:
    def __init__(self, context: Context, owner: Owner, fragments: Fragments, largest_h: Pointer | None) -> None:
        """`largest_h` is what `largest_initial_h` gave."""
        self._plan = context.plan
        self._exchange = context.exchange
        self._split_sums = context.shared.split_sums.view(jnp.float32)
        self._owner = owner
        self._fragments = fragments
        self._tile_stride = self._plan.padded_hidden * self._plan.tile_sequences  # in the inbox

        # For each of the thread's sequences: what `h` is multiplied by, and what its products must be.
        self._scales = self._choose_scales(largest_h)
        self.unscales = self._scales
        if self._plan.layer.scaled:
            self.unscales = [fragments.unscale * scaling.inverse(jnp.float32(scale)) for scale in self._scales]

    def _choose_scales(self, largest_h: Pointer | None) -> list[jax.Array | float]:
        """One scale serves all of a sequence's steps, since `h` never outgrows both its start and the cell's bound."""
        layer = self._plan.layer
        if largest_h is None:
            scale = scaling.static_scale_for(layer.cell.h_bound) if layer.scaled else 1.0
            return [scale] * len(self._plan.own_sequences)
        starts = self._owner.load_per_sequence(largest_h)
        return [scaling.scale_for(jnp.maximum(start, layer.cell.h_bound)) for start in starts]

    def send(self, step: Int, h: Registers[jax.Array]) -> None:
        """Gives `h[sequence, unit]` to the whole team. Only threads that own a column call it."""
        plan = self._plan
        owner = self._owner
        operand = self._exchange.address(step).at(owner.team_warp, plan.operand)
        for sequence, own in enumerate(plan.own_sequences):
            target = operand + tensor_cores.store_offset(owner, own.column) + own.tile * self._tile_stride
            values = [value * self._scales[sequence] for value in h.part(sequence).flat]
            if plan.projects:  # Units past the last have weights of zero, which turn an infinite feature into NaN.
                values = select(owner.has_units, values)
            self._exchange.send(step, target, values)

    def receive_and_multiply(self, step: Int) -> Registers[jax.Array]:
        """Waits for the team's `h`, and returns the thread's products `[sequence, unit, gate]`, still scaled."""
        plan = self._plan
        gates = plan.layer.cell.gates
        inbox = self._exchange.receive(step)
        # Each split takes `depth` consecutive operands.
        first = inbox.at(self._owner.split, plan.depth * plan.operand) + tensor_cores.load_offset(self._owner)
        rows = [first + tile * self._tile_stride for tile in range(plan.tiles)]

        # These loops run at trace time: registers cannot be indexed at run time.
        sums = Registers.tabulate((plan.tiles, gates), lambda *_: Accumulator(inbox.dtype))
        for k in range(plan.depth):
            if k % 2 == 0:  # One load serves two slices.
                operands = [tensor_cores.load_two_operands(row + k * plan.operand) for row in rows]
            for gate in range(gates):
                fragment = self._fragments.get(k, gate)  # It may come from memory, so all tiles use it at once.
                for tile in range(plan.tiles):
                    sums[tile, gate].add(fragment, operands[tile][k % 2], part=k % plan.accumulators)

        products = Registers.tabulate(
            (plan.tiles, plan.columns, THREAD_UNITS, gates),
            lambda tile, column, unit, gate: sums[tile, gate].total(unit, column),
        )
        if plan.splits > 1:
            products = self._add_splits(products)
        return products.reshape(-1, THREAD_UNITS, gates)

    def _add_splits(self, shares: Registers[jax.Array]) -> Registers[jax.Array]:
        """From this split's share of `[tile, column, unit, gate]`, the totals `[tile, unit, gate]` of its own column.

        Shared memory holds them as `[tile, column, vector, thread]`. A `sync_block` completes that. The next exchange
        frees it, because only threads that send read it.
        """
        plan = self._plan
        owner = self._owner
        thread = owner.thread
        per_column = THREAD_UNITS * plan.layer.cell.gates
        vector = 4 if per_column % 4 == 0 else 2  # floats in one access
        vectors = per_column // vector
        vector_stride = plan.threads * vector
        column_stride = vectors * vector_stride

        # Threads lie side by side, which avoids bank conflicts.
        own_slot = self._split_sums.at(thread.index, vector)
        for number, values in enumerate(shares.reshape(-1, vector)):
            simt.store(own_slot + number * vector_stride, values.flat)
        simt.sync_block()

        # The threads with the same units are one split's threads apart.
        split_threads = plan.threads // plan.splits
        first = self._split_sums.at(thread.index & (split_threads - 1), vector).at(owner.column, column_stride)

        def load_share(tile: int, split: int) -> list[jax.Array]:
            start = first + (tile * plan.columns * column_stride + split * split_threads * vector)
            slots = [start + number * vector_stride for number in range(vectors)]
            return [value for slot in slots for value in simt.load(slot, vector, owner.has_column)]

        totals = []
        for tile in range(plan.tiles):
            by_split = [load_share(tile, split) for split in range(plan.splits)]
            totals += [tree_sum(terms) for terms in zip(*by_split, strict=True)]
        return Registers(totals, (plan.tiles, THREAD_UNITS, -1))

"""The backward pass's product, `d_gates @ recurrent_kernel.T`, across a team.

A block has the gradients of its own units' gates, and the same columns of the weights as in the forward pass. Their
product is its share of the gradient of *every* unit's `h`. It sends each share to the block that owns the unit, where
they are added in a fixed order. A team of one block has nothing to send.

Gradients have no bound, so in float32 each warp scales each sequence's anew in every step.
"""

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Int, Pointer, Registers
from pallas_ops._rnn.cell import THREAD_UNITS, Values
from pallas_ops._rnn.kernels import scaling, tensor_cores
from pallas_ops._rnn.kernels.fragments import Fragments
from pallas_ops._rnn.kernels.launch import Context
from pallas_ops._rnn.kernels.ownership import Owner, by_value
from pallas_ops._rnn.kernels.tensor_cores import Accumulator, Operand, tree_sum
from pallas_ops._rnn.tiling import QUAD


class Operands(NamedTuple):
    """A step's gradients of the whole block, as a lane gives them to the tensor cores."""

    gradients: Registers[Operand]  # [tile, unit_warp, gradient]
    unscales: Registers[jax.Array] | None  # [tile, column, unit_warp]


class BackwardProduct:
    """In each step call `store`, `sync_block` and `load`, and then multiply.

    Two buffers alternate, so that one barrier both completes this step's and frees the last step's.
    """

    def __init__(self, context: Context, owner: Owner, fragments: Fragments) -> None:
        plan = context.plan
        self._plan = plan
        self._shared = context.shared
        self._exchange = context.exchange
        self._owner = owner
        self._fragments = fragments
        self._share_size = plan.unit_warps * plan.operand  # of one sender and tile, in an inbox

    def store(self, step: Int, d_sums: Registers[Values]) -> None:
        """Writes the gradients of each `[sequence, unit]`'s sums to shared memory, as operands."""
        plan = self._plan
        owner = self._owner
        cell = plan.layer.cell
        d_gates, unscales = self._buffers(step)
        # The recurrent weights need the gradients of the products. A projection needs those of the inputs too.
        gradients = by_value(d_sums if plan.projects else d_sums.map(cell.of_products))
        if plan.layer.scaled:
            # The product sums over the weights' columns, so their scales must be undone before it.
            by_gate: list[Registers] = list(self._fragments.unscales.transpose(1, 0))
            by_gradient = [*by_gate, *by_gate[cell.gates - cell.apart :]] if plan.projects else by_gate
            gradients = self._scaled(gradients.map(operator.mul, Registers.stack(by_gradient)), unscales)
        warp_stride = plan.unit_gradients * plan.operand
        first = d_gates.at(owner.unit_warp, warp_stride)
        for sequence, own in enumerate(plan.own_sequences):
            target = first + tensor_cores.store_offset(owner, own.column) + own.tile * plan.unit_warps * warp_stride
            for number, pair in enumerate(gradients.part(sequence)):
                simt.store(target + number * plan.operand, pair.flat, owner.has_column)

    def _scaled(self, gradients: Registers[jax.Array], unscales: Pointer) -> Registers[jax.Array]:
        """Scales `[sequence, gradient, unit]`, and stores the unscales."""
        plan = self._plan
        owner = self._owner
        scales = scaling.scales_in_warp(gradients)
        scaled = gradients.map(operator.mul, scales.reshape(-1, 1, 1))
        first = unscales.at(owner.sequence_in_team, plan.unit_warps) + owner.unit_warp
        is_writer = owner.has_column & (owner.quad == 0)  # Every quad has the same scales.
        for sequence, own in enumerate(plan.own_sequences):
            simt.store(first + own.offset * plan.unit_warps, [scaling.inverse(scales[sequence])], is_writer)
        return scaled

    def load(self, step: Int) -> Operands:
        """Reads what the block has stored. It stays in registers for all of the step's products."""
        plan = self._plan
        d_gates, unscales = self._buffers(step)
        row = d_gates + tensor_cores.load_offset(self._owner)
        count = plan.tiles * plan.unit_warps * plan.unit_gradients
        pairs = [tensor_cores.load_two_operands(row + number * plan.operand) for number in range(0, count, 2)]
        gradients = Registers((operand for pair in pairs for operand in pair), (plan.tiles, plan.unit_warps, -1))
        if not plan.layer.scaled:
            return Operands(gradients, None)
        first = unscales.at(self._owner.quad_lane, plan.unit_warps)
        offsets = range(0, plan.team_sequences, QUAD)  # of the sequences in this lane's columns
        loaded = [value for offset in offsets for value in simt.load(first + offset * plan.unit_warps, plan.unit_warps)]
        return Operands(gradients, Registers(loaded, (plan.tiles, plan.columns, plan.unit_warps)))

    def _buffers(self, step: Int) -> tuple[Pointer, Pointer]:
        """A step's operands, and their unscales."""
        plan = self._plan
        d_gates = self._shared.d_gates.at(step & 1, plan.d_gates_bytes)
        unscales = self._shared.d_gate_unscales.at(step & 1, plan.d_gate_unscales_bytes)
        return d_gates.view(plan.layer.operand_dtype), unscales.view(jnp.float32)

    def times_recurrent_kernel(self, operands: Operands) -> Registers[jax.Array]:
        """The gradient of `h[sequence, unit]`, in a team of one block."""
        return self._unscaled(self._share(operands, receiver=0))

    def _unscaled(self, d_h: Registers[jax.Array]) -> Registers[jax.Array]:
        unscales = self._fragments.row_unscales
        return d_h if unscales is None else d_h.map(operator.mul, unscales)

    def _share(self, operands: Operands, receiver: int) -> Registers[jax.Array]:
        """`[sequence, unit]` for one of this split's receivers. The scales of the weights' rows are still in it."""
        plan = self._plan
        stored = range(plan.unit_gradients)  # as `store` chose them
        gradient_of_gate = plan.layer.cell.of_products(stored) if plan.projects else stored
        return self._multiply(operands, gradient_of_gate, first_k=receiver * plan.unit_warps)

    def times_kernel(self, operands: Operands) -> Registers[jax.Array]:
        """A projection's `[sequence, feature]`. The scales of its weights' rows are still in it."""
        plan = self._plan
        gradient_of_gate = plan.layer.cell.of_inputs(range(plan.unit_gradients))
        return self._multiply(operands, gradient_of_gate, first_k=plan.depth)

    def _multiply(self, operands: Operands, gradient_of_gate: Sequence[int], first_k: int) -> Registers[jax.Array]:
        """Sums, over warps and gates, each stored gradient times the fragment `[first_k + warp, gate]`."""
        plan = self._plan
        # Where each warp's gradients have their own scale, their products cannot share an accumulator.
        parts = plan.unit_warps if plan.layer.scaled else plan.accumulators
        sums = [Accumulator(plan.layer.operand_dtype) for _ in range(plan.tiles)]
        for gate, gradient in enumerate(gradient_of_gate):
            for warp in range(plan.unit_warps):
                fragment = self._fragments.get(first_k + warp, gate)
                for tile in range(plan.tiles):
                    sums[tile].add(fragment, operands.gradients[tile, warp, gradient], part=warp % parts)

        def total(tile: int, column: int, unit: int) -> jax.Array:
            if operands.unscales is None:
                return sums[tile].total(unit, column)
            # In a row and not as a tree, so that each term is one multiply-add.
            terms = map(operator.mul, sums[tile].parts(unit, column), operands.unscales.part(tile, column).flat)
            return functools.reduce(operator.add, terms)

        return Registers.tabulate((plan.tiles, plan.columns, THREAD_UNITS), total).reshape(-1, THREAD_UNITS)

    def multiply_and_send(self, step: Int, operands: Operands) -> None:
        """Sends each of this split's receivers its share, as soon as that is ready."""
        plan = self._plan
        receivers = plan.team // plan.splits
        for receiver in range(receivers):
            share = self._share(operands, receiver)
            rank = self._owner.split * receivers + receiver
            inbox = self._exchange.address(step, rank)
            target = self._lane_slot(inbox).at(self._owner.thread.rank, plan.tiles * self._share_size)
            # A lane's results belong to the same lane of the receiver, so they go straight from its registers.
            for tile, values in enumerate(share.reshape(plan.tiles, -1)):
                self._exchange.send(step, target + tile * self._share_size, values.flat, rank)

    def receive(self, step: Int) -> Registers[jax.Array]:
        """Waits for every block's share of the thread's `[sequence, unit]`, and adds them up."""
        plan = self._plan
        first = self._lane_slot(self._exchange.receive(step)).at(self._owner.column, THREAD_UNITS)
        totals = []
        for tile in range(plan.tiles):
            slots = [first + (sender * plan.tiles + tile) * self._share_size for sender in range(plan.team)]
            by_sender = [simt.load(slot, plan.own_columns * THREAD_UNITS) for slot in slots]
            totals += [tree_sum(terms) for terms in zip(*by_sender, strict=True)]
        return self._unscaled(Registers(totals, (-1, THREAD_UNITS)))

    def _lane_slot(self, inbox: Pointer) -> Pointer:
        """The `[column, unit]` of sender 0 and tile 0 for this lane, and for the same lane of the other splits."""
        return inbox.at(self._owner.unit_warp * WARP + self._owner.thread.lane, self._plan.columns * THREAD_UNITS)

"""Backpropagation through the whole sequence, in one launch.

Threads own the same cells, and blocks the same columns of the weights, as in the forward pass. Each thread keeps the
gradient of its cells in float32 registers. In each step it turns that into the gradients of the three hidden gates,
which go to `gates` in its block's shared memory (two buffers that alternate, completed by a `sync_block`). The block
multiplies them by its weights, which gives its share of the gradient of *every* unit. Each share is sent to the
`inbox` of the block that owns the unit, where a mailbox says that all have come. They are added in a fixed order.
A cluster of one block has nothing to send.

Gradients have no bound, so in float32 each warp scales each sequence's gate gradients to fit float16, in every step.
"""

import functools
import operator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._gru import weights as fragments
from pallas_ops._gru.cells import Cells, Prefetcher, total
from pallas_ops._gru.mailboxes import Mailboxes
from pallas_ops._gru.plan import QUAD, SAVED_GATES, Plan
from pallas_ops._gru.reference import Slopes, slopes_of
from pallas_ops._gru.steps import THIS_STEP, reset_words, run_steps


class Gradients(NamedTuple):
    input_gates: Any
    hidden_n: Any  # of b_n. The other two hidden gates have the gradients of their input gates.
    initial_carry: Any
    bias: Any
    recurrent_bias: Any


def backward(
    plan: Plan,
    recurrent_kernel: jax.Array,
    *,
    previous: jax.Array,
    saved: jax.Array,
    d_carry: jax.Array,
    d_outputs: jax.Array,
    lengths: jax.Array | None,
    resets: jax.Array | None,
) -> Gradients:
    """From the forward kernel's residuals and the cotangents of its results. Padding gets zero gradients."""
    layer = plan.layer
    arranged, unscale = fragments.arrange(plan, recurrent_kernel)
    inputs = {
        "previous": previous,
        "saved": saved,
        "d_carry": d_carry,
        "d_outputs": d_outputs,
        "lengths": lengths,
        "resets": reset_words(layer, resets, lengths, descending=not layer.reverse),
        "weights": arranged,
        "unscale": unscale,
    }
    gates, n_gate = (jax.ShapeDtypeStruct(layer.sequence_shape(n * layer.hidden), layer.dtype) for n in (3, 1))
    bias = jax.ShapeDtypeStruct((layer.groups, plan.batch_tiles * plan.splits, 3 * layer.hidden), jnp.float32)
    grads = simt.launch(
        lambda thread, inputs, outputs, memory: _Backward(plan, thread, inputs, memory).run(outputs),
        name="gru_backward",
        blocks=layer.groups * plan.batch_tiles,
        threads=plan.threads,
        cluster=plan.cluster,
        shared_bytes=plan.needs.shared_bytes,
        inputs=inputs,
        outputs=Gradients(gates, n_gate, jax.ShapeDtypeStruct(d_carry.shape, d_carry.dtype), bias, bias),
    )
    return grads._replace(bias=grads.bias.sum(1), recurrent_bias=grads.recurrent_bias.sum(1))


class _Backward:
    def __init__(self, plan: Plan, thread: simt.Thread, inputs: Any, memory: Pointer) -> None:
        self.plan, self.thread, self.inputs = plan, thread, inputs
        self.shared = shared = memory.carve(plan.shared)
        self.cells = cells = Cells(plan, thread, inputs["lengths"], descending=not plan.layer.reverse)
        self.weights = fragments.Fragments(plan, thread, cells.group, inputs["weights"], shared["weights"])
        streams = [cells.stream(inputs[name], 1) for name in ("d_outputs", "previous")]
        streams.append(cells.stream(inputs["saved"], SAVED_GATES, interleaved=True))
        self.prefetcher = Prefetcher(cells, shared["ring"], streams)
        self.unscale = simt.load(inputs["unscale"] + cells.group)[0] if plan.layer.scaled else 1.0
        if plan.cluster > 1:
            self.mailboxes = Mailboxes(thread, shared["mailboxes"], plan.inbox_bytes)

    def run(self, outputs: Gradients) -> None:
        plan, cells = self.plan, self.cells
        input_stream, hidden_stream = cells.stream(outputs.input_gates, 3), cells.stream(outputs.hidden_n, 1)

        def start(_resets: Any) -> Any:
            d_outputs, slopes = self._read(0)
            d_state = jax.tree.map(operator.add, cells.load(self.inputs["d_carry"], plan.layer.hidden), d_outputs)
            return d_state, slopes, [[jnp.float32(0)] * 2] * 4

        def step(number: Scalar, resets: Any, carried: Any) -> Any:
            d_state, slopes, sums = carried
            grads = jax.tree.map(lambda d, own: Slopes(*(d * slope for slope in own)), d_state, slopes)
            self._publish(number, [[cell[gate] for gate in (0, 1, 3) for cell in pair] for pair in grads])
            simt.sync_block()
            input_stream.write(number, [[cell[gate] for gate in range(3) for cell in pair] for pair in grads])
            hidden_stream.write(number, [[cell.b_n for cell in pair] for pair in grads])
            sums = [[sum((pair[i][gate] for pair in grads), sums[gate][i]) for i in range(2)] for gate in range(4)]
            products = self._multiply(number)
            d_outputs, next_slopes = self._read(number + 1)
            if plan.cluster > 1:
                products = self._receive(number)

            def earlier(s: int, i: int) -> Scalar:
                d = products[s][i] * self.unscale + (grads[s][i].h + d_outputs[s][i])
                return jnp.where(resets[s] & THIS_STEP == 0, d, d_outputs[s][i]) if resets else d

            return [[earlier(s, i) for i in range(2)] for s in range(len(grads))], next_slopes, sums

        d_state, _, sums = run_steps(cells, self.inputs["resets"], start, step)
        cells.store(outputs.initial_carry, d_state)
        self._write_bias_gradients(outputs, sums)
        simt.wait_copies(0)
        if plan.cluster > 1:
            simt.sync_cluster()  # No block leaves while its sends are in flight.

    def _read(self, step: Scalar) -> tuple[Any, Any]:
        """The output cotangents and slopes of `step`. Padding reads as zeros, which pass a gradient on."""
        d_outputs, previous, saved = self.prefetcher.read(step)

        pairs = zip(previous, saved, strict=True)
        return d_outputs, [[slopes_of(h[i], *gates[i::2]) for i in range(2)] for h, gates in pairs]

    def _buffers(self, step: Scalar) -> tuple[Pointer, Pointer]:
        plan = self.plan
        gates = self.shared["gates"].at(step & 1, plan.gates_bytes).view(plan.layer.operand_dtype)
        return gates, self.shared["scales"].at(step & 1, plan.scales_bytes).view(jnp.float32)

    def _publish(self, step: Scalar, d_hidden: Any) -> None:
        """Writes the hidden gates' gradients, given by sequence, then gate and unit, as tensor-core operands."""
        plan, cells = self.plan, self.cells
        gates, scales = self._buffers(step)
        first = gates.at(cells.unit_warp, 3 * plan.operand)
        if plan.layer.scaled:
            largest = [functools.reduce(jnp.maximum, map(jnp.abs, values)) for values in d_hidden]
            largest = simt.across_lanes(largest, (4, 8, 16), jnp.maximum)  # the lanes with the same sequences
            factors = [fragments.scale_for(value) for value in largest]
            d_hidden = [[value * factor for value in values] for values, factor in zip(d_hidden, factors, strict=True)]
            own, leads = scales.at(cells.place, plan.unit_warps) + cells.unit_warp, cells.has_column & (cells.row == 0)
            for factor, offset in zip(factors, plan.sequence_offsets, strict=True):
                simt.store(own + offset * plan.unit_warps, [fragments.inverse(factor)], leads)
        for values, (tile, column) in zip(d_hidden, plan.own_columns, strict=True):
            target = first + cells.operand_offset(column) + tile * plan.unit_warps * 3 * plan.operand
            for gate in range(3):
                simt.store(target + gate * plan.operand, values[2 * gate : 2 * gate + 2], cells.has_column)

    def _multiply(self, step: Scalar) -> Any:
        """Multiplies the block's gate gradients by its weights. Sends the results, or in a lone block returns them."""
        plan, cells = self.plan, self.cells
        gates, scales = self._buffers(step)
        depth, rows = 3 * plan.unit_warps, gates + cells.matrix_offset()
        words = [
            [word for k in range(0, depth, 2) for word in simt.load_matrices(rows + (tile * depth + k) * plan.operand)]
            for tile in range(plan.tiles)
        ]
        if plan.layer.scaled:
            places = range(0, plan.tiles * plan.tile_sequences, QUAD)
            own = scales.at(cells.quad, plan.unit_warps)
            unscales = [simt.load(own + place * plan.unit_warps, plan.unit_warps) for place in places]
        # Each warp's gradients have their own scale, so their products cannot share an accumulator.
        chains = plan.unit_warps if plan.layer.scaled else plan.chains
        receivers = plan.cluster // plan.splits

        for receiver in range(receivers):
            acc = [[[0.0] * 4 for _ in range(chains)] for _ in range(plan.tiles)]
            for k in (3 * warp + gate for gate in range(3) for warp in range(plan.unit_warps)):
                fragment, chain = self.weights[receiver * depth + k], k // 3 % chains
                for tile in range(plan.tiles):
                    acc[tile][chain] = simt.mma(acc[tile][chain], fragment, words[tile][2 * k : 2 * k + 2], gates.dtype)
            products = []
            for s in range(plan.tiles * plan.columns):
                tile, column = divmod(s, plan.columns)
                terms = [[chain[2 * i + column] for chain in acc[tile]] for i in range(2)]
                if plan.layer.scaled:
                    products.append([functools.reduce(operator.add, map(operator.mul, t, unscales[s])) for t in terms])
                else:
                    products.append(list(map(total, terms)))
            if plan.cluster > 1:
                self._send(step, cells.split * receivers + receiver, products)
        return products

    def _inbox(self, step: Scalar) -> Pointer:
        """Where sender 0 leaves tile 0 for this lane and the lane of the other split."""
        inbox = self.shared["inbox"].at(step & 1, self.plan.inbox_bytes).view(self.plan.layer.dtype)
        return inbox.at(self.cells.unit_warp * WARP + self.thread.lane, 2 * self.plan.columns)

    def _send(self, step: Scalar, block: Scalar, products: Any) -> None:
        plan = self.plan
        per_tile = plan.unit_warps * plan.operand
        target = self._inbox(step).at(self.thread.rank, plan.tiles * per_tile)
        for tile in range(plan.tiles):
            values = jax.tree.leaves(products[tile * plan.columns :][: plan.columns])
            simt.send(block, target + tile * per_tile, simt.pack(values, target.dtype), self.mailboxes.of(step))

    def _receive(self, step: Scalar) -> Any:
        """Waits for every block's share of the thread's cells, and adds them up."""
        plan = self.plan
        first, per_tile = self._inbox(step).at(self.cells.column, 2), plan.unit_warps * plan.operand
        count = 2 * len(plan.own_columns) // plan.tiles
        totals: list[Scalar] = []
        self.mailboxes.wait(step)
        for tile in range(plan.tiles):
            shares = [
                simt.load(first + (sender * plan.tiles + tile) * per_tile, count) for sender in range(plan.cluster)
            ]
            totals += map(total, zip(*shares, strict=True))
        return [totals[i : i + 2] for i in range(0, len(totals), 2)]

    def _write_bias_gradients(self, outputs: Gradients, sums: Any) -> None:
        """Writes one row for each warp's sequences, from sums ordered by gate (r, z, a_n, b_n) and unit."""
        plan, cells, hidden = self.plan, self.cells, self.plan.layer.hidden
        sums = simt.across_lanes(sums, (1, 2))  # the lanes with the same units
        row, writes = self.thread.block * plan.splits + cells.split, cells.has_units & (cells.quad == 0)
        for array, gates in ((outputs.bias, (0, 1, 2)), (outputs.recurrent_bias, (0, 1, 3))):
            for place, gate in enumerate(gates):
                simt.store(array.at(row, 3 * hidden) + cells.unit + place * hidden, sums[gate], writes)

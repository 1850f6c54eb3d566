"""The GRU's recurrence over a whole sequence, in one launch.

Each thread keeps its cells of the state in float32 registers (`cells.py`) and its fragments of the weights on chip
(`weights.py`). The product is transposed: 16 units by up to 8 sequences. So each warp needs the whole state of its
sequences, which every block holds in 16 bits in shared memory, in two buffers that alternate.

In each step a thread updates its cells and writes them to the free buffer of every block of the cluster. A
`sync_block` (one block) or a mailbox (several) says that the buffer is complete. While the state is on its way, the
thread writes its outputs and reads the next step's inputs. With `splits == 2`, two warps each multiply half of the
state and swap halves of their sums through `swap`: a `sync_block` completes it, and the next mailbox frees it.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._gru import weights as fragments
from pallas_ops._gru.cells import Cells, Prefetcher, total
from pallas_ops._gru.mailboxes import Mailboxes
from pallas_ops._gru.plan import SAVED_GATES, Plan
from pallas_ops._gru.reference import Sequences, Weights, carry_dtype
from pallas_ops._gru.steps import NEXT_STEP, THIS_STEP, reset_words, run_steps

_LOG2_E = math.log2(math.e)


def forward(
    plan: Plan, data: Sequences, weights: Weights, *, save: bool
) -> tuple[jax.Array, jax.Array, Sequence[jax.Array]]:
    """From input gates without their bias, returns the final state, the outputs and, if `save`, two residuals.

    Those are the state that each step started from, and its gates. The gates of padding are left unwritten.
    """
    layer = plan.layer
    arranged, unscale = fragments.arrange(plan, weights.recurrent_kernel)
    state_scale = None
    if layer.scaled and data.initial_carry is not None:  # The state never outgrows the larger of its start and 1.
        size = jnp.abs(data.initial_carry.astype(jnp.float32))
        state_scale = fragments.scale_for(jnp.where(jnp.isfinite(size), size, 0).max(-1, initial=1))
    inputs = {
        "gates": data.x,
        "initial_carry": data.initial_carry,
        "lengths": data.lengths,
        "resets": reset_words(layer, data.resets, data.lengths, descending=layer.reverse),
        "weights": arranged,
        "unscale": unscale,
        "state_scale": state_scale,
        "bias": weights.bias,
        "recurrent_bias": weights.recurrent_bias,
    }
    sequence_arrays = [layer.sequence_shape(n * layer.hidden) for n in ((1, 1, SAVED_GATES) if save else (1,))]
    outputs = [
        jax.ShapeDtypeStruct((layer.groups, layer.batch, layer.hidden), carry_dtype(data)),
        *(jax.ShapeDtypeStruct(shape, layer.dtype) for shape in sequence_arrays),
    ]
    carry, ys, *saved = simt.launch(
        lambda thread, inputs, outputs, memory: _Forward(plan, thread, inputs, memory).run(*outputs),
        name="gru_forward",
        blocks=layer.groups * plan.batch_tiles,
        threads=plan.threads,
        cluster=plan.cluster,
        shared_bytes=plan.needs.shared_bytes,
        inputs=inputs,
        outputs=outputs,
    )
    return carry, ys, saved


class _Forward:
    def __init__(self, plan: Plan, thread: simt.Thread, inputs: Any, memory: Pointer) -> None:
        layer = plan.layer
        self.plan, self.thread, self.inputs = plan, thread, inputs
        self.shared = shared = memory.carve(plan.shared)
        self.cells = cells = Cells(plan, thread, inputs["lengths"], descending=layer.reverse)
        self.weights = fragments.Fragments(plan, thread, cells.group, inputs["weights"], shared["weights"])
        self.prefetcher = Prefetcher(cells, shared["ring"], [cells.stream(inputs["gates"], 3)])
        self.bias, self.recurrent_bias = self._load_bias("bias"), self._load_bias("recurrent_bias")

        self.state_scales: list[Scalar] = [1.0] * len(cells.exists)
        self.unscales: list[Scalar] = self.state_scales
        if layer.scaled:
            self.state_scales = [2.0**fragments.SCALED_EXPONENT] * len(cells.exists)
            if inputs["state_scale"] is not None:
                loaded = zip(cells.load(inputs["state_scale"], width=1), cells.exists, strict=True)
                self.state_scales = [jnp.where(exists, scale, 1.0) for (scale,), exists in loaded]
            (unscale,) = simt.load(inputs["unscale"] + cells.group)
            self.unscales = [unscale * fragments.inverse(jnp.float32(scale)) for scale in self.state_scales]
        if plan.cluster > 1:
            self.mailboxes = Mailboxes(thread, shared["mailboxes"], plan.state_bytes)

    def _load_bias(self, name: str) -> list[list[Scalar]]:
        """By gate, then by unit."""
        if self.inputs[name] is None:
            return [[0.0, 0.0]] * 3
        hidden = self.plan.layer.hidden
        first = self.inputs[name].at(self.cells.group, 3 * hidden) + self.cells.unit
        return [simt.load(first + gate * hidden, 2, self.cells.has_units) for gate in range(3)]

    def run(self, carry: Pointer, outputs: Pointer, *residuals: Pointer) -> None:
        plan, cells = self.plan, self.cells
        ragged = self.inputs["lengths"] is not None
        output_stream = cells.stream(outputs, 1)
        if residuals:
            previous_stream = cells.stream(residuals[0], 1)
            saved_stream = cells.stream(residuals[1], SAVED_GATES, interleaved=True)

        def start(resets: Any) -> Any:
            state = [[jnp.float32(0)] * 2] * len(cells.exists)
            if self.inputs["initial_carry"] is not None:
                state = cells.load(self.inputs["initial_carry"], plan.layer.hidden)
            if resets:
                state = [_or_zeros(bits & THIS_STEP == 0, pair) for bits, pair in zip(resets, state, strict=True)]
            return state, *self._exchange(0, state, lambda: None)

        def step(number: Scalar, resets: Any, carried: Any) -> Any:
            held, sums, gates = carried
            valid = cells.valid(number) if ragged else [True] * len(held)
            state, written, previous, saved = [], [], [], []
            for s, pair in enumerate(held):
                first, second = (self._cell(s, i, pair[i], gates[s][i::2], sums[s][i]) for i in range(2))
                new = [first[0], second[0]]
                saved.append([value for gate in zip(first[1:], second[1:], strict=True) for value in gate])
                written.append(_or_zeros(valid[s], new))
                previous.append(_or_zeros(valid[s], pair))
                goes_on = resets[s] & NEXT_STEP == 0 if resets else True
                otherwise = _or_zeros(goes_on, pair) if ragged else [0.0, 0.0]
                state.append(_select(valid[s] & goes_on, new, otherwise))

            def write() -> None:
                output_stream.write(number, written)
                if residuals:
                    previous_stream.write(number, previous)
                    saved_stream.write(number, saved, valid if ragged else None)

            return state, *self._exchange(number + 1, state, write)

        state, _, _ = run_steps(cells, self.inputs["resets"], start, step)
        cells.store(carry, state)
        simt.wait_copies(0)
        if plan.cluster > 1:
            simt.sync_cluster()  # No block leaves while its sends are in flight.

    def _cell(self, s: int, i: int, h: Scalar, a: Sequence[Scalar], sums: Sequence[Scalar]) -> list[Scalar]:
        """The next state of unit `i` of sequence `s`, then its saved gates. Terms that wait for `sums` come last."""
        bias, recurrent = ([gate[i] for gate in biases] for biases in (self.bias, self.recurrent_bias))
        unscale = self.unscales[s]
        r = 0.5 * simt.tanh(sums[0] * (0.5 * unscale) + (0.5 * a[0] + 0.5 * (bias[0] + recurrent[0]))) + 0.5
        # 1 - z keeps its relative precision this way, which is what a long memory depends on.
        power = sums[1] * (_LOG2_E * unscale) + (_LOG2_E * a[1] + _LOG2_E * (bias[1] + recurrent[1]))
        update = simt.reciprocal(1 + simt.exp2(power))
        b_n = sums[2] * unscale + recurrent[2]
        n = simt.tanh(r * b_n + (a[2] + bias[2]))
        return [update * n + (h - update * h), r, update, n, b_n]

    def _exchange(self, step: Scalar, state: Any, write: Any) -> tuple[Any, Any]:
        """Shares the state, and returns its product with the weights and the gates of `step`. Calls `write` too."""
        plan = self.plan
        buffer = self.shared["state"].at(step & 1, plan.state_bytes).view(plan.layer.operand_dtype)
        pl.when(self.cells.has_column)(lambda: self._publish(step, buffer, state))
        if plan.cluster == 1:  # There is no wait to fill, so the other work goes between the products.
            simt.sync_block()
            sums = self._multiply(buffer)
            (gates,) = self.prefetcher.read(step)
            write()
            return sums, gates
        write()
        (gates,) = self.prefetcher.read(step)
        self.mailboxes.wait(step)
        return self._multiply(buffer), gates

    def _publish(self, step: Scalar, buffer: Pointer, state: Any) -> None:
        """Writes the thread's cells to `buffer`, which is `[tile, 16 units, operand]`, in every block."""
        plan, cells = self.plan, self.cells
        operand = buffer.at(self.thread.rank * plan.unit_warps + cells.unit_warp, plan.operand)
        for pair, scale, (tile, column) in zip(state, self.state_scales, plan.own_columns, strict=True):
            words = simt.pack([h * scale for h in pair], buffer.dtype)
            target = operand + cells.operand_offset(column) + tile * plan.padded_hidden * plan.tile_sequences
            if plan.cluster == 1:
                simt.store_words(target, words)
                continue
            for block in range(plan.cluster):
                simt.send(block, target, words, self.mailboxes.of(step))

    def _multiply(self, buffer: Pointer) -> Any:
        """The state times the weights, by sequence, unit and gate."""
        plan = self.plan
        depth, per_tile = plan.fragments // 3, plan.padded_hidden * plan.tile_sequences
        rows = buffer.at(self.cells.split, depth * plan.operand) + self.cells.matrix_offset()
        acc = [[[[0.0] * 4 for _ in range(plan.chains)] for _ in range(3)] for _ in range(plan.tiles)]
        for k in range(depth):
            if k % 2 == 0:
                words = [simt.load_matrices(rows + (tile * per_tile + k * plan.operand)) for tile in range(plan.tiles)]
            for gate in range(3):
                fragment, chain = self.weights[3 * k + gate], k % plan.chains
                for tile in range(plan.tiles):
                    operand = words[tile][2 * (k % 2) :][:2]
                    acc[tile][gate][chain] = simt.mma(acc[tile][gate][chain], fragment, operand, buffer.dtype)
        sums = [
            [[total([chain[2 * i + column] for chain in chains]) for chains in acc[tile]] for i in range(2)]
            for tile in range(plan.tiles)
            for column in range(plan.columns)
        ]
        return sums if plan.splits == 1 else self._add_other_split(sums)

    def _add_other_split(self, sums: Any) -> Any:
        """Gives away the sums of the sequences that the other warp owns, and adds that warp's to the rest."""
        plan, index, second = self.plan, self.thread.index, self.cells.split == 1
        if plan.columns == 1:
            kept, given, gives, source = sums, sums, second, index & (plan.threads // 2 - 1)
        else:
            kept = jax.tree.map(lambda a, b: jnp.where(second, b, a), sums[::2], sums[1::2])
            given = jax.tree.map(lambda a, b: jnp.where(second, a, b), sums[::2], sums[1::2])
            gives, source = True, index
        swap, values = self.shared["swap"].view(jnp.float32), jax.tree.leaves(given)
        places = range(0, len(values), 2)
        for place in places:
            simt.store(swap.at(index ^ plan.threads // 2, 2) + place * plan.threads, values[place : place + 2], gives)
        simt.sync_block()
        received = iter([v for place in places for v in simt.load(swap.at(source, 2) + place * plan.threads, 2)])
        return jax.tree.map(lambda value: value + next(received), kept)


def _select(flag: Scalar, pair: list[Scalar], otherwise: list[Scalar]) -> list[Scalar]:
    return pair if flag is True else [jnp.where(flag, *both) for both in zip(pair, otherwise, strict=True)]


def _or_zeros(flag: Scalar, pair: list[Scalar]) -> list[Scalar]:
    return _select(flag, pair, [0.0, 0.0])

"""Backpropagation through whole sequences, in one launch.

Threads own the same units as in the forward pass, and walk time the other way. Each keeps the gradient of its state in
float32 registers. In each step the saved slopes turn that into the gradients of the gates, which it writes out. The
team multiplies those by the recurrent weights, for the gradient of the `h` before.
"""

import operator
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Int, Pointer, Registers
from pallas_ops._rnn.arrays import Sequences, Weights
from pallas_ops._rnn.cell import THREAD_UNITS, Addend, Values
from pallas_ops._rnn.kernels.backward_product import BackwardProduct
from pallas_ops._rnn.kernels.fragments import Arranged, Fragments, arrange
from pallas_ops._rnn.kernels.launch import Context, launch
from pallas_ops._rnn.kernels.ownership import Owner, by_unit, by_value
from pallas_ops._rnn.kernels.projection import InputGradientWriter
from pallas_ops._rnn.kernels.steps import Resets, reset_words, run_steps
from pallas_ops._rnn.kernels.streams import Prefetcher, Stream
from pallas_ops._rnn.masking import select
from pallas_ops._rnn.tiling import Plan

_SAME_UNITS = 1, 2  # the bits in which the numbers of lanes with the same units differ


class Gradients[Leaf](NamedTuple):
    inputs: Leaf  # of the input gates. A gate's product has the same gradient, unless the cell keeps them apart.
    products: Leaf | None  # of the last `Layer.product_gradients` of those products
    x: Leaf | None  # if the plan projects
    initial_carry: list[Leaf]
    bias: Leaf  # The two biases have partial gradients, `[groups, partials, gates * H]`.
    recurrent_bias: Leaf | None  # None where it equals that of `bias`.


class _Inputs[Leaf](NamedTuple):
    slopes: Sequence[Leaf]
    d_carry: Sequence[Leaf]
    d_outputs: Leaf
    lengths: Leaf | None
    reset_words: Leaf | None
    reverse: Leaf | None
    weights: Arranged[Leaf]


class _Carry(NamedTuple):
    """What a thread has ready when a step starts."""

    d_state: Registers[Values]  # [sequence, unit], of the state that the step gave, its output included
    slopes: Registers[Values]  # [sequence, unit]
    d_biases: Registers[jax.Array]  # [sum, unit], over its sequences and the steps so far


def backward(
    plan: Plan,
    data: Sequences[jax.Array],
    weights: Weights[jax.Array],
    slopes: Sequence[jax.Array],
    d_carry: Sequence[jax.Array],
    d_outputs: jax.Array,
) -> Gradients[jax.Array]:
    """From the forward kernel's slopes and the cotangents of its results. Padding gets zero gradients."""
    layer = plan.layer
    words = reset_words(plan, data, weights.reverse)
    inputs = _Inputs(slopes, d_carry, d_outputs, data.lengths, words, weights.reverse, arrange(plan, weights))

    def sequences(width: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(layer.sequence_shape(width), layer.dtype)

    # Each split of each team writes its own row.
    bias_rows = jax.ShapeDtypeStruct(
        (layer.groups, plan.teams_per_group * plan.splits, layer.gate_columns), jnp.float32
    )
    types = Gradients(
        inputs=sequences(layer.gate_columns),
        products=sequences(layer.product_gradients * layer.hidden) if layer.product_gradients else None,
        x=sequences(layer.features) if plan.projects else None,
        initial_carry=[jax.ShapeDtypeStruct(d.shape, d.dtype) for d in d_carry],
        bias=bias_rows,
        recurrent_bias=bias_rows if layer.cell.apart else None,
    )
    return launch(plan, _kernel, inputs, types)


def _kernel(context: Context, inputs: _Inputs[Pointer], gradients: Gradients[Pointer]) -> None:
    plan = context.plan
    cell = plan.layer.cell

    owner = Owner(plan, context.thread, inputs.lengths, inputs.reverse)
    fragments = Fragments(owner, inputs.weights, context.shared.fragments)
    streams = [Stream.of_gates(owner, inputs.d_outputs, 1)]
    for array, per_unit in zip(inputs.slopes, cell.saved, strict=True):
        streams.append(Stream.of_residual(owner, array, per_unit))
    prefetcher = Prefetcher(owner, context.shared.ring, streams, owner.lengths)
    product = BackwardProduct(context, owner, fragments)
    gate_writer = _GateWriter(owner, gradients)
    write_d_x = None
    if gradients.x is not None:
        write_d_x = InputGradientWriter(owner, gradients.x, inputs.weights.largest_by_feature).write

    def read(number: Int) -> tuple[Registers[jax.Array], Registers[Values]]:
        """A step's output gradients and slopes, by `[sequence, unit]`. Padding reads as zeros: see `Cell.pull_back`."""
        d_outputs, *slopes = prefetcher.read(number)
        return d_outputs.reshape(-1, THREAD_UNITS), by_unit(Registers.concatenate(slopes, axis=1))

    def start(_resets: Resets) -> _Carry:
        d_outputs, slopes = read(0)
        d_final = owner.load_states(inputs.d_carry)
        d_state = d_outputs.map(cell.output_transposed).map(_add, d_final)
        return _Carry(d_state, slopes, d_biases=Registers.full((cell.sum_count, THREAD_UNITS), jnp.float32(0)))

    def step(number: Int, resets: Resets, carry: _Carry) -> _Carry:
        pulled_back = carry.slopes.map(cell.pull_back, carry.d_state)
        d_sums = pulled_back.map(lambda unit: unit.sums)

        def put_away() -> Registers[jax.Array]:
            gate_writer.write(number, d_sums)
            d_biases = carry.d_biases
            for of_sequence in by_value(d_sums):
                d_biases = d_biases.map(operator.add, of_sequence)
            return d_biases

        d_h, d_biases, upcoming = product.propagate(number, d_sums, put_away, read, write_d_x)
        d_outputs, slopes = upcoming

        def d_earlier_state(sequence: int, unit: int) -> Values:
            """The state before this step was also the output of the step before. A reset leaves it only that use."""
            through_weights = cell.h_transposed(d_h[sequence, unit])
            as_output = cell.output_transposed(d_outputs[sequence, unit])
            # What comes through the weights arrives last, so it is added last.
            total = _add(through_weights, _add(as_output, pulled_back[sequence, unit].state))
            return select(resets.spares_this_step(sequence), total, as_output)

        return _Carry(Registers.tabulate(carry.d_state.shape, d_earlier_state), slopes, d_biases)

    last = run_steps(owner, inputs.reset_words, start, step)
    owner.store_states(gradients.initial_carry, last.d_state)
    d_biases = list(last.d_biases)
    write_rows(owner, gradients.bias, cell.of_inputs(d_biases))
    if gradients.recurrent_bias is not None:
        write_rows(owner, gradients.recurrent_bias, cell.of_products(d_biases))


def _add(terms: Sequence[Addend], d_state: Values) -> Values:
    """Adds to the gradient of each state. An absent term costs no instruction."""
    return [d if isinstance(term, float) else term + d for term, d in zip(terms, d_state, strict=True)]


class _GateWriter:
    """Writes each step's `Gradients.inputs` and `Gradients.products`."""

    def __init__(self, owner: Owner, gradients: Gradients[Pointer]) -> None:
        layer = owner.plan.layer
        self._owner = owner
        self._inputs = Stream.of_gates(owner, gradients.inputs, layer.cell.gates)
        self._products = None
        if gradients.products is not None:
            self._products = Stream.of_gates(owner, gradients.products, layer.product_gradients)

    def write(self, step: Int, d_sums: Registers[Values]) -> None:
        layer = self._owner.plan.layer
        self._inputs.write(step, by_value(d_sums.map(layer.cell.of_inputs)), self._owner.exists)
        if self._products is not None:
            d_products = d_sums.map(lambda sums: layer.cell.of_products(sums)[-layer.product_gradients :])
            self._products.write(step, by_value(d_products), self._owner.exists)


def write_rows(owner: Owner, rows: Pointer, sums: Sequence[Registers[jax.Array]]) -> None:
    """Adds each `[unit]` of `sums` over a warp's sequences, and writes them to the row of its team and split."""
    plan = owner.plan
    hidden = plan.layer.hidden
    first = rows.at(owner.thread.block * plan.splits + owner.split, len(sums) * hidden) + owner.unit
    is_writer = owner.has_units & (owner.quad_lane == 0)  # The four lanes of a quad get the same totals.
    for number, pair in enumerate(simt.across_lanes(list(sums), _SAME_UNITS)):
        simt.store(first + number * hidden, pair.flat, is_writer)

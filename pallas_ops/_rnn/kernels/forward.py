"""The recurrence over whole sequences, in one launch.

Each thread keeps its part of the state in float32 registers, and its fragments of the weights on chip. In each step it
updates its units and sends their `h` to its team. While that is on its way, the thread writes its results and reads the
next step's inputs. Then it multiplies the team's `h` by its weights, for the next step.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Bool, Int, Pointer, Registers
from pallas_ops._rnn.arrays import Sequences, Weights, carry_dtypes
from pallas_ops._rnn.cell import THREAD_UNITS, StepResult, Terms, Values
from pallas_ops._rnn.kernels.forward_product import ForwardProduct, Misfit, Ready, Update, launch_forward
from pallas_ops._rnn.kernels.fragments import Arranged, Fragments, arrange
from pallas_ops._rnn.kernels.launch import Context
from pallas_ops._rnn.kernels.ownership import Owner, by_value
from pallas_ops._rnn.kernels.projection import Projection
from pallas_ops._rnn.kernels.steps import Resets, reset_words, run_steps
from pallas_ops._rnn.kernels.streams import Prefetcher, Stream
from pallas_ops._rnn.masking import select
from pallas_ops._rnn.tiling import Plan


class Results[Leaf](NamedTuple):
    carry: list[Leaf]  # each final state
    outputs: Leaf
    residuals: list[Leaf]  # if they are saved: the `h` that each step started from, and then `Cell.saved`


class _Inputs[Leaf](NamedTuple):
    x: Leaf
    initial_carry: tuple[Leaf, ...] | None
    lengths: Leaf | None
    reset_words: Leaf | None
    bias: Leaf | None
    recurrent_bias: Leaf | None
    reverse: Leaf | None
    weights: Arranged[Leaf]


type _Ready = Ready[Registers[Values], Registers[jax.Array]]  # the state `[sequence, unit]`, and the input gates


def forward(plan: Plan, data: Sequences[jax.Array], weights: Weights[jax.Array], *, saves: bool) -> Results[jax.Array]:
    """`data.x` holds the input gates without their bias, unless the plan projects. Padding's slopes stay unwritten."""
    layer = plan.layer
    inputs = _Inputs(
        x=data.x,
        initial_carry=data.initial_carry,
        lengths=data.lengths,
        reset_words=reset_words(plan, data, weights.reverse),
        bias=weights.bias,
        recurrent_bias=weights.recurrent_bias,
        reverse=weights.reverse,
        weights=arrange(plan, weights),
    )

    def sequences(per_unit: int) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(layer.sequence_shape(per_unit * layer.hidden), layer.dtype)

    state_shape = layer.groups, layer.batch, layer.hidden
    results = Results(
        carry=[jax.ShapeDtypeStruct(state_shape, dtype) for dtype in carry_dtypes(layer.cell, data)],
        outputs=sequences(1),
        residuals=[sequences(per_unit) for per_unit in layer.cell.residual_values] if saves else [],
    )
    return launch_forward(plan, _kernel, inputs, results)


def _kernel(context: Context, inputs: _Inputs[Pointer], results: Results[Pointer]) -> Misfit:
    plan = context.plan
    cell = plan.layer.cell
    units = len(plan.own_sequences), THREAD_UNITS  # the shape of `[sequence, unit]`
    has_padding = inputs.lengths is not None

    owner = Owner(plan, context.thread, inputs.lengths, inputs.reverse)
    fragments = Fragments(owner, inputs.weights, context.shared.fragments)
    read_input_gates = _input_gate_reader(context, owner, fragments, inputs)
    bias = _load_bias(owner, inputs.bias)  # Both stay in registers.
    recurrent_bias = _load_bias(owner, inputs.recurrent_bias)
    product = ForwardProduct(context, owner, fragments)
    writer = _Writer(owner, results, has_padding)

    def first_state(resets: Resets) -> Update[Registers[Values]]:
        state: Registers[Values] = Registers.full(units, [jnp.float32(0)] * cell.states)
        if inputs.initial_carry is not None:
            state = owner.load_states(inputs.initial_carry)
        state = Registers.stack([select(resets.spares_this_step(n), own) for n, own in enumerate(state)])
        return Update(state, state.map(cell.h), write=lambda: None)

    def update(number: Int, resets: Resets, ready: _Ready) -> Update[Registers[Values]]:
        def of_unit(sequence: int, unit: int) -> StepResult:
            terms = Terms(
                inputs=ready.inputs.part(sequence, slice(None), unit).flat,
                products=ready.products.part(sequence, unit).flat,
                bias=bias.part(unit).flat,
                recurrent_bias=recurrent_bias.part(unit).flat,
                unscales=product.unscales.part(unit).flat,
                # One instruction each, where JAX's own take several.
                exp2=simt.exp2,
                reciprocal=simt.reciprocal,
                tanh=simt.tanh,
            )
            return cell.step(ready.state[sequence, unit], terms)

        # Sequences of any length share a warp, so each runs every step, and the padding's results are dropped.
        valid = owner.valid(number, owner.lengths) if has_padding else [True] * len(ready.state)
        updated = Registers.tabulate(units, of_unit)
        state = _next_state(ready.state, updated, valid, resets, has_padding)
        return Update(state, state.map(cell.h), write=lambda: writer.write(number, ready.state, updated, valid))

    def start(resets: Resets) -> _Ready:
        return product.prepare(0, lambda: first_state(resets), read_input_gates, product.no_misfit)

    def step(number: Int, resets: Resets, ready: _Ready) -> _Ready:
        # The last step readies one more, which reads only zeros and is never run.
        return product.prepare(number + 1, lambda: update(number, resets, ready), read_input_gates, ready.misfit)

    last = run_steps(owner, inputs.reset_words, start, step)
    owner.store_states(results.carry, last.state)
    return last.misfit


def _input_gate_reader(
    context: Context, owner: Owner, fragments: Fragments, inputs: _Inputs[Pointer]
) -> Callable[[Int], Registers[jax.Array]]:
    """A function from each step in order to its input gates, `[sequence, gate, unit]`."""
    if context.plan.projects:
        return Projection(context, owner, fragments, inputs.x, inputs.weights.largest_by_feature).read
    stream = Stream.of_gates(owner, inputs.x, context.plan.layer.cell.gates)
    prefetcher = Prefetcher(owner, context.shared.ring, [stream], owner.lengths)
    return lambda step: prefetcher.read(step)[0]


def _load_bias(owner: Owner, bias: Pointer | None) -> Registers[jax.Array] | Registers[float]:
    """`[unit, gate]`."""
    gates = owner.plan.layer.cell.gates
    return Registers.full((THREAD_UNITS, gates), 0.0) if bias is None else owner.load_per_unit(bias, gates)


def _next_state(
    old: Registers[Values], updated: Registers[StepResult], valid: Sequence[Bool], resets: Resets, has_padding: bool
) -> Registers[Values]:
    """The new state, but the old one in the padding, and zeros if the next step resets.

    A reset acts a step early, because this state's `h` is about to be multiplied for the next step.
    """
    new = updated.map(lambda result: result.state)
    sequences = []
    for sequence in range(len(old)):
        continues = resets.spares_next_step(sequence)
        takes_new = valid[sequence] & continues
        old_or_zeros = select(continues, old.part(sequence)) if has_padding else None
        sequences.append(select(takes_new, new.part(sequence), old_or_zeros))
    return Registers.stack(sequences)


class _Writer:
    """Writes each step's outputs and, if they are saved, its residuals."""

    def __init__(self, owner: Owner, results: Results[Pointer], has_padding: bool) -> None:
        self._owner = owner
        self._cell = owner.plan.layer.cell
        self._has_padding = has_padding
        self._outputs = Stream.of_gates(owner, results.outputs, 1)
        self._residuals = []
        if results.residuals:
            arrays = zip(results.residuals, self._cell.residual_values, strict=True)
            self._residuals = [Stream.of_residual(owner, array, per_unit) for array, per_unit in arrays]

    def write(self, step: Int, old: Registers[Values], updated: Registers[StepResult], valid: Sequence[Bool]) -> None:
        cell = self._cell
        exists = self._owner.exists

        def zeros_in_padding(values: Registers[jax.Array]) -> Registers[jax.Array]:
            return Registers.stack([select(is_valid, own) for is_valid, own in zip(valid, values, strict=True)])

        outputs = updated.map(lambda result: cell.output(result.state))
        self._outputs.write(step, zeros_in_padding(outputs), exists)
        if not self._residuals:
            return
        previous_h, *slope_streams = self._residuals
        # The weights' gradient sums over every step, so the padding must hold zeros here too.
        previous_h.write(step, zeros_in_padding(old.map(cell.h)), exists)

        slopes = by_value(updated.map(lambda result: result.slopes()))
        where = valid if self._has_padding else exists  # The backward kernel does not read the padding's slopes.
        first = 0
        for stream, count in zip(slope_streams, cell.saved, strict=True):
            stream.write(step, slopes.part(slice(None), slice(first, first + count)), where)
            first += count

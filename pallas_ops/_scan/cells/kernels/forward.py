"""A cell over whole sequences, in one launch. It goes as `_rnn/kernels/forward.py` does, with a program for the cell.

The operand of a step is sent as soon as the step before has ended. So the streams that it depends on, such as resets,
are read one step earlier than the others.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Int, Pointer, Registers
from pallas_ops._core.trees import Arrays
from pallas_ops._rnn.cell import THREAD_UNITS
from pallas_ops._rnn.kernels.forward_product import ForwardProduct, Misfit, Ready, Update, launch_forward
from pallas_ops._rnn.kernels.fragments import Arranged, Fragments
from pallas_ops._rnn.kernels.launch import Context
from pallas_ops._rnn.kernels.ownership import Owner, by_unit, by_value
from pallas_ops._rnn.kernels.steps import Resets, run_steps
from pallas_ops._rnn.kernels.streams import Prefetcher, Stream
from pallas_ops._rnn.padding import pad
from pallas_ops._rnn.tiling import Plan
from pallas_ops._scan.cells.arrays import Sequences, Weights
from pallas_ops._scan.cells.kernels import threads
from pallas_ops._scan.cells.kernels.threads import Known, Units, named, stacked
from pallas_ops._scan.cells.step import Forward, Step


class _Inputs[Leaf](NamedTuple):
    init: list[Leaf]
    streams: list[Leaf]
    weights: Arranged[Leaf]
    parameters: Leaf | None


class _Results[Leaf](NamedTuple):
    states: list[Leaf]
    ys: list[Leaf | None]
    residuals: list[Leaf]


class _Read(NamedTuple):
    """What a thread reads for one step."""

    streams: Known  # all but the early ones
    upcoming: Known  # the early streams of the step after


type _Ready = Ready[Known, _Read]  # Its state has the early streams too.


def forward(
    plan: Plan[Step], data: Sequences[jax.Array], weights: Weights[jax.Array], is_read: Sequence[bool], *, saves: bool
) -> Arrays:
    """The op's outputs and residuals. The `ys` that nothing reads are zeros, which XLA drops."""
    layer = plan.layer
    step = layer.cell
    hidden = weights.matrix.shape[1]
    init = list(map(pad, data.init))
    inputs = _Inputs(init, threads.stored_streams(plan, data.streams), *threads.stored_weights(plan, weights))
    ys = [jax.ShapeDtypeStruct(layer.sequence_shape(layer.hidden), t.dtype) for t in step.output_types.ys]
    residuals = [
        jax.ShapeDtypeStruct(layer.sequence_shape(n * layer.hidden), dtype) for dtype, n in step.residual_types
    ]
    types = _Results(
        states=[jax.ShapeDtypeStruct(state.shape, state.dtype) for state in init],
        ys=[t if flag else None for t, flag in zip(ys, is_read, strict=True)],
        residuals=residuals if saves else [],
    )
    results = launch_forward(plan, functools.partial(_kernel, step.forward(saves=saves), hidden), inputs, types)
    outputs = [jnp.zeros(t.shape, t.dtype) if y is None else y for y, t in zip(results.ys, ys, strict=True)]
    sequences = [*(y[..., :hidden] for y in outputs), *results.residuals]
    return [*(state[..., :hidden] for state in results.states), *(layer.as_stored(x) for x in sequences)]


def _kernel(
    cell: Forward, hidden: int, context: Context, inputs: _Inputs[Pointer], results: _Results[Pointer]
) -> Misfit:
    plan = context.plan
    owner = Owner(plan, context.thread, lengths=None, reverse=None)
    fragments = Fragments(owner, inputs.weights, context.shared.fragments)
    reader = _Reader(context, owner, cell, inputs.streams)
    own_units = Units(owner, cell.program, hidden)
    own_units.load_parameters(inputs.parameters, cell.inputs.parameters)
    product = ForwardProduct(context, owner, fragments)
    ys = zip(results.ys, cell.outputs.ys, strict=True)
    written = [(Stream.of_gates(owner, array, 1), [number]) for array, number in ys if array is not None]
    for array, numbers in zip(results.residuals, cell.residuals, strict=True):
        written.append((Stream.of_residual(owner, array, len(numbers)), numbers))

    def with_operand(known: Known, write: Callable[[], None]) -> Update[Known]:
        """From the next step's states and early streams."""
        operand = own_units.evaluate(known, [cell.outputs.operand])[cell.outputs.operand]
        return Update(known, own_units.real(operand), write)

    def first_state() -> Update[Known]:
        states = named(cell.inputs.states, by_value(owner.load_states(inputs.init)))
        return with_operand(states | reader.read_first(), write=lambda: None)

    def update(number: Int, ready: _Ready) -> Update[Known]:
        products = ready.products.map(operator.mul, product.unscales) if plan.layer.scaled else ready.products
        known = ready.state | ready.inputs.streams | named(cell.inputs.products, products.transpose(0, 2, 1))
        values = own_units.evaluate(known, [*cell.outputs.states, *(n for _, own in written for n in own)])

        if hidden < plan.layer.hidden:  # The residuals keep the unit of padding, where `jax.debug_nans` would find NaN.
            values |= {n: own_units.real(values[n]) for own in cell.residuals for n in own}

        def write() -> None:
            for stream, numbers in written:
                stream.write(number, stacked(values, numbers), owner.exists)

        states = named(cell.inputs.states, stacked(values, cell.outputs.states))
        return with_operand(states | ready.inputs.upcoming, write)

    def start(_resets: Resets) -> _Ready:
        return product.prepare(0, first_state, reader.read, product.no_misfit)

    def step(number: Int, _resets: Resets, ready: _Ready) -> _Ready:
        # The last step readies one more, which reads only zeros and is never run.
        return product.prepare(number + 1, lambda: update(number, ready), reader.read, ready.misfit)

    last = run_steps(owner, None, start, step)
    owner.store_states(results.states, by_unit(stacked(last.state, cell.inputs.states)))
    return last.misfit


class _Reader:
    """Reads the streams. Those that the operand depends on are *early*."""

    def __init__(self, context: Context, owner: Owner, cell: Forward, arrays: Sequence[Pointer]) -> None:
        self._owner = owner
        self._numbers = cell.inputs.streams
        of_operand = set(cell.program.needed_for([cell.outputs.operand]))
        self._streams: list[Stream] = []
        for array, numbers, is_shared in zip(arrays, self._numbers, owner.plan.layer.cell.is_shared, strict=True):
            stream = threads.stream_of(owner, array, numbers, is_shared)
            self._streams.append(stream if of_operand.isdisjoint(numbers) else dataclasses.replace(stream, lead=1))
        self._prefetcher = Prefetcher(owner, context.shared.ring, self._streams, owner.lengths)

    def read_first(self) -> Known:
        """The early streams of step 0."""
        known: Known = {}
        for stream, numbers in zip(self._streams, self._numbers, strict=True):
            if stream.lead:
                sequences = zip(stream.pointers(0), self._owner.exists, strict=True)
                values = [
                    x for own, exists in sequences for at in own.flat for x in simt.load(at, stream.vector, exists)
                ]
                known |= named(numbers, Registers(values, (-1, len(numbers), min(stream.vector, THREAD_UNITS))))
        return known

    def read(self, step: Int) -> _Read:
        read = _Read(streams={}, upcoming={})
        for stream, numbers, values in zip(self._streams, self._numbers, self._prefetcher.read(step), strict=True):
            known = read.upcoming if stream.lead else read.streams
            known.update(named(numbers, values))
        return read

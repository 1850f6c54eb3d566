"""A cell's backpropagation, in one launch. It goes as `_rnn/kernels/backward.py` does, with a program for the cell.

That program runs in three parts. What no cotangent feeds is computed from the residuals during the step before, while
the team's shares are on their way. The second part gives the products' gradients, which the team multiplies. The third
takes the operand's gradient from that, and gives those of the states.
"""

import functools
import operator
from collections.abc import Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core import binding
from pallas_ops._core.precision import Precision
from pallas_ops._core.simt import Int, Pointer, Registers
from pallas_ops._core.steps.program import Program
from pallas_ops._core.trees import Arrays
from pallas_ops._rnn.cell import THREAD_UNITS
from pallas_ops._rnn.kernels.backward import write_rows
from pallas_ops._rnn.kernels.backward_product import BackwardProduct
from pallas_ops._rnn.kernels.fragments import Arranged, Fragments
from pallas_ops._rnn.kernels.launch import Context, launch
from pallas_ops._rnn.kernels.outer_products import summed_outer_products
from pallas_ops._rnn.kernels.ownership import Owner, by_unit, by_value
from pallas_ops._rnn.kernels.steps import Resets, run_steps
from pallas_ops._rnn.kernels.streams import Prefetcher, Stream
from pallas_ops._rnn.layer import WIDE_LAYER
from pallas_ops._rnn.masking import select
from pallas_ops._rnn.padding import pad, unpad
from pallas_ops._rnn.tiling import Plan
from pallas_ops._scan.cells.arrays import Sequences, Weights
from pallas_ops._scan.cells.kernels import threads
from pallas_ops._scan.cells.kernels.threads import Known, Units, named, stacked
from pallas_ops._scan.cells.step import Step


class _Inputs[Leaf](NamedTuple):
    """What the program does not read is None."""

    streams: list[Leaf | None]
    residuals: list[Leaf | None]
    d_ys: list[Leaf | None]
    d_states: list[Leaf]  # of those that are floats
    weights: Arranged[Leaf]
    parameters: Leaf | None


class _Results[Leaf](NamedTuple):
    init: list[Leaf]
    sequences: list[Leaf]  # as `BackwardPass._written` has them
    parameters: Leaf | None  # a row for each split of each team. Atomic additions would not give the same bits.


class _Written(NamedTuple):
    """An array of gradients with a time axis."""

    numbers: tuple[int, ...]  # of the program's operations that give a unit's values
    dtype: np.dtype


type _Sums = list[Registers[jax.Array]]  # each `[unit]`, over a thread's sequences and the steps so far


class _Carry(NamedTuple):
    """What a thread has ready when a step starts."""

    known: Known  # the cotangents, but for the operand's, and what they are multiplied by
    d_parameters: _Sums


def _present(numbers: Sequence[int | None]) -> list[int]:
    return [number for number in numbers if number is not None]


def _edge(program: Program, results: Sequence[int], among: Collection[int]) -> list[int]:
    """The last operations `among` some on the way to `results`."""
    return [number for number in program.needed_for(results, given=among) if number in among]


class BackwardPass:
    def __init__(
        self,
        plan: Plan[Step],
        has_cotangent: Sequence[bool],
        wanted: binding.Arguments[Sequences, Weights],
        hidden: int,
    ) -> None:
        step = plan.layer.cell
        self._plan = plan
        self._hidden = hidden
        self._cell = cell = step.backward(has_cotangent=has_cotangent)
        self._d_products = _present(cell.gradients.products)
        self._d_parameters = [] if wanted.weights.parameters is None else _present(cell.gradients.parameters)
        # A stream that the units share gets a gradient from each of them, which XLA adds up.
        streams = zip(wanted.data.streams, cell.gradients.streams, step.types.streams, strict=True)
        self._d_streams = [
            None if asked is None else _Written(tuple(_present(numbers)), types[0].dtype)
            for asked, numbers, types in streams
        ]
        self._for_matrix = [] if wanted.weights.matrix is None else self._with_products()
        self._written = list(dict.fromkeys([*filter(None, self._d_streams), *self._for_matrix]))
        self._results = [
            *_present(cell.gradients.states),
            *self._d_products,
            *self._d_parameters,
            *(number for array in self._written for number in array.numbers),
        ]

    def _with_products(self) -> list[_Written]:
        """Arrays that have the gradient of every product. One that is added to a stream has the stream's."""
        layer = self._plan.layer
        missing = list(dict.fromkeys(self._d_products))
        arrays = []
        for array in filter(None, self._d_streams):
            useful = [number for number in array.numbers if number in missing]
            # The columns that the matrix product would waste cost a wide layer more than a copy.
            least = len(array.numbers) if layer.hidden > WIDE_LAYER else len(array.numbers) / 2
            if array.dtype == layer.dtype and len(useful) >= least:
                arrays.append(array)
                missing = [number for number in missing if number not in useful]
        return [*arrays, _Written(tuple(missing), layer.dtype)] if missing else arrays

    def run(
        self,
        data: Sequences[jax.Array],
        weights: Weights[jax.Array],
        residuals: Arrays,
        cotangents: Arrays,
        precision: Precision,
    ) -> tuple[Sequences[jax.Array | None], Weights[jax.Array | None]]:
        plan = self._plan
        layer = plan.layer
        step = layer.cell
        cell = self._cell
        hidden = self._hidden
        needed = set(cell.program.needed_for(self._results))

        def if_read(arrays: Arrays, numbers: Sequence[Sequence[int | None]]) -> list[jax.Array | None]:
            return [None if needed.isdisjoint(own) else x for x, own in zip(arrays, numbers, strict=True)]

        residuals = [layer.as_stored(x) for x in residuals]
        d_ys = [pad(layer.as_stored(d)) for d in cotangents[step.states :]]
        d_states = [pad(d) for d, number in zip(cotangents, cell.cotangents.states, strict=False) if number is not None]
        inputs = _Inputs(
            if_read(threads.stored_streams(plan, data.streams), cell.inputs.streams),
            if_read(residuals, cell.residuals),
            if_read(d_ys, [[number] for number in cell.cotangents.ys]),
            d_states,
            *threads.stored_weights(plan, weights),
        )
        rows = layer.groups, plan.teams_per_group * plan.splits, len(self._d_parameters) * layer.hidden
        types = _Results(
            init=[jax.ShapeDtypeStruct(d.shape, d.dtype) for d in d_states],
            sequences=[
                jax.ShapeDtypeStruct(layer.sequence_shape(len(array.numbers) * layer.hidden), array.dtype)
                for array in self._written
            ],
            parameters=jax.ShapeDtypeStruct(rows, jnp.float32) if self._d_parameters else None,
        )
        results: _Results[jax.Array] = launch(plan, self._kernel, inputs, types)

        written = dict(zip(self._written, results.sequences, strict=True))
        of_floats = iter(results.init)
        d_init = [None if number is None else next(of_floats)[..., :hidden] for number in cell.cotangents.states]
        d_streams: list[jax.Array | None] = []
        for array, is_shared in zip(self._d_streams, step.is_shared, strict=True):
            d = None if array is None else unpad(layer.as_stored(written[array]), len(array.numbers), hidden)
            d_streams.append(d.sum(-1, keepdims=True) if is_shared and d is not None else d)
        d_parameters = None
        if results.parameters is not None:
            d_parameters = unpad(results.parameters.sum(1), len(self._d_parameters), hidden)
        d_matrix = self._matrix_gradient(residuals[0], written, precision) if self._for_matrix else None
        return Sequences(d_init, d_streams), Weights(d_matrix, d_parameters)

    def _matrix_gradient(
        self, operands: jax.Array, written: dict[_Written, jax.Array], precision: Precision
    ) -> jax.Array:
        """It slices the small results and not the large arrays, which XLA would have to copy."""
        by_number: dict[int, jax.Array] = {}
        for array in self._for_matrix:
            sums = summed_outer_products(operands, written[array], precision)
            by_number.update(zip(array.numbers, jnp.split(sums, len(array.numbers), -1), strict=True))
        return jnp.concatenate([by_number[n][:, : self._hidden, : self._hidden] for n in self._d_products], -1)

    def _kernel(self, context: Context, inputs: _Inputs[Pointer], results: _Results[Pointer]) -> None:
        plan = context.plan
        cell = self._cell
        program = cell.program
        owner = Owner(plan, context.thread, lengths=None, reverse=None)
        fragments = Fragments(owner, inputs.weights, context.shared.fragments)
        streams, streamed = self._streams(owner, inputs)
        prefetcher = Prefetcher(owner, context.shared.ring, streams, owner.lengths)
        product = BackwardProduct(context, owner, fragments)
        own_units = Units(owner, program, self._hidden)
        own_units.load_parameters(inputs.parameters, cell.inputs.parameters)
        writers = [
            (Stream.of_gates(owner, pointer, len(array.numbers)), array.numbers)
            for pointer, array in zip(results.sequences, self._written, strict=True)
        ]

        d_states = _present(cell.cotangents.states)
        (d_operand,) = _present([cell.cotangents.operand])
        third = program.following_from([d_operand])
        second = program.following_from(d_states) - third
        first = program.following_from(n for numbers in streamed for n in _present(numbers)) - second - third
        # What a part hands on. Nothing is handed on that follows from the parameters alone.
        ready = _edge(program, self._results, first)
        halfway = _edge(program, self._results, first | second)

        def read(number: Int) -> Known:
            known: Known = {}
            for numbers, values in zip(streamed, prefetcher.read(number), strict=True):
                known |= named(numbers, values)
            return own_units.evaluate(known, ready)

        def put_away(number: Int, known: Known, before: _Sums, *, is_last: bool) -> _Sums:
            """Writes and sums the gradients that the second part gives or, if `is_last`, those that need the third."""
            arrays = [(stream, own) for stream, own in writers if third.isdisjoint(own) != is_last]
            places = [place for place, n in enumerate(self._d_parameters) if (n in third) == is_last]
            wanted = [*(n for _, own in arrays for n in own), *(self._d_parameters[place] for place in places)]
            values = own_units.evaluate(known, wanted)
            for stream, own in arrays:
                stream.write(number, stacked(values, own), owner.exists)
            sums = list(before)
            for place in places:
                for exists, terms in zip(owner.exists, values[self._d_parameters[place]], strict=True):
                    sums[place] = sums[place].map(operator.add, select(exists, terms))
            return sums

        def start(_resets: Resets) -> _Carry:
            known = read(0) | named(d_states, by_value(owner.load_states(inputs.d_states)))
            return _Carry(known, [Registers.full((THREAD_UNITS,), jnp.float32(0))] * len(self._d_parameters))

        def step(number: Int, _resets: Resets, carry: _Carry) -> _Carry:
            known = carry.known | own_units.evaluate(carry.known, [*self._d_products, *halfway])
            d_products = Registers.stack([own_units.real(known[n]) for n in self._d_products], axis=1)
            put_away_early = functools.partial(put_away, number, known, carry.d_parameters, is_last=False)
            known[d_operand], sums, upcoming = product.propagate(number, by_unit(d_products), put_away_early, read)
            sums = put_away(number, known, sums, is_last=True)
            earlier = _present(cell.gradients.states)
            return _Carry(upcoming | named(d_states, stacked(own_units.evaluate(known, earlier), earlier)), sums)

        last = run_steps(owner, None, start, step)
        owner.store_states(results.init, by_unit(stacked(last.known, d_states)))
        if results.parameters is not None:
            write_rows(owner, results.parameters, last.d_parameters)

    def _streams(self, owner: Owner, inputs: _Inputs[Pointer]) -> tuple[list[Stream], list[Sequence[int | None]]]:
        """All that is read in each step, and the numbers of each stream's values."""
        cell = self._cell
        kinds = zip(inputs.streams, cell.inputs.streams, owner.plan.layer.cell.is_shared, strict=True)
        found: list[tuple[Stream, Sequence[int | None]]] = [
            (threads.stream_of(owner, array, numbers, is_shared), numbers)
            for array, numbers, is_shared in kinds
            if array is not None
        ]
        for array, numbers in zip(inputs.residuals, cell.residuals, strict=True):
            if array is not None:
                found.append((Stream.of_residual(owner, array, len(numbers)), numbers))
        for array, number in zip(inputs.d_ys, cell.cotangents.ys, strict=True):
            if array is not None:
                found.append((Stream.of_gates(owner, array, 1), [number]))
        return [stream for stream, _ in found], [numbers for _, numbers in found]

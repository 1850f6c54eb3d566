"""A cell's step for one unit of one sequence, with its derivative, as JAX functions and as programs for the kernels."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.extend import core
from jax.extend.core import Var

from pallas_ops._core.card import VECTOR_BYTES
from pallas_ops._core.steps import table, translate
from pallas_ops._core.steps.moves import Unsupported
from pallas_ops._core.steps.program import Builder, Program, Value
from pallas_ops._core.steps.translate import Atom, type_of
from pallas_ops._core.trees import Arrays, PyTree
from pallas_ops._rnn.cell import THREAD_UNITS, Outline
from pallas_ops._scan.apart.body import Body, variables
from pallas_ops._scan.cells import saving, scalars
from pallas_ops._scan.cells.scalars import is_float

# A thread keeps all of these in registers, for two units of up to two sequences.
_MOST_GATES = 8
_MOST_STATES = 8
_MOST_PARAMETERS = 24
_MOST_READ_BYTES = 160  # by a thread, for one sequence in one step. More leave no shared memory to prefetch into.


class Inputs[T](NamedTuple):
    """A unit's scalars. It is a pytree."""

    states: list[T]
    streams: list[list[T]]  # what each array with a time axis has for it
    parameters: list[T]
    products: list[T]


class Outputs[T](NamedTuple):
    operand: T  # No product feeds it.
    states: list[T]
    ys: list[T]


type Function = Callable[[Inputs[jax.Array]], Outputs[jax.Array]]


class Forward(NamedTuple):
    """A program, and the numbers of its operations."""

    program: Program
    inputs: Inputs[int]
    outputs: Outputs[int]
    residuals: list[list[int]]


class Backward(NamedTuple):
    """The same, with None for the inputs that it does not have, and for the derivatives of integers."""

    program: Program
    inputs: Inputs[int | None]
    residuals: list[list[int]]
    cotangents: Outputs[int | None]
    gradients: Inputs[int | None]


@dataclasses.dataclass(frozen=True)
class Step(Outline):
    """Its scalars are floats and int32. Steps with the same `digest` are equal."""

    name = "cell"

    digest: str
    function: Function = dataclasses.field(compare=False, repr=False)
    types: Inputs[jax.ShapeDtypeStruct] = dataclasses.field(compare=False, repr=False)
    output_types: Outputs[jax.ShapeDtypeStruct] = dataclasses.field(compare=False, repr=False)
    # For each stream, whether the units of a sequence share one value.
    is_shared: Sequence[bool] = dataclasses.field(compare=False, repr=False)
    plain: core.Jaxpr = dataclasses.field(compare=False, repr=False)  # `function`, for a pass that saves nothing
    derivative: "_Derivative" = dataclasses.field(compare=False, repr=False)
    gates: int = dataclasses.field(kw_only=True)
    states: int = dataclasses.field(kw_only=True)

    @classmethod
    def trace(cls, function: Function, types: Inputs[jax.ShapeDtypeStruct], is_shared: Sequence[bool]) -> "Step":
        """Raises `Unsupported` if the kernels cannot take it."""
        gates = len(types.products)
        states = len(types.states)
        for what, count, most in (
            ("gates", gates, _MOST_GATES),
            ("states", states, _MOST_STATES),
            ("parameters for each unit", len(types.parameters), _MOST_PARAMETERS),
        ):
            if count > most:
                raise Unsupported(f"room for a cell with over {most} {what}, and this one has {count}")
        if not any(map(is_float, types.states)):
            raise Unsupported("cells whose states are all integers")
        nested, output_types = jax.make_jaxpr(function, return_shape=True)(types)
        plain = _flattened(nested)
        derivative = _Derivative.trace(function, types, output_types, is_shared)
        # The text has all that decides the kernels, and the names of the derivative rules.
        digest = hashlib.sha256(repr((types, is_shared, str(nested), derivative.text)).encode()).hexdigest()
        step = cls(digest, function, types, output_types, is_shared, plain, derivative, gates=gates, states=states)
        if max(step.read_bytes(output_types.operand.dtype, backward=flag) for flag in (False, True)) > _MOST_READ_BYTES:
            raise Unsupported("room for a cell that reads so many values in each step")
        # Whatever has no instruction shows now, and not at lowering.
        step.forward(saves=False)
        step.forward(saves=True)
        step.backward(has_cotangent=[True] * len(output_types.ys))
        return step

    def read_bytes(self, dtype: np.dtype, *, backward: bool) -> int:
        derivative = self.derivative
        total = 0
        for stream, is_shared in zip(derivative.inputs.streams, self.is_shared, strict=True):
            read = [x for x in stream if not backward or is_shared or x in derivative.read]
            total += sum(type_of(x).dtype.itemsize for x in read) * (1 if is_shared else THREAD_UNITS)
        if backward:
            saved = [saving.stored_dtype(x) for array in derivative.residuals for x in array if x in derivative.read]
            cotangents = [y.dtype for y in self.output_types.ys if is_float(y)]
            total += THREAD_UNITS * sum(own.itemsize for own in (*saved, *cotangents))
        return total

    def further_registers(self, *, backward: bool) -> int:
        """For each unit, a parameter takes a register and its gradient another, an input two and a gate four."""
        parameters = len(self.types.parameters) * (2 if backward else 1)
        inputs = sum(map(len, self.types.streams))
        further_parameters = max(0, parameters - 6)  # A GRU has six biases,
        further_inputs = max(0, inputs - self.gates)  # and an input for each gate.
        further_gates = max(0, self.gates - 4)  # The base class counts an LSTM's four.
        values = further_parameters + 2 * further_inputs + 4 * further_gates
        return super().further_registers(backward=backward) + THREAD_UNITS * values

    @property
    def residual_types(self) -> list[tuple[np.dtype, int]]:
        """For each residual array, its dtype and how many values it has for each unit. The operand comes first."""
        return [(saving.stored_dtype(array[0]), len(array)) for array in self.derivative.residuals]

    def residuals(self, inputs: Inputs[jax.Array]) -> list[Arrays]:
        """In plain JAX."""
        derivative = self.derivative
        saved = jax.tree.leaves(derivative.residuals)
        equations = [derivative.body.equations[number] for number in derivative.body.needed_for(saved)]
        jaxpr = core.Jaxpr([], list(derivative.body.xs), saved, equations, debug_info=self.plain.debug_info)
        values = iter(scalars.evaluate(jaxpr, jax.tree.leaves(inputs), keeps_rules=False))
        return jax.tree.map(lambda x: next(values).astype(saving.stored_dtype(x)), derivative.residuals)

    def forward(self, *, saves: bool) -> Forward:
        """A derivative rule may compute the outputs in a way of its own, so a pass that saves takes them from there."""
        builder = Builder()
        inputs = jax.tree.map(lambda t: builder.input(translate.kind_of(t.dtype)), self.types)
        derivative = self.derivative
        if saves:
            known = dict(zip(derivative.body.xs, jax.tree.leaves(inputs), strict=True))
            wanted = derivative.outputs, derivative.residuals
            outputs, residuals = self._translated(builder, derivative.body, known, wanted)
            residuals = jax.tree.map(lambda x: x.to("f32") if x.kind == "pred" else x, residuals)
        else:
            body = Body([], [], self.plain.invars, self.plain.eqns, [], self.plain.outvars)
            known = dict(zip(body.xs, jax.tree.leaves(inputs), strict=True))
            results = jax.tree.unflatten(jax.tree.structure(self.output_types), body.ys)
            outputs = self._translated(builder, body, known, results)
            residuals = []
        return Forward(builder.program, *_numbers((inputs, outputs, residuals)))

    def backward(self, *, has_cotangent: Sequence[bool]) -> Backward:
        """`has_cotangent` is for each of the `ys`."""
        derivative = self.derivative
        builder = Builder()

        def new(x: Var) -> Value:
            return builder.input(translate.kind_of(saving.stored_dtype(x)))

        streams = [
            [new(x) if is_shared or x in derivative.read else None for x in stream]
            for stream, is_shared in zip(derivative.inputs.streams, self.is_shared, strict=True)
        ]
        inputs = Inputs[Value | None]([], streams, list(map(new, derivative.inputs.parameters)), [])
        residuals = jax.tree.map(new, derivative.residuals)
        cotangents = jax.tree.map(new, derivative.cotangents)
        cotangents = cotangents._replace(
            ys=[y if flag else None for y, flag in zip(cotangents.ys, has_cotangent, strict=True)]
        )

        known = {x: builder.zero("f32") for x in derivative.body.carry}
        given = derivative.inputs._replace(states=[], products=[]), derivative.cotangents
        pairs = zip(_slots(given), _slots((inputs, cotangents)), strict=True)
        known |= {x: value for x, value in pairs if value is not None}
        for x, value in zip(_slots(derivative.residuals), _slots(residuals), strict=True):
            if x in derivative.read:
                known[x] = value.to(translate.kind_of(type_of(x).dtype))
        gradients = self._translated(builder, derivative.body, known, derivative.gradients)
        return Backward(builder.program, *_numbers((inputs, residuals, cotangents, gradients)))

    def _translated(self, builder: Builder, body: Body, known: dict[Var, Value], results: PyTree) -> PyTree:
        """A pytree of variables as values of a program."""
        # A product of 16-bit operands is less precise than the GPU's own tanh, whatever the dtype of the sum.
        is_coarse = self.output_types.operand.dtype.itemsize == 2
        values: dict[Var, translate.Number] = dict(known)
        for equation in (body.equations[number] for number in body.needed_for(jax.tree.leaves(results), known=known)):
            if is_coarse and equation.primitive is lax.tanh_p:
                values[equation.outvars[0]] = table.HALF["tanh"](translate.read(builder, equation.invars[0], values))
            else:
                translate.translate_equation(builder, equation, values)
        return jax.tree.map(lambda atom: translate.read(builder, atom, values), results)


def _flattened(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """With no calls, and so with no derivative rules."""
    return jax.make_jaxpr(functools.partial(scalars.evaluate, jaxpr, keeps_rules=False))(jaxpr.in_avals)


def _slots(tree: PyTree) -> list[PyTree]:
    """The leaves, with those that are None."""
    return jax.tree.leaves(tree, is_leaf=lambda node: node is None)


def _numbers(values: PyTree) -> PyTree:
    return jax.tree.map(lambda value: value.number, values)


@dataclasses.dataclass(frozen=True)
class _Derivative:
    """The step and its pull-back as one flat list of equations, with None for the derivatives of integers."""

    body: Body  # Its `xs` are the inputs, and its `carry` the cotangents.
    text: str
    inputs: Inputs[Var]
    outputs: Outputs[Atom]
    cotangents: Outputs[Var | None]
    gradients: Inputs[Atom | None]
    read: frozenset[Var]  # what the backward pass reads for each unit, from the residuals or the streams
    residuals: list[list[Var]]

    @classmethod
    def trace(
        cls,
        function: Function,
        types: Inputs[jax.ShapeDtypeStruct],
        output_types: Outputs[jax.ShapeDtypeStruct],
        is_shared: Sequence[bool],
    ) -> "_Derivative":
        arguments = types, _floats(output_types)
        trace = jax.make_jaxpr(functools.partial(_with_gradients, function), return_shape=True)
        try:
            nested, results = trace(*arguments)
        except Unsupported:
            raise
        except Exception as error:  # A user's rule may raise anything, and lax asks for it only under `grad`.
            raise Unsupported(f"a derivative for its step ({type(error).__name__}: {error})") from error
        flat = _flattened(nested)
        inputs, cotangents = jax.tree.unflatten(jax.tree.structure(arguments), flat.invars)
        outputs, gradients = jax.tree.unflatten(jax.tree.structure(results), flat.outvars)
        body = Body([], jax.tree.leaves(cotangents), jax.tree.leaves(inputs), flat.eqns, [], flat.outvars)

        linear = body.following_from(body.carry)
        needed = variables(jax.tree.leaves(gradients))
        known = []
        for equation in (flat.eqns[number] for number in body.needed_for(needed)):
            if equation.outvars[0] in linear:
                needed += variables(equation.invars)
            else:
                known.append(equation)
        streams = [x for own, flag in zip(inputs.streams, is_shared, strict=True) if not flag for x in own]
        passing = [*inputs.states, *inputs.products]
        needed = [x for x in needed if x not in linear]
        read = saving.cheapest(known, needed, passing=passing, streams=streams, operand=outputs.operand)
        saved = [x for x in read if x not in streams and x is not outputs.operand]
        residuals = [[outputs.operand], *_in_vectors(saved)]
        return cls(body, str(flat), inputs, outputs, cotangents, gradients, frozenset(read), residuals)


def _floats[Tree](tree: Tree) -> Tree:
    return jax.tree.map(lambda x: x if is_float(x) else None, tree)


def _with_gradients(
    function: Function, inputs: Inputs[jax.Array], cotangents: Outputs[jax.Array | None]
) -> tuple[Outputs[jax.Array], Inputs[jax.Array | None]]:
    def of_floats(floats: Inputs[jax.Array]) -> tuple[Outputs[jax.Array], Outputs[jax.Array]]:
        outputs = function(jax.tree.map(lambda old, new: old if new is None else new, inputs, floats))
        return _floats(outputs), outputs

    _, pull_back, outputs = jax.vjp(of_floats, _floats(inputs), has_aux=True)
    (gradients,) = pull_back(cotangents)
    return outputs, gradients


def _in_vectors(saved: Sequence[Var]) -> list[list[Var]]:
    """Shares values out among arrays, so that a thread moves its part of each in one access."""
    arrays = []
    for dtype in dict.fromkeys(map(saving.stored_dtype, saved)):
        remaining = [x for x in saved if saving.stored_dtype(x) == dtype]
        while remaining:
            count = min(VECTOR_BYTES // (THREAD_UNITS * dtype.itemsize), 1 << (len(remaining).bit_length() - 1))
            arrays.append(remaining[:count])
            remaining = remaining[count:]
    return arrays

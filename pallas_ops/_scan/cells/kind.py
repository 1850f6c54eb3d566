"""Says which loops are cells, how far they should grow, and how their arrays reach the op."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from pallas_ops._core import binding, meshes
from pallas_ops._core.request import Request
from pallas_ops._core.steps.moves import Unsupported
from pallas_ops._core.steps.translate import Atom, type_of
from pallas_ops._core.trees import Arrays
from pallas_ops._scan.apart.body import Body, size, variables
from pallas_ops._scan.cells import indices, scalars, units
from pallas_ops._scan.cells.arrays import Sequences, Weights
from pallas_ops._scan.cells.indices import SUMMED, TIME, UNIT, Position
from pallas_ops._scan.cells.op import Loop
from pallas_ops._scan.cells.step import Inputs, Outputs, Step
from pallas_ops._scan.cells.units import Element, Product, Unit


class Judge:
    """Every step waits for all that the loop does, so it takes on only what saves a pass through memory."""

    def __init__(self, core: Body) -> None:
        """Raises `Unsupported` if the core is no cell."""
        self._elements = math.prod(units.find(dataclasses.replace(core, ys=[])).sizes.values())

    def lets_grow(self, loop: Body, grown: Body, joining: Sequence[JaxprEqn], *, is_before: bool) -> bool:
        equation, *others = joining
        if others or len(grown.carry) > len(loop.carry):
            return False
        if not (self._spares_an_input(grown, equation) if is_before else self._narrows(equation)):
            return False
        try:
            units.find(dataclasses.replace(grown, ys=[] if is_before else equation.outvars))
        except Unsupported:
            return False
        return True

    def _spares_an_input(self, grown: Body, equation: JaxprEqn) -> bool:
        """A move, or the adding of a bias to what a product gave, whose gradient the loop then sums in passing."""
        name = equation.primitive.name
        changing = [x for x in variables(equation.invars) if x not in grown.consts]
        if name in indices.MOVES:
            return True
        is_for_each_unit = size(equation.outvars[0]) >= self._elements
        if name == "convert_element_type":
            return is_for_each_unit and not self._narrows(equation)
        return is_for_each_unit and name in ("add", "sub") and len(changing) == 1

    @staticmethod
    def _narrows(equation: JaxprEqn) -> bool:
        if equation.primitive is not lax.convert_element_type_p:
            return False
        before = type_of(equation.invars[0])
        after = type_of(equation.outvars[0])
        return scalars.is_float(after) and after.dtype.itemsize < before.dtype.itemsize


class _Span(NamedTuple):
    """Elements of one array that follow each other along the units' axis, such as a step's gates."""

    first: Element
    scalars: list[int]

    @property
    def is_shared(self) -> bool:
        return UNIT not in indices.coordinates(self.first.index)

    def sizes(self, sizes: indices.Sizes) -> indices.Sizes:
        return {**sizes, UNIT: 1 if self.is_shared else len(self.scalars) * sizes[UNIT]}


def _spans(elements: Mapping[int, Element], arrays: Sequence[Var], hidden: int) -> list[_Span]:
    def order(number: int) -> tuple[int, list[int]]:
        element = elements[number]
        return arrays.index(element.array), [position.start for position in element.index]

    spans: list[_Span] = []
    following = None
    for number in sorted(elements, key=order):
        element = elements[number]
        if element == following:
            spans[-1].scalars.append(number)
        else:
            spans.append(_Span(element, [number]))
        following = Element(element.array, tuple(p.moved(hidden) if p.coordinate == UNIT else p for p in element.index))
    return spans


def _kernel_dtype(dtype: np.dtype, *, is_shared: bool = False) -> np.dtype:
    """The least that a thread can prefetch is 4 bytes."""
    if dtype == np.bool_:
        return np.dtype(np.int32)
    return np.dtype(np.float32) if is_shared and dtype.itemsize == 2 else dtype


def _sharded_alike[Tree](arrays: Tree, axes: int) -> Tree:
    """`vmap` demands the same explicit sharding of each mapped axis. Those are the first `axes`."""
    leaves, tree = jax.tree.flatten(arrays)
    entries = list(map(meshes.entries, leaves))
    common = [max((own[axis] for own in entries), key=len) for axis in range(axes)]
    if not any(common):
        return arrays
    specs = [jax.P(*(names or None for names in (*common, *own[axes:]))) for own in entries]
    return jax.tree.unflatten(tree, meshes.resharded(leaves, specs, meshes.mesh_of(leaves)))


@dataclasses.dataclass(frozen=True)
class _Sources:
    """Where a unit's inputs come from."""

    loop: Body
    unit: Unit
    groups: list[int]  # the coordinates along which the matrices differ, such as seeds
    states: list[Element]
    streams: list[_Span]
    parameters: list[_Span]
    matrices: list[_Span]

    @classmethod
    def of(cls, loop: Body) -> "_Sources":
        unit = units.find(loop)
        matrices = {n: scalar.matrix for n, scalar in enumerate(unit.scalars) if isinstance(scalar, Product)}
        of_matrices = {coordinate for matrix in matrices.values() for coordinate in indices.coordinates(matrix.index)}
        groups = sorted(of_matrices - {UNIT, SUMMED})
        states = [
            Element(old, index) for old, whole in zip(loop.carry, unit.carry, strict=True) for index in whole.parts.flat
        ]
        streams = {}
        parameters = {}
        for number, scalar in enumerate(unit.scalars):
            if not isinstance(scalar, Element) or scalar.array in loop.carry:
                continue
            # What differs between sequences, such as a dropout mask, is read in every step even if it does not change.
            is_of_group = {*indices.coordinates(scalar.index)} <= {*groups, UNIT}
            if scalar.array in loop.consts and is_of_group and scalars.is_float(type_of(scalar.array)):
                parameters[number] = scalar
            else:
                streams[number] = scalar
        spans = functools.partial(_spans, arrays=[*loop.xs, *loop.consts], hidden=unit.sizes[UNIT])
        return cls(loop, unit, groups, states, spans(streams), spans(parameters), spans(matrices))

    @property
    def types(self) -> Inputs[jax.ShapeDtypeStruct]:
        products = [self.unit.scalars[number] for span in self.matrices for number in span.scalars]
        dtypes = Inputs(
            states=[_kernel_dtype(type_of(state.array).dtype) for state in self.states],
            streams=[
                [_kernel_dtype(type_of(span.first.array).dtype, is_shared=span.is_shared)] * len(span.scalars)
                for span in self.streams
            ],
            parameters=[np.dtype(np.float32) for span in self.parameters for _ in span.scalars],
            products=[product.dtype for product in products if isinstance(product, Product)],
        )
        return jax.tree.map(lambda dtype: jax.ShapeDtypeStruct((), dtype), dtypes)

    def step(self, inputs: Inputs[jax.Array]) -> Outputs[jax.Array]:
        """The user's step for one unit."""
        unit = self.unit
        known: dict[int, jax.Array] = {}
        for spans, values in (
            (self.streams, [value for stream in inputs.streams for value in stream]),
            (self.parameters, inputs.parameters),
            (self.matrices, inputs.products),
        ):
            known.update(zip((number for span in spans for number in span.scalars), values, strict=True))
        states = dict(zip(self.states, inputs.states, strict=True))
        for number, scalar in enumerate(unit.scalars):
            if isinstance(scalar, Element):
                value = states[scalar] if scalar in states else known[number]
                known[number] = value.astype(type_of(scalar.array).dtype)
        every = scalars.of_unit(unit, known)

        def of_wholes(wholes: Sequence[units.Whole]) -> list[jax.Array]:
            found = [every[number] for whole in wholes for number in whole.values]
            return [value.astype(_kernel_dtype(value.dtype)) for value in found]

        return Outputs(every[unit.operand], of_wholes(unit.carry), of_wholes(unit.ys))


@dataclasses.dataclass(frozen=True)
class CellLoop:
    """One loop, as an op."""

    op: Loop
    sources: _Sources

    @classmethod
    def of(cls, loop: Body, length: int, reverse: bool, time_axis: int) -> "CellLoop":
        """Raises `Unsupported` if the kernels cannot take it."""
        sources = _Sources.of(loop)
        step = Step.trace(sources.step, sources.types, [span.is_shared for span in sources.streams])
        return cls(Loop(step, length, reverse, time_major=time_axis == 0), sources)

    @property
    def _batch(self) -> list[int]:
        """The coordinates along which sequences share their weights. If there is none, a new one of size 1."""
        sizes = self.sources.unit.sizes
        return [coordinate for coordinate in sizes if coordinate not in (UNIT, *self.sources.groups)] or [len(sizes)]

    @property
    def _sizes(self) -> indices.Sizes:
        sizes = self.sources.unit.sizes
        return {**dict.fromkeys(self._batch, 1), **sizes, TIME: self.op.length, SUMMED: sizes[UNIT]}

    def stored(self, *, counts_residuals: bool) -> int:
        sources = self.sources
        sizes = sources.unit.sizes
        # A stream has a value for each step of each sequence, even if the user's array does not.
        total = 0
        for span in sources.streams:
            elements = math.prod(span.sizes(sizes).values())
            if span.first.array in sources.loop.consts or elements > size(span.first.array):
                total += elements
        if counts_residuals:
            total += math.prod(sizes.values()) * sum(count for _, count in self.op.step.residual_types)
        return total

    def screen(self, request: Request) -> Request:
        step = self.op.step
        sizes = self._sizes
        hidden = sizes[UNIT]
        batch = math.prod(sizes[coordinate] for coordinate in (*self.sources.groups, *self._batch))
        init = [ShapedArray((batch, hidden), t.dtype) for t in step.types.states]
        streams = [
            ShapedArray((batch, sizes[TIME], span.sizes(sizes)[UNIT]), types[0].dtype)
            for span, types in zip(self.sources.streams, step.types.streams, strict=True)
        ]
        matrix = ShapedArray((hidden, step.gates * hidden), self.sources.unit.dtype)
        parameters = ShapedArray((len(step.types.parameters) * hidden,), np.float32) if step.types.parameters else None
        return binding.screen(request, self.op, Sequences(init, streams), Weights(matrix, parameters), batch_ndim=1)

    def run(self, request: Request, consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        """Time comes first. The op takes its arrays as they lie, so XLA cancels the transposes here."""
        sources = self.sources
        loop = sources.loop
        given = dict(zip([*loop.consts, *loop.carry, *loop.xs], map(jnp.asarray, [*consts, *init, *xs]), strict=True))
        function = functools.partial(binding.run, request, self.op, batch_ndim=len(self._batch))
        for _ in sources.groups:
            function = jax.vmap(function)  # type: ignore[assignment]
        results = iter(function(*_sharded_alike((self._data(given), self._weights(given)), len(sources.groups))))

        def whole(array: units.Whole, like: Atom, *last: int) -> jax.Array:
            order = [*sources.groups, *self._batch, *last]
            added = [axis for axis, coordinate in enumerate(order) if coordinate not in (*sources.unit.sizes, TIME)]
            pieces = [lax.squeeze(next(results), added) for _ in array.values]
            order = [coordinate for axis, coordinate in enumerate(order) if axis not in added]
            return indices.assembled(pieces, array.parts, order).astype(type_of(like).dtype)

        carry = [whole(array, like, UNIT) for array, like in zip(sources.unit.carry, loop.carry, strict=True)]
        return carry, [whole(array, like, TIME, UNIT) for array, like in zip(sources.unit.ys, loop.ys, strict=True)]

    def _data(self, given: Mapping[Var, jax.Array]) -> Sequences[jax.Array]:
        sources = self.sources
        types = self.op.step.types
        sequences = *sources.groups, *self._batch
        init = [
            indices.gathered(given[state.array].astype(t.dtype), state.index, [*sequences, UNIT], self._sizes)
            for state, t in zip(sources.states, types.states, strict=True)
        ]
        streams = []
        for span, (t, *_) in zip(sources.streams, types.streams, strict=True):
            array = span.first.array
            index = (Position(TIME), *span.first.index) if array in sources.loop.xs else span.first.index
            order = [*sequences, TIME, UNIT]
            streams.append(indices.gathered(given[array].astype(t.dtype), index, order, span.sizes(self._sizes)))
        return Sequences(init, streams)

    def _weights(self, given: Mapping[Var, jax.Array]) -> Weights[jax.Array]:
        sources = self.sources

        def gathered(span: _Span, *last: int) -> jax.Array:
            sizes = self._sizes if span.is_shared else span.sizes(self._sizes)
            return indices.gathered(given[span.first.array], span.first.index, [*sources.groups, *last], sizes)

        matrix = jnp.concatenate([gathered(span, SUMMED, UNIT) for span in sources.matrices], -1)
        parameters = [gathered(span, UNIT).astype(np.float32) for span in sources.parameters]
        return Weights(matrix, jnp.concatenate(parameters, -1) if parameters else None)

"""Finds what a loop's step does to one unit of one sequence, as a graph of scalars.

It starts at the operand of the first product, and follows each element back through the step. A move only changes the
index, and a product ends the search as an input does. Each state that it meets has a new value to follow in turn.
"""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from pallas_ops._core.checks import KERNEL_DTYPES
from pallas_ops._core.precision import allows_tf32
from pallas_ops._core.steps import table
from pallas_ops._core.steps.moves import Unsupported
from pallas_ops._core.steps.translate import ANNOTATIONS, Atom, type_of, where
from pallas_ops._scan.apart.body import Body, has_own_gradient, size, variables, width
from pallas_ops._scan.cells import indices
from pallas_ops._scan.cells.indices import SUMMED, UNIT, Index, Position

_DTYPES = *KERNEL_DTYPES, np.dtype(np.int32), np.dtype(np.bool_)
ELEMENTWISE = {
    *table.FLOAT,
    *table.INTEGER,
    "select_n",
    "convert_element_type",
    "bitcast_convert_type",
    "stop_gradient",
}
CUSTOM = "custom_jvp_call", "custom_vjp_call"
_MOST_DEPTH = 120  # operations in a row. The search is recursive.
_MOST_SCALARS = 1_000


@dataclasses.dataclass(frozen=True)
class Element:
    """Of one of the loop's inputs."""

    array: Var
    index: Index


@dataclasses.dataclass(frozen=True)
class Product:
    """Of the operand and one column of a matrix."""

    matrix: Element
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Constant:
    bits: bytes
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Applied:
    """An elementwise equation's result. Those that do the same to the same operands are equal."""

    what: Hashable
    operands: tuple[int, ...]
    result: int
    equation: JaxprEqn = dataclasses.field(compare=False)


type Scalar = Element | Product | Constant | Applied


class Whole(NamedTuple):
    """A carry or an output."""

    parts: np.ndarray  # of indices
    values: list[int]  # for each, the scalar that the step gives it


class Unit(NamedTuple):
    """What the step does to one unit of one sequence. Scalars go by their numbers."""

    scalars: Sequence[Scalar]
    sizes: indices.Sizes
    operand: int  # what the matrices multiply
    dtype: np.dtype  # of the operand and the matrices
    carry: list[Whole]
    ys: list[Whole]


def products(loop: Body) -> list[JaxprEqn]:
    """Those with a matrix that does not change."""
    consts = set(loop.consts)
    found = [equation for equation in loop.equations if equation.primitive is lax.dot_general_p]
    return [equation for equation in found if any(isinstance(x, Var) and x in consts for x in equation.invars)]


def is_elementwise(equation: JaxprEqn) -> bool:
    return equation.primitive.name in ELEMENTWISE or equation.primitive.name in CUSTOM


def find(loop: Body) -> Unit:
    """Raises `Unsupported` if the loop is no cell. It must have `products`."""
    return _Search(loop).unit()


class _Search:
    def __init__(self, loop: Body) -> None:
        self.loop = loop
        self.scalars: dict[Scalar, int] = {}
        self.found: dict[tuple[Var, Index], int] = {}
        self.an_index: dict[Var, Index] = {}  # the first with which each array was met
        self.depth = 0
        self.operand: int | None = None
        self.is_in_operand = False

        first = products(loop)[0]
        side, axis = self._operand_of(first)
        shape = type_of(first.invars[side]).shape
        self.dtype = type_of(first.invars[side]).dtype
        if shape[axis] == 1:
            raise Unsupported(f"a product with one unit, for {where(first)}")
        sequences = [other for other, length in enumerate(shape) if length > 1 and other != axis]
        self.sizes = {UNIT: shape[axis]} | {number: shape[other] for number, other in enumerate(sequences)}
        by_axis = {axis: UNIT} | {other: number for number, other in enumerate(sequences)}
        self._follow_operand(first, side, tuple(Position(by_axis.get(other)) for other in range(len(shape))))

    def unit(self) -> Unit:
        carry = self._carry()
        ys = self._ys()
        self._check_states(carry)
        self._check_rules()
        assert self.operand is not None
        wholes = [carry[old] for old in self.loop.carry]
        return Unit(list(self.scalars), self.sizes, self.operand, self.dtype, wholes, ys)

    def _carry(self) -> dict[Var, Whole]:
        loop = self.loop
        new_carry = dict(zip(loop.carry, loop.new_carry, strict=True))
        carry: dict[Var, Whole] = {}
        while waiting := [old for old in loop.carry if old in self.an_index and old not in carry]:
            carry |= {old: self._whole(new_carry[old], self.an_index[old]) for old in waiting}
        if len(carry) < len(loop.carry):
            raise Unsupported("a state that does not reach the product")
        return carry

    def _ys(self) -> list[Whole]:
        loop = self.loop
        # An output that feeds no carry lies as the arrays that it is computed from.
        for equation in filter(is_elementwise, loop.equations):
            for result in equation.outvars:
                for x in variables(equation.invars):
                    if x in self.an_index and type_of(x).shape == type_of(result).shape:
                        self.an_index.setdefault(result, self.an_index[x])
        if not all(y in self.an_index for y in variables(loop.ys)):
            raise Unsupported("an output that is rearranged in the loop")
        return [self._whole(y, self.an_index[y]) for y in variables(loop.ys)]

    def _check_states(self, carry: Mapping[Var, Whole]) -> None:
        """A thread has only its own unit's states, for the outputs as for the next states."""
        states = {Element(old, index) for old, whole in carry.items() for index in whole.parts.flat}
        for scalar in self.scalars:
            if isinstance(scalar, Element) and scalar.array in carry and scalar not in states:
                raise Unsupported("a step that moves a state from one unit or sequence to another")

    def _check_rules(self) -> None:
        """A `custom_vjp` may give a gradient where its cotangent is zero, so no element of it may be left out."""
        for equation in filter(has_own_gradient, self.loop.equations):
            met = {index for array, index in self.found if array in equation.outvars}
            covered = sum(math.prod(position.length(self.sizes) for position in index) for index in met)
            if met and covered != size(equation.outvars[0]):
                raise Unsupported(f"a custom gradient of which only a part is used, for {where(equation)}")

    def _whole(self, array: Atom, like: Index) -> Whole:
        parts = indices.parts(like, type_of(array).shape, self.sizes)
        return Whole(parts, [self._follow(array, index) for index in parts.flat])

    def _add(self, scalar: Scalar) -> int:
        if len(self.scalars) > _MOST_SCALARS:
            raise Unsupported("room for a cell this long")
        return self.scalars.setdefault(scalar, len(self.scalars))

    def _follow(self, array: Atom, index: Index) -> int:
        """The scalar at an index of an array."""
        dtype = type_of(array).dtype
        if isinstance(array, Literal):
            return self._add(Constant(np.asarray(array.val).astype(dtype).tobytes(), dtype))
        if (array, index) not in self.found:
            self.an_index.setdefault(array, index)
            if array in self.loop.makers:
                self.depth += 1
                scalar = self._result(self.loop.equations[self.loop.makers[array]], array, index)
                self.depth -= 1
            else:
                scalar = self._add(Element(array, index))
            if dtype not in _DTYPES:
                raise Unsupported(f"{dtype} values in a cell")
            self.found[array, index] = scalar
        return self.found[array, index]

    def _result(self, equation: JaxprEqn, array: Var, index: Index) -> int:
        if self.depth > _MOST_DEPTH:
            raise Unsupported("room for a cell this long")
        name = equation.primitive.name
        result = equation.outvars.index(array)
        if name in indices.MOVES:
            try:
                source = indices.MOVES[name](indices.Move(equation, result, index, self.sizes))
            except Unsupported as lack:
                raise Unsupported(f"{lack}, for {where(equation)}" if str(lack) else where(equation)) from None
            return self._follow(equation.invars[source.operand], source.place)
        is_same_dtype = name == "convert_element_type" and type_of(equation.invars[0]).dtype == type_of(array).dtype
        if name in ANNOTATIONS or is_same_dtype:
            return self._follow(equation.invars[result], index)
        if name == "dot_general":
            return self._product(equation, index)
        shapes = [type_of(x).shape for x in (*equation.invars, *equation.outvars)]
        if not is_elementwise(equation) or not all(_broadcasts_to(shape, type_of(array).shape) for shape in shapes):
            raise Unsupported(f"{where(equation)} in a step with a matrix product")
        operands = tuple(self._follow(x, indices.broadcast_from(index, type_of(x).shape)) for x in equation.invars)
        # A rule need not be linear, so two calls of it are never merged.
        what = (id(equation), index) if name in CUSTOM else (name, *equation.params.items())
        return self._add(Applied(what, operands, result, equation))

    def _operand_of(self, product: JaxprEqn) -> tuple[int, int]:
        """Which side of a product is not the matrix, and its axis of units."""
        is_matrix = [isinstance(x, Var) and x in self.loop.consts for x in product.invars]
        if not any(is_matrix):
            raise Unsupported(f"a product with a matrix that the step makes or that changes, for {where(product)}")
        side = is_matrix.index(False)
        summed = product.params["dimension_numbers"][0][side]
        dtypes = list(dict.fromkeys(type_of(x).dtype for x in product.invars))
        if len(summed) != 1:
            raise Unsupported(f"a product over {len(summed)} axes, for {where(product)}")
        if len(dtypes) > 1 or dtypes[0] not in KERNEL_DTYPES:
            raise Unsupported(f"a product of {' and '.join(map(str, dtypes))}, for {where(product)}")
        if not allows_tf32(product.params["precision"] or lax.Precision.DEFAULT, dtypes[0]):
            raise Unsupported(f"float32 products that are more precise than TF32, for {where(product)}")
        return side, summed[0]

    def _follow_operand(self, product: JaxprEqn, side: int, index: Index) -> None:
        if self.is_in_operand:
            raise Unsupported(f"two matrix products in series, for {where(product)}")
        self.is_in_operand = True
        operand = self._follow(product.invars[side], index)
        self.is_in_operand = False
        if self.operand not in (None, operand):
            after_product = self._depends_on_product(operand)
            lack = "two matrix products in series" if after_product else "products of two different values"
            raise Unsupported(f"{lack}, for {where(product)}")
        self.operand = operand

    def _depends_on_product(self, number: int) -> bool:
        following: set[int] = set()
        for scalar, own in self.scalars.items():
            operands = scalar.operands if isinstance(scalar, Applied) else ()
            if isinstance(scalar, Product) or not following.isdisjoint(operands):
                following.add(own)
        return number in following

    def _product(self, product: JaxprEqn, index: Index) -> int:
        side, _ = self._operand_of(product)
        summed, batch = product.params["dimension_numbers"]
        # The result has the batch axes, the other axes of the left side, and then those of the right.
        free = iter(index[len(batch[0]) :])
        of_sides = []
        for own, array in enumerate(product.invars):
            known = dict(zip(batch[own], index, strict=False))
            known[summed[own][0]] = Position(UNIT if own == side else SUMMED)
            of_sides.append(tuple(known[n] if n in known else next(free) for n in range(type_of(array).ndim)))
        of_matrix = of_sides[1 - side]
        if width(product) != self.sizes[UNIT] or UNIT not in indices.coordinates(of_matrix):
            raise Unsupported(f"a product whose results are not gates of the same units, for {where(product)}")
        self._follow_operand(product, side, of_sides[side])
        (matrix,) = variables([product.invars[1 - side]])
        return self._add(Product(Element(matrix, of_matrix), type_of(product.outvars[0]).dtype))


def _broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(own in (1, whole) for own, whole in pairs)

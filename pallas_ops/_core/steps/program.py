"""A straight-line program over small arrays or scalars, and the means to write one with Python's operators."""

import dataclasses
import functools
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from pallas_ops._core.trees import Shape

type Kind = Literal["f32", "f64", "s32", "pred"]  # PTX's names. 16-bit floats are computed as float32.

DTYPES: dict[Kind, type[np.generic]] = {"f32": np.float32, "f64": np.float64, "s32": np.int32, "pred": np.bool_}
COMPARISONS = "lt", "le", "eq", "ne"
_SUMS_AND_MOVES = "add", "sub", "neg", "broadcast", "reshape", "slice", "concatenate", "reduce"


class Operation(NamedTuple):
    name: str
    operands: tuple[int, ...]  # the numbers of earlier operations
    kind: Kind
    shape: Shape
    detail: Hashable = None  # such as a constant's bytes, or the axes of a reduction

    @property
    def constant(self) -> np.generic:
        """The value of a "constant" or a "zero"."""
        dtype = DTYPES[self.kind]
        return np.frombuffer(self.detail, dtype)[0] if isinstance(self.detail, bytes) else dtype(0)


@dataclasses.dataclass(frozen=True)
class Program:
    """Each operation has one result, which goes by the operation's number."""

    operations: tuple[Operation, ...]

    def __getitem__(self, number: int) -> Operation:
        return self.operations[number]

    def needed_for(self, results: Iterable[int], given: Collection[int] = ()) -> list[int]:
        """The operations that lead to `results`, in order. It looks no further back than those that are `given`."""
        needed = set(results)
        for number in range(max(needed, default=-1), -1, -1):
            if number in needed and number not in given:
                needed.update(self[number].operands)
        return sorted(needed)

    def following_from(self, sources: Iterable[int]) -> set[int]:
        """`sources`, and every operation that depends on one of them."""
        found = set(sources)
        for number, operation in enumerate(self.operations):
            if not found.isdisjoint(operation.operands):
                found.add(number)
        return found

    @functools.cached_property
    def zeros(self) -> set[int]:
        """The operations that give zeros whatever the inputs are, as when JAX writes out an absent cotangent."""
        found: set[int] = set()
        for number, operation in enumerate(self.operations):
            are_zero = [operand in found for operand in operation.operands]
            match operation.name:
                case "constant" | "zero":
                    is_zero = bool(operation.constant == 0)
                case "mul":
                    is_zero = any(are_zero)
                case "div":
                    is_zero = are_zero[0]
                case "select":
                    is_zero = all(are_zero[1:])
                case name:
                    is_zero = name in _SUMS_AND_MOVES and all(are_zero)
            if is_zero:
                found.add(number)
        return found


class Builder:
    """Collects a program. A scalar operation that is asked for twice is made once."""

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self._scalars: dict[Operation, int] = {}

    @property
    def program(self) -> Program:
        return Program(tuple(self.operations))

    def add(
        self, name: str, operands: Sequence["Value"], kind: Kind, shape: Shape = (), detail: Hashable = None
    ) -> "Value":
        """The operation exactly as it is given."""
        operation = Operation(name, tuple(x.number for x in operands), kind, tuple(map(int, shape)), detail)
        number = len(self.operations)
        # Arrays are not shared, because two uses of one array would tie their axes together.
        if shape == ():
            number = self._scalars.setdefault(operation, number)
        if number == len(self.operations):
            self.operations.append(operation)
        return Value(self, number)

    def input(self, kind: Kind, shape: Shape = ()) -> "Value":
        return self.add("input", [], kind, shape, detail=len(self.operations))

    def constant(self, value: float | np.generic, kind: Kind) -> "Value":
        with np.errstate(over="ignore"):
            return self.add("constant", [], kind, detail=np.asarray(value).astype(DTYPES[kind]).tobytes())

    def zero(self, kind: Kind) -> "Value":
        """A cotangent that is known to be absent. As in JAX, it stays zero even where its slope is infinite."""
        return self.add("zero", [], kind)

    def apply(self, name: str, *operands: "Value", kind: Kind | None = None) -> "Value":
        """An instruction on each element. Its operands have one rank or none, and broadcast along axes of size 1."""
        if simpler := _without_zeros(name, operands) or _contracted(name, operands):
            return simpler
        kind = kind or ("pred" if name in COMPARISONS else operands[-1].kind)
        return self.add(name, operands, kind, np.broadcast_shapes(*(x.shape for x in operands)))


def _without_zeros(name: str, operands: Sequence["Value"]) -> "Value | None":
    match name, [x.is_zero for x in operands]:
        case ("neg", [True]) | ("mul" | "div", [True, _]) | ("add" | "sub", [_, True]):
            return operands[0]
        case ("mul", [_, True]) | ("add", [True, _]) | ("select", [_, True, True]):
            return operands[1]
        case "sub", [True, _]:
            return -operands[1]
        case "fma", [True, _, _] | [_, True, _]:
            return operands[2]
        case "fma", [_, _, True]:
            return operands[0] * operands[1]
    return None


def _contracted(name: str, operands: Sequence["Value"]) -> "Value | None":
    """A scalar sum with a product, as one multiply-add.

    The compiler would decide that anew in each kernel. A value that the backward pass computes again could then differ
    in its last bit, and take another branch. So it is decided here, from the operands alone.
    """
    if name not in ("add", "sub") or operands[0].kind != "f32" or any(x.shape for x in operands):
        return None
    a, b = operands
    if a.operation.name == "mul" and not _follows_from(b, a):
        return a.builder.apply("fma", *a.operands, b if name == "add" else -b)
    if b.operation.name == "mul" and not _follows_from(a, b):
        left, right = b.operands
        return a.builder.apply("fma", left if name == "add" else -left, right, a)
    return None


def _follows_from(x: "Value", source: "Value") -> bool:
    """Such an `x` has seen the rounded product, as in `product - max(product)`, which must be exactly zero."""
    operations = x.builder.operations
    found = {x.number}
    while found and (latest := max(found)) > source.number:
        found.remove(latest)
        found.update(operand for operand in operations[latest].operands if operand >= source.number)
    return source.number in found


type Operand = Value | float


@dataclasses.dataclass(frozen=True)
class Value:
    """The result of an operation in a program that is being built. A Python number takes the kind of its partner."""

    builder: Builder
    number: int

    @property
    def operation(self) -> Operation:
        return self.builder.operations[self.number]

    @property
    def operands(self) -> list["Value"]:
        return [Value(self.builder, number) for number in self.operation.operands]

    @property
    def kind(self) -> Kind:
        return self.operation.kind

    @property
    def shape(self) -> Shape:
        return self.operation.shape

    @property
    def is_zero(self) -> bool:
        return self.operation.name == "zero"

    def like(self, other: Operand) -> "Value":
        return other if isinstance(other, Value) else self.builder.constant(other, self.kind)

    def apply(self, name: str, *others: Operand) -> "Value":
        return self.builder.apply(name, self, *map(self.like, others))

    def to(self, kind: Kind) -> "Value":
        """The same number in another kind. A float becomes an integer by dropping its fraction."""
        if kind == self.kind:
            return self
        if kind == "pred":
            return self.differs(0)
        if self.kind == "pred":
            return self.select(self.builder.constant(1, kind), 0)
        return self.builder.apply("convert", self, kind=kind)

    def select(self, if_true: Operand, if_false: Operand) -> "Value":
        """For a condition. Two Python numbers are float32."""
        like = next((x for x in (if_true, if_false) if isinstance(x, Value)), self.builder.constant(0, "f32"))
        return self.builder.apply("select", self, like.like(if_true), like.like(if_false))

    def equals(self, other: Operand) -> "Value":
        return self.apply("eq", other)

    def differs(self, other: Operand) -> "Value":
        return self.apply("ne", other)

    def __add__(self, other: Operand) -> "Value":
        return self.apply("add", other)

    def __radd__(self, other: float) -> "Value":
        return self.like(other) + self

    def __sub__(self, other: Operand) -> "Value":
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.like(other) - self

    def __mul__(self, other: Operand) -> "Value":
        return self.apply("mul", other)

    def __rmul__(self, other: float) -> "Value":
        return self.like(other) * self

    def __truediv__(self, other: Operand) -> "Value":
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> "Value":
        return self.like(other) / self

    def __neg__(self) -> "Value":
        return self.apply("neg")

    def __abs__(self) -> "Value":
        return self.apply("abs")

    def __lt__(self, other: Operand) -> "Value":
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> "Value":
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Operand) -> "Value":
        return self.like(other) <= self

    def __and__(self, other: Operand) -> "Value":
        return self.apply("and", other)

    def __or__(self, other: Operand) -> "Value":
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> "Value":
        return self.apply("xor", other)

    def __invert__(self) -> "Value":
        return self.apply("not")

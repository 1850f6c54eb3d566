"""A JAX trace that records scalar code as the statements of `code.py`.

A kernel has thousands of operations, and every process traces it anew. JAX's own tracing is made for whole arrays, and
takes ten times as long for each. Here an operator such as `+` records itself at once. A function of `lax` or
`jax.numpy` works too, if `operations.py` has its primitives. Loops and branches must be those of `control.py`.

No value is weakly typed. A Python number takes on the dtype of the other operand, and by itself is int32 or float32.
"""

import contextvars
import dataclasses
import itertools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.extend import core
from jax.typing import DTypeLike

from pallas_ops._core.simt.code import BOOL, FLOAT, INT, WORD, Operand, Operation, Region, Register, Statement
from pallas_ops._core.simt.operations import template
from pallas_ops._core.simt.scalars import Scalar

_TYPES = {dtype: jax.core.ShapedArray((), dtype) for dtype in (FLOAT, INT, WORD, BOOL)}
_PYTHON_TYPES: dict[type, type[np.generic]] = {bool: np.bool_, int: np.int32, float: np.float32}
_TAKE_ON = {FLOAT: (int, float), INT: (int,), WORD: (int,), BOOL: (bool,)}  # the Python types that take on each dtype
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}

# The primitives that are written in others
_COMPOSITES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "square": lambda x: x * x,
    "sign": lambda x: (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype),  # for the `//` of integers
}

type _Operator = Callable[["Value", object], jax.Array]


def _operator(primitive: str, method: str, dtypes: Sequence[np.dtype], *, is_reflected: bool = False) -> _Operator:
    """A short cut for two operands of one of `dtypes`. `jax.numpy` promotes any others."""
    in_general = getattr(jax.core.Tracer, method)

    def operator(self: "Value", other: object) -> jax.Array:
        first = self.operand
        second = _operand_like(other, first.dtype) if first.dtype in dtypes else None
        if second is None:
            return in_general(self, other)
        return self._trace.operation(primitive, (second, first) if is_reflected else (first, second))

    return operator


def _operand_like(x: object, dtype: np.dtype) -> Operand | None:
    """`x` as an operand, if it has `dtype` or is a Python number that takes it on."""
    if type(x) is Value:
        return x.operand if x.operand.dtype == dtype else None
    return dtype.type(x) if type(x) in _TAKE_ON[dtype] or type(x) is dtype.type else None


_NUMBERS = FLOAT, INT, WORD
_BITS = INT, WORD, BOOL
_shift_signed = _operator("shift_right_arithmetic", "__rshift__", [INT])
_shift_unsigned = _operator("shift_right_logical", "__rshift__", [WORD])


@dataclasses.dataclass
class _Scope:
    """A region that is being recorded."""

    statements: list[Statement]
    is_open: bool = True


class Value(jax.core.Tracer):
    """A scalar in a kernel."""

    __slots__ = ("_operand", "_scope")
    _trace: "Recorder"

    def __init__(self, trace: "Recorder", operand: Operand) -> None:
        super().__init__(trace, _TYPES[operand.dtype])
        self._operand = operand
        self._scope = trace.scope

    @property
    def operand(self) -> Operand:
        if not self._scope.is_open:
            raise TypeError("A value is used outside the branch, the loop or the kernel that made it.")
        return self._operand

    __add__ = _operator("add", "__add__", _NUMBERS)
    __radd__ = _operator("add", "__radd__", _NUMBERS, is_reflected=True)
    __sub__ = _operator("sub", "__sub__", _NUMBERS)
    __rsub__ = _operator("sub", "__rsub__", _NUMBERS, is_reflected=True)
    __mul__ = _operator("mul", "__mul__", _NUMBERS)
    __rmul__ = _operator("mul", "__rmul__", _NUMBERS, is_reflected=True)
    __and__ = _operator("and", "__and__", _BITS)
    __rand__ = _operator("and", "__rand__", _BITS, is_reflected=True)
    __or__ = _operator("or", "__or__", _BITS)
    __xor__ = _operator("xor", "__xor__", _BITS)
    __lshift__ = _operator("shift_left", "__lshift__", [INT, WORD])
    __eq__ = _operator("eq", "__eq__", _NUMBERS)  # type: ignore[assignment]
    __ne__ = _operator("ne", "__ne__", _NUMBERS)  # type: ignore[assignment]
    __lt__ = _operator("lt", "__lt__", _NUMBERS)
    __le__ = _operator("le", "__le__", _NUMBERS)
    __gt__ = _operator("gt", "__gt__", _NUMBERS)
    __ge__ = _operator("ge", "__ge__", _NUMBERS)

    def astype(self, dtype: DTypeLike) -> jax.Array:  # type: ignore[override]
        if dtype == self.dtype:
            return self
        return self._trace.operation("convert_element_type", [self.operand], np.dtype(dtype))

    def __rshift__(self, other: object) -> jax.Array:
        return (_shift_signed if self.operand.dtype == INT else _shift_unsigned)(self, other)


def operand_of(x: Scalar) -> Operand:
    if type(x) is Value:
        return x.operand
    if type(x) in _PYTHON_TYPES:
        return _PYTHON_TYPES[type(x)](x)
    if isinstance(x, np.generic) and x.dtype in _TYPES:
        return x
    assert np.shape(x) == (), f"a kernel's values are scalars, and not {jax.typeof(x)}"
    return jax.typeof(x).dtype.type(x)


def check_condition(condition: Operand) -> None:
    if condition.dtype != BOOL:
        raise TypeError(f"A condition must be a bool, and not {condition.dtype}.")


class Recorder(jax.core.Trace):
    def __init__(self) -> None:
        super().__init__()
        self._numbers = itertools.count()
        self.scope = _Scope([])  # the innermost

    def add(self, statement: Statement) -> None:
        self.scope.statements.append(statement)

    def register(self, dtype: np.dtype) -> Register:
        return Register(f"%{next(self._numbers)}", dtype)

    def values(self, operands: Sequence[Operand]) -> list[jax.Array]:
        return [Value(self, operand) for operand in operands]

    def operation(self, primitive: str, operands: Sequence[Operand], dtype: np.dtype | None = None) -> jax.Array:
        """The result has the last operand's dtype, unless it is a comparison's or `dtype` is given."""
        if dtype is None:
            dtype = BOOL if primitive in _COMPARISONS else operands[-1].dtype
        result = self.register(dtype)
        self.add(Operation(primitive, template(primitive, operands[-1].dtype, dtype), operands, result))
        return Value(self, result)

    def region(self, function: Callable[..., Sequence[Scalar]], dtypes: Sequence[np.dtype] = ()) -> Region:
        """Records what a function does, with a new register for each argument."""
        arguments = [self.register(dtype) for dtype in dtypes]
        outer = self.scope
        self.scope = inner = _Scope([])
        results = [operand_of(result) for result in function(*self.values(arguments))]
        inner.is_open = False
        self.scope = outer
        return Region(arguments, inner.statements, results)

    def stage_value(self, val: Scalar) -> jax.Array:
        return Value(self, operand_of(val))

    def process_primitive(
        self, primitive: core.Primitive, args: Sequence[Scalar], params: dict, /
    ) -> jax.Array | list[jax.Array]:
        """JAX calls this for each primitive that is bound."""
        if primitive is core.primitives.jit_p:
            with core.set_current_trace(self):
                return core.jaxpr_as_fun(params["jaxpr"])(*args)
        if primitive.name in ("cond", "scan", "while"):
            raise NotImplementedError("A kernel uses the `when`, `cond`, `fori_loop` and `while_loop` of `simt`.")
        operands = [operand_of(x) for x in args]
        if primitive.name in _COMPOSITES:
            with core.set_current_trace(self):
                return _COMPOSITES[primitive.name](*self.values(operands))
        dtypes = [operand.dtype for operand in operands]
        if primitive.name == "select_n":
            check_condition(operands[0])
            dtypes = dtypes[1:]
        if len(set(dtypes)) > 1:
            raise TypeError(f"`{primitive}` needs operands of one dtype, and got {dtypes}.")
        new_dtype = params.get("new_dtype")
        if new_dtype is not None and new_dtype == dtypes[0]:
            return Value(self, operands[0])
        return self.operation(primitive.name, operands, new_dtype)


_current = contextvars.ContextVar[Recorder]("recorder")


def recorder() -> Recorder:
    """That of the kernel which is being traced."""
    return _current.get()


def apply(primitive: str, *operands: Scalar, dtype: np.dtype | None = None) -> jax.Array:
    """As lax's function, without its checks, which take most of its time. It is for what kernels do very often."""
    return recorder().operation(primitive, [operand_of(x) for x in operands], dtype)


def record(function: Callable[..., None], dtypes: Sequence[np.dtype]) -> Region:
    """What a thread does in a function of scalars."""
    trace = Recorder()

    def without_results(*arguments: jax.Array) -> Sequence[Scalar]:
        function(*arguments)
        return []

    outer = _current.set(trace)
    try:
        with core.set_current_trace(trace):
            return trace.region(without_results, dtypes)
    finally:
        _current.reset(outer)

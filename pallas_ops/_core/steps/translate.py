"""Rewrites JAX's equations as a program's operations, or says which of them the kernels lack."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend import core, source_info_util

from pallas_ops._core.steps import moves, table
from pallas_ops._core.steps.complex import Complex
from pallas_ops._core.steps.moves import Unsupported
from pallas_ops._core.steps.program import Builder, Kind, Value
from pallas_ops._core.trees import ArrayType, PyTree

type Number = Value | Complex
type Atom = core.Var | core.Literal
type Params = Mapping[str, PyTree]

KINDS: dict[str, Kind] = {
    "float32": "f32",
    "bfloat16": "f32",
    "float16": "f32",
    "complex64": "f32",
    "int32": "s32",
    "bool": "pred",
}
# These say where arrays lie, or what a checkpoint keeps.
ANNOTATIONS = "copy", "name", "reshard", "pvary", "sharding_constraint", "optimization_barrier"
# Derivatives have been taken by now, so the two that change only those do nothing either.
_IDENTITIES = *ANNOTATIONS, "stop_gradient", "pallas_ops_saved_like"
# A primitive that runs a jaxpr once, and its parameter that holds it.
BODIES = {
    "jit": "jaxpr",
    "closed_call": "call_jaxpr",
    "remat2": "jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
}


def type_of(atom: Atom) -> ShapedArray:
    assert isinstance(atom.aval, ShapedArray)
    return atom.aval


def kind_of(dtype: np.dtype) -> Kind:
    if str(dtype) not in KINDS:
        raise Unsupported(f"{dtype} values")
    return KINDS[str(dtype)]


def parts(x: Number) -> list[Value]:
    return [x.real, x.imag] if isinstance(x, Complex) else [x]


def _joined(values: Sequence[Value]) -> Number:
    return Complex(*values) if len(values) == 2 else values[0]


def new_input(builder: Builder, like: ArrayType) -> Number:
    count = 2 if like.dtype == np.complex64 else 1
    return _joined([builder.input(kind_of(like.dtype), like.shape) for _ in range(count)])


def where(equation: core.JaxprEqn) -> str:
    """The operation and the user's line, for a message."""
    return f"{equation.primitive.name} at {source_info_util.summarize(equation.source_info)}"


def translate(builder: Builder, jaxpr: core.Jaxpr, arguments: Sequence[Number]) -> list[Number]:
    """Adds a jaxpr's operations to a program, and returns its results."""
    constants = [_constant(builder, value) for value in jaxpr.consts]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments], strict=True))
    for equation in jaxpr.eqns:
        translate_equation(builder, equation, values)
    return [read(builder, atom, values) for atom in jaxpr.outvars]


def read(builder: Builder, atom: Atom, values: Mapping[core.Var, Number]) -> Number:
    if isinstance(atom, core.Literal):
        return _constant(builder, np.asarray(atom.val).astype(type_of(atom).dtype))
    return values[atom]


def translate_equation(builder: Builder, equation: core.JaxprEqn, values: dict[core.Var, Number]) -> None:
    """Adds its results to `values`, which has its operands."""
    name = equation.primitive.name
    operands = [read(builder, atom, values) for atom in equation.invars]
    results: Sequence[Number]
    if name in BODIES:
        results = translate(builder, equation.params[BODIES[name]], operands)
    else:
        try:
            results = _apply(builder, equation, operands)
        except Unsupported as lack:
            raise Unsupported(f"{lack}, for {where(equation)}" if str(lack) else where(equation)) from None
    for variable, result in zip(equation.outvars, results, strict=True):
        values[variable] = _joined([moves.full(part, type_of(variable).shape) for part in parts(result)])


def _constant(builder: Builder, value: jax.typing.ArrayLike) -> Number:
    """The step's own arrays are operands by now. What is left belongs to a derivative rule."""
    if isinstance(value, jax.core.Tracer) or np.size(value) != 1:
        raise Unsupported("a derivative rule that closes over an array")
    array = np.asarray(value)
    if array.dtype == np.complex64:
        return Complex(*(moves.full(builder.constant(x.item(), "f32"), array.shape) for x in (array.real, array.imag)))
    # Under `jax_enable_x64`, a Python number is 64 bits wide until it meets an array.
    kind = kind_of(np.dtype({"float64": "float32", "int64": "int32"}.get(array.dtype.name, array.dtype)))
    return moves.full(builder.constant(array.item(), kind), array.shape)


def _apply(builder: Builder, equation: core.JaxprEqn, operands: Sequence[Number]) -> Sequence[Number]:
    name = equation.primitive.name
    params = equation.params
    for variable in equation.outvars:
        kind_of(type_of(variable).dtype)
    if name in _IDENTITIES:
        return operands
    if name in moves.LINEAR:
        rule, names = moves.LINEAR[name]
        return _on_each_part(functools.partial(rule, **{key: params[key] for key in names}), operands)
    if name in _OTHERS:
        return [_OTHERS[name](equation, *operands)]
    if name in moves.REDUCTIONS and isinstance(operands[0], Value):
        return [moves.reduce(moves.REDUCTIONS[name], operands[0], params["axes"])]
    rules = table.BY_DTYPE.get(str(type_of(equation.invars[0]).dtype), {}) if operands else {}
    if name not in rules:
        raise Unsupported
    settings = [params[table.PARAMETERS[name]]] if name in table.PARAMETERS else []
    return [rules[name](*operands, *settings)]


def _on_each_part(rule: Callable[..., Value | list[Value]], operands: Sequence[Number]) -> list[Number]:
    results = [rule(*own) for own in zip(*map(parts, operands), strict=True)]
    return list(map(_joined, zip(*(own if isinstance(own, list) else [own] for own in results), strict=True)))


def _convert(equation: core.JaxprEqn, x: Number) -> Number:
    """Nothing is rounded to 16 bits until it is stored."""
    dtype = type_of(equation.outvars[0]).dtype
    if dtype == np.complex64:
        return x if isinstance(x, Complex) else Complex(x.to("f32"), x.builder.constant(0, "f32"))
    if isinstance(x, Complex) and dtype == np.bool_:
        return x.real.to("pred") | x.imag.to("pred")
    return parts(x)[0].to(kind_of(dtype))


def _bitcast(equation: core.JaxprEqn, x: Value) -> Value:
    dtypes = type_of(equation.invars[0]).dtype, type_of(equation.outvars[0]).dtype
    if not all(dtype in (np.float32, np.int32) for dtype in dtypes):
        raise Unsupported
    return x.builder.apply("bitcast", x, kind=kind_of(dtypes[1]))


def _select(_equation: core.JaxprEqn, which: Value, first: Number, *others: Number) -> Number:
    chosen = first
    for number, case in enumerate(others, 1):
        is_chosen = which if which.kind == "pred" else which >= number
        (chosen,) = _on_each_part(is_chosen.select, [case, chosen])
    return chosen


def _dot(equation: core.JaxprEqn, lhs: Number, rhs: Number) -> Number:
    lhs, rhs = _convert(equation, lhs), _convert(equation, rhs)
    if type_of(equation.outvars[0]).dtype == np.bool_:
        raise Unsupported
    dot = functools.partial(moves.dot_general, dimension_numbers=equation.params["dimension_numbers"])
    if isinstance(lhs, Complex) and isinstance(rhs, Complex):
        real = dot(lhs.real, rhs.real) - dot(lhs.imag, rhs.imag)
        return Complex(real, dot(lhs.real, rhs.imag) + dot(lhs.imag, rhs.real))
    return dot(*parts(lhs), *parts(rhs))


def _known_indices(x: Value) -> list[int]:
    """The elements of an array of indices, which must not depend on the data."""
    operation = x.operation
    if operation.name == "constant":
        return [int(operation.constant)]
    if operation.name in ("broadcast", "reshape", "concatenate") and len(x.shape) <= 1:
        indices = [index for piece in x.operands for index in _known_indices(piece)]
        if len(indices) == np.prod(x.shape):
            return indices
    raise Unsupported("an index that is not a constant")


def _window(x: Value, starts: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """As lax moves a window that sticks out."""
    return [min(max(start, 0), size - length) for start, size, length in zip(starts, x.shape, sizes, strict=True)]


def _slice_at(x: Value, starts: Sequence[int], sizes: Sequence[int]) -> Value:
    return moves.slice_(x, starts, list(map(operator.add, starts, sizes)), None)


def _scattered_starts(x: Value, indices: Value, axes: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """Of the one window of a gather or a scatter, as `x.at[:, 0]` gives."""
    if len(indices.shape) != 1:
        raise Unsupported("an array of indices")
    by_axis = dict(zip(axes, _known_indices(indices), strict=True))
    starts = [by_axis.get(axis, 0) for axis in range(len(x.shape))]
    if starts != _window(x, starts, sizes):
        raise Unsupported("an index that is out of bounds")
    return starts


def _gather(equation: core.JaxprEqn, x: Number, indices: Value) -> Number:
    axes: lax.GatherDimensionNumbers = equation.params["dimension_numbers"]
    sizes = equation.params["slice_sizes"]
    starts = _scattered_starts(parts(x)[0], indices, axes.start_index_map, sizes)
    return _joined([moves.squeeze(_slice_at(part, starts, sizes), axes.collapsed_slice_dims) for part in parts(x)])


def _scatter(combine: Callable[[Value, Value], Value], equation: core.JaxprEqn, *operands: Number) -> Number:
    x, (indices,), update = map(parts, operands)
    axes: lax.ScatterDimensionNumbers = equation.params["dimension_numbers"]
    lengths = iter(update[0].shape)
    sizes = tuple(1 if axis in axes.inserted_window_dims else next(lengths, 1) for axis in range(len(x[0].shape)))
    starts = _scattered_starts(x[0], indices, axes.scatter_dims_to_operand_dims, sizes)
    return _joined([moves.updated(a, moves.reshape(b, sizes), starts, combine) for a, b in zip(x, update, strict=True)])


_OTHERS: dict[str, Callable[..., Number]] = {
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
    "select_n": _select,
    "dot_general": _dot,
    "gather": _gather,
    "scatter": functools.partial(_scatter, lambda _old, new: new),
    "scatter-add": functools.partial(_scatter, operator.add),
}

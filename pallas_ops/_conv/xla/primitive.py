"""A twin of lax's convolution primitive. Each rule is lax's own, with the twin in the place of what that emits."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax import lax
from jax.experimental import jet
from jax.extend import core
from jax.extend.core.primitives import conv_general_dilated_p
from jax.extend.mlir import ir
from jax.interpreters import ad, batching, mlir, xla

from pallas_ops._conv.xla import partitioned, shifted
from pallas_ops._conv.xla.equation import Equation
from pallas_ops._core import checks, meshes, partitioner
from pallas_ops._core.trees import Arrays, PyTree

_twin_p = core.Primitive("conv_general_dilated")  # It has the parameters of an `Equation`, and `may_shift`.


def convolve(equation: Equation, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return _twin_p.bind(lhs, rhs, **vars(equation), may_shift=False)


def convolving_with[R](function: Callable[..., R], *operands: PyTree, may_shift: bool) -> R:
    """`function(*operands)`, with the twin for each convolution that it binds itself, outside any `jit`.

    Args:
      function: Traced once.
      operands: Pytrees of arrays.
      may_shift: Whether a small depthwise window may become a sum of shifted slices, where that is faster.
    """

    def replaced(equation: core.JaxprEqn) -> core.JaxprEqn:
        if equation.primitive is not conv_general_dilated_p:
            return equation
        return equation.replace(primitive=_twin_p, params=equation.params | {"may_shift": may_shift})

    jaxpr, types = jax.make_jaxpr(function, return_shape=True)(*operands)
    results = core.jaxpr_as_fun(jaxpr.replace(eqns=list(map(replaced, jaxpr.eqns))))(*jax.tree.leaves(operands))
    return jax.tree.unflatten(jax.tree.structure(types), results)


def _with_lax(params: dict[str, PyTree]) -> Callable[[jax.Array, jax.Array], jax.Array]:
    return Equation(**params).with_lax


def _batch(operands: Arrays, dims: Sequence[int | None], *, may_shift: bool, **params: PyTree) -> tuple[jax.Array, int]:
    return convolving_with(jax.vmap(_with_lax(params), tuple(dims)), *operands, may_shift=may_shift), 0


def _transpose(cotangent: jax.Array, lhs: PyTree, rhs: PyTree, *, may_shift: bool, **params: PyTree) -> list[PyTree]:
    """One operand is linear, and stands for its type alone."""
    transpose = ad.primitive_transposes[conv_general_dilated_p]
    if type(cotangent) is ad.Zero:
        return [None, None]
    if ad.is_undefined_primal(lhs):
        return convolving_with(lambda dy, rhs: transpose(dy, lhs, rhs, **params), cotangent, rhs, may_shift=may_shift)
    return convolving_with(lambda dy, lhs: transpose(dy, lhs, rhs, **params), cotangent, lhs, may_shift=may_shift)


def _jet(operands: Arrays, series: Sequence[Arrays], *, may_shift: bool, **params: PyTree) -> tuple[jax.Array, Arrays]:
    rule = functools.partial(jet.jet, _with_lax(params), factorial_scaled=False)
    return convolving_with(rule, operands, series, may_shift=may_shift)


def _cropped(equation: Equation, lhs: jax.Array) -> tuple[Equation, jax.Array]:
    """Applies the padding of each undilated axis that is cropped at its start and padded at its end.

    On a CPU, JAX 0.11.2 may read past the end of such an axis, in place of the zeros.
    """
    padding = list(equation.padding)
    edges = [(0, 0, 0)] * lhs.ndim
    for number, axis in enumerate(equation.dimension_numbers.lhs_spec[2:]):
        low, high = padding[number]
        if not checks.shape_limit((low, high)) and low < 0 < high and equation.lhs_dilation[number] == 1:
            edges[axis] = low, high, 0
            padding[number] = 0, 0
    if tuple(padding) == equation.padding or 0 in lhs.shape:
        return equation, lhs
    return dataclasses.replace(equation, padding=tuple(padding)), lax.pad(lhs, np.zeros((), lhs.dtype), edges)


def _on_one_device(equation: Equation, lhs: jax.Array, rhs: jax.Array, *, is_cpu: bool, may_shift: bool) -> jax.Array:
    if is_cpu:
        equation, lhs = _cropped(equation, lhs)
    if may_shift:
        return shifted.convolve(equation, lhs, rhs, most_taps=shifted.MOST_TAPS_ON_CPU if is_cpu else 1)
    return equation.with_lax(lhs, rhs)


def _lower(
    ctx: mlir.LoweringRuleContext, *operands: ir.Value, is_cpu: bool, may_shift: bool, **params: PyTree
) -> Sequence[ir.Value]:
    equation = Equation(**params)
    lhs, rhs = partitioner.types_of(ctx.avals_in)
    (result,) = partitioner.types_of(ctx.avals_out)
    mesh = meshes.mesh_of([lhs, rhs])
    convolve = functools.partial(_on_one_device, is_cpu=is_cpu, may_shift=may_shift)
    is_spread = partitioner.undecided_devices(ctx) * meshes.size_of(mesh, mesh.explicit_axes) > 1
    if is_spread and 0 not in (*lhs.shape, *rhs.shape, *result.shape):
        return partitioned.lower(ctx, operands, equation, convolve, facts=(equation, may_shift))
    return mlir.lower_fun(functools.partial(convolve, equation), multiple_results=False)(ctx, *operands)


_twin_p.def_impl(functools.partial(xla.apply_primitive, _twin_p))
_twin_p.def_effectful_abstract_eval(
    lambda *types, may_shift, **params: conv_general_dilated_p.abstract_eval(*types, **params)
)
ad.defjvp(
    _twin_p,
    lambda tangent, _lhs, rhs, **params: _twin_p.bind(tangent, rhs, **params),
    lambda tangent, lhs, _rhs, **params: _twin_p.bind(lhs, tangent, **params),
)
ad.primitive_transposes[_twin_p] = _transpose
batching.primitive_batchers[_twin_p] = _batch
jet.jet_rules[_twin_p] = _jet  # type: ignore[assignment]
mlir.register_lowering(_twin_p, functools.partial(_lower, is_cpu=False))
mlir.register_lowering(_twin_p, functools.partial(_lower, is_cpu=True), platform="cpu")

"""Makes `jax.checkpoint` save our result wherever it would save that of the primitive which we replace.

A policy such as `dots_saveable` knows only lax's primitives. So the result passes through an identity, which asks the
policy about lax's equation in place of its own.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
from jax.ad_checkpoint import Saveable
from jax.core import AbstractValue
from jax.experimental import jet
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from pallas_ops._core.trees import PyTree


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Original:
    """An equation of lax's, as a policy sees it."""

    primitive: core.Primitive
    types: Sequence[AbstractValue]
    params: dict[str, PyTree]

    def __repr__(self) -> str:
        return self.primitive.name

    @classmethod
    def of(cls, function: Callable[..., jax.Array], *types: jax.ShapeDtypeStruct) -> "Original":
        """The equation that gives the result of `function`."""
        return cls.of_jaxpr(jax.make_jaxpr(function)(*types))

    @classmethod
    def of_jaxpr(cls, jaxpr: core.Jaxpr) -> "Original":
        equation = jaxpr.eqns[-1]
        return cls(equation.primitive, [x.aval for x in equation.invars], equation.params)


_saved_like_p = core.Primitive("pallas_ops_saved_like")


def saved_like(original: Original, result: jax.Array) -> jax.Array:
    """`result`, which a checkpoint saves if its policy would save the result of `original`."""
    return _saved_like_p.bind(result, original=original)


class _Placement(NamedTuple):
    """What JAX expects of a rule in `partial_eval_jaxpr_custom_rules`."""

    forward: core.JaxprEqn | None
    backward: core.JaxprEqn | None
    is_unknown: Sequence[bool]  # for each result, whether it depends on tangents
    is_in_backward: Sequence[bool]  # for each result, whether the backward pass computes it
    residuals: list[core.Var]  # the operands that must be saved for that


def _place(
    policy: Callable[..., object], is_unknown: Sequence[bool], is_in_backward: Sequence[bool], equation: core.JaxprEqn
) -> _Placement:
    (operand,) = equation.invars
    residuals = [operand] if isinstance(operand, core.Var) and not is_in_backward[0] else []
    if is_unknown[0]:
        return _Placement(None, equation, [True], [True], residuals)
    original = equation.params["original"]
    if policy(original.primitive, *original.types, **original.params) in (True, Saveable):
        return _Placement(equation, None, [False], [False], [])
    return _Placement(equation, equation, [False], [True], residuals)


_saved_like_p.def_impl(lambda result, original: result)
_saved_like_p.def_abstract_eval(lambda type_, original: type_)
mlir.register_lowering(_saved_like_p, lambda _ctx, result, original: [result])
ad.defjvp(_saved_like_p, lambda tangent, _result, original: tangent)
ad.primitive_transposes[_saved_like_p] = lambda cotangent, _result, original: [cotangent]
batching.defvectorized(_saved_like_p)
jet.deflinear(_saved_like_p)
partial_eval.partial_eval_jaxpr_custom_rules[_saved_like_p] = _place

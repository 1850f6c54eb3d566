"""A JAX trace that calls our convolution for lax's, and hands all else to the trace around it.

It has no tracers, so a function runs once and sees its own values. Bodies that JAX has already made into jaxprs are
traced a second time, if they hold a convolution.
"""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core, linear_util, source_info_util
from jax.extend.core import primitives

from pallas_ops._conv import sharded
from pallas_ops._conv.lax_api import conv_general_dilated
from pallas_ops._conv.op import ONE_GROUP
from pallas_ops._core import options
from pallas_ops._core.request import Request

# The primitives whose bodies we enter. Any other stays as it is, with all that it holds.
_TAKE_JAXPRS = {
    primitives.jit_p,
    primitives.closed_call_p,
    primitives.scan_p,
    primitives.cond_p,
    primitives.while_p,
    primitives.remat_p,
}
_TAKE_FUNCTIONS = {"custom_jvp_call", "custom_vjp_call", "shard_map"}


def with_our_convolutions(fun: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`fun(*args, **kwargs)`."""
    with core.take_current_trace() as parent, core.set_current_trace(_Trace(parent)):
        return fun(*args, **kwargs)


class _Trace(jax.core.Trace):
    def __init__(self, parent: Any):
        super().__init__()
        self.parent_trace, self.requires_low = parent, False  # The parent lowers what it needs to.

    def stage_value(self, val: Any) -> Any:
        with core.set_current_trace(self.parent_trace):
            return self.parent_trace.stage_value(val)

    def process_primitive(self, primitive: core.Primitive, args: Sequence[Any], params: dict[str, Any], /) -> Any:
        if primitive is primitives.conv_general_dilated_p and _is_replaced(params, map(jax.typeof, args)):
            with core.set_current_trace(self.parent_trace):
                if not _is_ours(source_info_util.current_name_stack()):
                    return _convolve(params, *args)
        elif primitive in _TAKE_JAXPRS and any(map(_holds_convolution, core.jaxprs_in_params(params))):
            with core.set_current_trace(self.parent_trace):
                params = {name: _retraced(param) for name, param in params.items()}
        return primitive.bind_with_trace(self.parent_trace, args, [jax.typeof(x) for x in args], params)

    def process_custom_jvp_call(self, primitive: Any, fun: Any, jvp: Any, args: Any, /, **params: Any) -> Any:
        return self.parent_trace.process_custom_jvp_call(primitive, *_rules(fun, jvp), args, **params)

    def process_custom_vjp_call(self, primitive: Any, fun: Any, fwd: Any, bwd: Any, args: Any, /, **params: Any) -> Any:
        return self.parent_trace.process_custom_vjp_call(primitive, *_rules(fun, fwd, bwd), args, **params)

    def process_shard_map(self, primitive: Any, fun: Any, args: Any, /, **params: Any) -> Any:
        body = functools.partial(with_our_convolutions, fun)
        return self.parent_trace.process_shard_map(primitive, body, args, **params)


def _is_ours(name_stack: source_info_util.NameStack) -> bool:
    """Whether one of our own calls has already chosen lax."""
    return sharded.SCOPE in str(name_stack)


def _dense_too() -> bool:
    """Whether convolutions with one group are replaced, or at least reported."""
    return options.current.value.implementation == "mosaic" or options.current.value.record is not None


def _is_replaced(params: dict[str, Any], types: Any) -> bool:
    """Weakly typed operands are left to lax, whose result then promotes as ours would not."""
    return (params["feature_group_count"] != 1 or _dense_too()) and not all(t.weak_type for t in types)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _convolve_once(settings: tuple[tuple[str, Any], ...], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    return conv_general_dilated(lhs, rhs, **dict(settings))


def _convolve(params: dict[str, Any], lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Layers that are alike share one trace, except under `explain`, where each has its row."""
    if not options.current.value.record:
        return _convolve_once(tuple(params.items()), lhs, rhs)
    if params["feature_group_count"] == 1 and options.current.value.implementation != "mosaic":  # as when it runs
        request = Request.of("conv_general_dilated", None, [lhs, rhs]).slower(ONE_GROUP)
        with jax.named_scope(sharded.SCOPE):
            return request.on_xla([lhs, rhs], primitives.conv_general_dilated_p.bind(lhs, rhs, **params))
    return conv_general_dilated(lhs, rhs, **params)


@linear_util.transformation2
def _rule(function: Callable[..., Any], given: options.Options, *args: Any) -> Any:
    with options.current(given):
        return with_our_convolutions(function, *args)


def _rules(*functions: linear_util.WrappedFun) -> Sequence[linear_util.WrappedFun]:
    """A function and its derivative rules, which JAX may call much later, outside the `options` that hold now."""
    if _is_ours(source_info_util.current_name_stack()):
        return functions
    return [_rule(function, options.current.value) for function in functions]


def _holds_convolution(jaxpr: Any) -> bool:
    return _evaluator(jaxpr) is not None


# By jaxpr and `_dense_too`. JAX caches traces by function, and programs by jaxpr, so each must stay the same object.
_evaluators: weakref.WeakKeyDictionary[Any, dict[bool, Callable[..., Any] | None]] = weakref.WeakKeyDictionary()


def _evaluator(jaxpr: Any) -> Callable[..., Any] | None:
    """The jaxpr as a function that calls our convolution, or None if it has nothing to replace."""
    known, key = _evaluators.setdefault(jaxpr, {}), _dense_too()
    if key not in known:
        changes = any(map(_changes, jaxpr.eqns))  # The function holds a copy, so that the entry can die with its key.
        known[key] = functools.partial(with_our_convolutions, core.jaxpr_as_fun(jaxpr.replace())) if changes else None
    return known[key]


def _changes(eqn: core.JaxprEqn) -> bool:
    if eqn.primitive is primitives.conv_general_dilated_p:
        found = _is_replaced(eqn.params, (x.aval for x in eqn.invars))
    else:
        is_entered = eqn.primitive in _TAKE_JAXPRS or eqn.primitive.name in _TAKE_FUNCTIONS
        found = is_entered and any(map(_holds_convolution, core.jaxprs_in_params(eqn.params)))
    return found and not _is_ours(eqn.source_info.name_stack)


def _retraced(param: Any) -> Any:
    """A primitive's parameter, with each jaxpr in it replaced by one of the same type that calls our convolution."""
    if type(param) is tuple:
        return tuple(map(_retraced, param))
    if not (isinstance(param, core.Jaxpr) and (evaluate := _evaluator(param))):
        return param
    new = jax.make_jaxpr(evaluate)(*param.in_avals)
    fits = new.in_avals == param.in_avals and new.out_avals == param.out_avals and len(new.consts) <= len(param.consts)
    return new if fits else param

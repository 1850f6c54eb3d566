"""A JAX trace that applies the rewrites, and hands all else to the trace around it.

It has no tracers, so a function runs once, on its own arguments. Bodies that JAX has already made into jaxprs are
traced a second time, if they hold something to replace.
"""

import functools
import weakref
from collections.abc import Callable, Sequence

import jax
from jax.extend import core, linear_util, source_info_util
from jax.extend.core import primitives

from pallas_ops._accelerate.rewrites import REWRITES, Results
from pallas_ops._core import compat, options, scopes

type Params = dict[str, object]

# The primitives whose bodies we enter. Any other stays as it is, with all that it holds.
# These are bound with their bodies as jaxprs.
_TAKE_JAXPRS = {
    primitives.jit_p,
    primitives.closed_call_p,
    primitives.scan_p,
    primitives.cond_p,
    primitives.while_p,
    primitives.remat_p,
}
# These are bound with functions, each through a method of its own. They go by name, as JAX does not export them all.
_TAKE_FUNCTIONS = {"custom_jvp_call", "custom_vjp_call", "shard_map"}


def rewriting[**P, R](fun: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> R:
    """`fun(*args, **kwargs)`, with the rewrites."""
    with core.take_current_trace() as parent, compat.at_same_level(_Trace(parent), parent):
        return fun(*args, **kwargs)


class _Trace(jax.core.Trace):
    def __init__(self, parent: jax.core.Trace):
        super().__init__()
        self.parent_trace = parent
        self.requires_low = False  # The parent lowers what it needs to.

    def stage_value(self, val: object) -> jax.Array:
        with core.set_current_trace(self.parent_trace):
            return self.parent_trace.stage_value(val)

    def process_primitive(self, primitive: core.Primitive, args: Sequence[jax.Array], params: Params, /) -> Results:
        """JAX calls this for each equation. A replacement runs under the parent, so that it is not replaced again."""
        types = [jax.typeof(x) for x in args]
        if primitive in REWRITES or primitive in _TAKE_JAXPRS:
            # In a body that is traced again, only an equation's names still say which scopes it was first traced in.
            names = source_info_util.current_name_stack()
            if not scopes.is_on_xla(names):
                with core.set_current_trace(self.parent_trace), options.current(options.within(names)):
                    if primitive in _TAKE_JAXPRS:
                        params = {name: _retraced(param) for name, param in params.items()}
                    if primitive in REWRITES and (replacement := REWRITES[primitive](*types, **params)):
                        return replacement(*args)
        return primitive.bind_with_trace(self.parent_trace, args, types, params)

    def process_custom_jvp_call(
        self,
        primitive: core.Primitive,
        fun: linear_util.WrappedFun,
        jvp: linear_util.WrappedFun,
        args: Sequence[jax.Array],
        /,
        **params: object,
    ) -> Results:
        fun, jvp = _with_rewrites(fun, jvp)
        return self.parent_trace.process_custom_jvp_call(primitive, fun, jvp, args, **params)

    def process_custom_vjp_call(
        self,
        primitive: core.Primitive,
        fun: linear_util.WrappedFun,
        fwd: linear_util.WrappedFun,
        bwd: linear_util.WrappedFun,
        args: Sequence[jax.Array],
        /,
        **params: object,
    ) -> Results:
        fun, fwd, bwd = _with_rewrites(fun, fwd, bwd)
        return self.parent_trace.process_custom_vjp_call(primitive, fun, fwd, bwd, args, **params)

    def process_shard_map(
        self, primitive: core.Primitive, fun: Callable[..., object], args: Sequence[jax.Array], /, **params: object
    ) -> Results:
        names = source_info_util.current_name_stack()
        if not scopes.is_on_xla(names):
            fun = functools.partial(_rewriting_under, fun, options.within(names))
        # JAX adds this method to each of its traces, and not to their base class.
        return self.parent_trace.process_shard_map(primitive, fun, args, **params)  # type: ignore[attr-defined]


def _rewriting_under[R](fun: Callable[..., R], given: options.Options, *args: object) -> R:
    with options.current(given):
        return rewriting(fun, *args)


def _with_rewrites(*functions: linear_util.WrappedFun) -> Sequence[linear_util.WrappedFun]:
    """A function and its derivative rules, which JAX may call much later, outside the `options` that hold now."""
    names = source_info_util.current_name_stack()
    if scopes.is_on_xla(names):
        return functions
    given = options.within(names)
    wrap = linear_util.transformation2(_rewriting_under)
    return [wrap(function, given) for function in functions]


def _retraced(param: object) -> object:
    """A primitive's parameter, with each jaxpr in it replaced by a rewritten one of the same type."""
    if type(param) is tuple:  # such as the branches of a `cond`
        return tuple(map(_retraced, param))
    if not isinstance(param, core.Jaxpr):
        return param
    evaluate = _evaluator(param)
    if evaluate is None:
        return param
    new = jax.make_jaxpr(evaluate)(*param.in_avals)
    has_same_type = new.in_avals == param.in_avals and new.out_avals == param.out_avals
    adds_constants = len(new.consts) > len(param.consts)  # which most bodies cannot hold
    return new if has_same_type and not adds_constants else param


type _Evaluator = Callable[..., Sequence[jax.Array]]

# JAX caches traces by function, and programs by jaxpr, so a jaxpr must keep the same evaluator.
_evaluators: weakref.WeakKeyDictionary[core.Jaxpr, dict[options.Options, _Evaluator | None]]
_evaluators = weakref.WeakKeyDictionary()


def _evaluator(jaxpr: core.Jaxpr) -> _Evaluator | None:
    """The jaxpr as a function that applies the rewrites, or None if it has nothing to replace."""
    known = _evaluators.setdefault(jaxpr, {})
    given = options.current.value
    if given not in known:
        known[given] = None
        if any(map(_changes, jaxpr.eqns)):
            copy = jaxpr.replace()  # The jaxpr itself would keep its own entry alive.
            known[given] = functools.partial(rewriting, core.jaxpr_as_fun(copy))
    return known[given]


def _changes(equation: core.JaxprEqn) -> bool:
    """Whether the trace would replace the equation, or anything in its bodies."""
    primitive = equation.primitive
    is_entered = primitive in _TAKE_JAXPRS or primitive.name in _TAKE_FUNCTIONS
    names = equation.source_info.name_stack
    if not (is_entered or primitive in REWRITES) or scopes.is_on_xla(names):
        return False
    with options.current(options.within(names)):
        if is_entered and any(map(_evaluator, core.jaxprs_in_params(equation.params))):
            return True
        types = [x.aval for x in equation.invars]
        return primitive in REWRITES and REWRITES[primitive](*types, **equation.params) is not None

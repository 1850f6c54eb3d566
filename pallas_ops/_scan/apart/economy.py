"""Says when a step should stay whole, because its loop is there to save memory or has nothing to gain."""

import math
from collections.abc import Iterable, Iterator

from jax.extend import core
from jax.extend.core import JaxprEqn
from jax.interpreters import batching

from pallas_ops._core.steps import moves, table
from pallas_ops._core.steps.translate import Atom, type_of, where
from pallas_ops._scan.apart.body import Body, size, variables
from pallas_ops._scan.apart.split import Delay, Loop, Split

# XLA fuses these with their neighbours, and so stores none of their results for its own sake.
_FUSED = {
    *table.FLOAT,
    *table.INTEGER,
    *table.COMPLEX,
    *moves.LINEAR,
    "select_n",
    "convert_element_type",
    "stop_gradient",
}
_PRODUCTS = {"dot_general", "conv_general_dilated", "pallas_ops"}
# Under `vmap` these would run both branches, or every step as long as the longest, or not at all.
_IN_TURN = "cond", "while", "scan", "callback", "ffi_call", "pallas_call", "shard_map", "rng_"
_SUMS = {"add", "add_any", "sub", "convert_element_type"}

# A gradient keeps several values a step for each of the carry's: an LSTM's has its gates, and more.
_MOST_GROWTH = 4
# The work outside the loops, in one step. A GPU takes about as long over either as over ten launches.
_LARGE_PRODUCTS = 10**10  # multiply-adds
_LARGE_ELEMENTS = 2**25


def outside(split: Split) -> list[JaxprEqn]:
    """The equations that would run for all steps at once."""
    body = split.body
    wanted = [*body.ys, *(body.new_carry[stage.carry] for stage in split.stages if isinstance(stage, Delay))]
    loops = [stage.body for stage in split.stages if isinstance(stage, Loop)]
    stored = {y for loop in loops for y in variables(loop.ys)}
    needed = body.needed_for([*wanted, *(x for loop in loops for x in loop.xs)], known=stored)
    return [body.equations[number] for number in needed if body.equations[number].outvars[0] not in split.fixed]


def _nested(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    for equation in equations:
        yield equation
        for jaxpr in core.jaxprs_in_params(equation.params):
            yield from _nested(jaxpr.eqns)


def obstacle(split: Split) -> str | None:
    """Why the work outside the loops cannot run for all steps at once, if it cannot."""
    for equation in _nested(outside(split)):
        name = equation.primitive.name
        is_mappable = equation.primitive in batching.fancy_primitive_batchers or name.startswith("custom_")
        # Keys of the kind "rbg" give other numbers under `vmap`.
        has_other_keys = any("rbg" in str(getattr(x.aval, "dtype", "")) for x in equation.invars)
        if not is_mappable or has_other_keys or name == "custom_partitioning" or any(part in name for part in _IN_TURN):
            return f"{where(equation)} has to run one step at a time"
    return None


def costlier(split: Split) -> str | None:
    """Why it is better that the step stays whole, if it is."""
    body = split.body
    equations = outside(split)
    every = list(_nested(equations))
    loops = [stage.body for stage in split.stages if isinstance(stage, Loop)]
    recurrent = [loop for loop in loops if not _only_accumulates(loop)]
    if not recurrent and any(equation.primitive.name in _PRODUCTS for equation in every):
        return "it only maps or sums the results of matrix products, which a loop does to save memory"

    largest = max((size(result) for equation in equations for result in equation.outvars), default=0)
    if largest > _LARGE_ELEMENTS or sum(map(_multiply_adds, every)) > _LARGE_PRODUCTS:
        return "its step is so large that it does not wait for launches"

    # In elements for one step: what would be stored anew, and what the gradient of `lax.scan` holds in any case.
    unfused = [result for equation in equations if equation.primitive.name not in _FUSED for result in equation.outvars]
    products = [result for equation in every if equation.primitive.name in _PRODUCTS for result in equation.outvars]
    streams = [x for loop in loops for x in (*loop.xs, *loop.ys)]
    added = _elements({*variables([*unfused, *products, *streams])} - {*body.xs, *variables(body.ys)})
    held = _elements([*body.xs, *body.ys, *(carry for loop in recurrent for carry in loop.carry)])
    if max(added, largest) > _MOST_GROWTH * held:
        return "doing the rest of its work for all steps at once would take more memory than the loop saves"
    return None


def _elements(atoms: Iterable[Atom]) -> int:
    return sum(map(size, atoms))


def _only_accumulates(loop: Body) -> bool:
    """Whether its carries are sums, with scalars for weights at most, of which only the totals are read."""

    def is_linear(equation: JaxprEqn) -> bool:
        if equation.primitive.name in ("mul", "div"):
            return any(size(atom) == 1 for atom in equation.invars)
        return equation.primitive.name in _SUMS

    from_carry = set(loop.carry)
    for equation in loop.equations:
        if not from_carry.isdisjoint(variables(equation.invars)):
            if not is_linear(equation):
                return False
            from_carry.update(equation.outvars)
    return not loop.ys


def _multiply_adds(equation: JaxprEqn) -> int:
    name = equation.primitive.name
    if name == "dot_general":
        (summed, _), _ = equation.params["dimension_numbers"]
        return size(equation.outvars[0]) * math.prod(type_of(equation.invars[0]).shape[axis] for axis in summed)
    if name == "conv_general_dilated":
        kernel = equation.invars[1]
        features = type_of(kernel).shape[equation.params["dimension_numbers"].rhs_spec[0]]
        return size(equation.outvars[0]) * size(kernel) // max(1, features)
    return 0

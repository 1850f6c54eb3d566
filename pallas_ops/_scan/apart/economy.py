"""Says when a step should stay whole, because its loop is there to save memory or has nothing to gain."""

from collections.abc import Iterable

from jax.extend.core import JaxprEqn

from pallas_ops._core.steps.translate import Atom, type_of
from pallas_ops._scan.apart.body import Body, is_fused, nested, size, variables, width
from pallas_ops._scan.apart.split import Split

_PRODUCTS = {"dot_general", "conv_general_dilated", "pallas_ops"}  # The last is any op of ours, such as a convolution.
_SUMS = {"add", "add_any", "sub", "convert_element_type"}

# A gradient keeps several values a step for each of the carry's: an LSTM's has its gates, and more.
_MOST_GROWTH = 4
_MOST_STORED = 2**30  # elements. A scan may never be differentiated, so it cannot count on more for a gradient's sake.
# The work outside the loops, in one step. A GPU takes about as long over either as over ten launches.
_LARGE_PRODUCTS = 10**10  # multiply-adds
_LARGE_ELEMENTS = 2**25


def costlier(split: Split, length: int, *, has_checkpoint: bool, by_loops: int = 0) -> str | None:
    """Why it is better that the step stays whole, if it is. Its loops store `by_loops` more elements for each step."""
    body = split.body
    equations = split.outside
    every = list(nested(equations))
    recurrent = [loop for loop in split.loops if not _only_accumulates(loop)]
    if not recurrent and any(equation.primitive.name in _PRODUCTS for equation in every):
        return "it only maps or sums the results of matrix products, which a loop does to save memory"

    largest = max((size(result) for equation in equations for result in equation.outvars), default=0)
    if largest > _LARGE_ELEMENTS or sum(map(_multiply_adds, every)) > _LARGE_PRODUCTS:
        return "its step is so large that it does not wait for launches"

    # In elements for one step: what would be stored anew, and what `lax.scan` and its gradient hold in any case.
    unfused = [result for equation in equations if not is_fused(equation) for result in equation.outvars]
    products = [result for equation in every if equation.primitive.name in _PRODUCTS for result in equation.outvars]
    streams = [x for loop in split.loops for x in (*loop.xs, *loop.ys)]
    added = max(largest, _elements({*variables([*unfused, *products, *streams])} - {*body.xs, *variables(body.ys)}))
    given = _elements([*body.xs, *body.ys])
    carried = _elements(carry for loop in recurrent for carry in loop.carry)
    for_gradient = carried if has_checkpoint else _MOST_GROWTH * carried
    if added + by_loops > _MOST_GROWTH * given + min(for_gradient, _MOST_STORED // length):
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

    from_carry = loop.following_from(loop.carry)
    return not loop.ys and all(is_linear(equation) for equation in loop.equations if equation.outvars[0] in from_carry)


def _multiply_adds(equation: JaxprEqn) -> int:
    name = equation.primitive.name
    if name == "dot_general":
        return size(equation.outvars[0]) * width(equation)
    if name == "conv_general_dilated":
        kernel = equation.invars[1]
        features = type_of(kernel).shape[equation.params["dimension_numbers"].rhs_spec[0]]
        return size(equation.outvars[0]) * size(kernel) // max(1, features)
    return 0

"""Chooses what the forward pass saves for the backward pass: the fewest bytes from which that can compute the rest.

That is a minimum cut between what only the forward pass has and what the derivative multiplies its cotangents by. A
value is saved in the dtype that the user's step gives it. For an LSTM it comes to the four sums and `c`.
"""

import collections
import math
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np
from jax.extend.core import JaxprEqn, Var

from pallas_ops._core.steps.translate import type_of
from pallas_ops._scan.apart.body import variables
from pallas_ops._scan.cells.scalars import is_float

# From a value that was rounded to be saved, these could take another branch than they did. So their results are saved.
_JUMPS = {"lt", "le", "gt", "ge", "eq", "ne", "sign", "floor", "ceil", "round", "rem", "atan2", "is_finite"}
_SOURCE = "source"
_SINK = "sink"

type _Capacities = dict[Hashable, dict[Hashable, float]]


def stored_dtype(value: Var) -> np.dtype:
    return np.dtype("bfloat16") if type_of(value).dtype == np.bool_ else type_of(value).dtype


def cheapest(
    equations: Sequence[JaxprEqn],
    needed: Collection[Var],
    *,
    passing: Collection[Var],
    streams: Collection[Var],
    operand: Var,
) -> list[Var]:
    """The values that the backward pass reads from memory.

    Args:
      equations: Those that no cotangent feeds. Their inputs that are not named here cost nothing to have again.
      needed: What the other equations read of them.
      passing: The inputs that exist only during the forward step: the states and the products.
      streams: The inputs that lie in memory, with a value for each unit.
      operand: It is saved in any case, for the matrices' gradient.
    """
    capacities: _Capacities = collections.defaultdict(dict)

    def connect(start: Hashable, end: Hashable, capacity: float = math.inf) -> None:
        capacities[start][end] = capacity
        capacities[end].setdefault(start, 0)

    def cost(value: Var) -> int:
        """A saved value is written and read. A stream is only read, but then its whole array has to stay in memory."""
        size = stored_dtype(value).itemsize
        if value is operand:
            return size
        return 2 * size + 1 if value in streams else 2 * size

    computed = [result for equation in equations for result in equation.outvars]
    values = [*passing, *streams, *computed]
    # Each value is two nodes, and cutting the edge between them means reading it from memory.
    for value in values:
        connect((value, "made"), value, cost(value))
    inexact = set(passing)  # what the backward pass may have with other last digits: all but copies of what it reads
    for equation in equations:
        operands = variables(equation.invars)
        may_differ = any(x in inexact and is_float(type_of(x)) for x in operands)
        for result in equation.outvars:
            for start in [_SOURCE] if may_differ and _jumps(equation) else operands:
                connect(start, (result, "made"))
        if not inexact.isdisjoint(operands) or equation.primitive.name != "convert_element_type":
            inexact.update(equation.outvars)
    for value in (*passing, *streams):
        connect(_SOURCE, (value, "made"))
    for value in needed:
        connect(value, _SINK)

    before = _before_the_cut(capacities)
    return [value for value in values if (value, "made") in before and value not in before]


def _jumps(equation: JaxprEqn) -> bool:
    """Whether an equation of floats gives results that jump."""
    return equation.primitive.name in _JUMPS or not is_float(type_of(equation.outvars[0]))


def _before_the_cut(capacities: _Capacities) -> Collection[Hashable]:
    """By Edmonds and Karp's maximum flow. Of equal cuts it finds the earliest: a sum, and not its saturated sigmoid."""
    while _SINK in (came_from := _reachable(capacities)):
        path = []
        end: Hashable = _SINK
        while end != _SOURCE:
            path.append((came_from[end], end))
            end = came_from[end]
        flow = min(capacities[start][end] for start, end in path)
        for start, end in path:
            capacities[start][end] -= flow
            capacities[end][start] += flow
    return came_from


def _reachable(capacities: _Capacities) -> Mapping[Hashable, Hashable]:
    came_from: dict[Hashable, Hashable] = {_SOURCE: _SOURCE}
    waiting: collections.deque[Hashable] = collections.deque([_SOURCE])
    while waiting:
        start = waiting.popleft()
        for end, capacity in capacities[start].items():
            if capacity > 0 and end not in came_from:
                came_from[end] = start
                waiting.append(end)
    return came_from

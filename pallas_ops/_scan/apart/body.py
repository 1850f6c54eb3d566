"""A scan's step as one flat list of equations."""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

import jax
from jax.extend import core, source_info_util
from jax.extend.core import JaxprEqn, Var

from pallas_ops._core.steps import moves, table
from pallas_ops._core.steps.translate import BODIES, Atom, type_of
from pallas_ops._core.trees import Arrays

_TRANSPARENT = "jit", "closed_call", "remat2"  # Calls with derivative rules of their own stay whole.
_FUSED = {
    *table.FLOAT,
    *table.INTEGER,
    *table.COMPLEX,
    *moves.LINEAR,
    "select_n",
    "convert_element_type",
    "stop_gradient",
}


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """`(consts, carry, xs) -> (new_carry, ys)`, for one step."""

    consts: Sequence[Var]
    carry: Sequence[Var]
    xs: Sequence[Var]
    equations: Sequence[JaxprEqn]
    new_carry: Sequence[Atom]
    ys: Sequence[Atom]

    @functools.cached_property
    def makers(self) -> dict[Var, int]:
        """The number of the equation that defines each variable."""
        return {result: number for number, equation in enumerate(self.equations) for result in equation.outvars}

    def needed_for(self, results: Iterable[Atom], known: Collection[Var] = ()) -> list[int]:
        """The numbers of the equations that lead from the inputs, or from `known` variables, to `results`."""
        found: set[int] = set()
        waiting = variables(results)
        while waiting:
            variable = waiting.pop()
            number = None if variable in known else self.makers.get(variable)
            if number is not None and number not in found:
                found.add(number)
                waiting += variables(self.equations[number].invars)
        return sorted(found)

    def following_from(self, sources: Iterable[Var]) -> set[Var]:
        """`sources`, and every variable that is computed from one of them."""
        found = set(sources)
        for equation in self.equations:
            if not found.isdisjoint(variables(equation.invars)):
                found.update(equation.outvars)
        return found

    @functools.cached_property
    def fixed(self) -> set[Var]:
        """The variables that are the same in every step. A carry that the step hands on untouched is one."""
        changing = [old for old, new in zip(self.carry, self.new_carry, strict=True) if new is not old]
        return {*self.consts, *self.carry, *self.makers} - self.following_from([*changing, *self.xs])

    def is_fixed(self, *atoms: Atom) -> bool:
        return self.fixed.issuperset(variables(atoms))

    @functools.cached_property
    def function(self) -> Callable[..., Arrays]:
        return function_of([*self.consts, *self.carry, *self.xs], self.equations, [*self.new_carry, *self.ys])


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """Each once, without the literals."""
    return list(dict.fromkeys(atom for atom in atoms if isinstance(atom, Var)))


def size(atom: Atom) -> int:
    return math.prod(type_of(atom).shape)


def width(product: JaxprEqn) -> int:
    """The terms in each sum of a `dot_general`."""
    (summed, _), _ = product.params["dimension_numbers"]
    return math.prod(type_of(product.invars[0]).shape[axis] for axis in summed)


def nested(equations: Iterable[JaxprEqn]) -> Iterator[JaxprEqn]:
    """These, and all that are inside them."""
    for equation in equations:
        yield equation
        for jaxpr in core.jaxprs_in_params(equation.params):
            yield from nested(jaxpr.eqns)


def is_fused(equation: JaxprEqn) -> bool:
    """Whether XLA fuses it with its neighbours, and so stores its result only for their sake."""
    return equation.primitive.name in _FUSED


def has_own_gradient(equation: JaxprEqn) -> bool:
    return any(inner.primitive.name == "custom_vjp_call" for inner in nested([equation]))


def function_of(inputs: Sequence[Var], equations: Sequence[JaxprEqn], results: Sequence[Atom]) -> Callable[..., Arrays]:
    info = core.DebugInfo("scan", "a part of its step", None, None)
    return core.jaxpr_as_fun(core.Jaxpr([], list(inputs), list(results), list(equations), debug_info=info))


@dataclasses.dataclass
class Flattener:
    """Copies the equations of a jaxpr and of the functions that it calls, with new variables."""

    equations: list[JaxprEqn] = dataclasses.field(default_factory=list)
    captured: dict[Var, jax.Array] = dataclasses.field(default_factory=dict)  # the arrays that those functions hold
    has_checkpoint: bool = False

    def body(self, jaxpr: core.Jaxpr, consts: int, carries: int) -> Body:
        """The first `consts` inputs of the step do not change. After them, the body takes what it has `captured`."""
        inputs = jaxpr.invars
        results = self.inline(jaxpr, inputs)
        carry = inputs[consts : consts + carries]
        xs = inputs[consts + carries :]
        return Body([*inputs[:consts], *self.captured], carry, xs, self.equations, results[:carries], results[carries:])

    def add_in_place_of(
        self, equation: JaxprEqn, function: Callable[..., jax.Array], arguments: Sequence[Atom]
    ) -> None:
        """Adds the equations of a function whose last one gives the same result as `equation`."""
        self.inline(jax.make_jaxpr(function)(*map(type_of, arguments)), arguments)
        self.equations[-1] = self.equations[-1].replace(outvars=equation.outvars)

    def inline(self, jaxpr: core.Jaxpr, arguments: Sequence[Atom], call: JaxprEqn | None = None) -> list[Atom]:
        renamed: dict[Var, Atom] = dict(zip(jaxpr.invars, arguments, strict=True))
        for variable, value in zip(jaxpr.constvars, jaxpr.consts, strict=True):
            renamed[variable] = captive = Var(variable.aval)
            self.captured[captive] = value

        def read(atom: Atom) -> Atom:
            return renamed[atom] if isinstance(atom, Var) else atom

        for equation in jaxpr.eqns:
            name = equation.primitive.name
            if call and not source_info_util.summarize(equation.source_info):
                equation = equation.replace(source_info=call.source_info)  # Inside `jax.numpy`, it has no user's line.
            operands = list(map(read, equation.invars))
            results: Sequence[Atom]
            if name in _TRANSPARENT:
                self.has_checkpoint |= name == "remat2"
                results = self.inline(equation.params[BODIES[name]], operands, equation)
            else:
                results = fresh = [Var(variable.aval) for variable in equation.outvars]
                self.equations.append(equation.replace(invars=operands, outvars=fresh))
            renamed.update(zip(equation.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))

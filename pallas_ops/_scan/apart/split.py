"""Finds the loops of a step.

Carries that depend on each other in a circle form a *circle*, and its *core* is the equations that lead from those
carries back to them. A core has to run step by step. Each loop starts as one, and then grows by the neighbouring work
that its `Judge` would rather do in the loop than pass through memory. A carry that is in no circle needs no loop.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Var

from pallas_ops._core.steps.translate import Atom, type_of
from pallas_ops._scan.apart.body import Body, has_own_gradient, size, variables

# Made of literals alone, their results cost a loop nothing, and tell it more than an operand would.
_FILLS = "broadcast_in_dim", "convert_element_type", "concatenate", "reshape"
_FILL_DTYPES = jnp.float32, jnp.bfloat16, jnp.float16, jnp.int32, bool  # Every kind of loop takes these.


@dataclasses.dataclass(frozen=True)
class Loop:
    carries: tuple[int, ...]  # their numbers in the whole step
    body: Body  # with the whole step's variables


@dataclasses.dataclass(frozen=True)
class Delay:
    """A carry whose new value does not depend on itself. It is that value, one step late."""

    carry: int


@dataclasses.dataclass(frozen=True)
class Counter:
    carry: int
    increment: Atom


type Stage = Loop | Delay | Counter


class Judge(Protocol):
    def lets_grow(self, loop: Body, grown: Body, joining: Sequence[JaxprEqn], *, is_before: bool) -> bool:
        """Whether a loop should take on some work that comes before it in the step, or after it."""


# Gives the judge for a loop with some core. It raises `Unsupported` if no kernel can take that.
type JudgeOf = Callable[[Body], Judge]


@dataclasses.dataclass(frozen=True)
class Split:
    body: Body
    stages: Sequence[Stage]  # Each needs only those before it.

    @property
    def loops(self) -> list[Body]:
        return [stage.body for stage in self.stages if isinstance(stage, Loop)]

    @functools.cached_property
    def outside(self) -> list[JaxprEqn]:
        """The equations that run for all steps at once."""
        body = self.body
        delayed = [body.new_carry[stage.carry] for stage in self.stages if isinstance(stage, Delay)]
        stored = {y for loop in self.loops for y in variables(loop.ys)}
        needed = body.needed_for([*body.ys, *delayed, *(x for loop in self.loops for x in loop.xs)], known=stored)
        return [body.equations[number] for number in needed if body.equations[number].outvars[0] not in body.fixed]


def split(body: Body, judge_of: JudgeOf) -> Split:
    return _Splitter(body).split(judge_of)


class _Members(NamedTuple):
    """A loop in the making, by the numbers of its carries and of its equations."""

    carries: frozenset[int] = frozenset()
    equations: frozenset[int] = frozenset()

    def plus(self, other: "_Members") -> "_Members":
        return _Members(self.carries | other.carries, self.equations | other.equations)


class _Splitter:
    def __init__(self, body: Body) -> None:
        self.body = body
        self.live = body.needed_for([*body.new_carry, *body.ys])
        changing = [number for number, old in enumerate(body.carry) if old not in body.fixed]

        # For each variable that changes from step to step, the carries that it is computed from within one step.
        self.sources: dict[Var, frozenset[int]] = {x: frozenset() for x in body.xs}
        self.sources |= {body.carry[number]: frozenset([number]) for number in changing}
        self.fills: set[int] = set()  # the equations that make an array of literals
        for number in self.live:
            equation = body.equations[number]
            if not body.is_fixed(*equation.invars):
                self.sources |= dict.fromkeys(equation.outvars, self._sources_of(equation.invars))
            elif self._is_fill(equation):
                self.fills.add(number)

        # For each carry, those that it is computed from over any number of steps.
        self.history = {number: self._sources_of([body.new_carry[number]]) for number in changing}
        for middle in changing:
            for number, own in self.history.items():
                if middle in own:
                    self.history[number] = own | self.history[middle]

        self.done = _Members()  # what earlier stages have
        self.circles = [self._circle(number) for number in changing]
        self.circle_of = {number: circle for circle in self.circles for number in circle.equations}

    def _is_fill(self, equation: JaxprEqn) -> bool:
        if equation.primitive.name not in _FILLS or type_of(equation.outvars[0]).dtype not in _FILL_DTYPES:
            return False
        return all(self.body.makers.get(x) in self.fills for x in variables(equation.invars))

    def _sources_of(self, atoms: Iterable[Atom]) -> frozenset[int]:
        return frozenset().union(*(self.sources.get(variable, ()) for variable in variables(atoms)))

    def _circle(self, carry: int) -> _Members:
        """The circle of a carry, with its core. A carry that is in none stands alone, with no equations."""
        carries = frozenset([carry, *(other for other in self.history[carry] if carry in self.history[other])])
        feeding = self.body.needed_for(self.body.new_carry[number] for number in carries)
        core = [n for n in feeding if not carries.isdisjoint(self._sources_of(self.body.equations[n].invars))]
        return _Members(carries, frozenset(core))

    def split(self, judge_of: JudgeOf) -> Split:
        def rank(circle: _Members) -> tuple[int, int]:
            """What a circle is computed from has a shorter history. Among equals, delays and counters come first."""
            return len(circle.carries | self.history[min(circle.carries)]), len(circle.equations)

        found: list[Delay | Counter | _Members] = []
        for circle in sorted(self.circles, key=rank):
            if circle.carries <= self.done.carries:
                continue
            if stage := self._without_loop(circle):
                found.append(stage)
                self.done = self.done.plus(circle)
            else:
                judge = judge_of(self._as_body(circle))
                loop = self._with_work_after(circle, judge)
                found.append(self._with_work_before(loop, judge))  # which a later loop may take on too
                self.done = self.done.plus(loop)
        return Split(self.body, self._with_outputs(found))

    def _without_loop(self, circle: _Members) -> Delay | Counter | None:
        if len(circle.carries) > 1:
            return None
        (carry,) = circle.carries
        if carry not in self.history[carry]:
            return Delay(carry)
        old = self.body.carry[carry]
        equation, *others = (self.body.equations[number] for number in circle.equations)
        if others or equation.primitive.name != "add" or not jnp.issubdtype(type_of(old).dtype, jnp.integer):
            return None  # Floats round in every step, so they have to be added in turn.
        increments = [atom for atom in equation.invars if atom is not old]
        is_counter = len(increments) == 1 and self.body.is_fixed(*increments)
        return Counter(carry, increments[0]) if is_counter else None

    def _inside(self, loop: _Members) -> set[Var]:
        results = (result for number in loop.equations for result in self.body.equations[number].outvars)
        return {*results, *(self.body.carry[number] for number in loop.carries)}

    def _inputs(self, loop: _Members) -> list[Var]:
        inside = self._inside(loop)
        operands = [atom for number in sorted(loop.equations) for atom in self.body.equations[number].invars]
        return [variable for variable in variables(operands) if variable not in inside]

    def _as_body(self, loop: _Members, ys: Sequence[Var] | None = None) -> Body:
        """Until it is known which `ys` are wanted, they are all the results that the loop does not use itself."""
        body = self.body
        makers = (body.makers.get(variable) for variable in self._inputs(loop))
        fills = [body.equations[number].outvars[0] for number in makers if number in self.fills]
        loop = loop.plus(_Members(equations=frozenset(body.needed_for(fills))))
        equations = [body.equations[number] for number in sorted(loop.equations)]
        carries = sorted(loop.carries)
        new_carry = [body.new_carry[number] for number in carries]
        if ys is None:
            used = {*variables(new_carry), *variables(atom for equation in equations for atom in equation.invars)}
            ys = [result for equation in equations for result in equation.outvars if result not in used]
        inputs = self._inputs(loop)
        consts = [variable for variable in inputs if variable in body.fixed]
        xs = [variable for variable in inputs if variable not in body.fixed]
        return Body(consts, [body.carry[number] for number in carries], xs, equations, new_carry, ys)

    def _offer(self, loop: _Members, joining: _Members, judge: Judge, *, is_before: bool) -> _Members:
        grown = loop.plus(joining)
        equations = [self.body.equations[number] for number in sorted(joining.equations)]
        # In `shard_map`, its gradient is a sum over devices, which cannot be in a kernel.
        if any(equation.primitive.name == "pvary" for equation in equations):
            return loop
        is_taken = judge.lets_grow(self._as_body(loop), self._as_body(grown), equations, is_before=is_before)
        return grown if is_taken else loop

    def _with_work_after(self, loop: _Members, judge: Judge) -> _Members:
        """Offers one equation, or one whole circle, at a time. All else that it reads must be ready by then."""
        for number in self.live:
            joining = self.circle_of.get(number) or _Members(equations=frozenset([number]))
            is_complete = number == max(joining.equations)  # A circle's turn comes with its last equation.
            if not is_complete or number in self.done.equations | loop.equations:
                continue
            inside = self._inside(loop)
            inputs = set(self._inputs(joining))
            if inputs & inside and self._sources_of(inputs - inside) <= self.done.carries:
                loop = self._offer(loop, joining, judge, is_before=False)
        return loop

    def _with_work_before(self, loop: _Members, judge: Judge) -> _Members:
        for number in reversed(self.live):
            results = self.body.equations[number].outvars
            is_free = results[0] not in self.body.fixed and number not in self.done.equations
            is_read = is_free and not set(results).isdisjoint(self._inputs(loop))
            # Such work may also run elsewhere, which a gradient's own rule must not.
            if is_read and not has_own_gradient(self.body.equations[number]):
                loop = self._offer(loop, _Members(equations=frozenset([number])), judge, is_before=True)
        return loop

    def _with_outputs(self, found: Sequence[Delay | Counter | _Members]) -> list[Stage]:
        """Gives each loop the outputs that the step's `ys` and later stages need, starting from the last."""
        body = self.body
        offered = {stage: self._worth_storing(stage) for stage in found if isinstance(stage, _Members)}
        stored = {variable for own in offered.values() for variable in own}
        wanted = list(body.ys)
        stages: list[Stage] = []
        for stage in reversed(found):
            if not isinstance(stage, _Members):
                stages.append(stage)
                wanted += [body.new_carry[stage.carry]] if isinstance(stage, Delay) else []
                continue
            outside = (body.equations[number] for number in body.needed_for(wanted, known=stored))
            read = variables([*wanted, *(atom for equation in outside for atom in equation.invars)])
            ys = [variable for variable in read if variable in offered[stage]]
            needed = body.needed_for([*ys, *(body.new_carry[number] for number in stage.carries)])
            loop = self._as_body(stage._replace(equations=stage.equations.intersection(needed)), ys)
            stages.append(Loop(tuple(sorted(stage.carries)), loop))
            wanted += loop.xs
        return stages[::-1]

    def _worth_storing(self, loop: _Members) -> set[Var]:
        """A value that is larger than the carry, or that the carry does not feed, is cheaper to compute again."""
        most = max(size(self.body.carry[number]) for number in loop.carries)
        return {x for x in self._inside(loop) if size(x) <= most and not self.sources[x].isdisjoint(loop.carries)}

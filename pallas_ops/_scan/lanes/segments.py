"""An associative loop as the binding sees it. With too few lanes to fill the card, it cuts time into *segments*.

Its carry is a flag that says whether it has started, and then the running result, which is also its `ys`.

| Forward launch | Gives |
|---|---|
| Each segment by itself | Its total |
| A short loop over the totals | The state before each segment |
| Each segment from that state | The outputs |

The backward pass does the same for cotangents, which are linear. Each segment first finds what its own outputs send
to its start. The short loop's backward pass takes those through the segments before, and then every segment runs
again from its true cotangent.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import associative_scan as lax_associative_scan  # by now, since users may put ours in its place

from pallas_ops._core import binding
from pallas_ops._core.card import Card
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.trees import Arrays, PyTree
from pallas_ops._scan.lanes import plan as planning
from pallas_ops._scan.lanes import planes
from pallas_ops._scan.lanes.op import Arguments, Data, Loop, filled, is_wanted, launch_cotangents
from pallas_ops._scan.lanes.passes import BackwardPass, Numbers, Pass
from pallas_ops._scan.lanes.plan import Plan, Problem
from pallas_ops._scan.lanes.step import Inputs, Outputs

# Segments move up to twice the bytes. That pays while a step waits for its own latency and not for memory.
_FEW_THREADS = 12  # on each multiprocessor
_SHORTEST_CUT = 1024  # steps. Fewer take no longer than the other launches.
_BUSY_THREADS = 128  # on each multiprocessor, to draw its share of the memory's rate
_MOST_BLOCKS = 16  # on each multiprocessor

# With fewer threads and more steps than these, lax is faster, as timed.
_FEWEST_THREADS = 4
_LONGEST_WITH_FEWEST = 2**20


def _threads(problem: Problem) -> int:
    return math.prod(problem.lanes) * problem.step.sized.least_spread


def _segments(card: Card, problem: Problem) -> int:
    threads = _threads(problem)
    if threads > _FEW_THREADS * card.multiprocessors or problem.length < _SHORTEST_CUT:
        return 1
    # A block has one segment. With more segments than steps in each, the loop over their totals would take longest.
    to_fill = _BUSY_THREADS * card.multiprocessors // threads
    most = min(to_fill, _MOST_BLOCKS * card.multiprocessors, math.isqrt(problem.length))
    return ceil_div(problem.chunks, ceil_div(problem.chunks, most))  # so that none is empty


class _Problems(NamedTuple):
    totals: Problem
    starts: Problem
    main: Problem

    @classmethod
    def of(cls, whole: Problem, count: int) -> "_Problems":
        states = tuple(
            jax.ShapeDtypeStruct((count, *t.shape[1:]), planning.state_dtype(t.dtype)) for t in whole.outputs.carry
        )
        totals = dataclasses.replace(whole, outputs=whole.outputs._replace(carry=states))
        streams = tuple(jax.eval_shape(_as_streams, states))
        starts = dataclasses.replace(
            whole,
            step=whole.step.with_planes,
            length=count,
            time_axis=0,
            chunk=planning.chunk_for(whole.step.with_planes, count),
            inputs=whole.inputs._replace(xs=streams),
            outputs=whole.outputs._replace(ys=streams),
        )
        return cls(totals, starts, dataclasses.replace(totals, inputs=whole.inputs._replace(carry=states)))


def _as_streams(states: Arrays) -> Arrays:
    """From a carry for each segment to `xs` with a step for each. They leave out the flag."""
    return [jnp.moveaxis(x, 0, 2) for x in states[1:]]


def _as_states(flag: jax.Array, streams: Arrays) -> Arrays:
    return [flag, *(jnp.moveaxis(x, 2, 0) for x in streams)]


def _are_used(arrays: Sequence[Numbers | None]) -> tuple[bool, ...]:
    return tuple(own is not None for own in arrays)


def _none(arrays: Sequence[object]) -> tuple[bool, ...]:
    return (False,) * len(arrays)


class ForwardPlans(NamedTuple):
    main: Plan[Pass]
    totals: Plan[Pass] | None = None  # None if time is not cut
    starts: Plan[Pass] | None = None


class Cut(NamedTuple):
    """The backward launches that find each segment's true cotangent."""

    local: Plan[BackwardPass]
    totals: Plan[Pass]
    starts: Plan[Pass]
    ends: Plan[BackwardPass]


class BackwardPlans(NamedTuple):
    main: Plan[BackwardPass]
    cut: Cut | None = None


@dataclasses.dataclass(frozen=True)
class Associative(Loop[ForwardPlans, BackwardPlans]):
    """Nothing may read its final carry."""

    def reference(self, data: Data, weights: Arrays) -> Arrays:
        flag = jnp.ones_like(data.init[0])

        def combine(earlier: Arrays, later: Arrays) -> Arrays:
            return list(self.step.with_planes.function(Inputs(weights, [flag, *earlier], later)).ys)

        ys = lax_associative_scan(jax.vmap(combine), self.time_first(planes.split(data.xs)), self.reverse)
        return self.with_time_in_place(Outputs([flag, *(y[0 if self.reverse else -1] for y in ys)], ys))

    def slower(self, card: Card, data: Data, weights: Arrays) -> str | None:
        if _threads(self.problem(data, weights)) < _FEWEST_THREADS and self.length > _LONGEST_WITH_FEWEST:
            return "it has so few lanes that each warp would be nearly idle"
        return super().slower(card, data, weights)

    def _plan(self, planner: binding.Planner, data: Data, weights: Arrays, saves: bool) -> ForwardPlans:
        card, whole = planner.card, self.problem(data, weights)
        wanted = Outputs(_none(data.init), self.busy_outputs(planner).ys)
        count = _segments(card, whole)
        if count == 1:
            return ForwardPlans(planner.take("forward", planning.forward(card, whole, wanted, saves=saves)))
        problems = _Problems.of(whole, count)
        main = planning.forward(card, problems.main, wanted, saves=saves)
        starts = planning.forward(
            card, problems.starts, wanted._replace(ys=_are_used(main.code.inputs.carry[1:])), saves=False
        )
        totals = _totals_for(card, problems.totals, starts.code)
        return ForwardPlans(*(planner.take("forward", plan) for plan in (main, totals, starts)))

    def plan(self, planner: binding.Planner, data: Data, weights: Arrays) -> ForwardPlans:
        return self._plan(planner, data, weights, saves=False)

    def plan_saving(self, planner: binding.Planner, data: Data, weights: Arrays) -> ForwardPlans:
        return self._plan(planner, data, weights, saves=True)

    def _later(self, stream: jax.Array, steps: int = 1) -> jax.Array:
        """Each segment gets the value of the one that runs before it. The first gets the last one's."""
        return jnp.roll(stream, -steps if self.reverse else steps, axis=2)

    def forward(self, plan: ForwardPlans, data: Data, weights: Arrays) -> Arrays:
        from pallas_ops._scan.lanes.kernels.forward import forward

        inputs = self.launch_inputs(data, weights)
        if plan.totals and plan.starts:
            ends, _ = forward(plan.starts, _with_totals(plan.totals, inputs))
            has_started = (
                jnp.ones(plan.main.problem.inputs.carry[0].shape, jnp.int32).at[-1 if self.reverse else 0].set(0)
            )
            starts = list(map(self._later, filled(plan.starts.problem, ends).ys))
            inputs = inputs._replace(carry=_as_states(has_started, starts))
        outputs, saved = forward(plan.main, inputs)
        unread = outputs._replace(carry=[None] * len(outputs.carry))
        return [*filled(self.problem(data, weights), unread).flat, *(x for x in saved if x is not None)]

    forward_saving = forward

    def plan_backward(self, planner: binding.Planner, data: Data, weights: Arrays, wanted: Arguments) -> BackwardPlans:
        card, whole = planner.card, self.problem(data, weights)
        take = functools.partial(planner.take, "backward")
        of_inputs = is_wanted(wanted)._replace(carry=_none(data.init))
        from_ys = Outputs(_none(data.init), self.busy_outputs(planner).ys)
        count = _segments(card, whole)
        if count == 1:
            return BackwardPlans(take(planning.backward(card, whole, of_inputs, from_ys)))

        problems = _Problems.of(whole, count)
        nothing = of_inputs.map(lambda _: False)
        local = planning.backward(card, problems.main, nothing._replace(carry=(True,) * len(data.init)), from_ys)
        flows = _are_used(local.code.gradients.carry)  # which carries have cotangents. The first is the flag.
        # In place of an input's gradient, this step gives the cotangent that later steps send to its output.
        step = problems.starts.step
        gradients = step.gradients._replace(xs=step.cotangents.carry[1:])
        tapped = dataclasses.replace(step, digest=f"{step.digest}, tapped", gradients=gradients)
        ends = planning.backward(
            card,
            dataclasses.replace(problems.starts, step=tapped),
            nothing._replace(xs=flows[1:]),
            from_ys._replace(ys=flows[1:]),
        )
        starts = planning.forward(card, problems.starts, from_ys.map(lambda _: False), saves=True)
        cut = Cut(take(local), take(_totals_for(card, problems.totals, ends.code)), take(starts), take(ends))
        from_ys_and_ends = from_ys._replace(carry=flows)
        return BackwardPlans(take(planning.backward(card, problems.main, of_inputs, from_ys_and_ends)), cut)

    def backward(
        self, plan: BackwardPlans, data: Data, weights: Arrays, residuals: Arrays, cotangents: Arrays, wanted: Arguments
    ) -> PyTree:
        from pallas_ops._scan.lanes.kernels.backward import backward
        from pallas_ops._scan.lanes.kernels.forward import forward

        whole = self.launch_inputs(data, weights)
        d_outputs = launch_cotangents(self.problem(data, weights), cotangents)
        # A backward launch reads its states from the residuals, and needs only the types of the starts.
        inputs = whole._replace(carry=[jnp.zeros(t.shape, t.dtype) for t in plan.main.problem.inputs.carry])
        if cut := plan.cut:
            d_starts = backward(cut.local, inputs, residuals, d_outputs._replace(carry=inputs.carry)).carry
            # The first segment has not started, so it sends zeros, and those wrap around to the last one.
            d_ends = [self._later(x, -1) for x in _as_streams(d_starts)]
            short = _with_totals(cut.totals, whole)
            _, saved = forward(cut.starts, short)
            from_later = backward(cut.ends, short, saved, d_outputs._replace(ys=d_ends)).xs
            d_outputs = d_outputs._replace(carry=_as_states(inputs.carry[0], list(map(jnp.add, d_ends, from_later))))
        gradients = backward(plan.main, inputs, residuals, d_outputs)
        return Data(list(map(jnp.zeros_like, data.init)), list(gradients.xs)), list(gradients.consts)


def _totals_for(card: Card, problem: Problem, reader: Pass) -> Plan[Pass]:
    """The launch for those of the segments' totals that the short loop reads."""
    wanted = Outputs((False, *_are_used(reader.inputs.xs)), _none(reader.inputs.xs))
    return planning.forward(card, problem, wanted, saves=False)


def _with_totals(plan: Plan[Pass], inputs: Inputs[jax.Array]) -> Inputs[jax.Array]:
    """The short loop's inputs."""
    from pallas_ops._scan.lanes.kernels.forward import forward

    totals, _ = forward(plan, inputs)
    return inputs._replace(xs=_as_streams(filled(plan.problem, totals).carry))

"""A loop over lanes, as the binding sees it. Its outputs are the final carry and then `ys`."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core import binding
from pallas_ops._core.card import Card
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.meshes import Label
from pallas_ops._core.trees import Arrays, PyTree
from pallas_ops._scan.lanes import plan as planning
from pallas_ops._scan.lanes.layout import OUTER_LANES
from pallas_ops._scan.lanes.passes import BackwardPass, Pass
from pallas_ops._scan.lanes.plan import Plan, Problem, time_position
from pallas_ops._scan.lanes.step import Inputs, Outputs, Step

_FEWEST_STEPS = 4  # XLA fuses fewer, once they are unrolled, into no more launches than ours.


class Data[T](NamedTuple):
    init: Sequence[T]
    xs: Sequence[T]


type Arguments = binding.Arguments[Data, Arrays]


@dataclasses.dataclass(frozen=True)
class Loop[ForwardPlan, BackwardPlan](binding.SavingOp[Data, Arrays, ForwardPlan, BackwardPlan]):
    """All but the plans. The weights are the step's consts, and the residuals its carry before each chunk of steps."""

    runs_users_code = True

    step: Step
    length: int
    reverse: bool
    time_axis: int

    @property
    def chunk(self) -> int:
        return planning.chunk_for(self.step, self.length)

    def time_in(self, ndim: int) -> int:
        """The time axis of `xs` or `ys`, whose one step has `ndim` axes."""
        return time_position(self.time_axis, ndim)

    # In plain JAX.

    def _scan(self, data: Data, consts: Arrays) -> tuple[Outputs[jax.Array], Arrays]:
        """The outputs, and the carry before each step. Time comes first."""

        def step(carry: list[jax.Array], xs: Arrays) -> tuple[list[jax.Array], PyTree]:
            new = self.step.function(Inputs(consts, carry, xs))
            return list(new.carry), (new.ys, carry)

        stacked: PyTree
        carry, stacked = lax.scan(
            step, list(data.init), self.time_first(data.xs), self.length, self.reverse, unroll=bool(self.unrolled)
        )
        ys, before = stacked
        return Outputs(carry, ys), before

    def time_first(self, xs: Arrays) -> Arrays:
        return [jnp.moveaxis(x, self.time_in(x.ndim - 1), 0) for x in xs]

    def with_time_in_place(self, outputs: Outputs[jax.Array]) -> Arrays:
        return [*outputs.carry, *(jnp.moveaxis(y, 0, self.time_in(y.ndim - 1)) for y in outputs.ys)]

    def reference(self, data: Data, weights: Arrays) -> Arrays:
        return self.with_time_in_place(self._scan(data, weights)[0])

    def reference_saving(self, data: Data, weights: Arrays) -> Arrays:
        outputs, before = self._scan(data, weights)
        first_steps = np.arange(0, self.length, self.chunk)
        if self.reverse:
            first_steps = np.minimum(first_steps + self.chunk, self.length) - 1
        saved = [
            x[first_steps].astype(t.dtype) for x, t in zip(before, self.residual_types(data, weights), strict=True)
        ]
        return [*self.with_time_in_place(outputs), *saved]

    # Types, and how they may be sharded.

    def output_types(self, data: Data, weights: Arrays) -> Sequence[jax.ShapeDtypeStruct]:
        types = self.step.output_types
        carry = [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types.carry]
        return [*carry, *(jax.ShapeDtypeStruct(self._with_time(t.shape, self.length), t.dtype) for t in types.ys)]

    def residual_types(self, data: Data, weights: Arrays) -> Sequence[jax.ShapeDtypeStruct]:
        chunks = ceil_div(self.length, self.chunk)
        types = self.step.output_types.carry
        return [jax.ShapeDtypeStruct((chunks, *t.shape), planning.state_dtype(t.dtype)) for t in types]

    def _with_time[T](self, each_axis: Sequence[T], of_time: T) -> tuple[T, ...]:
        position = self.time_in(len(each_axis))
        return *each_axis[:position], of_time, *each_axis[position:]

    def _labels(self, number: int) -> list[Label | None]:
        return [Label(("lane", role)) if role >= 0 else None for role in self.step.sized.axes.roles[number]]

    def axes(self, data: Data, weights: Arrays) -> PyTree:
        def of_states(numbers: Sequence[int]) -> list[binding.Axes]:
            return [_axes(self._labels(number)) for number in numbers]

        def of_stream(number: int, like: jax.core.ShapedArray) -> binding.Axes:
            return _axes(self._with_time(self._labels(number)[: like.ndim], None))

        step = self.step
        of_xs = list(map(of_stream, step.inputs.xs, step.input_types.xs))
        of_outputs = [*of_states(step.outputs.carry), *map(of_stream, step.outputs.ys, step.output_types.ys)]
        return Data(of_states(step.inputs.carry), of_xs), of_states(step.inputs.consts), of_outputs

    def residual_axes(self, number: int, ndim: int) -> binding.Axes:
        return _axes([None, *self._labels(self.step.inputs.carry[number])])

    # From the binding's arrays, of which some have no batch axis, to a launch's.

    def _launch_types(self, data: Data, consts: Arrays) -> Inputs[jax.ShapeDtypeStruct]:
        def with_batch(x: jax.Array, ndim: int, *segments: int) -> jax.ShapeDtypeStruct:
            groups, *batch = x.shape[: x.ndim - ndim]
            return jax.ShapeDtypeStruct((*segments, groups, *(batch or [1]), *x.shape[x.ndim - ndim :]), x.dtype)

        ranks = self.step.input_types.map(lambda t: t.ndim)
        return Inputs(
            tuple(with_batch(x, ndim, 1) for x, ndim in zip(consts, ranks.consts, strict=True)),
            tuple(with_batch(x, ndim, 1) for x, ndim in zip(data.init, ranks.carry, strict=True)),
            tuple(with_batch(x, ndim + 1) for x, ndim in zip(data.xs, ranks.xs, strict=True)),
        )

    def launch_inputs(self, data: Data, consts: Arrays) -> Inputs[jax.Array]:
        return Inputs(consts, *data).map(lambda x, t: x.reshape(t.shape), self._launch_types(data, consts))

    def problem(self, data: Data, consts: Arrays) -> Problem:
        inputs = self._launch_types(data, consts)
        groups = inputs.carry[0].shape[1]
        batch = max([t.shape[2] for t in (*inputs.consts, *inputs.carry)] + [t.shape[1] for t in inputs.xs])
        roles = self.step.sized.axes.roles
        lanes = {
            role: size
            for number, t in zip(self.step.inputs.carry, inputs.carry, strict=True)
            for role, size in zip(roles[number], t.shape[OUTER_LANES:], strict=True)
        }

        def on_this_device(number: int, whole: jax.core.ShapedArray) -> list[int]:
            return [lanes[role] if role >= 0 else size for role, size in zip(roles[number], whole.shape, strict=True)]

        types = self.step.output_types
        shapes = self.step.outputs.map(on_this_device, types)
        shapes = Outputs(
            [[1, groups, batch, *shape] for shape in shapes.carry],
            [[groups, batch, *self._with_time(shape, self.length)] for shape in shapes.ys],
        )
        outputs = shapes.map(lambda shape, t: jax.ShapeDtypeStruct(shape, t.dtype), types)
        return Problem(self.step, self.length, self.reverse, self.time_axis, self.chunk, inputs, outputs)

    def limit(self, card: Card, data: Data, weights: Arrays) -> str | None:
        return planning.limit(self.problem(data, weights))

    def slower(self, card: Card, data: Data, weights: Arrays) -> str | None:
        return "it has one step" if self.length == 1 else None

    @property
    def unrolled(self) -> str | None:
        """Why the reference has no loop, and is then the faster, if so."""
        return f"it has fewer than {_FEWEST_STEPS} steps, which are unrolled" if self.length < _FEWEST_STEPS else None

    def busy_outputs(self, planner: binding.Planner) -> Outputs[bool]:
        count = len(self.step.outputs.flat)
        return Outputs.of([number not in planner.idle for number in range(count)], len(self.step.outputs.carry))


def _axes(labels: Sequence[Label | None]) -> binding.Axes:
    return binding.Axes({axis: label for axis, label in enumerate(labels) if label})


def is_wanted(wanted: Arguments) -> Inputs[bool]:
    return Inputs(wanted.weights, *wanted.data).map(lambda x: x is not None)


def filled(problem: Problem, outputs: Outputs[jax.Array | None]) -> Outputs[jax.Array]:
    """With zeros, which XLA drops, for the outputs that nothing reads."""
    return outputs.map(lambda y, t: jnp.zeros(t.shape, t.dtype) if y is None else y, problem.outputs)


def launch_cotangents(problem: Problem, cotangents: Arrays) -> Outputs[jax.Array]:
    return Outputs.of(cotangents, len(problem.outputs.carry)).map(lambda y, t: y.reshape(t.shape), problem.outputs)


@dataclasses.dataclass(frozen=True)
class Sequential(Loop[Plan[Pass], Plan[BackwardPass]]):
    """One launch a pass."""

    def plan(self, planner: binding.Planner, data: Data, weights: Arrays) -> Plan[Pass]:
        plan = planning.forward(planner.card, self.problem(data, weights), self.busy_outputs(planner), saves=False)
        return planner.take("forward", plan)

    def plan_saving(self, planner: binding.Planner, data: Data, weights: Arrays) -> Plan[Pass]:
        plan = planning.forward(planner.card, self.problem(data, weights), self.busy_outputs(planner), saves=True)
        return planner.take("forward", plan)

    def forward(self, plan: Plan[Pass], data: Data, weights: Arrays) -> Arrays:
        from pallas_ops._scan.lanes.kernels.forward import forward

        outputs, saved = forward(plan, self.launch_inputs(data, weights))
        return [*filled(plan.problem, outputs).flat, *(x for x in saved if x is not None)]

    forward_saving = forward

    def plan_backward(
        self, planner: binding.Planner, data: Data, weights: Arrays, wanted: Arguments
    ) -> Plan[BackwardPass]:
        problem = self.problem(data, weights)
        return planner.take(
            "backward", planning.backward(planner.card, problem, is_wanted(wanted), self.busy_outputs(planner))
        )

    def backward(
        self,
        plan: Plan[BackwardPass],
        data: Data,
        weights: Arrays,
        residuals: Arrays,
        cotangents: Arrays,
        wanted: Arguments,
    ) -> PyTree:
        from pallas_ops._scan.lanes.kernels.backward import backward

        gradients = backward(
            plan, self.launch_inputs(data, weights), residuals, launch_cotangents(plan.problem, cotangents)
        )
        return Data(list(gradients.carry), list(gradients.xs)), list(gradients.consts)

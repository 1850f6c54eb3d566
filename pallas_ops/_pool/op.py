"""Pooling as the binding sees it."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from pallas_ops._core import binding, checks
from pallas_ops._core.card import Card
from pallas_ops._core.meshes import Label
from pallas_ops._core.trees import Arrays, Shape
from pallas_ops._pool import reference
from pallas_ops._pool.plan import Plan, better_fused, limit, plan_for, slower
from pallas_ops._pool.tiling import DirectPlan
from pallas_ops._pool.windows import Gather, Reduction, Window, axis_of

type Arguments = binding.Arguments[jax.Array, None]


def launch(plan: Plan, *arrays: jax.Array) -> Arrays:
    from pallas_ops._pool.kernels.direct import gather_direct
    from pallas_ops._pool.kernels.reducers import reducer_for
    from pallas_ops._pool.kernels.staged import gather_staged

    vector = plan.tiling.thread.vector
    reducer = reducer_for(plan.gather, arrays[0].dtype, vector, compares_bfloat16=plan.compares_bfloat16)
    if isinstance(plan.tiling, DirectPlan):
        return gather_direct(arrays, reducer, plan.tiling)
    return gather_staged(arrays, reducer, plan.tiling)


@dataclasses.dataclass(frozen=True)
class Pool(binding.DifferentiableOp[jax.Array, None, Plan, Plan]):
    """Pools one example, which has an axis for each window and then those of `channels`.

    Channels that come first are just more batch.
    """

    reduction: Reduction
    windows: tuple[Window, ...]
    channels: Shape

    def _first_axis(self, data: jax.Array) -> int:
        return data.ndim - len(self.channels) - len(self.windows)

    def reference(self, data: jax.Array, weights: None) -> Arrays:
        return [reference.pool(data, self.reduction, self.windows, self._first_axis(data))]

    def axes(self, data: jax.Array, weights: None) -> binding.Axes:
        return self._channel_axes

    @property
    def _channel_axes(self) -> binding.Axes:
        numbered = enumerate(self.channels, len(self.windows))
        return binding.Axes({axis: Label(("channels", axis), size) for axis, size in numbered})

    def gather(self, data: jax.Array | jax.core.ShapedArray) -> Gather:
        end = data.ndim - len(self.channels)
        start = end - len(self.windows)
        axes = list(map(axis_of, self.windows, data.shape[start:end]))
        planes = math.prod(data.shape[:start])
        channels = math.prod(data.shape[end:])
        return Gather.of(planes, axes, channels, data.dtype.itemsize, self.reduction)

    def limit(self, card: Card, data: jax.Array, weights: None) -> str | None:
        if not 1 <= len(self.windows) <= 3:
            return f"the kernels pool one to three axes, not {len(self.windows)}"
        return checks.dtype_limit(data.dtype) or limit(self.gather(data))

    def slower(self, card: Card, data: jax.Array, weights: None) -> str | None:
        return slower(card, self.gather(data))

    def plan(self, planner: binding.Planner, data: jax.Array, weights: None) -> Plan:
        plan = plan_for(planner.card, self.gather(data))
        planner.take_unless(better_fused(plan.gather), "output", plan)
        return plan

    def plan_backward(self, planner: binding.Planner, data: jax.Array, weights: None, wanted: Arguments) -> Plan:
        return planner.take("gradient", plan_for(planner.card, self.gather(data).transposed()))

    def backward(
        self, plan: Plan, data: jax.Array, weights: None, residuals: Arrays, cotangents: Arrays, wanted: Arguments
    ) -> Arguments:
        (gradient,) = launch(plan, *cotangents, *residuals)
        return binding.Arguments(gradient, None)


class SumPool(Pool, binding.LinearOp[jax.Array, None, Plan, Plan]):
    """A sum or a mean."""

    def forward(self, plan: Plan, data: jax.Array, weights: None) -> Arrays:
        return launch(plan, data)

    def tangent(self, plan: Plan, data: jax.Array, weights: None, moved: Arguments) -> Arrays:
        return launch(plan, moved.data)


class MaxPool(Pool, binding.SavingOp[jax.Array, None, Plan, Plan]):
    """It saves a code for each output, which is a small part of what reading the input again would move."""

    def forward(self, plan: Plan, data: jax.Array, weights: None) -> Arrays:
        return launch(plan._replace(gather=dataclasses.replace(plan.gather, reduction=Reduction.MAXIMUM)), data)

    def plan_saving(self, planner: binding.Planner, data: jax.Array, weights: None) -> Plan:
        return planner.take("output", plan_for(planner.card, self.gather(data)))

    def forward_saving(self, plan: Plan, data: jax.Array, weights: None) -> Arrays:
        return launch(plan, data)

    def reference_saving(self, data: jax.Array, weights: None) -> Arrays:
        codes = reference.codes(data, self.windows, self._first_axis(data), self.gather(data).code_dtype)
        return [*self.reference(data, weights), codes]

    def residual_types(self, data: jax.Array, weights: None) -> Sequence[jax.ShapeDtypeStruct]:
        (output,) = self.output_types(data, weights)
        return [jax.ShapeDtypeStruct(output.shape, self.gather(data).code_dtype)]

    def residual_axes(self, number: int, ndim: int) -> binding.Axes:
        return self._channel_axes


def pool_op(reduction: Reduction, windows: Sequence[Window], channels: Shape) -> Pool:
    kind = MaxPool if reduction is Reduction.ARGMAX else SumPool
    return kind(reduction, tuple(windows), channels)

"""Pooling as the binding sees it."""

import dataclasses

import jax

from pallas_ops._core import binding
from pallas_ops._core.card import Card
from pallas_ops._core.trees import Arrays
from pallas_ops._pool import reference
from pallas_ops._pool.plan import Plan, limit, plan_for, slower
from pallas_ops._pool.tiling import DirectPlan
from pallas_ops._pool.windows import Axis, Gather

type Arguments = binding.Arguments[jax.Array, None]


def _launch(plan: Plan, x: jax.Array) -> jax.Array:
    from pallas_ops._pool.kernels.direct import gather_direct
    from pallas_ops._pool.kernels.staged import gather_staged

    if isinstance(plan.tiling, DirectPlan):
        return gather_direct(x, plan.gather, plan.tiling)
    return gather_staged(x, plan.gather, plan.tiling)


@dataclasses.dataclass(frozen=True)
class Pool(binding.LinearOp[jax.Array, None, Plan, Plan]):
    """Pools one `[H, W, C]` image, or one `[H, W]` plane: leading channels are just more batch."""

    size: tuple[int, int]
    channels_first: bool

    def reference(self, data: jax.Array, weights: None) -> Arrays:
        return [reference.pool(data, self.size, data.ndim - (2 if self.channels_first else 3))]

    def axes(self, data: jax.Array, weights: None) -> binding.Axes:
        return binding.WHOLE if self.channels_first else binding.channels(-1, data.shape[-1])

    def _gather(self, data: jax.Array) -> Gather:
        groups, batch, height, width = data.shape[:4]
        rows, columns = map(Axis, (height, width), self.size)
        channels = 1 if self.channels_first else data.shape[-1]
        return Gather(groups * batch, rows, columns, channels, data.dtype.itemsize, backward=False)

    def limit(self, card: Card, data: jax.Array, weights: None) -> str | None:
        return limit(self._gather(data))

    def slower(self, card: Card, data: jax.Array, weights: None) -> str | None:
        return slower(card, self._gather(data))

    def plan(self, planner: binding.Planner, data: jax.Array, weights: None) -> Plan:
        return planner.take("output", plan_for(planner.card, self._gather(data).simplified()))

    def forward(self, plan: Plan, data: jax.Array, weights: None) -> Arrays:
        return [_launch(plan, data)]

    def tangent(self, plan: Plan, data: jax.Array, weights: None, moved: Arguments) -> Arrays:
        return [_launch(plan, moved.data)]

    def plan_backward(self, planner: binding.Planner, data: jax.Array, weights: None, wanted: Arguments) -> Plan:
        return planner.take("gradient", plan_for(planner.card, self._gather(data).transposed().simplified()))

    def backward(
        self, plan: Plan, data: jax.Array, weights: None, residuals: Arrays, cotangents: Arrays, wanted: Arguments
    ) -> Arguments:
        return binding.Arguments(_launch(plan, cotangents[0]), None)

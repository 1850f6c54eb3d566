"""Pooling as the binding sees it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from pallas_ops._core import binding
from pallas_ops._core.card import Card
from pallas_ops._pool import plan, reference
from pallas_ops._pool.tiling import DirectPlan
from pallas_ops._pool.windows import Axis, Gather


def _launch(plans: Sequence[plan.Plan], x: jax.Array) -> jax.Array:
    from pallas_ops._pool.kernels.direct import gather_direct
    from pallas_ops._pool.kernels.staged import gather_staged

    ((gather, tiling),) = plans
    return gather_direct(x, gather, tiling) if isinstance(tiling, DirectPlan) else gather_staged(x, gather, tiling)


@dataclasses.dataclass(frozen=True)
class Pool(binding.Op):
    """Pools one `[H, W, C]` image, or one `[H, W]` plane: leading channels are just more batch."""

    multilinear = True
    keeps_arguments = False

    size: tuple[int, int]
    channels_first: bool

    def reference(self, data: jax.Array, weights: None, *, save: bool = False) -> list[jax.Array]:
        return [reference.pool(data, self.size, data.ndim - (2 if self.channels_first else 3))]

    def channels(self, data: Any, weights: None) -> binding.Channels:
        return binding.WHOLE if self.channels_first else binding.Channels(-1, data.shape[-1])

    def _gather(self, data: Any) -> Gather:
        groups, batch, height, width = data.shape[:4]
        rows, columns = map(Axis, (height, width), self.size)
        channels = 1 if self.channels_first else data.shape[-1]
        return Gather(groups * batch, rows, columns, channels, data.dtype.itemsize, backward=False)

    def limit(self, card: Card, data: Any, weights: None) -> str | None:
        return plan.limit(self._gather(data))

    def slower(self, card: Card, data: Any, weights: None) -> str | None:
        return plan.slower(card, self._gather(data))

    def plan(self, card: Card, data: Any, weights: None, wanted: Any) -> list[binding.Part]:
        gather = self._gather(data).transposed() if wanted else self._gather(data)
        return [binding.Part("gradient" if wanted else "output", plan.plan_for(card, gather.simplified()))]

    def forward(self, plans: Any, data: jax.Array, weights: None, *, save: bool) -> list[jax.Array]:
        return [_launch(plans, data)]

    def tangent(self, plans: Any, data: Any, weights: None, moved: Any) -> list[jax.Array]:
        return [_launch(plans, moved[0])]

    def backward(self, plans: Any, data: Any, weights: None, residuals: Any, cotangents: Any, wanted: Any) -> Any:
        return _launch(plans, cotangents[0]), None

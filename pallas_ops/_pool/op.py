"""Binds the pooling kernels to JAX's transforms."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from pallas_ops._core import binding
from pallas_ops._pool import reference
from pallas_ops._pool.plan import plan_for
from pallas_ops._pool.shares import DirectPlan
from pallas_ops._pool.windows import Axis, Gather


def _resample(x: jax.Array, size: tuple[int, int], *, backward: bool) -> jax.Array:
    """Gathers `[group, batch, H, W, ...]` to the same with `size` in place of H and W."""
    from pallas_ops._pool.direct import gather_direct
    from pallas_ops._pool.staged import gather_staged

    groups, batch, height, width, *channels = x.shape
    rows, columns = Axis(height, size[0]), Axis(width, size[1])
    gather = Gather(groups * batch, rows, columns, channels[0] if channels else 1, x.dtype.itemsize, backward)
    gather = gather.simplified()
    plan = plan_for(gather)
    y = gather_direct(x, gather, plan) if isinstance(plan, DirectPlan) else gather_staged(x, gather, plan)
    return y.reshape(groups, batch, *size, *channels)


@dataclasses.dataclass(frozen=True)
class Pool(binding.Op):
    """Pools one `[H, W, C]` image, or one `[H, W]` plane: leading channels are just more batch."""

    name = "adaptive_avg_pool2d"
    linear = True

    size: tuple[int, int]

    def reference(self, data: jax.Array, weights: None) -> list[jax.Array]:
        return [reference.pool(data, self.size, 0)]

    def forward(self, data: jax.Array, weights: None, *, save: bool) -> tuple[list[jax.Array], list[jax.Array]]:
        return [_resample(data, self.size, backward=False)], []

    def backward(
        self, data: jax.Array, weights: None, residuals: Any, cotangents: Sequence[jax.Array], wanted: Any
    ) -> tuple[jax.Array, None]:
        return _resample(cotangents[0], (data.shape[2], data.shape[3]), backward=True), None

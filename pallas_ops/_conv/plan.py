"""Chooses the kernel for each pass of a convolution."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pallas_ops._conv import cost, direct_plan, grouped_plan, rivals, rolling_plan
from pallas_ops._conv.direct_plan import DirectPlan
from pallas_ops._conv.geometry import Axis, Pass
from pallas_ops._conv.grouped_plan import GroupedPlan
from pallas_ops._conv.reference import Settings
from pallas_ops._conv.rolling_plan import RollingPlan
from pallas_ops._core import checks
from pallas_ops._core.precision import allows_tf32

Plan = RollingPlan | GroupedPlan | DirectPlan

MOST_TAPS = 31  # on a side: a row of the window is unrolled, and lives in registers
_MOST_POSITIONS = 2**30  # along an axis, since they are int32


def forward_pass(settings: Settings, x_shape: Sequence[int], kernel_shape: Sequence[int], dtype: Any) -> Pass:
    """`x_shape` is `[copies, batch, H, W, C]`, and `kernel_shape` ends in `[kh, kw, C // groups, C_out]`."""
    copies, batch, *size, _ = x_shape
    *window, source_width, features = kernel_shape[-4:]

    def axis(sources: int, taps: int, dilation: int, pads: tuple[int, int], stride: int) -> Axis:
        targets = max(0, (sources + sum(pads) - (taps - 1) * dilation - 1) // stride + 1)
        # Settings that make no difference are made plain, so that plans need not consider them.
        stride = stride if targets > 1 else 1
        return Axis(sources, targets, taps, dilation if taps > 1 else 1, pads[0], stride)

    rows, columns = map(axis, size, window, settings.dilation, settings.padding, settings.strides)
    groups = settings.groups
    return Pass(copies, batch, rows, columns, groups, source_width, features // groups, np.dtype(dtype))


def limit(settings: Settings, conv: Pass) -> str | None:
    """Why no kernel can serve this convolution, if none can."""
    if max(conv.rows.taps, conv.columns.taps) > MOST_TAPS:
        return f"the kernels take windows up to {MOST_TAPS} a side, not {conv.rows.taps}×{conv.columns.taps}"
    if min(map(min, settings.padding)) < 0:
        return f"the kernels take no negative padding, and it is {settings.padding}"
    for axis, pads in zip((conv.rows, conv.columns), settings.padding, strict=True):
        if axis.sources + sum(pads) > _MOST_POSITIONS:
            return f"the kernels take up to {_MOST_POSITIONS} positions along a padded axis"
    if conv.batch > _MOST_POSITIONS:
        return f"the kernels take batches of up to {_MOST_POSITIONS}, not {conv.batch}"
    return checks.dtype_limit(conv.dtype)


@dataclasses.dataclass(frozen=True)
class Choice:
    plan: Plan
    slower: str | None  # why XLA is expected to be faster, if it is


def _rolling(conv: Pass, **roles: bool) -> RollingPlan | None:
    return min(rolling_plan.candidates(conv, **roles), key=cost.rolling_cycles, default=None)


@functools.lru_cache(maxsize=1024)
def choose(conv: Pass, precision: Any, *, is_gradient: bool = False) -> Choice:
    """The best kernel for a pass's target or, with `is_gradient`, for a forward pass's kernel gradient."""
    plan: Plan | None = _rolling(conv, with_target=not is_gradient, with_gradient=is_gradient)
    is_depthwise = conv.source_width == conv.target_width == 1
    tf32 = allows_tf32(precision, conv.dtype)
    if plan is None and not is_depthwise and tf32:
        plan = min(grouped_plan.candidates(conv, is_gradient=is_gradient), key=cost.grouped_cycles, default=None)
    plan = plan or direct_plan.plan(conv, is_gradient=is_gradient)
    return Choice(plan, rivals.slower(plan, conv, is_gradient=is_gradient, tf32=tf32))


@functools.lru_cache(maxsize=1024)
def fused_backward(conv: Pass) -> RollingPlan | None:
    """One kernel for both gradients of a forward pass, where that beats two."""
    return _rolling(conv.transposed(), with_target=True, with_gradient=True)


def slower(conv: Pass, precision: Any) -> str | None:
    """Why XLA is expected to be faster at every pass of this convolution, if it is."""
    if conv.groups == 1:
        return rivals.DENSE
    forward = choose(conv, precision).slower
    return forward and choose(conv.transposed(), precision).slower and choose(conv, precision, is_gradient=True).slower

"""Chooses the kernel for each pass of a convolution."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pallas_ops._conv import direct, grouped, rolling
from pallas_ops._conv.family import Plan
from pallas_ops._conv.geometry import Axis, Pass
from pallas_ops._conv.reference import Settings
from pallas_ops._conv.rolling.plan import RollingPlan
from pallas_ops._core.card import Card
from pallas_ops._core.precision import allows_tf32

_FAMILIES: tuple[Any, ...] = rolling, grouped, direct  # The first that has a plan is the fastest.

MOST_TAPS = 31  # on a side: a row of the window is unrolled, and lives in registers
_MOST_POSITIONS = 2**30  # along an axis, since they are int32


def forward_pass(settings: Settings, x_shape: Sequence[int], kernel_shape: Sequence[int], dtype: Any) -> Pass:
    """`x_shape` is `[copies, batch, H, W, C]`, and `kernel_shape` ends in `[kh, kw, C // groups, C_out]`."""
    copies, batch, *size, channels = x_shape
    *window, source_width, features = kernel_shape[-4:]

    def axis(sources: int, taps: int, dilation: int, pads: tuple[int, int], stride: int) -> Axis:
        targets = max(0, (sources + sum(pads) - (taps - 1) * dilation - 1) // stride + 1)
        # Settings that make no difference are made plain, so that plans need not consider them.
        stride = stride if targets > 1 else 1
        return Axis(sources, targets, taps, dilation if taps > 1 else 1, pads[0], stride)

    rows, columns = map(axis, size, window, settings.dilation, settings.padding, settings.strides)
    groups, is_exact = channels // source_width, not allows_tf32(settings.precision, dtype)
    return Pass(copies, batch, rows, columns, groups, source_width, features // groups, np.dtype(dtype), is_exact)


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
    return None


@functools.lru_cache(maxsize=1024)
def choose(card: Card, conv: Pass, *, is_gradient: bool = False) -> Plan:
    """The best kernel for a pass's target or, with `is_gradient`, for a forward pass's kernel gradient."""
    return next(plan for family in _FAMILIES if (plan := family.best(card, conv, is_gradient)))


@functools.lru_cache(maxsize=1024)
def fused_backward(card: Card, conv: Pass) -> RollingPlan | None:
    """One kernel for both gradients of a forward pass, where that beats two."""
    return rolling.best(card, conv.transposed(), True, fused=True)

"""Chooses the kernel for each pass of a convolution."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pallas_ops._conv import banded, direct, grouped, rolling
from pallas_ops._conv.banded.plan import BandedPlan
from pallas_ops._conv.family import Plan
from pallas_ops._conv.geometry import MOST_POSITIONS, Axis, Pass
from pallas_ops._conv.reference import Settings
from pallas_ops._conv.relaid import Relaid
from pallas_ops._conv.rolling.plan import RollingPlan
from pallas_ops._core.card import Card
from pallas_ops._core.precision import allows_tf32

_NARROW_ROLLING = 1.25  # The rolling kernel's estimates are about this much too low for large 16-bit windows.
_BRIEF_CYCLES = 20_000  # The banded kernel gains nothing in a shorter pass.
_LAUNCH_CYCLES = 3_500
_MOST_WEIGHTS = 2**31 - 1  # Their indices, and so the channels', are int32.
_MOST_TAPS = {1: 256, 2: 63, 3: 7}  # on a side, by the number of axes


def _axis(sources: int, taps: int, dilation: int, pads: tuple[int, int], stride: int, up: int) -> Axis:
    spread = (sources - 1) * up + 1 if sources else 0
    targets = max(0, (spread + sum(pads) - (taps - 1) * dilation - 1) // stride + 1)
    # Settings that make no difference are made plain, so that plans need not consider them.
    stride, up = stride if targets > 1 else 1, up if sources > 1 else 1
    return Axis(sources, targets, taps, dilation if taps > 1 else 1, pads[0], stride, up)


def forward_pass(settings: Settings, x_shape: Sequence[int], kernel_shape: Sequence[int], dtype: Any) -> Pass:
    """`x_shape` starts with `[copies, batch]`, and `kernel_shape` is `[copies, *window, C // groups, C_out]`."""
    copies, batch, *size = x_shape
    _, *window, source_width, features = kernel_shape
    groups = size.pop(settings.channel_axis) // source_width
    axes = tuple(map(_axis, size, window, settings.dilation, settings.padding, settings.strides, settings.lhs_dilation))
    widths, is_exact = (source_width, features // groups), not allows_tf32(settings.precision, dtype)
    layout = {"channels_first": settings.channels_first, "is_widened": settings.is_widened}
    return Pass(copies, batch, axes, groups, *widths, np.dtype(dtype), is_exact, **layout)


def limit(settings: Settings, conv: Pass) -> str | None:
    """Why no kernel can serve this convolution, if none can."""
    rank = 1 if len(conv.axes) == 2 and any(axis.is_trivial for axis in conv.axes) else len(conv.axes)
    if max(axis.taps for axis in conv.axes) > _MOST_TAPS[rank]:
        window = "×".join(str(axis.taps) for axis in conv.axes if rank > 1 or not axis.is_trivial)
        return f"the kernels take {rank}-D windows up to {_MOST_TAPS[rank]} a side, not {window}"
    for axis, pads in zip(conv.axes, settings.padding, strict=True):
        if axis.sources * axis.up + sum(map(abs, pads)) > MOST_POSITIONS:
            return f"the kernels take up to {MOST_POSITIONS} positions along a padded axis"
    if max(conv.planes.sources * conv.rows.sources, conv.planes.targets * conv.rows.targets) > MOST_POSITIONS:
        return f"the kernels take volumes of up to {MOST_POSITIONS} rows"
    if conv.batch > MOST_POSITIONS:
        return f"the kernels take batches of up to {MOST_POSITIONS}, not {conv.batch}"
    if conv.weights > _MOST_WEIGHTS:
        return f"the kernels take up to {_MOST_WEIGHTS} weights, not {conv.weights}"
    return None


def gradient_pass(conv: Pass) -> Pass:
    """Of a forward pass and its transpose, the one whose kernel gradient to take: if it can be, one with no `up`."""
    return conv.transposed() if conv.is_spread and all(axis.down == 1 for axis in conv.axes) else conv


def _cycles(card: Card, plan: RollingPlan | BandedPlan) -> float:
    if isinstance(plan, BandedPlan):
        return banded.cost.cycles(card, plan)
    return rolling.cost.cycles(card, plan) * (_NARROW_ROLLING if plan.work.conv.dtype.itemsize == 2 else 1)


@functools.lru_cache(maxsize=1024)
def _depthwise(card: Card, conv: Pass, is_gradient: bool, *, fused: bool = False) -> RollingPlan | BandedPlan | None:
    """Two families have depthwise passes, and their costs are on one scale."""
    rolled = rolling.best(card, conv, is_gradient, fused=fused)
    if rolled and _cycles(card, rolled) < _BRIEF_CYCLES:
        return rolled
    plans: list[RollingPlan | BandedPlan | None] = [rolled, banded.best(card, conv, is_gradient, fused=fused)]
    return min(filter(None, plans), key=functools.partial(_cycles, card), default=None)


@functools.lru_cache(maxsize=1024)
def choose(card: Card, conv: Pass, *, is_gradient: bool = False) -> Plan:
    """The best kernel for a pass's target or, with `is_gradient`, for the kernel gradient of a `gradient_pass`."""
    for best in (_depthwise, grouped.best, direct.best):  # The first that has a plan is the fastest.
        if plan := best(card, conv, is_gradient):
            return plan
    assert conv.channels_first, "the direct kernels take every pass with channels last"
    return Relaid(conv, choose(card, dataclasses.replace(conv, channels_first=False), is_gradient=is_gradient))


@functools.lru_cache(maxsize=1024)
def fused_backward(card: Card, conv: Pass) -> RollingPlan | BandedPlan | Relaid | None:
    """One kernel for both gradients of a forward pass, where that beats two."""
    if fused := _depthwise(card, conv.transposed(), True, fused=True):
        apart = _depthwise(card, conv.transposed(), False), _depthwise(card, gradient_pass(conv), True)
        if all(apart) and any(isinstance(plan, BandedPlan) for plan in (fused, *apart)):
            cycles = _LAUNCH_CYCLES + sum(_cycles(card, plan) for plan in filter(None, apart))
            return fused if _cycles(card, fused) <= cycles else None
        return fused
    if not conv.channels_first:
        return None
    passes = choose(card, conv.transposed()), choose(card, gradient_pass(conv), is_gradient=True)
    if not all(isinstance(plan, Relaid) for plan in passes):
        return None
    inner = fused_backward(card, dataclasses.replace(conv, channels_first=False))
    return inner and Relaid(conv.transposed(), inner)

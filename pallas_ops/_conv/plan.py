"""Decides which layers suit the kernels, the kernel for each pass, and whether one launch gives both gradients."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from pallas_ops._conv import banded, direct, grouped, rolling
from pallas_ops._conv.banded.plan import BandedPlan
from pallas_ops._conv.cost import Counter, Estimate, cheapest
from pallas_ops._conv.direct.plan import DirectPlan
from pallas_ops._conv.family import BOTH, FULL_WIDTH, GRADIENT, TARGET, Goal
from pallas_ops._conv.geometry import MOST_POSITIONS, Axis, Pass
from pallas_ops._conv.grouped.plan import GroupedPlan
from pallas_ops._conv.reference import Settings
from pallas_ops._conv.rolling.plan import RollingPlan
from pallas_ops._core.card import Card, Needs
from pallas_ops._core.precision import allows_tf32

ONE_GROUP = "cuDNN is faster at convolutions with one group"

_MOST_WEIGHTS = 2**31 - 1  # Their indices, and so the channels', are int32.
_MOST_TAPS = {1: 256, 2: 63, 3: 7}  # on a side, by the number of axes
_FEW_TAPS = 9  # With so few, transposing the arrays takes most of what a kernel gains.

type RankedPlan = RollingPlan | BandedPlan | GroupedPlan  # by the cost model
type Plan = RankedPlan | DirectPlan | Relaid


@dataclasses.dataclass(frozen=True)
class Relaid:
    """Channels first on a kernel that has channels last alone: XLA transposes the arrays on the way in and out."""

    conv: Pass
    inner: Plan  # for channels last

    @property
    def needs(self) -> Needs:
        return self.inner.needs

    def slower(self, card: Card) -> str | None:
        return self.inner.slower(card) or _slower_relaid(card, self.conv)


class BackwardPlans(NamedTuple):
    """One launch for both gradients, or one for each that is wanted."""

    both_gradients: Plan | None = None  # of the transposed pass
    input_gradient: Plan | None = None  # of the transposed pass
    kernel_gradient: Plan | None = None  # of the `gradient_pass`


def _axis(sources: int, taps: int, dilation: int, pads: tuple[int, int], stride: int, lhs_dilation: int) -> Axis:
    padded = sum(pads) + ((sources - 1) * lhs_dilation + 1 if sources else 0)
    targets = max(0, (padded - (taps - 1) * dilation - 1) // stride + 1)
    # Settings that make no difference are made plain, so that plans need not consider them.
    return Axis(
        sources,
        targets,
        taps,
        dilation=dilation if taps > 1 else 1,
        pad=pads[0],
        down=stride if targets > 1 else 1,
        up=lhs_dilation if sources > 1 else 1,
    )


def forward_pass(settings: Settings, x_shape: Sequence[int], kernel_shape: Sequence[int], dtype: DTypeLike) -> Pass:
    """`x_shape` starts with `[copies, batch]`, and `kernel_shape` is `[copies, *window, C // groups, C_out]`."""
    copies, batch, *size = x_shape
    _, *window, source_width, features = kernel_shape
    groups = size.pop(settings.channel_axis) // source_width
    axes = map(_axis, size, window, settings.dilation, settings.padding, settings.strides, settings.lhs_dilation)
    return Pass(
        copies,
        batch,
        tuple(axes),
        groups,
        source_width,
        target_width=features // groups,
        dtype=np.dtype(dtype),
        is_exact=not allows_tf32(settings.precision, dtype),
        channels_first=settings.channels_first,
        is_widened=settings.is_widened,
    )


def gradient_pass(conv: Pass) -> Pass:
    """Of a forward pass and its transpose, the one whose kernel gradient to take: if it can be, one with no `up`."""
    if conv.has_lhs_dilation and all(axis.down == 1 for axis in conv.axes):
        return conv.transposed()
    return conv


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


def slower(card: Card, conv: Pass, *, is_relaid: bool) -> str | None:
    """Why XLA is expected to be faster at a whole layer, if it is. Each plan's own `slower` speaks for one pass.

    With `is_relaid`, the layer came in a layout that no kernel has, and XLA transposes it to channels last.
    """
    # XLA makes one grouped convolution of a dense layer's copies, and is slow at that if they are narrow.
    if conv.groups == 1 and (conv.copies == 1 or conv.width >= FULL_WIDTH):
        return ONE_GROUP
    is_plain = len(conv.axes) == 2 and not (conv.has_lhs_dilation or conv.is_widened)
    if conv.is_depthwise and conv.groups > 1 and conv.taps == 1 and is_plain:
        return "a depthwise window of one tap is a product, which XLA fuses"
    return _slower_relaid(card, conv) if is_relaid else None


def _slower_relaid(card: Card, conv: Pass) -> str | None:
    """Why XLA is expected to beat a kernel whose arrays it has to transpose, if it is."""
    return card.too_close("a small window in another layout") if conv.taps <= _FEW_TAPS else None


def counters(card: Card, conv: Pass, goal: Goal) -> list[Counter[RankedPlan]]:
    """For all the plans of a pass between which the cost model chooses."""
    return [counter for family in (rolling, banded, grouped) for counter in family.counters(card, conv, goal)]


@functools.lru_cache(maxsize=1024)
def _fastest(card: Card, conv: Pass, goal: Goal) -> Estimate[RankedPlan] | None:
    return cheapest(card, counters(card, conv, goal))


@functools.lru_cache(maxsize=1024)
def choose(card: Card, conv: Pass, goal: Goal) -> Plan:
    """The best kernel for the `TARGET` of a pass, or for the `GRADIENT` of a `gradient_pass`."""
    fastest = _fastest(card, conv, goal)
    if fastest is not None:
        return fastest.plan
    if conv.channels_first:
        return Relaid(conv, choose(card, _channels_last(conv), goal))
    return direct.plan_for(card, conv.as_row(), goal)


def backward(card: Card, conv: Pass, *, wants_input: bool, wants_kernel: bool) -> BackwardPlans:
    """The launches for the wanted gradients of a forward pass."""
    if wants_input and wants_kernel:
        fused = _fused(card, conv)
        if fused is not None and fused.slower(card) is None:
            return BackwardPlans(both_gradients=fused)
    return BackwardPlans(
        input_gradient=choose(card, conv.transposed(), TARGET) if wants_input else None,
        kernel_gradient=choose(card, gradient_pass(conv), GRADIENT) if wants_kernel else None,
    )


@functools.lru_cache(maxsize=1024)
def _fused(card: Card, conv: Pass) -> Plan | None:
    """One launch that reads the output's cotangent once for both gradients of a forward pass, where that beats two."""
    transposed = conv.transposed()
    fused = _fastest(card, transposed, BOTH)
    if fused is not None:
        return None if _is_faster_apart(card, conv, fused.cycles) else fused.plan

    # If both gradients would be transposed to channels last anyway, the fused launch of that layout serves.
    if conv.channels_first:
        each = choose(card, transposed, TARGET), choose(card, gradient_pass(conv), GRADIENT)
        if all(isinstance(plan, Relaid) for plan in each):
            inner = _fused(card, _channels_last(conv))
            return None if inner is None else Relaid(transposed, inner)
    return None


def _is_faster_apart(card: Card, conv: Pass, to_beat: float) -> bool:
    """Whether a launch for each gradient of a forward pass takes fewer cycles in all."""
    # The order of the taps costs nothing. So in a layer that keeps its shape, this is the output's search, and is done.
    input_gradient = _fastest(card, dataclasses.replace(conv.transposed(), is_transposed=False), TARGET)
    if input_gradient is None:
        return False
    time_left = to_beat - input_gradient.cycles
    return cheapest(card, counters(card, gradient_pass(conv), GRADIENT), ceiling=time_left) is not None


def _channels_last(conv: Pass) -> Pass:
    return dataclasses.replace(conv, channels_first=False)

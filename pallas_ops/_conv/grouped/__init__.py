"""Groups that pack into multiples of 8 channels, on the tensor cores."""

import functools

from pallas_ops._conv.geometry import Pass
from pallas_ops._conv.grouped import cost, plan
from pallas_ops._core.card import Card


def best(card: Card, conv: Pass, is_gradient: bool) -> plan.GroupedPlan | None:
    if (
        len(conv.axes) == 3
        or conv.is_widened
        or conv.channels_first
        or any(axis.up > 1 and axis.down > 1 for axis in conv.axes)
    ):
        return None
    if is_gradient and (conv.is_transposed or any(axis.up > 1 for axis in conv.axes)):
        return None
    if conv.is_depthwise or conv.is_exact:
        return None
    return min(plan.candidates(card, conv, is_gradient), key=functools.partial(cost.cycles, card), default=None)

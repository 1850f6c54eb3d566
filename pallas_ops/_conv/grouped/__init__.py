"""Groups on the tensor cores."""

import functools

from pallas_ops._conv.geometry import Pass
from pallas_ops._conv.grouped import cost
from pallas_ops._conv.grouped.candidates import candidates
from pallas_ops._conv.grouped.plan import GroupedPlan
from pallas_ops._core.card import Card


def best(card: Card, conv: Pass, is_gradient: bool) -> GroupedPlan | None:
    if conv.is_depthwise or conv.is_exact:
        return None
    return min(candidates(card, conv, is_gradient), key=functools.partial(cost.cycles, card), default=None)

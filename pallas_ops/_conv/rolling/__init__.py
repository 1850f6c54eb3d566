"""Depthwise windows that fit in registers."""

import functools

from pallas_ops._conv.geometry import Pass
from pallas_ops._conv.rolling import cost
from pallas_ops._conv.rolling.candidates import candidates
from pallas_ops._conv.rolling.plan import RollingPlan
from pallas_ops._core.card import Card

_ROOMY_TAPS = 49  # With more, two sets of taps may leave registers for so small a tile that two launches are faster.


def best(card: Card, conv: Pass, is_gradient: bool, *, fused: bool = False) -> RollingPlan | None:
    """With `fused`, one launch gives both the target and the kernel gradient."""
    plans = candidates(conv, with_target=fused or not is_gradient, with_gradient=is_gradient)
    cycles = functools.partial(cost.cycles, card)
    chosen = min(plans, key=cycles, default=None)
    if chosen and fused and conv.taps > _ROOMY_TAPS:
        apart = best(card, conv, False), best(card, conv.transposed(), True)
        return None if all(apart) and sum(map(cycles, filter(None, apart))) < cycles(chosen) else chosen
    return chosen

"""Depthwise windows of any size, in either layout, on the tensor cores."""

import functools

from pallas_ops._conv.banded import cost
from pallas_ops._conv.banded.candidates import candidates
from pallas_ops._conv.banded.plan import BandedPlan
from pallas_ops._conv.geometry import Pass
from pallas_ops._core.card import Card


def best(card: Card, conv: Pass, is_gradient: bool, *, fused: bool = False) -> BandedPlan | None:
    """With `fused`, one launch gives both the target and the kernel gradient."""
    plans = candidates(card, conv, with_target=fused or not is_gradient, with_gradient=is_gradient)
    return min(plans, key=functools.partial(cost.cycles, card), default=None)

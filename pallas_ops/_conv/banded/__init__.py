"""Depthwise windows of any size, in either layout, on the tensor cores. Start with `band.py`, then `kernel.py`."""

import math
from collections.abc import Iterator

import jax

from pallas_ops._conv.banded.candidates import plans, tiles, works
from pallas_ops._conv.banded.cost import Estimator
from pallas_ops._conv.banded.plan import BandedPlan
from pallas_ops._conv.cost import cheapest
from pallas_ops._conv.family import Goal, Operands
from pallas_ops._conv.geometry import Pass
from pallas_ops._core.card import Card


def best(card: Card, conv: Pass, goal: Goal, *, ceiling: float = math.inf) -> BandedPlan | None:
    """None too if no plan takes fewer cycles than `ceiling`."""

    def estimates(estimator: Estimator) -> Iterator[tuple[BandedPlan, float]]:
        for work in works(card, estimator.tile, goal):
            block = estimator.block_cycles(work)
            for plan in plans(card, work):
                yield plan, estimator.cycles(plan, block)

    estimators = [Estimator(card, tile, goal) for tile in tiles(card, conv, goal)]
    return cheapest(estimators, Estimator.floor, estimates, ceiling)


def cycles(card: Card, plan: BandedPlan) -> float:
    estimator = Estimator(card, plan.work.tile, plan.work.goal)
    return estimator.cycles(plan, estimator.block_cycles(plan.work))


def launch(plan: BandedPlan, operands: Operands[jax.Array]) -> list[jax.Array]:
    from pallas_ops._conv.banded.kernel import run

    return run(plan, operands)

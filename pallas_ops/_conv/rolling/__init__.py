"""Depthwise windows that fit in registers, with channels last."""

import functools

import jax

from pallas_ops._conv.cost import cheapest
from pallas_ops._conv.family import Goal, Operands
from pallas_ops._conv.geometry import Pass
from pallas_ops._conv.rolling.candidates import plans, strip_tilings, works
from pallas_ops._conv.rolling.cost import Estimator, fewest_source_rows
from pallas_ops._conv.rolling.plan import RollingPlan
from pallas_ops._core.card import Card


@functools.lru_cache(maxsize=1024)
def best(card: Card, conv: Pass, goal: Goal) -> RollingPlan | None:
    conv = conv.as_column()  # The kernel rolls down the rows.
    strips = strip_tilings(conv)
    source_rows = fewest_source_rows(strips)
    return cheapest(
        [Estimator(card, work) for work in works(conv, goal)],
        floor=lambda estimator: estimator.floor(source_rows),
        estimates=lambda estimator: ((plan, estimator.cycles(plan)) for plan in plans(estimator.work, strips)),
    )


def cycles(card: Card, plan: RollingPlan) -> float:
    return Estimator(card, plan.work).cycles(plan)


def launch(plan: RollingPlan, operands: Operands[jax.Array]) -> list[jax.Array]:
    from pallas_ops._conv.rolling.kernel import run

    return run(plan, operands)

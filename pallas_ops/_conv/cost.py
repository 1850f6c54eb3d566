"""The scale that all the families' estimates share, and the search for the plan with the least.

Estimates are in cycles, and are good for ranking plans, of one family or of two, and for nothing else. A
multiprocessor's time is its resident blocks' instructions, or one block's waits where those are longer. The whole pass
takes that, or the time of its bytes. Every constant, here and in a family's `cost.py`, was fitted to timings of many
plans on an H100.
"""

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from pallas_ops._conv.geometry import Pass
from pallas_ops._core.card import Card
from pallas_ops._core.integers import ceil_div

MMA_CYCLES = 1.07  # of a multiprocessor, for one tensor-core product
_BYTES_PER_CYCLE = 2000  # of the whole card's memory: the unit of the bandwidths below
_PARTIALS_BANDWIDTH = 0.65  # at which partial gradients are written, read again and summed


class Fit(NamedTuple):
    """How a family's instructions and bytes turn into time."""

    bandwidth: float  # at which it moves the bytes that its estimate counts
    overlap: float  # The higher this power, the better its instructions and its bytes hide each other.
    slowdown_in_16_bits: float = 1


ROLLING = Fit(bandwidth=0.925, overlap=1.6, slowdown_in_16_bits=1.25)  # as measured on large windows
BANDED = Fit(bandwidth=0.815, overlap=4)
GROUPED = Fit(bandwidth=1.05, overlap=3)


def pass_cycles(card: Card, conv: Pass, fit: Fit, *, running: float, moved_bytes: float, serial: float = 0) -> float:
    """The time of a pass whose blocks are `running` while its bytes move, plus `serial` work that nothing hides."""
    moving = moved_bytes / (_BYTES_PER_CYCLE * fit.bandwidth * card.size)
    overlapped = (running**fit.overlap + moving**fit.overlap) ** (1 / fit.overlap)
    slowdown = fit.slowdown_in_16_bits if conv.dtype.itemsize == 2 else 1
    return (overlapped + serial) * slowdown


def partials_cycles(card: Card, conv: Pass, partials: int) -> float:
    """The time to write each copy's partial gradients, and to read them for their sum."""
    return partials * conv.copies * conv.weights * 4 / (_BYTES_PER_CYCLE * _PARTIALS_BANDWIDTH * card.size)


def blocks_cycles(card: Card, blocks: int, *, resident: int, busy: float, waiting: float) -> float:
    """The time of `blocks` that each keep a multiprocessor `busy`, and whose `waiting` the other residents can hide."""
    full_waves, rest = divmod(ceil_div(blocks, card.multiprocessors), resident)
    last_wave = math.hypot(rest * busy, waiting) if rest else 0
    return full_waves * math.hypot(resident * busy, waiting) + last_wave


def cheapest[Choice, Plan](
    choices: Iterable[Choice],
    floor: Callable[[Choice], float],
    estimates: Callable[[Choice], Iterable[tuple[Plan, float]]],
    ceiling: float = math.inf,
) -> Plan | None:
    """The first plan with the fewest cycles, or None if no plan is under `ceiling`. It searches by branch and bound.

    Each choice stands for many plans, which `estimates` lists with their cycles, and none of which is under its
    `floor`. So once some plan is under a choice's floor, that choice's plans are never listed.
    """
    ranked = sorted((floor(choice), number, choice) for number, choice in enumerate(choices))
    best = None
    to_beat = ceiling, -1  # Of two plans with the same cycles, that of the earlier choice wins.
    for least, number, choice in ranked:
        if (least, number) > to_beat:
            break
        for plan, cycles in estimates(choice):
            if (cycles, number) < to_beat:
                best = plan
                to_beat = cycles, number
    return best

"""What the families' costs share: estimates of cycles, good for ranking plans and for nothing else.

A multiprocessor's time is its resident blocks' instructions, or one block's waits where those are longer. The whole
pass takes that, or the time of its bytes. The weights were fitted to timings of many plans on an H100.
"""

import math

from pallas_ops._conv.geometry import Pass
from pallas_ops._core.card import Card
from pallas_ops._core.integers import ceil_div

_PARTIAL_BYTES_PER_CYCLE = 1300


def smooth_max(a: float, b: float, power: float) -> float:
    """The time of two things that mostly overlap. The higher the power, the better they do."""
    return (a**power + b**power) ** (1 / power)


def partials(card: Card, conv: Pass, parts: int) -> float:
    """The time to write each copy's partial kernel gradients, and to read them for their sum."""
    return parts * conv.copies * conv.weights * 4 / (_PARTIAL_BYTES_PER_CYCLE * card.size)


def waves(card: Card, blocks: int, resident: int, busy: float, alone: float) -> float:
    """The time of `blocks` that each keep a multiprocessor `busy`, and would last `alone` if they had it alone."""
    full, rest = divmod(ceil_div(blocks, card.multiprocessors), resident)
    return full * math.hypot(resident * busy, alone) + (rest > 0) * math.hypot(rest * busy, alone)

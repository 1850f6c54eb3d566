"""Lists the rolling kernel's plans that fit in registers."""

import itertools
import math
from collections.abc import Iterator

from pallas_ops._conv.geometry import Pass, Tiling
from pallas_ops._conv.rolling.plan import RollingPlan, Step, Work
from pallas_ops._core.card import VECTOR_BYTES
from pallas_ops._core.integers import ceil_div

_MOST_REGISTERS = 225  # of 255, which leaves room for the estimate's error
_MOST_STRIDE = 4  # A step's code grows with the stride, and in a strided input gradient with the dilation too.
_COUNTS = sorted({math.ceil(1.25**n) for n in range(90)} | set(range(1, 8)))  # of strips, or of a thread's images


def _works(conv: Pass, with_target: bool, with_gradient: bool) -> Iterator[Work]:
    if conv.taps > _MOST_REGISTERS:
        return
    widest = VECTOR_BYTES // conv.dtype.itemsize
    tilings = dict.fromkeys(Tiling.even(conv.columns, most // conv.columns.up) for most in (1, 2, 4, 6, 8, 14))
    depths = dict.fromkeys(Tiling.even(conv.planes, most // conv.planes.up) for most in (1, 2, 4))
    turns = (1, 2, 4, 8, 16) if conv.columns.targets == 1 or conv.rows.taps == 1 else (1, 2)
    steps = [Step(conv.rows, n) for n in turns if n == 1 or n <= conv.rows.periods]
    for channels, planes, columns, step in itertools.product((1, 2, 4), depths, tilings, steps):
        if conv.groups % channels == 0 and channels <= widest:
            work = Work(conv, with_target, with_gradient, channels, planes, columns, step)
            if work.registers <= _MOST_REGISTERS:
                yield work


def candidates(conv: Pass, *, with_target: bool, with_gradient: bool) -> Iterator[RollingPlan]:
    conv = conv.as_column()
    rows = conv.rows
    spread = max(*(axis.up for axis in conv.axes), rows.down, rows.dilation if rows.up > 1 else 1)
    if not conv.is_depthwise or conv.channels_first or spread > _MOST_STRIDE or math.gcd(rows.up, rows.down) > 1:
        return
    strips = dict.fromkeys(Tiling(conv.rows, ceil_div(conv.rows.periods, n)) for n in _COUNTS)
    for work in _works(conv, with_target, with_gradient):
        plans = [RollingPlan(work, rows, 1) for rows in strips]
        if with_gradient:
            plans += [RollingPlan(work, plans[0].rows, n) for n in _COUNTS[1:] if n <= conv.batch]
            plans = [plan for plan in plans if math.prod(plan.parts) <= conv.most_parts]
            plans = [plan for plan in plans if plan.gradient_terms <= conv.longest_sum]
        yield from plans

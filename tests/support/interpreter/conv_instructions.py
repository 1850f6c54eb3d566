"""The instructions that only the convolution kernels use."""

import numpy as np

from tests.support.interpreter.instructions import instruction


@instruction
def add_products(block, *values, steps):
    wide, totals = [value.astype(np.float64) for value in values], {}
    for result, a, b, start in steps:
        totals[result] = (wide[a] * wide[b] + (totals[result] if start is None else values[start])).astype(np.float32)
    return list(totals.values())

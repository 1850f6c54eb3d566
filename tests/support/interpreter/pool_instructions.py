"""The instructions that only the pooling kernels use."""

import numpy as np

from tests.support.interpreter.instructions import instruction


@instruction
def product_digits(block, a, b, *, factor, radices):
    number = a.astype(np.uint32).astype(np.uint64) * np.uint64(factor) + b.astype(np.uint32)
    digits = []
    for radix in radices:
        number, digit = np.divmod(number, np.uint64(radix))
        digits.append(digit)
    return [np.asarray(digit).astype(np.int32) for digit in (*digits, number)]

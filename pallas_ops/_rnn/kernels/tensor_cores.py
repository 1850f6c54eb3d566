"""The right operand and the result of a tensor-core product. `fragments.py` has the left operand, the weights.

An *operand* is 16 units of a tile's sequences, in 16 bits. It passes through shared memory as `[sequence, unit]`,
because the threads that compute it are not those that the tensor cores take it from.
"""

from collections.abc import Sequence

import jax
import numpy as np

from pallas_ops._core import simt
from pallas_ops._core.simt import Int, Pointer, Word
from pallas_ops._rnn.cell import THREAD_UNITS
from pallas_ops._rnn.kernels.ownership import Owner
from pallas_ops._rnn.tiling import QUAD, WARP_UNITS, Plan

type Operand = Sequence[Word]  # a lane's two words of one

MATRIX_SIDE = 8  # `simt.load_matrices` moves 8×8 matrices, so an operand is two: a *half* of its units each.


def store_offset(owner: Owner, column: int) -> Int:
    """Where a thread's units of one of its columns lie in its warp's operand.

    Sequences 0 and 4 would start in the same bank of shared memory, so sequences 4 to 7 have their halves swapped.
    """
    start = (owner.sequence_in_team + QUAD * column) * WARP_UNITS
    return start + ((THREAD_UNITS * owner.quad) ^ (MATRIX_SIDE * (owner.column + column)))


def load_offset(owner: Owner) -> Int:
    """Where a lane points for `load_two_operands`, from the first of two that were stored one after the other."""
    plan = owner.plan
    matrix, row = simt.divide(owner.thread.lane, MATRIX_SIDE)
    operand, half = simt.divide(matrix, 2)
    quad_lane, column = lane_and_column(plan, row)
    start = operand * plan.operand + (quad_lane + QUAD * column) * WARP_UNITS
    return start + MATRIX_SIDE * (half ^ column)  # This undoes the swap of `store_offset`.


def lane_and_column(plan: Plan, row: Int) -> tuple[Int, Int]:
    """Which lane of a quad, and which of its columns, gets the product with a row of a loaded matrix.

    In a tile of four sequences the second column is unused, and repeats the first.
    """
    return row >> 1, row & (plan.columns - 1)


def load_two_operands(row: Pointer) -> tuple[Operand, Operand]:
    """One instruction loads four matrices. Each lane points at one of their 32 rows."""
    words = simt.load_matrices(row)
    return words[:2], words[2:]


class Accumulator:
    """A lane's part of a sum of products, 16 units by 8 sequences.

    A product must wait for the last one into the same registers, so the sum may be kept in several parts.
    """

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype = dtype
        self._parts: dict[int, list[jax.Array]] = {}

    def add(self, fragment: Sequence[Word], operand: Operand, part: int = 0) -> None:
        self._parts[part] = simt.mma(self._parts.get(part, [0.0] * 4), fragment, operand, self._dtype)

    def add_unscaled(self, fragment: Sequence[Word], operand: Operand, unscales: Sequence[jax.Array]) -> None:
        """Adds a product whose operand has a scale of its own for each of the columns in use."""
        product = list(simt.mma([0.0] * 4, fragment, operand, self._dtype))
        used = [2 * unit + column for unit in range(THREAD_UNITS) for column in range(len(unscales))]
        before = self._parts.get(0)
        addends = [0.0 if before is None else before[place] for place in used]
        factors = [unscales[place % 2] for place in used]
        totals = simt.fma([product[place] for place in used], factors, addends)
        for place, total in zip(used, totals, strict=True):
            product[place] = total
        self._parts[0] = product

    def parts(self, unit: int, column: int) -> list[jax.Array]:
        # `simt.mma` leaves a lane its two rows one after the other.
        return [self._parts[part][2 * unit + column] for part in sorted(self._parts)]

    def total(self, unit: int, column: int) -> jax.Array:
        return tree_sum(self.parts(unit, column))


def tree_sum(terms: Sequence[jax.Array]) -> jax.Array:
    """Adds as a tree, for a short chain of dependent instructions."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return tree_sum(terms[:half]) + tree_sum(terms[half:])

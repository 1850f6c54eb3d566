"""The arguments of a recurrent layer, by name.

The leaves are arrays in most places. The same tuples also hold the arrays' types, their tangents, or a flag for each.
"""

from typing import NamedTuple

import jax
import numpy as np

from pallas_ops._rnn.cell import Cell


class Sequences[Leaf](NamedTuple):
    """What differs from one sequence to the next."""

    x: Leaf  # [..., T, I], or the input gates [..., T, gates * H] if there is no `kernel`
    initial_carry: tuple[Leaf, ...] | None  # a [..., H] array for each state
    lengths: Leaf | None  # [...] int32 within 0..T
    resets: Leaf | None  # [..., T] bool


class Weights[Leaf](NamedTuple):
    """What a batch of sequences shares."""

    kernel: Leaf | None  # [I, gates * H] in the dtype of `x`
    recurrent_kernel: Leaf  # [H, gates * H] in the dtype of `x`
    bias: Leaf | None  # [gates * H]
    recurrent_bias: Leaf | None  # [gates * H]
    reverse: Leaf | None = None  # an int32 in place of the static setting, so that `vmap` can map over directions


def carry_dtypes(cell: Cell, data: Sequences[jax.Array]) -> list[np.dtype]:
    """The dtype of each final state."""
    if data.initial_carry is None:
        return [data.x.dtype] * cell.states
    return [state.dtype for state in data.initial_carry]

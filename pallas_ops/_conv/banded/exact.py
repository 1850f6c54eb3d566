"""Redoes results one term at a time, from global memory.

The band's zeros turn a NaN or an infinity into NaNs beyond its own windows. So a result that is not finite is done
again here, with only the terms that belong to it. A sum stops at its first NaN, so arrays full of them are quick.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_ops._conv.banded.layout import Place, View
from pallas_ops._conv.banded.staging import element, source_of
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar


def is_finite(value: Scalar) -> Scalar:
    return jnp.abs(value) < np.inf


def exists(view: View, target: Place) -> Scalar:
    return simt.both(*(simt.within(index, size) for index, size in zip(target, view.shape(False), strict=True)))


def product(view: View, sources: Pointer, target: Place, taps: tuple, factor: Pointer, where: Scalar) -> Scalar:
    """The source that a target reads through a row tap and a column tap, times `factor`. The padding gives zero."""
    (row, has_row), (column, has_column) = (
        source_of(axis, index, tap, 0, axis.sources)
        for axis, index, tap in zip((view.rows, view.columns), (target.row, target.column), taps, strict=True)
    )
    where = simt.both(where, exists(view, target), has_row, has_column)
    source = element(view, True, sources, target._replace(row=row, column=column))
    return simt.load(source, 1, where)[0] * simt.load(factor, 1, where)[0]


def redo(result: Pointer, where: Scalar, start: Scalar, count: Scalar, term: Callable[[Scalar], Scalar]) -> None:
    """Replaces a result that is not finite by the sum of `start` and `count` terms."""

    @pl.when(~is_finite(simt.load(result, 1, where)[0]))
    def _() -> None:
        _, total = lax.while_loop(
            lambda state: (state[0] < count) & (jnp.abs(state[1]) <= np.inf),
            lambda state: (state[0] + 1, state[1] + term(state[0])),
            (np.int32(0), start),
        )
        simt.store(result, [total])

"""Redoes a target one term at a time, from global memory.

The band's zeros turn a NaN or an infinity into NaNs beyond its own windows. So a result that is not finite is done
again here, with only the terms that belong to it. A sum stops at its first NaN, so arrays full of them are quick.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_ops._conv.banded.layout import Place, View
from pallas_ops._conv.banded.staging import element, source_of
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar


def redo(
    view: View, sources: Pointer, weights: Pointer, target: Place, bias: Scalar, result: Pointer, where: Scalar
) -> None:
    """Replaces `result`, if it is not finite and the array has such a target."""

    def add_term(state: tuple[Scalar, Scalar]) -> tuple[Scalar, Scalar]:
        tap, total = state
        row_tap, column_tap = simt.divide(tap, view.columns.taps)
        taps = column_tap, *simt.digits(row_tap, (view.rows.taps, view.depths.taps))
        axes = zip((view.columns, view.rows, view.depths), target[1:4], taps, strict=True)
        place, exists = zip(*(source_of(axis, index, own, 0, axis.sources) for axis, index, own in axes), strict=True)
        source = element(view, True, sources, Place._make((target.channel, *place, target.image)))
        weight = weights + view.weight(target.channel, row_tap, column_tap)
        a, b = (simt.load(at, 1, simt.both(*exists))[0] for at in (source, weight))
        return tap + 1, total + a * b

    def goes_on(state: tuple[Scalar, Scalar]) -> Scalar:
        return (state[0] < view.conv.taps) & (jnp.abs(state[1]) <= np.inf)

    where = simt.both(where, *map(simt.within, target, view.shape(False)))

    @pl.when(~simt.is_finite(simt.load(result, 1, where)[0]))
    def _() -> None:
        simt.store(result, [lax.while_loop(goes_on, add_term, (np.int32(0), bias))[1]])

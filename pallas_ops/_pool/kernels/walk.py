"""The loop that both kernels run: a thread walks down a strip of target rows, in one or more target columns.

It adds up a column's window within each source row, and then those row sums, all in float32 registers. The last row
sum is kept, since the next window may start on the same row, so a strip reads each of its source rows once.
Positions outside a window are never loaded, which keeps a NaN there from reaching it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax

from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.precision import longest_sum
from pallas_ops._core.simt import Bool, Float, Int, Pointer, Registers, Sums
from pallas_ops._pool.kernels.indexing import edge, inverse_length, window
from pallas_ops._pool.tiling import ThreadPlan
from pallas_ops._pool.windows import Axis, Gather

type Values = Registers[Float]  # [a thread's columns, the channels of its vector]


@dataclasses.dataclass(frozen=True)
class Column:
    """A thread's share of a target column's window. Its *taps* are every `ThreadPlan.column_parts`-th source column."""

    source: Pointer  # the first tap, in source row 0
    first: Int  # the first tap's source column
    reach: Int  # the source columns from there to the window's stop
    scale: Float  # one over the window's width

    @classmethod
    def locate(cls, gather: Gather, source: Pointer, column: Int, part: Int) -> "Column":
        """`source` points at the thread's channels in source column 0."""
        start, stop = window(gather.columns, column)
        first = start + part
        return cls(source.at(first, gather.channels), first, stop - first, inverse_length(gather.columns, start, stop))


def _source_weight(axis: Axis, position: Int) -> Float:
    """One over the length of the forward window whose cotangent is at `position`."""
    return inverse_length(axis.swapped, *window(axis.swapped, position))


def _zeros(own: ThreadPlan, columns: Sequence[Column]) -> Values:
    return Registers.full((len(columns), own.vector), jnp.float32(0))


def _start(gather: Gather, values: Values, terms: int) -> Sums[Values]:
    """The sums along each axis may take half of the error."""
    return Sums.start(values, compensated=2 * terms > longest_sum(exact=gather.itemsize == 4))


def _plus(sums: Sums[Values], values: Values) -> Sums[Values]:
    return sums.add(lambda old: old.map(lax.add, values))


def _tap_sums(
    gather: Gather, own: ThreadPlan, columns: Sequence[Column], row: Int, where: Bool, skipped: Int
) -> Values:
    """The sums of `own.unrolled_taps` taps of one source row, after the first `skipped` source columns."""
    sums: list[Float] = []
    for column in columns:
        source = column.source.at(row, gather.source_pitch)
        if not isinstance(skipped, int):
            source = source.at(skipped, gather.channels)
        total: Sequence[Float] = []
        for step in range(0, own.unrolled_taps * own.column_parts, own.column_parts):
            always = isinstance(skipped, int) and step + own.column_parts <= gather.columns.shortest
            inside = True if always else skipped + step < column.reach
            values = simt.load(source + step * gather.channels, own.vector, simt.both(where, inside))
            weight = _source_weight(gather.columns, column.first + skipped + step) if gather.backward else 1.0
            if total:
                total = simt.fma(values, [weight] * own.vector, total)
            else:
                total = [value * weight for value in values] if gather.backward else values
        sums += total
    return Registers(sums, (len(columns), own.vector))


def _row_sums(gather: Gather, own: ThreadPlan, columns: Sequence[Column], row: Int, where: Bool) -> Values:
    stride = own.unrolled_taps * own.column_parts
    rounds = ceil_div(gather.columns.longest, stride)

    def add_round(number: Int, sums: Sums[Values]) -> Sums[Values]:
        return _plus(sums, _tap_sums(gather, own, columns, row, where, number * stride))

    if rounds == 1:
        sums = _tap_sums(gather, own, columns, row, where, 0)
    else:
        sums = lax.fori_loop(0, rounds, add_round, _start(gather, _zeros(own, columns), rounds)).totals
    if not gather.backward:
        return sums
    weight = _source_weight(gather.rows, row)
    return sums.map(lambda value: value * weight)


class _Rounds(NamedTuple):
    """What the loop over a window's source rows carries."""

    top: Int  # the next round's first row
    sums: Sums[Values]
    last: Values  # the sums of the row before `top`


def _add_rows(
    gather: Gather, own: ThreadPlan, columns: Sequence[Column], start: Int, stop: Int, sums: Values, last: Values
) -> tuple[Values, Values]:
    """Adds the source rows from `start` to `stop` to `sums`. Also returns the last row's own, or `last` if none."""
    count = own.unrolled_rows

    def add_round(state: _Rounds) -> _Rounds:
        top, sums, last = state
        for i in range(count):
            row = top + i
            last = _row_sums(gather, own, columns, row, True if i == count - 1 else row >= start)
            sums = _plus(sums, last)
        return _Rounds(top + count, sums, last)

    # A partial round comes first, so that the last row of every round exists.
    top = start if count == 1 else stop - simt.divide(stop - start + count - 1, count)[0] * count
    first = _Rounds(jnp.int32(top), _start(gather, sums, ceil_div(gather.rows.longest, own.row_parts)), last)
    _, added, last = lax.while_loop(lambda state: state.top < stop, add_round, first)
    return added.totals, last


def _scaled(gather: Gather, columns: Sequence[Column], sums: Values, start: Int, stop: Int) -> Values:
    if gather.backward:
        return sums
    scales = [column.scale * inverse_length(gather.rows, start, stop) for column in columns]
    return sums.map(lambda value, scale: value * scale, Registers(scales, (-1, 1)))


class _Progress(NamedTuple):
    """What the loop over a strip's target rows carries."""

    start: Int  # of the next window
    unread: Int  # the first source row that has not been read
    last: Values  # the sums of the row before that


def walk_strip(
    gather: Gather,
    own: ThreadPlan,
    columns: Sequence[Column],
    first_row: Int,
    row_limit: Int,
    finish: Callable[[Int, Values], None],
    row_part: Int = 0,
) -> None:
    """Calls `finish(row, results)` for the `own.strip` target rows from `first_row` that lie before `row_limit`."""
    zeros = _zeros(own, columns)
    if own.strip == 1:
        start, stop = window(gather.rows, first_row)
        low, high = start, stop
        if own.row_parts > 1:
            share = ceil_div(gather.rows.longest, own.row_parts)
            low = jnp.minimum(start + row_part * share, stop)
            high = low + jnp.minimum(share, stop - low)
        sums, _ = _add_rows(gather, own, columns, low, high, zeros, zeros)
        finish(first_row, _scaled(gather, columns, sums, start, stop))
        return

    def step(row: Int, state: _Progress) -> _Progress:
        start, unread, last = state
        next_start, stop = edge(gather.rows, row + 1)
        overlaps = start < unread
        sums: Values = last.map(lambda value: lax.select(overlaps, value, jnp.float32(0)))
        sums, last = _add_rows(gather, own, columns, unread, stop, sums, last)
        finish(row, _scaled(gather, columns, sums, start, stop))
        return _Progress(next_start, stop, last)

    start = jnp.int32(edge(gather.rows, first_row)[0])
    lax.fori_loop(first_row, jnp.minimum(first_row + own.strip, row_limit), step, _Progress(start, start, zeros))

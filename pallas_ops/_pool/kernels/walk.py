"""The loop that both kernels run: a thread walks down a strip of target rows, in one or more target columns.

It adds up a column's window within each source row, and then those row sums, all in float32 registers. The last row
sum is kept, since the next window may start on the same row, so a strip reads each of its source rows once.
Positions outside a window are never loaded, which keeps a NaN there from reaching it.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.precision import longest_sum
from pallas_ops._core.simt import Pointer, Scalar, Sums
from pallas_ops._pool.kernels.indexing import edge, inverse_length, window
from pallas_ops._pool.tiling import Walk
from pallas_ops._pool.windows import Axis, Gather

Values = list[list[Scalar]]  # for each of a thread's columns, one sum for each channel of its vector


@dataclasses.dataclass(frozen=True)
class Column:
    """A thread's share of a target column's window. Its *taps* are every `Walk.column_parts`-th source column."""

    source: Pointer  # the first tap, in source row 0
    first: Scalar  # the first tap's source column
    reach: Scalar  # the source columns from there to the window's stop
    scale: Scalar  # one over the window's width

    @classmethod
    def locate(cls, gather: Gather, source: Pointer, column: Scalar, part: Scalar) -> "Column":
        """`source` points at the thread's channels in source column 0."""
        start, stop = window(gather.columns, column)
        first = start + part
        return cls(source.at(first, gather.channels), first, stop - first, inverse_length(gather.columns, start, stop))


def _source_weight(axis: Axis, position: Scalar) -> Scalar:
    """One over the length of the forward window whose cotangent is at `position`."""
    return inverse_length(axis.swapped, *window(axis.swapped, position))


def _map(function: Callable[..., Scalar], *sums: Values) -> Values:
    return [list(map(function, *vectors)) for vectors in zip(*sums, strict=True)]


def _zeros(walk: Walk, columns: Sequence[Column]) -> Values:
    return [[jnp.float32(0)] * walk.vector for _ in columns]


def _start(gather: Gather, values: Values, terms: int) -> Sums:
    """The sums along each axis may take half of the error."""
    return Sums.start(values, compensated=2 * terms > longest_sum(exact=gather.itemsize == 4))


def _plus(sums: Sums, values: Values) -> Sums:
    return sums.add(lambda old: _map(lax.add, old, values))


def _tap_sums(
    gather: Gather, walk: Walk, columns: Sequence[Column], row: Scalar, where: Scalar, skipped: Scalar
) -> Values:
    """The sums of `walk.unrolled_taps` taps of one source row, after the first `skipped` source columns."""
    sums = []
    for column in columns:
        source = column.source.at(row, gather.source_pitch)
        if not isinstance(skipped, int):
            source = source.at(skipped, gather.channels)
        total: list[Scalar] = []
        for step in range(0, walk.unrolled_taps * walk.column_parts, walk.column_parts):
            always = isinstance(skipped, int) and step + walk.column_parts <= gather.columns.shortest
            inside = always or skipped + step < column.reach
            values = simt.load(source + step * gather.channels, walk.vector, simt.both(where, inside))
            weight = _source_weight(gather.columns, column.first + skipped + step) if gather.backward else 1.0
            if total:
                total = simt.fma(values, [weight] * walk.vector, total)
            else:
                total = [value * weight for value in values] if gather.backward else values
        sums.append(total)
    return sums


def _row_sums(gather: Gather, walk: Walk, columns: Sequence[Column], row: Scalar, where: Scalar) -> Values:
    stride = walk.unrolled_taps * walk.column_parts
    rounds = ceil_div(gather.columns.longest, stride)

    def add_round(number: Scalar, sums: Sums) -> Sums:
        return _plus(sums, _tap_sums(gather, walk, columns, row, where, number * stride))

    if rounds == 1:
        sums = _tap_sums(gather, walk, columns, row, where, 0)
    else:
        sums = lax.fori_loop(0, rounds, add_round, _start(gather, _zeros(walk, columns), rounds)).totals
    if not gather.backward:
        return sums
    weight = _source_weight(gather.rows, row)
    return _map(lambda value: value * weight, sums)


def _add_rows(
    gather: Gather, walk: Walk, columns: Sequence[Column], start: Scalar, stop: Scalar, sums: Values, last: Values
) -> tuple[Values, Values]:
    """Adds the source rows from `start` to `stop` to `sums`. Also returns the last row's own, or `last` if none."""
    count = walk.unrolled_rows

    def add_round(state: Any) -> Any:
        top, sums, last = state
        for i in range(count):
            last = _row_sums(gather, walk, columns, top + i, i == count - 1 or top + i >= start)
            sums = _plus(sums, last)
        return top + count, sums, last

    # A partial round comes first, so that the last row of every round exists.
    top = start if count == 1 else stop - simt.divide(stop - start + count - 1, count)[0] * count
    first = jnp.int32(top), _start(gather, sums, ceil_div(gather.rows.longest, walk.row_parts)), last
    _, added, last = lax.while_loop(lambda state: state[0] < stop, add_round, first)
    return added.totals, last


def _scaled(gather: Gather, columns: Sequence[Column], sums: Values, start: Scalar, stop: Scalar) -> Values:
    if gather.backward:
        return sums
    scales = [column.scale * inverse_length(gather.rows, start, stop) for column in columns]
    return [[value * scale for value in vector] for vector, scale in zip(sums, scales, strict=True)]


def walk_strip(
    gather: Gather,
    walk: Walk,
    columns: Sequence[Column],
    first_row: Scalar,
    row_limit: Scalar,
    finish: Callable[[Scalar, Values], None],
    row_part: Scalar = 0,
) -> None:
    """Calls `finish(row, results)` for the `walk.strip` target rows from `first_row` that lie before `row_limit`."""
    zeros = _zeros(walk, columns)
    if walk.strip == 1:
        start, stop = low, high = window(gather.rows, first_row)
        if walk.row_parts > 1:
            share = ceil_div(gather.rows.longest, walk.row_parts)
            low = jnp.minimum(start + row_part * share, stop)
            high = low + jnp.minimum(share, stop - low)
        sums, _ = _add_rows(gather, walk, columns, low, high, zeros, zeros)
        finish(first_row, _scaled(gather, columns, sums, start, stop))
        return

    def step(row: Scalar, state: Any) -> Any:
        start, unread, last = state
        next_start, stop = edge(gather.rows, row + 1)
        overlaps = start < unread
        sums = _map(lambda value: lax.select(overlaps, value, jnp.float32(0)), last)
        sums, last = _add_rows(gather, walk, columns, unread, stop, sums, last)
        finish(row, _scaled(gather, columns, sums, start, stop))
        return next_start, stop, last

    start = jnp.int32(edge(gather.rows, first_row)[0])
    lax.fori_loop(first_row, jnp.minimum(first_row + walk.strip, row_limit), step, (start, start, zeros))

"""What a thread of either kernel does: it walks down a strip of target rows, in one or more target columns.

It reduces each source row across a column's window, and joins the partials of the rows that a target's window holds.
A partial serves every window of the strip that holds its row. Positions outside a window are never joined to it, which
keeps a NaN there from reaching it.

The walk is either in loops, whose code does not grow with the windows, or unrolled. Small windows that repeat can be
unrolled, and then cost no index arithmetic and share their columns too.

An axis's `number` is `ROWS`, `LINES` or `COLUMNS`.
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.precision import longest_sum
from pallas_ops._core.simt import Bool, Int, Sums
from pallas_ops._pool.kernels.indexing import Bounds, Pointers, edge, exists, window
from pallas_ops._pool.kernels.reducers import Reducer
from pallas_ops._pool.tiling import Looped, ThreadPlan, Unrolled, thread_counts
from pallas_ops._pool.windows import COLUMNS, LINES, ROWS, UNIT, ByAxis, shared_cut


class Column(NamedTuple):
    """A place across the rows, down which a thread walks."""

    source: Pointers  # to its channels, at position 0 of every axis
    target: Pointers  # to its first target, in row 0
    line: Int  # of that target
    column: Int
    is_stored: Bool = True


@dataclasses.dataclass(frozen=True)
class Strip[Partial]:
    """A thread's work."""

    reducer: Reducer[Partial]
    source_pitches: ByAxis[int]
    target_pitches: ByAxis[int]
    columns: Sequence[Column]
    first_row: Int
    row_limit: Int  # The strip ends early if it reaches this row.
    row_part: Int = 0  # which part of each window is this thread's
    column_part: Int = 0
    sharing_lanes: int = 1  # neighbours that have the parts of a window, and join them before the first one stores

    def walk(self, own: ThreadPlan) -> None:
        if isinstance(own, Looped):
            _InLoops(self, own).run()
        else:
            _Unrolled(self, own).run()

    def finish(self, partial: Partial, windows: ByAxis[Bounds], target: Pointers, where: Bool) -> None:
        result = self.reducer.result(partial, windows)
        for bit in range(self.sharing_lanes.bit_length() - 1):
            later = jax.tree.map(lambda x, mask=1 << bit: simt.shuffle_xor(jnp.asarray(x), mask), result)
            result = self.reducer.join(result, later)
        self.reducer.store(target, result, where)


class _Cursor(NamedTuple):
    """Where a looped thread is in the window of one of its columns."""

    source: Pointers  # to the first of the taps that are still to be found
    windows: ByAxis[Bounds]  # Those of the columns start at this thread's first tap.
    target: ByAxis[Int]
    is_loaded: Bool


class _Rounds[Partial](NamedTuple):
    """What the loop over a window's source rows carries."""

    top: Int  # the next round's first row
    totals: Sums[list[Partial]]
    last: list[Partial]  # of the row before `top`, if rows are kept


class _Progress[Partial](NamedTuple):
    """What the loop over a strip's target rows carries."""

    start: Int  # of the next window
    unread: Int  # the first source row that has not been read
    last: list[Partial]  # of the row before that


class _InLoops[Partial]:
    """The walk with its windows found at run time. Lists have an item for each of the thread's columns."""

    def __init__(self, strip: Strip[Partial], own: Looped) -> None:
        self.strip = strip
        self.own = own
        self.reducer = strip.reducer
        self.gather = strip.reducer.gather
        axes = self.gather.axes
        self.lines = [window(axes.lines, column.line) for column in strip.columns]
        self.columns = [window(axes.columns, column.column) for column in strip.columns]
        self.sources = list(map(self._first_tap, strip.columns, self.lines, self.columns))
        self.keeps_rows = own.keeps_rows(self.gather)

    def _first_tap(self, column: Column, lines: Bounds, columns: Bounds) -> Pointers:
        pitches = self.strip.source_pitches
        source = column.source.at(columns.start + self.strip.column_part, pitches.columns)
        return source if self.gather.axes.lines == UNIT else source.at(lines.start, pitches.lines)

    def _empty(self) -> list[Partial]:
        return [self.reducer.empty() for _ in self.sources]

    def _start(self, partials: list[Partial], terms: int) -> Sums[list[Partial]]:
        """What a loop carries to join this many terms. Each axis's sums may take an equal share of the error."""
        axes = 2 if self.gather.axes.lines == UNIT else 3
        is_long = axes * terms > longest_sum(exact=self.gather.itemsize == 4)
        return Sums.start(partials, compensated=is_long and not self.gather.compares)

    def _joined(
        self, totals: Sums[list[Partial]], partials: list[Partial], cursors: list[_Cursor], wheres: list[Bool]
    ) -> Sums[list[Partial]]:
        def join(total: Partial, partial: Partial, cursor: _Cursor, where: Bool) -> Partial:
            return self.reducer.settled(self.reducer.join(total, partial, where), cursor.target)

        return totals.add(lambda old: list(map(join, old, partials, cursors, wheres)))

    def _taps(self, number: int, cursor: _Cursor, skipped: Int) -> Partial:
        """One round along the lines or the columns, after the first `skipped` positions of the window."""
        axis = self.gather.axes[number]
        pitch = self.strip.source_pitches[number]
        parts = self.own.column_parts if number == COLUMNS else 1
        _, first, stop = cursor.windows[number]
        source = cursor.source if isinstance(skipped, int) else cursor.source.at(skipped, pitch)
        total = None
        for step in range(0, self.own.unrolled[number] * parts, parts):
            is_certain = isinstance(skipped, int) and step + parts <= axis.shortest
            inside = True if is_certain else skipped + step < stop - first
            position = first + skipped + step
            is_loaded = simt.both(cursor.is_loaded, inside, exists(axis, position))
            tap = cursor._replace(source=source + step * pitch, is_loaded=is_loaded)
            partial = self.reducer.read(tap.source, is_loaded) if number == COLUMNS else self._across(COLUMNS, [tap])[0]
            total = self.reducer.extend(total, partial, number, position, inside)
        assert total is not None
        return total

    def _across(self, number: int, cursors: list[_Cursor]) -> list[Partial]:
        """Reduces one source row along the lines and the columns, or one line along the columns."""
        axis = self.gather.axes[number]
        stride = self.own.unrolled[number] * (self.own.column_parts if number == COLUMNS else 1)
        rounds = ceil_div(axis.longest, stride)
        if rounds == 1:
            return [self._taps(number, cursor, 0) for cursor in cursors]

        def add_round(count: Int, totals: Sums[list[Partial]]) -> Sums[list[Partial]]:
            skipped = count * stride
            partials = [self._taps(number, cursor, skipped) for cursor in cursors]
            bounds = [cursor.windows[number] for cursor in cursors]
            return self._joined(totals, partials, cursors, [skipped < stop - first for _, first, stop in bounds])

        return simt.fori_loop(0, rounds, add_round, self._start(self._empty()[: len(cursors)], rounds)).totals

    def _cursors(self, rows: Bounds, row: Int, where: Bool) -> list[_Cursor]:
        is_loaded = simt.both(where, exists(self.gather.axes.rows, row))
        cursors = []
        for source, lines, columns in zip(self.sources, self.lines, self.columns, strict=True):
            windows = ByAxis(rows, lines, columns._replace(start=columns.start + self.strip.column_part))
            target = ByAxis(rows.target, lines.target, columns.target)
            cursors.append(_Cursor(source.at(row, self.strip.source_pitches.rows), windows, target, is_loaded))
        return cursors

    def _down(self, rows: Bounds, totals: list[Partial], last: list[Partial]) -> _Rounds[Partial]:
        """Joins some of a window's source rows to `totals`. If there are none, `last` stays as it is."""
        count = self.own.unrolled.rows
        across = COLUMNS if self.gather.axes.lines == UNIT else LINES

        def add_round(state: _Rounds[Partial]) -> _Rounds[Partial]:
            top, totals, last = state
            for i in range(count):
                row = top + i
                inside = True if i == count - 1 else row >= rows.start
                cursors = self._cursors(rows, row, inside)
                last = [self.reducer.placed(partial, ROWS, row) for partial in self._across(across, cursors)]
                totals = self._joined(totals, last, cursors, [inside] * len(last))
            return _Rounds(top + count, totals, last if self.keeps_rows else [])

        # A partial round comes first, so that the last row of every round exists.
        top = rows.start
        if count > 1:
            rounds, _ = simt.divide(rows.stop - rows.start + count - 1, count)
            top = rows.stop - rounds * count
        first = _Rounds(jnp.int32(top), self._start(totals, self.own.row_share(self.gather)), last)
        return simt.while_loop(lambda state: state.top < rows.stop, add_round, first)

    def _finish(self, rows: Bounds, partials: list[Partial]) -> None:
        for partial, column, lines, columns in zip(partials, self.strip.columns, self.lines, self.columns, strict=True):
            target = column.target.at(rows.target, self.strip.target_pitches.rows)
            self.strip.finish(partial, ByAxis(rows, lines, columns), target, column.is_stored)

    def _whole_window(self, row: Int, _: None = None) -> None:
        rows = window(self.gather.axes.rows, row)
        own = rows
        if self.own.row_parts > 1:
            share = self.own.row_share(self.gather)
            # An empty part has no maximum. It takes the last row again, which changes none.
            latest = rows.stop - 1 if self.gather.compares else rows.stop
            start = jnp.minimum(rows.start + self.strip.row_part * share, latest)
            own = Bounds(row, start, start + jnp.minimum(share, rows.stop - start))
        self._finish(rows, self._down(own, self._empty(), []).totals.totals)

    def _next_window(self, row: Int, state: _Progress[Partial]) -> _Progress[Partial]:
        start, unread, last = state
        next_start, stop = edge(self.gather.axes.rows, row + 1)
        overlaps = start < unread
        kept = jax.tree.map(lambda known, empty: lax.select(overlaps, known, empty), last, self._empty())
        _, totals, last = self._down(Bounds(row, unread, stop), kept, last)
        self._finish(Bounds(row, start, stop), totals.totals)
        return _Progress(next_start, stop, last)

    def run(self) -> None:
        first = self.strip.first_row
        if self.own.strip == 1:
            self._whole_window(first)
            return
        limit = jnp.minimum(first + self.own.strip, self.strip.row_limit)
        if self.keeps_rows:
            start = jnp.int32(edge(self.gather.axes.rows, first)[0])
            simt.fori_loop(first, limit, self._next_window, _Progress(start, start, self._empty()))
        else:
            simt.fori_loop(first, limit, self._whole_window, None)


type _Index = tuple[int, ...]  # a target among a thread's own, along the last few axes
type _Partials[Partial] = dict[_Index, Partial]


class _Unrolled[Partial]:
    """The walk with its windows known at trace time. They are the first thread's, moved on by whole periods."""

    def __init__(self, strip: Strip[Partial], own: Unrolled) -> None:
        self.strip = strip
        self.own = own
        self.reducer = strip.reducer
        self.gather = strip.reducer.gather
        (self.column,) = strip.columns
        firsts = (strip.first_row, self.column.line, self.column.column)
        self.shifts = [self._shift(number, first) for number, first in enumerate(firsts)]
        self.windows = [self._windows(number, first) for number, first in enumerate(firsts)]
        self.taps = [dict(self._taps(number)) for number in (ROWS, LINES, COLUMNS)]

    def _shift(self, number: int, first: Int) -> Int:
        """How far this thread's sources are from the first thread's, given its first target."""
        axis = self.gather.axes[number]
        periods, _ = simt.divide(first, axis.period)
        return periods * axis.advance

    def _windows(self, number: int, first: Int) -> list[Bounds]:
        axis = self.gather.axes[number]
        shift = self.shifts[number]
        return [Bounds(first + t, shift + axis.start(t), shift + axis.stop(t)) for t in range(self.own.targets[number])]

    def _taps(self, number: int) -> Iterator[tuple[int, tuple[Int, Bool]]]:
        """Each of the first thread's source positions, with this thread's own, and whether that is not padding."""
        axis = self.gather.axes[number]
        last_target = (thread_counts(self.gather, self.own)[number] - 1) * self.own.targets[number]
        last_shift = last_target // axis.period * axis.advance
        for tap in self.own.sources(axis, number):
            position = self.shifts[number] + tap
            is_certain = tap >= 0 and last_shift + tap < axis.source
            yield tap, (position, True if is_certain else simt.within(position, axis.source))

    def _tap(self, number: int, tap: int, source: Pointers, where: Bool) -> _Partials[Partial]:
        """What one source position along an axis gives to the windows that hold it."""
        position, is_input = self.taps[number][tap]
        source += tap * self.strip.source_pitches[number]
        where = simt.both(where, is_input)
        inner: Iterable[tuple[_Index, Partial]]
        if number == COLUMNS:
            inner = [((), self.reducer.read(source, where))]
        else:
            inner = self._along(number + 1, source, where)
        if self.gather.axes[number] == UNIT:
            return dict(inner)
        return {index: self.reducer.placed(partial, number, position) for index, partial in inner}

    def _along(self, number: int, source: Pointers, where: Bool) -> Iterator[tuple[_Index, Partial]]:
        """Reduces the axes from `number` on. A target whose window is empty is left out."""
        axis = self.gather.axes[number]

        @functools.cache
        def of_run(start: int, stop: int) -> _Partials[Partial]:
            if stop - start == 1:
                return self._tap(number, start, source, where)
            middle = shared_cut(axis, start, stop)
            first, second = of_run(start, middle), of_run(middle, stop)
            return {index: self.reducer.join(first[index], second[index]) for index in first}

        for target, (start, stop) in self.own.windows(axis, number).items():
            for index, partial in of_run(start, stop).items():
                yield (target, *index), partial

    def _routed(self, source: Pointers) -> Iterator[tuple[_Index, Partial]]:
        """`_along` the rows, for partials that grow until they are settled. Each row is settled and then forgotten."""
        windows = self.own.windows(self.gather.axes.rows, ROWS)
        totals: _Partials[Partial] = {}
        for tap in self.taps[ROWS]:
            holders = [target for target, (start, stop) in windows.items() if start <= tap < stop]
            for (inner, partial), row in itertools.product(self._tap(ROWS, tap, source, True).items(), holders):
                index = row, *inner
                joined = self.reducer.join(totals[index], partial) if index in totals else partial
                totals[index] = self.reducer.settled(joined, ByAxis(*(own.target for own in self._bounds(index))))
                if tap == self.gather.axes.rows.stop(row) - 1:
                    yield index, totals.pop(index)

    def _bounds(self, index: _Index) -> ByAxis[Bounds]:
        return ByAxis(*(windows[t] for windows, t in zip(self.windows, index, strict=True)))

    def _finish(self, origin: Pointers, index: _Index, partial: Partial) -> None:
        bounds = self._bounds(index)
        where = self.column.is_stored
        for number, axis in enumerate(self.gather.axes):
            left_over = axis.target % self.own.targets[number]
            if left_over and index[number] >= left_over:
                where = simt.both(where, bounds[number].target < axis.target)
        offset = sum(t * pitch for t, pitch in zip(index, self.strip.target_pitches, strict=True))
        self.strip.finish(partial, bounds, origin + offset, where)

    def run(self) -> None:
        source = self.column.source
        for shift, pitch in zip(self.shifts, self.strip.source_pitches, strict=True):
            source = source.at(shift, pitch)
        origin = self.column.target.at(self.strip.first_row, self.strip.target_pitches.rows)
        unfinished = dict.fromkeys(itertools.product(*map(range, self.own.targets)))
        # A target is stored as soon as its last row is in, which frees its registers.
        for index, partial in self._routed(source) if self.gather.routes else self._along(ROWS, source, True):
            self._finish(origin, index, partial)
            del unfinished[index]
        for index in unfinished:  # inputs that lie between two windows
            self._finish(origin, index, self.reducer.empty())

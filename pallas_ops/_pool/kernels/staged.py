"""The gather through shared memory, for pixels too narrow or too odd for vector accesses.

A block owns a *tile* of the target: several whole planes, or a band of one plane's rows. The tile and the source that
it reads are each one contiguous span, so they cross global memory in aligned 16-byte vectors whatever the length of a
row. In shared memory a span starts at the same offset from a 16-byte boundary as in global memory. Where a volume's
rows are too large, a tile has only some of their lines, and then each row is a span of its own.

Between the two copies, a thread walks down a strip of rows with scalar accesses. If it loops, it takes several
*siblings* along, which share the work of finding each row's window: the same column of several planes, or several
columns of a band. Neighbouring lanes may share a large window, and then join their parts with shuffles.

The first barrier publishes the source, and the second the finished tile.
"""

import dataclasses
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.card import VECTOR_BYTES, WARP
from pallas_ops._core.integers import ceil_div, power_of_two
from pallas_ops._core.simt import Bool, Int, Pointer
from pallas_ops._core.trees import Arrays
from pallas_ops._pool.kernels.indexing import Pointers, edge
from pallas_ops._pool.kernels.reducers import Reducer
from pallas_ops._pool.kernels.walk import Column, Strip
from pallas_ops._pool.tiling import Stage, StagedPlan, thread_counts
from pallas_ops._pool.windows import UNIT, Adaptive, Axis, ByAxis

type _Move = Callable[[Pointer, Pointer, int, Bool], None]  # of (global address, shared address, count, where)


def _fetch(home: Pointer, stage: Pointer, count: int, where: Bool) -> None:
    if count > 1:
        simt.copy_async(stage, home, count)
    else:
        simt.store_words(stage, simt.load_words(home, 1, where), where, size=home.dtype.itemsize)


def _write_back(home: Pointer, stage: Pointer, count: int, where: Bool) -> None:
    simt.store_words(home, simt.load_words(stage, count, where), where, size=count * home.dtype.itemsize)


def _skew(home: Pointers) -> Int:
    """The elements since the last 16-byte boundary of the values. Codes move in vectors of as many elements."""
    values = home.each[0]
    return simt.divide(values.words[0] & (VECTOR_BYTES - 1), values.dtype.itemsize)[0]


@dataclasses.dataclass(frozen=True)
class _Span:
    """Consecutive elements of global memory, and their copy in shared memory."""

    home: Pointers
    stage: Pointers
    length: Int
    plane: int  # elements
    padding: int  # elements after each plane of the copy; if there are any, planes are whole, aligned vectors

    def visit(self, thread: Int, threads: int, move: _Move) -> None:
        """Shares out calls of `move`: whole vectors, and then single elements at the ends."""
        width = VECTOR_BYTES // self.home.each[0].dtype.itemsize
        head = jnp.minimum(-_skew(self.home) & (width - 1), self.length)
        tail = head + ((self.length - head) & -width)

        def move_all(home: Pointers, stage: Pointers, count: int, where: Bool) -> None:
            for pointers in zip(home.each, stage.each, strict=True):
                move(*pointers, count, where)

        def move_vector(index: jax.Array) -> jax.Array:
            gaps = simt.divide(index, self.plane)[0] * self.padding if self.padding else 0
            move_all(self.home + index, self.stage + (index + gaps), width, True)
            return index + threads * width

        simt.while_loop(lambda index: index < tail, move_vector, head + thread * width)
        if not self.padding:
            index = jnp.where(thread < head, thread, tail + thread - head)
            move_all(self.home + index, self.stage + index, 1, index < self.length)


class _Range(NamedTuple):
    start: Int
    stop: Int


def _band(axis: Axis, number: Int, targets: int) -> tuple[_Range, _Range]:
    """The sources and the targets of a tile, along an axis."""
    if targets >= axis.target:
        return _Range(0, axis.source), _Range(0, axis.target)
    top = number * targets
    bottom = jnp.minimum(top + targets, axis.target)
    start, _ = edge(axis, top)
    _, stop = edge(axis, bottom)
    if not isinstance(axis, Adaptive):  # Padding is not staged.
        start = jnp.clip(start, 0, axis.source)
        stop = jnp.clip(stop, start, axis.source)
    return _Range(start, stop), _Range(top, bottom)


class _Copy:
    """A tile's source or target, in global and in shared memory."""

    def __init__(
        self, home: Pointers, pitches: ByAxis[int], buffers: Pointers, shape: Stage, rows: _Range, lines: _Range | None
    ) -> None:
        """`home` points to the tile's first plane. `lines` is None if the tile has whole rows."""
        self.home = home.at(rows.start, pitches.rows)
        if lines is not None:
            self.home = self.home.at(lines.start, pitches.lines)
        self.stage = buffers + _skew(self.home)
        self.pitches = pitches
        self.shape = shape
        self.rows = rows
        self.lines = lines

    @property
    def origin(self) -> Pointers:
        """Where row 0 of the first plane would be in shared memory, from the tile's first line on."""
        return self.stage.at(-self.rows.start, self.shape.pitches.rows)

    def visit(self, thread: simt.Thread, threads: int, planes: Int, move: _Move) -> None:
        rows = self.rows.stop - self.rows.start
        plane = self.shape.rows * self.shape.pitches.rows
        if self.lines is None:
            length = planes * rows * self.pitches.rows
            span = _Span(self.home, self.stage, length, plane, padding=self.shape.plane_pitch - plane)
            span.visit(thread.index, threads, move)
            return

        # Teams of threads take a row each. Half a warp is enough for the single elements at both ends.
        team_size = max(WARP // 2, threads // power_of_two(self.shape.rows))
        team, member = simt.divide(thread.index, team_size)
        length = (self.lines.stop - self.lines.start) * self.pitches.lines

        def move_row(row: Int) -> Int:
            home = self.home.at(row, self.pitches.rows)
            stage = self.stage.at(row, self.shape.pitches.rows)
            _Span(home, stage, length, plane, padding=0).visit(member, team_size, move)
            return row + threads // team_size

        simt.while_loop(lambda row: row < rows, move_row, team)


def _walk_item(reducer: Reducer, plan: StagedPlan, item: Int, read: _Copy, written: _Copy) -> None:
    """One thread's strip of the tile."""
    gather = reducer.gather
    own = plan.thread
    width = plan.lanes(gather)
    places = plan.places(gather)
    counts = thread_counts(gather, own)
    source = read.origin
    target = written.origin
    top, bottom = written.rows
    part, place, strip, group = simt.digits(item, (plan.parts, width, plan.strips, plan.groups))
    first_row = top + strip * own.targets.rows
    # Surplus lanes repeat another's whole strip and store nothing, so that every lane reaches the shuffles.
    exists = (group < plan.groups) & (first_row < bottom)
    group = jnp.minimum(group, plan.groups - 1)
    first_row = jnp.where(first_row < bottom, first_row, top)
    if plan.whole_planes:
        source = source.at(group, read.shape.plane_pitch)
        target = target.at(group, written.shape.plane_pitch)
    if read.lines is not None:
        source = source.at(-read.lines.start, read.pitches.lines)

    def locate(sibling: int) -> Column:
        plane = sibling * plan.groups if plan.whole_planes else 0
        offset = 0 if plan.whole_planes else sibling * width
        element = place + offset
        wanted = exists
        if offset + width > places:
            element = jnp.minimum(element, places - 1)
            wanted = exists & (place + offset < places)
        column, channel = simt.divide(element, gather.channels)
        line: Int = 0
        if gather.axes.lines != UNIT:
            line, column = simt.divide(column, counts.columns)
        if own.targets[1:] == (1, 1):
            own_target = target + place + offset
        else:
            line *= own.targets.lines
            column *= own.targets.columns
            own_target = target + (line * written.pitches.lines + column * gather.channels + channel)
        if written.lines is not None:
            line += written.lines.start
            wanted &= line < written.lines.stop
            line = jnp.where(line < written.lines.stop, line, written.lines.start)
        own_source = source + channel + plane * read.shape.plane_pitch
        return Column(own_source, own_target + plane * written.shape.plane_pitch, line, column, wanted & (part == 0))

    Strip(
        reducer,
        read.shape.pitches,
        written.shape.pitches,
        list(map(locate, range(plan.siblings))),
        first_row,
        row_limit=bottom,
        row_part=part if own.row_parts > 1 else 0,
        column_part=part if own.row_parts == 1 else 0,
        sharing_lanes=plan.parts,
    ).walk(own)


def gather_staged(arrays: Arrays, reducer: Reducer, plan: StagedPlan) -> Arrays:
    gather = reducer.gather
    rows, lines, _ = gather.axes
    tiles = ceil_div(gather.planes, plan.planes)
    radices = ceil_div(lines.target, plan.lines), ceil_div(rows.target, plan.band), tiles
    stage_bytes = plan.stage_bytes(gather)

    def body(thread: simt.Thread, sources: list[Pointer], targets: list[Pointer], shared: Pointer) -> None:
        line_band, band, tile = simt.digits(thread.block, radices)
        source_rows, target_rows = _band(rows, band, plan.band)
        source_lines, target_lines = (None, None) if plan.whole_rows(gather) else _band(lines, line_band, plan.lines)
        planes = jnp.where(tile == tiles - 1, gather.planes - (tiles - 1) * plan.planes, plan.planes)
        starts = itertools.accumulate(stage_bytes[:-1], initial=0)
        buffers = [(shared + start).view(home.dtype) for start, home in zip(starts, sources + targets, strict=True)]
        read = _Copy(
            Pointers(tuple(sources)).at(tile, plan.planes * gather.source_plane),
            gather.source_pitches,
            Pointers(tuple(buffers[: len(sources)])),
            plan.source_stage(gather),
            source_rows,
            source_lines,
        )
        written = _Copy(
            Pointers(tuple(targets)).at(tile, plan.planes * gather.target_plane),
            gather.target_pitches,
            Pointers(tuple(buffers[len(sources) :])),
            plan.target_stage(gather),
            target_rows,
            target_lines,
        )
        read.visit(thread, plan.threads, planes, _fetch)
        simt.commit_copies()
        simt.wait_copies(0)
        simt.sync_block()  # publishes the source

        def take_item(warp_item: Int) -> Int:
            _walk_item(reducer, plan, warp_item + thread.lane, read, written)
            return warp_item + plan.threads

        simt.while_loop(lambda warp_item: warp_item < plan.items(gather), take_item, thread.warp * WARP)
        simt.sync_block()  # publishes the finished tile
        written.visit(thread, plan.threads, planes, _write_back)

    shape = gather.planes, gather.target_plane
    return simt.launch(
        body,
        name=f"{gather.name}_staged",
        blocks=plan.blocks(gather),
        threads=plan.threads,
        shared_bytes=sum(stage_bytes),
        inputs=list(arrays),
        outputs=[jax.ShapeDtypeStruct(shape, dtype) for dtype in reducer.target_dtypes],
    )

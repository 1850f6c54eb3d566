"""The gather through shared memory, for pixels too narrow or too odd for vector accesses.

A block owns a *tile* of the target: several whole planes, or a band of one plane's rows. The tile and the source that
it reads are each one contiguous span, so they cross global memory in aligned 16-byte vectors whatever the length of a
row. In shared memory a span starts at the same offset from a 16-byte boundary as in global memory.

Between the two copies, a thread walks down a strip of rows with scalar accesses. It takes several *siblings* along,
which share the work of finding each row's window: the same column of several planes, or several columns of a band.
Neighbouring lanes may share a wide window, and then add their parts with shuffles.

The first barrier publishes the source span, and the second the finished tile.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core import simt
from pallas_ops._core.card import VECTOR_BYTES, WARP
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Bool, Int, Pointer
from pallas_ops._pool.kernels.indexing import edge
from pallas_ops._pool.kernels.walk import Column, Values, walk_strip
from pallas_ops._pool.tiling import StagedPlan
from pallas_ops._pool.windows import Gather


@dataclasses.dataclass(frozen=True)
class _Span:
    """Consecutive elements of global memory, and their copy in shared memory."""

    home: Pointer
    stage: Pointer
    skew: Int  # the elements between the 16-byte boundary before the span and its start
    length: Int
    plane: int  # elements
    padding: int  # elements after each plane of the copy; if there are any, planes are whole, aligned vectors

    @classmethod
    def place(cls, home: Pointer, stage: Pointer, length: Int, plane: int, padding: int) -> "_Span":
        skew = simt.divide(home.words[0] & (VECTOR_BYTES - 1), home.dtype.itemsize)[0]
        return cls(home, stage + skew, skew, length, plane, padding)

    def visit(self, thread: simt.Thread, threads: int, move: Callable[[Pointer, Pointer, int, Bool], None]) -> None:
        """Shares out calls of `move(home, stage, count, where)`: whole vectors, then single elements at the ends."""
        width = VECTOR_BYTES // self.home.dtype.itemsize
        head = jnp.minimum(-self.skew & (width - 1), self.length)
        tail = head + ((self.length - head) & -width)

        def move_vector(index: jax.Array) -> jax.Array:
            gaps = simt.divide(index, self.plane)[0] * self.padding if self.padding else 0
            move(self.home + index, self.stage + (index + gaps), width, True)
            return index + threads * width

        lax.while_loop(lambda index: index < tail, move_vector, head + thread.index * width)
        if not self.padding:
            index = jnp.where(thread.index < head, thread.index, tail + thread.index - head)
            move(self.home + index, self.stage + index, 1, index < self.length)


def _fetch(home: Pointer, stage: Pointer, count: int, where: Bool) -> None:
    if count > 1:
        simt.copy_async(stage, home, count)
    else:
        simt.store_words(stage, simt.load_words(home, 1, where), where, size=home.dtype.itemsize)


def _write_back(home: Pointer, stage: Pointer, count: int, where: Bool) -> None:
    simt.store_words(home, simt.load_words(stage, count, where), where, size=count * home.dtype.itemsize)


def _gather_item(
    gather: Gather, plan: StagedPlan, item: Int, source: Pointer, target: Pointer, top: Int, bottom: Int
) -> None:
    """One thread's strip of the tile's target rows, `top` to `bottom`. The pointers are to row 0 of its first plane."""
    own = plan.thread
    width = plan.lanes(gather)
    part, place, strip, group = simt.digits(
        item, (own.column_parts, width, ceil_div(plan.band, own.strip), plan.groups)
    )
    first_row = top + strip * own.strip
    # Surplus lanes repeat another's whole strip and store nothing, so that every lane reaches the shuffles.
    exists = (group < plan.groups) & (first_row < bottom)
    group = jnp.minimum(group, plan.groups - 1)
    first_row = jnp.where(first_row < bottom, first_row, top)

    columns: list[Column] = []
    targets: list[tuple[Pointer, Bool]] = []
    source_step = gather.source_plane + plan.source_padding
    target_step = gather.target_plane + plan.target_padding
    if plan.whole_planes:
        source = source.at(group, source_step)
        target = target.at(group, target_step)
    for sibling in range(plan.siblings):
        plane = sibling * plan.groups if plan.whole_planes else 0
        offset = 0 if plan.whole_planes else sibling * width
        element = place + offset
        wanted = exists
        if offset + width > gather.target_pitch:
            element = jnp.minimum(element, gather.target_pitch - 1)
            wanted = exists & (place + offset < gather.target_pitch)
        column, channel = simt.divide(element, gather.channels)
        columns.append(Column.locate(gather, source + channel + plane * source_step, column, part))
        targets.append((target + place + (offset + plane * target_step), wanted & (part == 0)))

    def finish(row: Int, results: Values) -> None:
        for (pointer, wanted), value in zip(targets, results.flat, strict=True):
            value = simt.across_lanes(value, [1 << bit for bit in range(own.column_parts.bit_length() - 1)])
            simt.store(pointer.at(row, gather.target_pitch), [value], wanted)

    walk_strip(gather, own, columns, first_row, bottom, finish)


def gather_staged(x: jax.Array, gather: Gather, plan: StagedPlan) -> jax.Array:
    rows = gather.rows
    bands = ceil_div(rows.target, plan.band)
    tiles = ceil_div(gather.planes, plan.planes)
    source_bytes, target_bytes = plan.stage_bytes(gather)

    def body(thread: simt.Thread, source: Pointer, target: Pointer, shared: Pointer) -> None:
        tile, band = simt.divide(thread.block, bands)
        top = band * plan.band
        bottom = jnp.minimum(top + plan.band, rows.target) if bands > 1 else rows.target
        start, _ = edge(rows, top)
        _, stop = edge(rows, bottom)
        planes = jnp.where(tile == tiles - 1, gather.planes - (tiles - 1) * plan.planes, plan.planes)

        def span(home: Pointer, stage: Pointer, row: Int, end: Int, pitch: int, plane: int, pad: int) -> _Span:
            home = home.at(tile, plan.planes * plane).at(row, pitch)
            return _Span.place(home, stage.view(x.dtype), planes * (end - row) * pitch, plane, pad)

        read = span(source, shared, start, stop, gather.source_pitch, gather.source_plane, plan.source_padding)
        written = span(
            target, shared + source_bytes, top, bottom, gather.target_pitch, gather.target_plane, plan.target_padding
        )
        read.visit(thread, plan.threads, _fetch)
        simt.commit_copies()
        simt.wait_copies(0)
        simt.sync_block()

        def take_item(warp_item: Int) -> Int:
            origins = read.stage.at(-start, gather.source_pitch), written.stage.at(-top, gather.target_pitch)
            _gather_item(gather, plan, warp_item + thread.lane, *origins, top, bottom)
            return warp_item + plan.threads

        lax.while_loop(lambda warp_item: warp_item < plan.items(gather), take_item, thread.warp * WARP)
        simt.sync_block()
        written.visit(thread, plan.threads, _write_back)

    return simt.launch(
        body,
        name=f"{gather.name}_staged",
        blocks=plan.blocks(gather),
        threads=plan.threads,
        shared_bytes=source_bytes + target_bytes,
        inputs=x,
        outputs=jax.ShapeDtypeStruct((gather.planes, gather.target_plane), x.dtype),
    )

"""The gather, straight from global memory.

A thread owns one vector of channels in one target column, down a strip of target rows. Neighbouring threads take
neighbouring channels and then neighbouring columns, so accesses coalesce and the caches serve what windows share.
There is no shared memory and no barrier.

When windows are large and few, several threads each take a part of one. Each stores a float32 partial result of its
own, and XLA adds those up.
"""

import math

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Int, Pointer
from pallas_ops._pool.kernels.walk import Column, Values, walk_strip
from pallas_ops._pool.tiling import DirectPlan
from pallas_ops._pool.windows import Gather


def gather_direct(x: jax.Array, gather: Gather, plan: DirectPlan) -> jax.Array:
    own = plan.thread
    rows, columns = gather.rows, gather.columns
    channels = gather.channels
    parts = own.row_parts * own.column_parts
    groups = channels // (plan.lanes * own.vector)
    strips = ceil_div(rows.target, own.strip)
    radices = plan.lanes, own.column_parts, columns.target, groups, own.row_parts, strips
    blocks = ceil_div(gather.planes * math.prod(radices), plan.threads)

    def body(thread: simt.Thread, source: Pointer, target: Pointer, _shared: Pointer) -> None:
        place = simt.product_digits(thread.block, plan.threads, thread.index, radices, limit=blocks * plan.threads)
        lane, column_part, column, group, row_part, strip, plane = place
        channel = (group * plan.lanes + lane) * own.vector
        source = source.at(plane, gather.source_plane) + channel
        target = target.at(plane, gather.target_plane * parts).at(column, parts * channels) + channel
        if parts > 1:
            target = target.at(row_part * own.column_parts + column_part, channels)

        def finish(row: Int, results: Values) -> None:
            simt.store(target.at(row, gather.target_pitch * parts), results.flat)

        @pl.when(plane < gather.planes)
        def _() -> None:
            located = Column.locate(gather, source, column, column_part)
            walk_strip(gather, own, [located], strip * own.strip, rows.target, finish, row_part)

    shape = (gather.planes, rows.target, columns.target, parts, channels)
    result = jax.ShapeDtypeStruct(shape, x.dtype if parts == 1 else jnp.float32)
    y = simt.launch(body, name=f"{gather.name}_direct", blocks=blocks, threads=plan.threads, inputs=x, outputs=result)
    return y if parts == 1 else y.sum(3).astype(x.dtype)

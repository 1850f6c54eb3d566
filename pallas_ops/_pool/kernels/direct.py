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
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._pool.kernels.walk import Column, Values, walk_strip
from pallas_ops._pool.tiling import DirectPlan
from pallas_ops._pool.windows import Gather


def gather_direct(x: jax.Array, gather: Gather, plan: DirectPlan) -> jax.Array:
    walk, rows, columns, channels = plan.walk, gather.rows, gather.columns, gather.channels
    parts = walk.row_parts * walk.column_parts
    vectors, strips = channels // (plan.lanes * walk.vector), ceil_div(rows.target, walk.strip)
    radices = plan.lanes, walk.column_parts, columns.target, vectors, walk.row_parts, strips
    blocks = ceil_div(gather.planes * math.prod(radices), plan.threads)

    def body(thread: simt.Thread, source: Pointer, target: Pointer, _shared: Pointer) -> None:
        place = simt.product_digits(thread.block, plan.threads, thread.index, radices, limit=blocks * plan.threads)
        lane, column_part, column, group, row_part, strip, plane = place
        channel = (group * plan.lanes + lane) * walk.vector
        source = source.at(plane, gather.source_plane) + channel
        target = target.at(plane, gather.target_plane * parts).at(column, parts * channels) + channel
        if parts > 1:
            target = target.at(row_part * walk.column_parts + column_part, channels)

        def finish(row: Scalar, results: Values) -> None:
            simt.store(target.at(row, gather.target_pitch * parts), results[0])

        @pl.when(plane < gather.planes)
        def _() -> None:
            own = Column.locate(gather, source, column, column_part)
            walk_strip(gather, walk, [own], strip * walk.strip, rows.target, finish, row_part)

    shape = (gather.planes, rows.target, columns.target, parts, channels)
    result = jax.ShapeDtypeStruct(shape, x.dtype if parts == 1 else jnp.float32)
    y = simt.launch(body, name=f"{gather.name}_direct", blocks=blocks, threads=plan.threads, inputs=x, outputs=result)
    return y if parts == 1 else y.sum(3).astype(x.dtype)

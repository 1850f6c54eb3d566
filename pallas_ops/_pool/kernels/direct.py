"""The gather, straight from global memory.

A thread owns one vector of channels, down a strip of target rows. Neighbouring threads take neighbouring channels and
then neighbouring columns, so accesses coalesce and the caches serve what windows share. There is no shared memory and
no barrier.

When windows are large and few, several threads each take a part of one. Each stores a partial result of its own, and
XLA joins those.
"""

import math

import jax
import numpy as np

from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Pointer
from pallas_ops._core.trees import Arrays
from pallas_ops._pool import reference
from pallas_ops._pool.kernels.indexing import Pointers
from pallas_ops._pool.kernels.reducers import Reducer
from pallas_ops._pool.kernels.walk import Column, Strip
from pallas_ops._pool.tiling import DirectPlan, thread_counts
from pallas_ops._pool.windows import UNIT, ByAxis, Gather


def gather_direct(arrays: Arrays, reducer: Reducer, plan: DirectPlan) -> Arrays:
    gather = reducer.gather
    own = plan.thread
    parts = own.row_parts * own.column_parts
    groups = gather.channels // (plan.lanes * own.vector)
    counts = thread_counts(gather, own)
    radices = plan.lanes, own.column_parts, counts.columns, groups, counts.lines, own.row_parts, counts.rows
    blocks = ceil_div(gather.planes * math.prod(radices), plan.threads)
    pitches = ByAxis(*(pitch * parts for pitch in gather.target_pitches))

    def body(thread: simt.Thread, sources: list[Pointer], targets: list[Pointer], _shared: Pointer) -> None:
        place = simt.product_digits(thread.block, plan.threads, thread.index, radices, limit=blocks * plan.threads)
        lane, column_part, column, group, line, row_part, strip, plane = place
        if own.targets[1:] != (1, 1):
            line *= own.targets.lines
            column *= own.targets.columns
        channel = (group * plan.lanes + lane) * own.vector
        source = Pointers(tuple(sources)).at(plane, gather.source_plane) + channel
        target = Pointers(tuple(targets)).at(plane, gather.target_plane * parts).at(column, pitches.columns) + channel
        if gather.axes.lines != UNIT:
            target = target.at(line, pitches.lines)
        if parts > 1:
            target = target.at(row_part * own.column_parts + column_part, gather.channels)

        @simt.when(plane < gather.planes)
        def _() -> None:
            Strip(
                reducer,
                gather.source_pitches,
                pitches,
                [Column(source, target, line, column)],
                first_row=strip * own.targets.rows,
                row_limit=gather.axes.rows.target,
                row_part=row_part,
                column_part=column_part,
            ).walk(own)

    row_pixels = gather.axes.lines.target * gather.axes.columns.target
    shape = gather.planes, gather.axes.rows.target, row_pixels, parts, gather.channels
    dtypes = reducer.target_dtypes if parts == 1 else _part_dtypes(reducer)
    results = simt.launch(
        body,
        name=f"{gather.name}_direct",
        blocks=blocks,
        threads=plan.threads,
        inputs=list(arrays),
        outputs=[jax.ShapeDtypeStruct(shape, dtype) for dtype in dtypes],
    )
    return results if parts == 1 else _join_parts(gather, results, reducer.dtype)


def _part_dtypes(reducer: Reducer) -> list[np.dtype]:
    """Of the arrays in which threads store their parts of a window."""
    if not reducer.gather.compares:
        return [np.dtype(np.float32)]
    if reducer.gather.saves_codes:
        return [*reducer.target_dtypes, reducer.dtype]  # The last is for `Choice.held`.
    return reducer.target_dtypes


def _join_parts(gather: Gather, partials: Arrays, dtype: np.dtype) -> Arrays:
    if not gather.compares:
        return [partials[0].sum(3).astype(dtype)]
    if not gather.saves_codes:
        return [partials[0].max(3)]
    maxima, codes, held = partials
    window = (1, 1, 1, maxima.shape[3], 1)
    return reference.choose_in_order(maxima, held, codes, window, window)

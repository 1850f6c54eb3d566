"""Any pass, in float32 multiply-adds: channel multipliers, odd group widths, and whatever else no family takes.

A thread owns one target channel of one row's tile of columns, in registers. It loops over the window's rows and the
group's source channels, and each time loads one row of taps and one row of sources. A warp has adjacent channels,
and a block's warps have adjacent rows, so that the L1 cache serves them the same taps and sources. A long row of taps
is taken in pieces, each with loops of its own. Threads share nothing, so there are no barriers.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_ops._conv.direct.plan import DirectPlan
from pallas_ops._conv.direct.row_tile import by_rows, load_values, source_row, spaced
from pallas_ops._conv.geometry import Term
from pallas_ops._conv.grid import Tile, pixel
from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Pointer, Scalar, Sums
from pallas_ops._core.simt.grid import ThreadGrid
from pallas_ops._core.simt.products import add_products


def run(plan: DirectPlan, source: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
    conv, terms = plan.conv, plan.columns.terms
    channels = conv.target_channels
    sizes = plan.lanes, plan.rows, plan.columns.count, ceil_div(channels, plan.lanes), conv.batch, conv.copies
    grid = ThreadGrid(sizes)
    # A stride beyond the window leaves gaps in the input gradient. They start as zeros, so the code stays short.
    has_gaps = conv.columns.period_targets > conv.columns.taps
    stored = [t.target for t in terms] if has_gaps else range(plan.columns.targets)

    def work(channel: Scalar, row: Scalar, tile: Tile, image: Scalar, copy: Scalar, inputs: Any, target: Any) -> None:
        source, weights, bias = inputs
        group, own = simt.divide(channel, conv.target_width)
        source = pixel(source, by_rows(conv.source_shape), copy, image, 0, tile.source) + group * conv.source_width
        weights = weights.at(copy, conv.weights) + conv.first_weight(group)
        target_offsets = spaced(stored, tile, channels)

        def one_row(terms: list[Term], tap: Scalar, sums: Sums) -> Sums:
            source_offsets = spaced((t.source for t in terms), tile, conv.source_channels)
            tap_offsets = {t.tap: conv.weight_index(0, t.tap) for t in sorted(terms)}
            number, exists = source_row(conv, row, tap)
            line = source.at(number, conv.columns.sources * conv.source_channels)

            def one_channel(other: Scalar, sums: Sums) -> Sums:
                taps = load_values(weights + conv.weight_index(tap, 0, other, own), tap_offsets)
                sources = load_values(line + other, source_offsets, tile.has_source)
                products = [(t.target, sources[t.source], taps[t.tap]) for t in terms]
                return sums.add(lambda old: add_products(old, products))

            return lax.fori_loop(0, jnp.where(exists, conv.source_width, 0), one_channel, sums)

        start = simt.load(bias.at(copy, channels) + channel)[0] if bias else np.float32(0)
        sums = Sums.start(dict.fromkeys(target_offsets, start), compensated=plan.is_compensated)
        for piece in plan.pieces.values():
            sums = lax.fori_loop(0, plan.window_rows, functools.partial(one_row, piece), sums)
        target = pixel(target, by_rows(conv.target_shape), copy, image, row, tile.target) + channel
        for column, offset in target_offsets.items():
            simt.store(target + offset, [sums.totals[column]], tile.has_target(column))

    def body(thread: simt.Thread, inputs: Any, target: Pointer, _shared: Pointer) -> None:
        has_work, (lane, row, tile, run, image, copy) = grid.locate(thread)
        channel = run * plan.lanes + lane
        pl.when(has_work & (channel < channels))(
            lambda: work(channel, row, Tile(plan.columns, tile), image, copy, inputs, target)
        )

    return simt.launch(
        body,
        name="conv_direct",
        blocks=grid.blocks,
        inputs=(source, weights, bias),
        outputs=(jnp.zeros if has_gaps else jax.ShapeDtypeStruct)(conv.target_shape, conv.target_dtype),
    )

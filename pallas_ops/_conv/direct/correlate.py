"""Any kernel gradient, in float32 multiply-adds.

A thread owns one row of the window for one pair of channels, in registers. It loops over its part of the batch's row
tiles, and each time loads one row of sources and one of the partner. A warp has adjacent target channels, and a
block's warps have adjacent window rows, so that the L1 cache serves them the same data. Threads share nothing, so
there are no barriers. Each part of the batch has its own partial gradient. A long row of taps is taken in pieces,
one after the other.
"""

import functools
import math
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


def run(plan: DirectPlan, source: jax.Array, partner: jax.Array) -> jax.Array:
    """Returns `[copies, parts, weights]` partial gradients."""
    conv = plan.conv
    channels = conv.target_channels
    sizes = plan.lanes, plan.window_rows, conv.source_width, ceil_div(channels, plan.lanes), plan.parts, conv.copies
    grid = ThreadGrid(sizes)
    share, (full_parts, rest) = plan.share, divmod(math.prod(plan.row_tiles), plan.share)

    def work(channel: Scalar, tap: Scalar, other: Scalar, part: Scalar, copy: Scalar, inputs: Any, out: Any) -> None:
        group, own = simt.divide(channel, conv.target_width)
        source, partner = inputs[0] + (group * conv.source_width + other), inputs[1] + channel

        def one_tile(terms: list[Term], number: Scalar, sums: Sums) -> Sums:
            row, tile_index, image = simt.product_digits(
                part, share, number, plan.row_tiles[:2], limit=plan.parts * share
            )
            line, exists = source_row(conv, row, tap)

            def add() -> Sums:
                tile = Tile(plan.columns, tile_index)
                partners = load_values(
                    pixel(partner, by_rows(conv.target_shape), copy, image, row, tile.target),
                    spaced((t.target for t in terms), tile, channels),
                    tile.has_target,
                )
                sources = load_values(
                    pixel(source, by_rows(conv.source_shape), copy, image, line, tile.source),
                    spaced((t.source for t in terms), tile, conv.source_channels),
                    tile.has_source,
                )
                products = [(t.tap, sources[t.source], partners[t.target]) for t in terms]
                return sums.add(lambda old: add_products(old, products))

            return lax.cond(exists, add, lambda: sums)

        count = jnp.where(part < full_parts, share, jnp.where(part == full_parts, rest, 0))
        for taps, terms in plan.pieces.items():
            zeros = Sums.start(dict.fromkeys(taps, np.float32(0)), compensated=plan.is_compensated)
            sums = lax.fori_loop(0, count, functools.partial(one_tile, terms), zeros)
            first = out.at(copy * plan.parts + part, conv.weights)
            first += conv.first_weight(group) + conv.weight_index(tap, 0, other, own)
            for column_tap, value in sums.totals.items():
                simt.store(first + conv.weight_index(0, column_tap), [value])

    def body(thread: simt.Thread, inputs: Any, partials: Pointer, _shared: Pointer) -> None:
        has_work, (lane, tap, other, run, part, copy) = grid.locate(thread)
        channel = run * plan.lanes + lane
        pl.when(has_work & (channel < channels))(lambda: work(channel, tap, other, part, copy, inputs, partials))

    return simt.launch(
        body,
        name="conv_direct_gradient",
        blocks=grid.blocks,
        inputs=(source, partner),
        outputs=jax.ShapeDtypeStruct((conv.copies, plan.parts, conv.weights), jnp.float32),
    )

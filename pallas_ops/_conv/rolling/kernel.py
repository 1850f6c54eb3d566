"""Depthwise passes whose window fits in registers: the target, the kernel gradient, or both from one read.

A thread owns a few adjacent channels of a tile of columns, and rolls down a strip of rows. Adjacent lanes have
adjacent channels, so accesses are coalesced, and the column halo comes from the L1 cache. Everything lives in
registers: the taps; a ring of the target rows that are still collecting terms; for the kernel gradient, the same ring
of the partner's rows and a sum for each tap; and the next step's rows, which load while this step's are used.

Threads share nothing, so there are no barriers. Each writes its own partial kernel gradient.
"""

import itertools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_ops._conv.grid import Tile, pixel
from pallas_ops._conv.rolling.plan import RollingPlan
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._core.simt.grid import ThreadGrid
from pallas_ops._core.simt.products import add_products, unpack_each

_ZERO = np.float32(0)

Pixels = dict[tuple[int, int], list[Scalar]]  # by row and column: raw words, or a value for each channel
Sums = dict[tuple[int, int, int], Scalar]  # by row, column and channel, of a pixel or a tap


class _Inputs(NamedTuple):
    source: Any
    weights: Any
    bias: Any
    partner: Any


def run(
    plan: RollingPlan,
    source: jax.Array,
    *,
    weights: jax.Array | None = None,
    bias: jax.Array | None = None,
    partner: jax.Array | None = None,
) -> tuple[Any, Any]:
    """Returns the target if given `weights`, and `[copies, parts, weights]` partial gradients if given `partner`."""
    conv, channels, workers = plan.work.conv, plan.work.channels, plan.parts
    grid = ThreadGrid((conv.groups // channels, *workers, conv.copies))
    taps = list(itertools.product(range(conv.rows.taps), range(conv.columns.taps)))

    def own_part(index: list[Scalar], inputs: _Inputs, target: Any, partials: Any) -> None:
        vector, column_tile, row_tile, image_run, copy = index
        channel = vector * channels
        rows, columns = Tile(plan.rows, row_tile), Tile(plan.work.columns, column_tile)
        filters, starts, gradient = None, [_ZERO] * channels, {}
        if inputs.weights:
            first = inputs.weights.at(copy, conv.weights) + conv.first_weight(channel)
            words = {tap: simt.load_words(first + conv.weight_index(*tap), channels) for tap in taps}
            filters = unpack_each(words, conv.dtype, channels)
        if inputs.bias:
            starts = simt.load(inputs.bias.at(copy, conv.groups) + channel, channels)
        if inputs.partner:
            gradient = {(*tap, c): _ZERO for tap in taps for c in range(channels)}

        def one_image(image: Scalar, gradient: Sums) -> Sums:
            def at_tile(array: Pointer | None) -> Any:
                return array and pixel(array, conv.target_shape, copy, image, rows.target, columns.target) + channel

            origin = pixel(inputs.source, conv.source_shape, copy, image, rows.source, columns.source) + channel
            strip = _Strip(plan, rows, columns, origin, at_tile(target), at_tile(inputs.partner))
            return strip.roll(filters, starts, gradient)

        if plan.images == 1:
            gradient = one_image(image_run, gradient)
        else:
            start = image_run * plan.images
            gradient = lax.fori_loop(start, jnp.minimum(start + plan.images, conv.batch), one_image, gradient)
        if partials:
            part = ((copy * workers[2] + image_run) * workers[1] + row_tile) * workers[0] + column_tile
            first = partials.at(part, conv.weights) + conv.first_weight(channel)
            for tap in taps:
                simt.store(first + conv.weight_index(*tap), [gradient[*tap, c] for c in range(channels)])

    def body(thread: simt.Thread, inputs: _Inputs, outputs: Any, _shared: Pointer) -> None:
        has_work, index = grid.locate(thread)
        pl.when(has_work)(lambda: own_part(index, inputs, *outputs))

    target = jax.ShapeDtypeStruct(conv.target_shape, conv.dtype)
    partials = jax.ShapeDtypeStruct((conv.copies, math.prod(workers), conv.weights), jnp.float32)
    return simt.launch(
        body,
        name="conv_rolling",
        blocks=grid.blocks,
        inputs=_Inputs(source, weights, bias, partner),
        outputs=(None if weights is None else target, None if partner is None else partials),
    )


class _Strip:
    """A thread's part of one image. Rows are numbered within a step, and `self.ring` holds those it touches."""

    def __init__(self, plan: RollingPlan, rows: Tile, columns: Tile, source: Pointer, target: Any, partner: Any):
        work = plan.work
        self.work, self.step, self.ring = work, work.step, work.step.ring
        self.source, self.target, self.partner = source, target, partner
        self.channels = range(work.channels)
        self.source_columns = {i: columns.has_source(i) for i in sorted({t.source for t in work.columns.terms})}
        self.target_columns = {i: columns.has_target(i) for i in range(work.columns.targets)}
        self.first_source, self.last_source = rows.source_range()
        self.source_count = jnp.maximum(self.last_source - self.first_source, 0)
        self.target_count = rows.target_count()

    def roll(self, filters: Pixels | None, starts: list[Scalar], gradient: Sums) -> Sums:
        """Stores the strip's targets, and returns `gradient` with the strip's terms added."""
        step, ring, work = self.step, self.ring, self.work
        kept, entering = ring[: -step.targets], ring[-step.targets :]
        terms = list(itertools.product(step.terms, work.columns.terms, self.channels))

        def fresh(rows: Iterable[int]) -> Sums:
            columns = self.target_columns if filters else ()
            return {(row, column, c): starts[c] for row in rows for column in columns for c in self.channels}

        def advanced(ring_rows: dict) -> dict:
            return {(row - step.targets, *at): v for (row, *at), v in ring_rows.items() if row - step.targets in kept}

        def one_step(number: Scalar, state: tuple) -> tuple:
            sums, partners, gradient, (source_words, partner_words) = state
            sources, partners = self.unpack(source_words), partners | self.unpack(partner_words)
            upcoming = self.load(number + 1, entering)
            self.prefetch(number + work.prefetch_steps, entering)
            if filters:
                products = (
                    ((y.target, x.target, c), sources[y.source, x.source][c], filters[y.tap, x.tap][c])
                    for y, x, c in terms
                )
                sums = add_products(sums | fresh(entering), products)
                self.store(number, sums)
            if self.partner:
                products = (
                    ((y.tap, x.tap, c), sources[y.source, x.source][c], partners[y.target, x.target][c])
                    for y, x, c in terms
                )
                gradient = add_products(gradient, products)
            return advanced(sums), advanced(partners), gradient, upcoming

        def drain(number: Scalar, sums: Sums) -> Sums:
            sums = sums | fresh(entering)
            self.store(number, sums)
            return advanced(sums)

        # Steps wholly in the padding are skipped: above, unless they finish a target row; below, by only storing.
        start = jnp.minimum(simt.divide(self.first_source, step.sources)[0], -ring[0] // step.targets)
        stop = jnp.maximum(simt.divide(self.last_source + (step.sources - 1), step.sources)[0], start)
        source_words, partner_words = self.load(start, ring)
        earlier = {key: partner_words.pop(key) for key in list(partner_words) if key[0] in kept}
        for distance in range(1, work.prefetch_steps):
            self.prefetch(start + distance, entering)
        state = fresh(kept), self.unpack(earlier), gradient, (source_words, partner_words)
        sums, _, gradient, _ = lax.fori_loop(start, stop, one_step, state)
        if filters:
            end = simt.divide(self.target_count + (step.targets - 1 - ring[0]), step.targets)[0]
            lax.fori_loop(stop, end, drain, sums)
        return gradient

    def unpack(self, words: Pixels) -> Pixels:
        return unpack_each(words, self.work.conv.dtype, self.work.channels)

    def load(self, number: Scalar, partner_rows: Iterable[int]) -> tuple[Pixels, Pixels]:
        """The raw words of a step's sources, and of some rows of its partners."""
        sources, partners = (
            {key: simt.load_words(at, self.work.channels, where) for key, at, where in places}
            for places in (self.source_places(number), self.target_places(self.partner, number, partner_rows))
        )
        return sources, partners

    def prefetch(self, number: Scalar, partner_rows: Iterable[int]) -> None:
        """Asks the L2 cache for a later step's rows. The column halo is left to the neighbouring threads."""
        own = self.work.columns.own_sources
        sources = (place for place in self.source_places(number) if place[0][1] in own)
        for _, at, where in (*sources, *self.target_places(self.partner, number, partner_rows)):
            simt.prefetch(at, where)

    def store(self, number: Scalar, sums: Sums) -> None:
        """Stores the rows that no later step adds to."""
        for (row, column), at, where in self.target_places(self.target, number, self.ring[: self.step.targets]):
            simt.store(at, [sums[row, column, c] for c in self.channels], where)

    def source_places(self, number: Scalar) -> Iterable[tuple]:
        rows, first = sorted({term.source for term in self.step.terms}), number * self.step.sources
        exists = {row: simt.within(first - self.first_source + row, self.source_count) for row in rows}
        return self.places(self.source, self.work.conv.columns.sources, first, exists, self.source_columns)

    def target_places(self, origin: Pointer | None, number: Scalar, rows: Iterable[int]) -> Iterable[tuple]:
        if origin is None:
            return ()
        first = number * self.step.targets
        exists = {row: simt.within(first + row, self.target_count) for row in rows}
        return self.places(origin, self.work.conv.columns.targets, first, exists, self.target_columns)

    def places(self, origin: Pointer, width: int, first_row: Scalar, rows: dict, columns: dict) -> Iterable[tuple]:
        """The key, address and existence of each pixel, given those of its row and column."""
        conv = self.work.conv
        row_stride, column_stride = conv.rows.pitch * width * conv.groups, conv.columns.pitch * conv.groups
        origin = origin.at(first_row, row_stride)
        for (row, has_row), (column, has_column) in itertools.product(rows.items(), columns.items()):
            yield (row, column), origin + (row * row_stride + column * column_stride), simt.both(has_row, has_column)

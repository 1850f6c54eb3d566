"""Depthwise passes whose window fits in registers: the target, the kernel gradient, or both from one read.

A thread owns a few adjacent channels of a tile of columns, and rolls down a strip of rows. Adjacent lanes have
adjacent channels, so accesses are coalesced, and the column halo comes from the L1 cache. Everything lives in
registers: the taps; a ring of the target rows that are still collecting terms; for the kernel gradient, the same ring
of the partner's rows and a sum for each tap; and the next step's rows, which load while this step's are used.
In 3-D the tile also spans a few planes, and a step takes its source planes in turn, loading one while it uses another.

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

Pixels = dict[tuple[int, ...], list[Scalar]]  # by row, plane and column: raw words, or a value for each channel
Sums = dict[tuple[int, ...], Scalar]  # by row, plane, column and channel, of a pixel or a tap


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
    window = itertools.product(*(range(axis.taps) for axis in (conv.rows, conv.planes, conv.columns)))
    taps = {(y, z, x): conv.weight_index(z * conv.rows.taps + y, x) for y, z, x in window}

    def own_part(index: list[Scalar], inputs: _Inputs, target: Any, partials: Any) -> None:
        vector, plane_tile, column_tile, row_tile, image_run, copy = index
        channel = vector * channels
        rows, columns = Tile(plan.rows, row_tile), Tile(plan.work.columns, column_tile)
        planes = Tile(plan.work.planes, plane_tile)
        filters, starts = None, [_ZERO] * channels
        gradient: Sums = {}
        if inputs.weights:
            first = inputs.weights.at(copy, conv.weights) + conv.first_weight(channel)
            words = {tap: simt.load_words(first + offset, channels) for tap, offset in taps.items()}
            filters = unpack_each(words, conv.dtype, channels)
        if inputs.bias:
            starts = simt.load(inputs.bias.at(copy, conv.groups) + channel, channels)
        if inputs.partner:
            gradient = {(*tap, c): _ZERO for tap in taps for c in range(channels)}

        def one_image(image: Scalar, gradient: Sums) -> Sums:
            tiles = (planes, rows, columns)[-len(conv.axes) :]

            def at_tile(array: Pointer | None) -> Any:
                return array and pixel(array, conv.target_shape, copy, image, *(t.target for t in tiles)) + channel

            origin = pixel(inputs.source, conv.source_shape, copy, image, *(t.source for t in tiles)) + channel
            strip = _Strip(plan, (planes, rows, columns), origin, at_tile(target), at_tile(inputs.partner))
            return strip.roll(filters, starts, gradient)

        if plan.images == 1:
            gradient = one_image(image_run, gradient)
        else:
            start = image_run * plan.images
            gradient = lax.fori_loop(start, jnp.minimum(start + plan.images, conv.batch), one_image, gradient)
        if partials:
            part = ((copy * workers[3] + image_run) * workers[2] + row_tile) * workers[1] + column_tile
            first = partials.at(part * workers[0] + plane_tile, conv.weights) + conv.first_weight(channel)
            for tap, offset in taps.items():
                simt.store(first + offset, [gradient[*tap, c] for c in range(channels)])

    def body(thread: simt.Thread, inputs: _Inputs, outputs: Any, _shared: Pointer) -> None:
        has_work, index = grid.locate(thread)
        pl.when(has_work)(lambda: own_part(index, inputs, *outputs))

    target = jax.ShapeDtypeStruct(conv.target_shape, conv.target_dtype)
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

    def __init__(self, plan: RollingPlan, tiles: tuple[Tile, Tile, Tile], source: Pointer, target: Any, partner: Any):
        work, (planes, rows, columns) = plan.work, tiles
        self.work, self.step, self.ring = work, work.step, work.step.ring
        self.source, self.target, self.partner = source, target, partner
        self.channels = range(work.channels)
        self.source_columns = {i: columns.has_source(i) for i in work.columns.read}
        self.source_planes = {i: planes.has_source(i) for i in work.source_planes}
        self.target_planes = {i: planes.has_target(i) for i in range(work.planes.targets)}
        self.target_columns = {i: columns.has_target(i) for i in range(work.columns.targets)}
        self.first_source, self.last_source = rows.source_range()
        self.source_count = jnp.maximum(self.last_source - self.first_source, 0)
        self.target_count = rows.target_count()

    def roll(self, filters: Pixels | None, starts: list[Scalar], gradient: Sums) -> Sums:
        """Stores the strip's targets, and returns `gradient` with the strip's terms added."""
        step, ring, work = self.step, self.ring, self.work
        kept, entering = ring[: -step.targets], ring[-step.targets :]

        def fresh(rows: Iterable[int]) -> Sums:
            keys = itertools.product(rows, self.target_planes, self.target_columns, self.channels)
            return {key: starts[key[-1]] for key in keys} if filters else {}

        def advanced(ring_rows: dict) -> dict:
            return {(row - step.targets, *at): v for (row, *at), v in ring_rows.items() if row - step.targets in kept}

        def one_step(number: Scalar, state: tuple) -> tuple:
            sums, partners, gradient, (source_words, partner_words) = state
            sums = sums | fresh(entering)
            for plane, following in itertools.zip_longest(work.source_planes, work.source_planes[1:]):
                sources, partners = self.unpack(source_words), partners | self.unpack(partner_words)
                if following is None:
                    source_words, partner_words = self.load(number + 1, work.source_planes[0], entering)
                    self.prefetch(number + work.prefetch_steps, entering)
                else:
                    source_words, partner_words = self.load(number, following, ())
                own = [z for z in work.planes.terms if z.source == plane]
                pixels = [
                    tuple(zip(*axes, strict=True)) for axes in itertools.product(step.terms, own, work.columns.terms)
                ]
                terms = [(o, k, i, c) for o, k, i in pixels for c in self.channels]  # target, tap, source and channel
                if filters:
                    sums = add_products(sums, (((*o, c), sources[i][c], filters[k][c]) for o, k, i, c in terms))
                    if following is None:
                        self.store(number, sums)
                if self.partner:
                    products = (((*k, c), sources[i][c], partners[o][c]) for o, k, i, c in terms)
                    gradient = add_products(gradient, products)
            return advanced(sums), advanced(partners), gradient, (source_words, partner_words)

        def drain(number: Scalar, sums: Sums) -> Sums:
            sums = sums | fresh(entering)
            self.store(number, sums)
            return advanced(sums)

        # Steps wholly in the padding are skipped: above, unless they finish a target row; below, by only storing.
        start = jnp.minimum(simt.divide(self.first_source, step.sources)[0], -ring[0] // step.targets)
        stop = jnp.maximum(simt.divide(self.last_source + (step.sources - 1), step.sources)[0], start)
        source_words, partner_words = self.load(start, work.source_planes[0], ring)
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

    def load(self, number: Scalar, plane: int, partner_rows: Iterable[int]) -> tuple[Pixels, Pixels]:
        """The raw words of a step's sources in one plane, and of some rows of its partners."""
        sources, partners = (
            {key: simt.load_words(at, self.work.channels, where) for key, at, where in places}
            for places in (self.source_places(number, [plane]), self.target_places(self.partner, number, partner_rows))
        )
        return sources, partners

    def prefetch(self, number: Scalar, partner_rows: Iterable[int]) -> None:
        """Asks the L2 cache for a later step's rows. The halos are left to the neighbouring threads."""
        planes = [plane for plane in self.source_planes if plane in self.work.planes.own_sources]
        sources = (
            place for place in self.source_places(number, planes) if place[0][2] in self.work.columns.own_sources
        )
        for _, at, where in (*sources, *self.target_places(self.partner, number, partner_rows)):
            simt.prefetch(at, where)

    def store(self, number: Scalar, sums: Sums) -> None:
        """Stores the rows that no later step adds to."""
        for key, at, where in self.target_places(self.target, number, self.ring[: self.step.targets]):
            simt.store(at, [sums[*key, c] for c in self.channels], where)

    def source_places(self, number: Scalar, planes: list[int]) -> Iterable[tuple]:
        rows, first = sorted({term.source for term in self.step.terms}), number * self.step.sources
        exists = {row: simt.within(first - self.first_source + row, self.source_count) for row in rows}
        has_plane = {plane: self.source_planes[plane] for plane in planes}
        return self.places(self.source, self.work.conv.source_shape, first, exists, has_plane, self.source_columns)

    def target_places(self, origin: Pointer | None, number: Scalar, rows: Iterable[int]) -> Iterable[tuple]:
        if origin is None:
            return ()
        first = number * self.step.targets
        exists = {row: simt.within(first + row, self.target_count) for row in rows}
        return self.places(origin, self.work.conv.target_shape, first, exists, self.target_planes, self.target_columns)

    def places(self, origin: Pointer, shape: tuple[int, ...], first_row: Scalar, *exists: dict) -> Iterable[tuple]:
        """The key, address and existence of each pixel, given those of its row, its plane and its column."""
        conv = self.work.conv
        strides = [
            axis.pitch * math.prod(shape[-n:]) for axis, n in ((conv.rows, 2), (conv.planes, 3), (conv.columns, 1))
        ]
        origin = origin.at(first_row, strides[0])
        for key in itertools.product(*exists):
            offset = sum(index * stride for index, stride in zip(key, strides, strict=True))
            yield key, origin + offset, simt.both(*(along[index] for along, index in zip(exists, key, strict=True)))

"""A warp's weights, and their products with runs of pixels: held in registers, or streamed from global memory."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._conv.geometry import Term
from pallas_ops._conv.grouped.plan import OCTET, STREAM_DEPTH, GroupedPlan
from pallas_ops._core import simt
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Pointer, Scalar

_NO_WORD = np.uint32(0)

Kind = tuple[list[Term], ...]  # the terms along each axis of a set of targets that share their taps
Sums = list[list[Scalar]]  # a run's 16×8 fragment for each target octet


def kinds(plan: GroupedPlan) -> list[Kind]:
    """No zeros of a stride or an `lhs_dilation` are among their terms."""
    axes = (tiling.axis for tiling in plan.tilings)
    return list(itertools.product(*([a.terms(range(i, i + 1)) for i in range(a.period_targets)] for a in axes)))


class _Chunk(NamedTuple):
    """16 bytes of a unit's source channels at one tap: half the depth of one product."""

    row_tap: int
    column_tap: int
    channel: int
    offset: int  # in the source buffer, from the window's start


class Held:
    """Each lane keeps its word of every chunk's weights, for one target channel of each octet."""

    def __init__(self, plan: GroupedPlan, weights: Pointer, unit: Scalar, share: Scalar, lane: Scalar):
        self.plan, self.conv, self.lane = plan, plan.conv, lane
        first = share * (plan.octets * OCTET) + (lane >> 2)
        self.filters = [self._load(weights, unit, first + n * OCTET) for n in range(plan.octets)]

    def _chunks(self, kind: Kind) -> list[_Chunk]:
        buffer, rows = self.plan.source_buffer, self.conv.rows.taps
        return [
            _Chunk(z.tap * rows + y.tap, x.tap, c, buffer.offset((z.source, y.source, x.source)) + c)
            for z, y, x in itertools.product(*kind)
            for c in range(0, self.plan.unit_sources, buffer.chunk)
        ]

    def _load(self, weights: Pointer, unit: Scalar, target: Scalar) -> dict[_Chunk, Scalar]:
        """The weights of other groups, and of padding, are zeros."""
        plan, conv, per_word = self.plan, self.conv, 4 // self.conv.dtype.itemsize
        group, own = simt.divide(target, conv.target_width)
        source = (self.lane & 3) * per_word - group * conv.source_width
        first = weights + (conv.first_weight(unit * plan.packed + group) + conv.weight_index(0, 0, source, own))
        count = per_word if conv.is_transposed and conv.source_width % 2 == 0 else 1  # adjacent in memory

        @functools.cache
        def in_group(channel: int) -> Scalar:
            if plan.packed == 1 and not plan.is_padded:
                return True
            return simt.both(simt.within(source + channel, conv.source_width), not plan.is_padded or group == 0)

        def word(chunk: _Chunk) -> Scalar:
            low, *high = (
                simt.load_words(first + conv.weight_index(chunk.row_tap, chunk.column_tap, c), count, in_group(c))[0]
                for c in range(chunk.channel, chunk.channel + per_word, count)
            )
            return low | high[0] << 16 if high else low

        return {chunk: word(chunk) for kind in kinds(plan) for chunk in self._chunks(kind)}

    def multiply(self, windows: Sequence[Pointer], kind: Kind, sums: Sums, group: Scalar | None) -> list[Sums]:
        """Lanes 0 to 15 point `ldmatrix` at one chunk of the run's pixels, and the others at the next."""
        (window,), chunks = windows, self._chunks(kind)
        masks = {} if group is None else {c: self._mask(c, group) for c in {chunk.channel for chunk in chunks}}
        for pair in itertools.batched(chunks, 2):
            row = window.at(self.lane >> 4, pair[-1].offset - pair[0].offset) + pair[0].offset
            words = simt.load_matrices(row, 2 * len(pair))
            if masks:
                words = [word & masks[pair[i // 2].channel] for i, word in enumerate(words)]
            pixels = [*words, _NO_WORD, _NO_WORD][:4]
            taps = [[*(weights[chunk] for chunk in pair), _NO_WORD][:2] for weights in self.filters]
            sums = [simt.mma(old, pixels, own, self.conv.dtype) for old, own in zip(sums, taps, strict=True)]
        return [sums]

    def _mask(self, channel: int, group: Scalar) -> Scalar:
        """The bits that belong to `group` in this lane's word of a chunk."""
        parts = [0xFFFFFFFF] if self.conv.dtype.itemsize == 4 else [0xFFFF, 0xFFFF0000]
        first = channel + (self.lane & 3) * len(parts) - group * self.conv.source_width
        return sum(
            jnp.where(simt.within(first + i, self.conv.source_width), np.uint32(bits), _NO_WORD)
            for i, bits in enumerate(parts)
        )


def in_stream_order(plan: GroupedPlan, weights: jax.Array) -> jax.Array:
    """`[copies, groups, shares, taps, products of a tap, octets, lanes, a lane's two words]`, padded with zeros."""
    conv = plan.conv
    weights = weights.reshape(conv.copies, conv.taps, weights.shape[-2], conv.groups, -1)
    if conv.is_transposed:
        weights = weights[:, ::-1].swapaxes(2, 4)
    sources, targets = plan.unit_sources - conv.source_width, plan.unit_targets - conv.target_width
    weights = jnp.pad(weights, [(0, 0), (0, 0), (0, sources), (0, 0), (0, targets)])
    shape = conv.copies, conv.taps, -1, 2, 4, plan.depth // 8, conv.groups, plan.warp_grid[0], plan.octets, OCTET
    return weights.reshape(shape).transpose(0, 6, 7, 1, 2, 8, 9, 4, 3, 5).reshape(conv.copies, -1)


class Streamed:
    """A loop over taps loads each product's weights shortly before their use, and uses them for several runs.

    The warps that take other pixels read the same weights at about the same time, from the L1 cache.
    """

    def __init__(self, plan: GroupedPlan, weights: Pointer, unit: Scalar, share: Scalar, lane: Scalar):
        self.plan, self.lane, self.products = plan, lane, plan.unit_sources // plan.depth
        self.words = plan.depth // 4  # the elements in a lane's two
        self.tap_size = self.products * plan.octets * WARP * self.words
        self.weights = weights.at(unit * plan.warp_grid[0] + share, plan.conv.taps * self.tap_size) + lane * self.words

    def _tap(self, kind: Kind, number: Scalar) -> tuple[Pointer, Scalar]:
        """The weights of a kind's tap with this number, and its offset in the source buffer."""
        tap, position = 0, []
        indices = simt.digits(number, [len(terms) for terms in kind[::-1]])[::-1]
        for tiling, terms, index in zip(self.plan.tilings, kind, indices, strict=True):
            first, second = terms[0], terms[:2][-1]  # Taps and sources both advance evenly.
            tap = tap * tiling.axis.taps + first.tap + index * (second.tap - first.tap)
            position.append(first.source + index * (second.source - first.source))
        return self.weights + tap * self.tap_size, self.plan.source_buffer.offset(position, simt.divide)

    def _load(self, tap: Pointer, product: int) -> list[list[Scalar]]:
        numbers = range(product * self.plan.octets, (product + 1) * self.plan.octets)
        return [simt.load_words(tap + n * WARP * self.words, self.words) for n in numbers]

    def multiply(self, windows: Sequence[Pointer], kind: Kind, sums: Sums, _group: None) -> list[Sums]:
        plan, count, ahead = self.plan, math.prod(map(len, kind)), min(STREAM_DEPTH, self.products)
        if not count:
            return [sums] * len(windows)
        windows = [window.at(self.lane >> 4, plan.depth // 2) for window in windows]

        def one_tap(number: Scalar, state: tuple) -> tuple:
            all_sums, loading = state
            (weights, offset), (following, _) = (
                self._tap(kind, n) for n in (number, jnp.minimum(number + 1, count - 1))
            )
            for product in range(self.products):
                is_next, later = divmod(product + ahead, self.products)
                own, loading = loading[0], [*loading[1:], self._load(following if is_next else weights, later)]
                runs = [simt.load_matrices(window + offset + product * plan.depth) for window in windows]
                all_sums = [
                    [simt.mma(old, pixels, taps, plan.conv.dtype) for old, taps in zip(sums, own, strict=True)]
                    for sums, pixels in zip(all_sums, runs, strict=True)
                ]
            return all_sums, loading

        first = [self._load(self._tap(kind, 0)[0], product) for product in range(ahead)]
        return lax.fori_loop(0, count, one_tap, ([sums] * len(windows), first))[0]

"""Tile plans for the direct kernels, which serve every shape."""

import dataclasses
import math

import jax

from pallas_ops._conv.family import FULL_WIDTH, cudnn_wins, has_slow_gradient
from pallas_ops._conv.geometry import Pass, Term, Tiling
from pallas_ops._core.card import WARP, Card, Needs
from pallas_ops._core.integers import ceil_div, even_share

_SMALL_WINDOW = 7
_SMALL_WINDOW_TILES = (14, 8, 4)  # The first has at least twice as many columns as its halo.
_LARGE_WINDOW_TILE = 28  # About as wide as the largest window: ten products for each load.
_LONGEST_PIECE = 32
_LONGEST_WIDE = 64  # taps. The code of a longer row is bounded by narrower tiles.
_WHOLE_ROW = 64  # A tile that is the whole row drops its terms in the padding. Wider ones would spill registers.
_FEWEST_THREADS = 256  # for each multiprocessor: two warps for each scheduler
_GRADIENT_THREADS = 1024  # the same: two or three waves, since parts differ in how much padding they skip
_WIDEST, _WIDEST_GRADIENT = 24, 16  # In wider groups, even cuDNN's slow kernels beat scalar products.


@dataclasses.dataclass(frozen=True)
class DirectPlan:
    conv: Pass
    is_gradient: bool
    columns: Tiling
    parts: int  # of the batch, each with its own partial kernel gradient

    @property
    def lanes(self) -> int:
        """The channels that adjacent threads take."""
        return min(WARP, self.conv.target_channels)

    @property
    def pieces(self) -> dict[range, list[Term]]:
        """A row of the window, cut into runs of taps that fit in registers, and the terms of each.

        Terms go source by source, so that each source's register is free again soon after its load.
        """
        taps, terms = range(self.conv.columns.taps), sorted(self.columns.terms, key=lambda term: term.source)
        length = even_share(len(taps), _LONGEST_PIECE)
        pieces = (taps[start : start + length] for start in taps[::length])
        return {piece: [term for term in terms if term.tap in piece] for piece in pieces}

    @property
    def rows(self) -> int:
        """Of an image's targets, through all planes."""
        return self.conv.planes.targets * self.conv.rows.targets

    @property
    def window_rows(self) -> int:
        return self.conv.taps // self.conv.columns.taps

    @property
    def row_tiles(self) -> tuple[int, int, int]:
        return self.rows, self.columns.count, self.conv.batch

    @property
    def share(self) -> int:
        """The row tiles in each part."""
        return ceil_div(math.prod(self.row_tiles), self.parts)

    @property
    def is_compensated(self) -> bool:
        conv = self.conv
        return (
            self.share * self.columns.targets if self.is_gradient else conv.taps * conv.source_width
        ) > conv.longest_sum

    @property
    def needs(self) -> Needs:
        return Needs()

    def slower(self, card: Card) -> str | None:
        conv = self.conv
        if self.is_gradient and has_slow_gradient(conv) and conv.width < FULL_WIDTH:
            return None
        has_tensor_cores = not conv.is_exact and conv.width % 8 == 0
        too_wide = conv.width > (_WIDEST_GRADIENT if self.is_gradient else _WIDEST)
        return cudnn_wins(conv) if too_wide or has_tensor_cores else None

    def target(self, source: jax.Array, weights: jax.Array, bias: jax.Array | None) -> jax.Array:
        from pallas_ops._conv.direct import convolve

        return convolve.run(self, source, weights, bias)

    def partial_gradients(self, source: jax.Array, partner: jax.Array) -> jax.Array:
        from pallas_ops._conv.direct import correlate

        return correlate.run(self, source, partner)


def _columns(card: Card, conv: Pass, is_gradient: bool) -> Tiling:
    """The widest tiles that leave enough threads."""
    rows = conv.planes.targets * conv.rows.targets
    axis, threads = conv.columns, conv.copies * conv.batch * rows * conv.target_channels
    widths = [_LARGE_WINDOW_TILE] if _SMALL_WINDOW < axis.taps <= _LONGEST_WIDE else []
    if widths and axis.targets <= _WHOLE_ROW and axis.taps <= _LONGEST_PIECE:
        widths.insert(0, _WHOLE_ROW)
    threads *= conv.taps // axis.taps * conv.source_width if is_gradient else 1
    spread = min(max(axis.up, axis.down), axis.taps)  # the registers that a stride takes for each period
    tilings = [Tiling.even(axis, most // spread) for most in (*widths, *_SMALL_WINDOW_TILES)]
    fewest = _FEWEST_THREADS * card.multiprocessors
    return next((tiling for tiling in tilings if threads * tiling.count >= fewest), tilings[-1])


def best(card: Card, conv: Pass, is_gradient: bool) -> DirectPlan | None:
    if conv.channels_first:
        return None
    conv = conv.as_row()
    plan = DirectPlan(conv, is_gradient, _columns(card, conv, is_gradient), 1)
    if not is_gradient:
        return plan
    wanted = _GRADIENT_THREADS * card.multiprocessors // (conv.copies * conv.weights // conv.columns.taps)
    return dataclasses.replace(plan, parts=max(1, min(wanted, math.prod(plan.row_tiles), conv.most_parts)))

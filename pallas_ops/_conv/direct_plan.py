"""Tile plans for the direct kernels, which serve every shape."""

import dataclasses

from pallas_ops._conv.geometry import Pass, Term, Tiling
from pallas_ops._core.hopper import MULTIPROCESSORS, WARP

_SMALL_WINDOW = 7
_SMALL_WINDOW_TILES = (14, 8, 4)  # The first has at least twice as many columns as its halo.
_LARGE_WINDOW_TILE = 28  # About as wide as the largest window: ten products for each load.
_WHOLE_ROW = 64  # A tile that is the whole row drops its terms in the padding. Wider ones would spill registers.
_FEWEST_THREADS = MULTIPROCESSORS * 256  # Two warps for each scheduler.
_GRADIENT_THREADS = MULTIPROCESSORS * 1024  # Two or three waves, since parts differ in how much padding they skip.


@dataclasses.dataclass(frozen=True)
class DirectPlan:
    conv: Pass
    columns: Tiling
    parts: int  # of the batch, each with its own partial kernel gradient

    @property
    def lanes(self) -> int:
        """The channels that adjacent threads take."""
        return min(WARP, self.conv.target_channels)

    @property
    def ordered_terms(self) -> list[Term]:
        """Source by source, so that each source's register is free again soon after its load."""
        return sorted(self.columns.terms, key=lambda term: term.source)


def _columns(conv: Pass, is_gradient: bool) -> Tiling:
    """The widest tiles that leave enough threads."""
    axis, threads = conv.columns, conv.copies * conv.batch * conv.rows.targets * conv.target_channels
    widths = [_LARGE_WINDOW_TILE] if axis.taps > _SMALL_WINDOW else []
    if widths and axis.targets <= _WHOLE_ROW:
        widths.insert(0, _WHOLE_ROW)
    threads *= conv.rows.taps * conv.source_width if is_gradient else 1
    spread = min(max(axis.up, axis.down), axis.taps)  # the registers that a stride takes for each period
    tilings = [Tiling.even(axis, most // spread) for most in (*widths, *_SMALL_WINDOW_TILES)]
    return next((tiling for tiling in tilings if threads * tiling.count >= _FEWEST_THREADS), tilings[-1])


def plan(conv: Pass, *, is_gradient: bool) -> DirectPlan:
    conv = conv.as_row()
    columns, parts = _columns(conv, is_gradient), 1
    if is_gradient:
        wanted = _GRADIENT_THREADS // (conv.copies * conv.weights // conv.columns.taps)
        parts = max(1, min(wanted, conv.batch * conv.rows.targets * columns.count, conv.most_parts))
    return DirectPlan(conv, columns, parts)

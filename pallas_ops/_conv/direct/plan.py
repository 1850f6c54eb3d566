"""Plans for the direct kernels, which serve every shape."""

import dataclasses

from pallas_ops._conv.family import FULL_WIDTH, MMA_N, Goal, cudnn_wins, has_slow_gradient
from pallas_ops._conv.geometry import Pass, Term, Tiling
from pallas_ops._core.card import WARP, Card, Needs
from pallas_ops._core.integers import ceil_div, even_share

# Taps in a row of the window
_SMALL_WINDOW = 7
_LONGEST_PIECE = 32  # that a thread has in registers
_LONGEST_LARGE_WINDOW = 64  # The code of a longer row is bounded by narrower tiles.

# Columns in a tile
_SMALL_WINDOW_TILES = (14, 8, 4)  # The first has at least twice as many columns as its halo.
_LARGE_WINDOW_TILE = 28  # About as wide as the largest window: ten products for each load.
_WHOLE_ROW = 64  # A tile that is the whole row drops its terms in the padding. Wider ones would spill registers.

# Threads for each multiprocessor
_FEWEST_THREADS = 256  # two warps for each scheduler
_GRADIENT_THREADS = 1024  # two or three waves, since partial gradients differ in how much padding they skip

# In wider groups, even cuDNN's slow kernels beat scalar products.
_WIDEST = 24
_WIDEST_GRADIENT = 16


@dataclasses.dataclass(frozen=True)
class DirectPlan:
    """A tile is a few columns of one row of one image."""

    conv: Pass
    goal: Goal
    columns: Tiling
    partials: int = 1  # of the kernel gradient, each from its own share of the tiles

    @property
    def lanes(self) -> int:
        """The target channels that adjacent threads take."""
        return min(WARP, self.conv.target_channels)

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.conv.target_channels, self.lanes)

    @property
    def pieces(self) -> dict[range, list[Term]]:
        """A row of the window, cut into pieces whose taps fit in registers, and the terms of each.

        Terms go source by source, so that each source's register is free again soon after its load.
        """
        taps = range(self.conv.columns.taps)
        terms = sorted(self.columns.terms, key=lambda term: term.source)
        length = even_share(len(taps), _LONGEST_PIECE)
        pieces = (taps[start : start + length] for start in taps[::length])
        return {piece: [term for term in terms if term.tap in piece] for piece in pieces}

    @property
    def rows(self) -> int:
        """Of an image's targets, through all its planes."""
        return self.conv.planes.targets * self.conv.rows.targets

    @property
    def tiles(self) -> int:
        """In one copy."""
        return self.rows * self.columns.count * self.conv.batch

    @property
    def tiles_per_partial(self) -> int:
        return ceil_div(self.tiles, self.partials)

    @property
    def has_gaps(self) -> bool:
        """Whether some targets have no tap at all, as in the input gradient of a stride beyond the window."""
        return self.conv.columns.period_targets > self.conv.columns.taps

    @property
    def is_compensated(self) -> bool:
        """Whether a thread adds so many terms that it must keep track of what rounding takes."""
        conv = self.conv
        terms = self.tiles_per_partial * self.columns.targets if self.goal.gradient else conv.taps * conv.source_width
        return terms > conv.longest_sum

    @property
    def needs(self) -> Needs:
        return Needs()

    def slower(self, card: Card) -> str | None:
        conv = self.conv
        if self.goal.gradient and has_slow_gradient(conv) and conv.width < FULL_WIDTH:
            return None
        cudnn_has_tensor_cores = not conv.is_exact and conv.width % MMA_N == 0
        is_too_wide = conv.width > (_WIDEST_GRADIENT if self.goal.gradient else _WIDEST)
        return cudnn_wins(conv) if is_too_wide or cudnn_has_tensor_cores else None


def _columns(card: Card, conv: Pass, goal: Goal) -> Tiling:
    """The widest tiles that leave enough threads."""
    axis = conv.columns
    widths = list(_SMALL_WINDOW_TILES)
    if _SMALL_WINDOW < axis.taps <= _LONGEST_LARGE_WINDOW:
        widths.insert(0, _LARGE_WINDOW_TILE)
        if axis.targets <= _WHOLE_ROW and axis.taps <= _LONGEST_PIECE:
            widths.insert(0, _WHOLE_ROW)
    registers_per_period = min(max(axis.up, axis.down), axis.taps)
    tilings = [Tiling.even(axis, width // registers_per_period) for width in widths]

    threads = conv.copies * conv.batch * conv.planes.targets * conv.rows.targets * conv.target_channels
    if goal.gradient:
        threads *= conv.tap_rows * conv.source_width
    for tiling in tilings:
        if threads * tiling.count >= _FEWEST_THREADS * card.multiprocessors:
            return tiling
    return tilings[-1]


def plan_for(card: Card, conv: Pass, goal: Goal) -> DirectPlan:
    plan = DirectPlan(conv, goal, _columns(card, conv, goal))
    if not goal.gradient:
        return plan
    threads_per_partial = conv.copies * conv.weights // conv.columns.taps
    wanted = _GRADIENT_THREADS * card.multiprocessors // threads_per_partial
    return dataclasses.replace(plan, partials=max(1, min(wanted, plan.tiles, conv.most_partials)))

"""Lists the banded kernel's plans that fit a card."""

import itertools
from collections.abc import Iterator

from pallas_ops._conv.banded.band import OCTET, Cut, extent
from pallas_ops._conv.banded.layout import View
from pallas_ops._conv.banded.plan import RUN, BandedPlan, Tile, Work
from pallas_ops._conv.geometry import Pass
from pallas_ops._core.card import REGISTERS, WARP, Card
from pallas_ops._core.integers import ceil_div, even_share, round_up

_MOST_STRIDE, _MOST_EXTENT = 4, 320  # Beyond these, the band is mostly zeros.
_FEW_TAPS = 25  # Channels last, the rolling kernel does that many at about the speed of a copy.
_MOST_OCTETS = 8  # in a line
_MOST_MOVES = 32  # of a tile, which are unrolled
_SHEAF_SHARE = 0.25  # of a thread's registers, for the sums of two runs. With more, or with more runs, ptxas spills.
_TRUNCATION = 4  # The tensor cores' sums lose this many times as much at each step as rounded ones do.


def _views(conv: Pass) -> Iterator[View]:
    """The band follows the longer side of the window, if that side is contiguous or no side is."""
    for is_swapped in (False, True)[: 1 + (len(conv.axes) == 2)]:
        view = View(conv, is_swapped)
        rows, columns = view.rows, view.columns
        if conv.channels_first:
            is_wanted = not is_swapped or rows.is_trivial
        else:
            is_wanted = not is_swapped or columns.taps > rows.taps
        is_narrow = max(map(extent, conv.axes)) <= _MOST_EXTENT
        if is_wanted and is_narrow and min(columns.up, columns.down) == 1:
            yield view


def _even(size: int, mosts: tuple[int, ...], multiple: int = 1) -> list[int]:
    """The different even shares of `size` that `mosts` give."""
    found = (round_up(even_share(size, most), multiple) for most in mosts)
    return list(dict.fromkeys(min(size, each) for each in found))


def _shapes(view: View) -> Iterator[tuple[int, int, int, int, int]]:
    """Images, rows, segments, octets and depth. A run's lines are rows where there are enough, and else segments."""
    rows, across, up = view.rows, ceil_div(view.columns.targets, OCTET), view.columns.up
    lines = [(1, octets) for octets in _even(across, (_MOST_OCTETS, _MOST_OCTETS // 2)[: len(view.conv.axes) - 1], up)]
    if rows.targets * view.depths.targets < RUN and across > _MOST_OCTETS:
        lengths = (round_up(octets, up) for octets in (3, 5, 7))  # An odd one has no bank conflicts.
        lines = [(n, octets) for octets in lengths for n in _even(ceil_div(across, octets), (RUN, 2 * RUN, 4 * RUN))]
    heights = _even(rows.targets, (RUN, 2 * RUN, 4 * RUN), rows.up)
    depths = _even(view.depths.targets, (1, 2, 4, 8, 16), view.depths.up)
    for (segments, octets), height, depth in itertools.product(lines, heights, depths):
        counts = {max(1, n * RUN // (depth * height * segments)) for n in (1, 2, 4, 7, 8, 16)}
        is_whole = (depth, height) == (view.depths.targets, rows.targets)
        for images in _even(view.conv.batch, (1, *sorted(counts)) if is_whole else (1,)):
            yield images, height, segments, octets, depth


def _works(card: Card, tile: Tile, with_target: bool, with_gradient: bool) -> Iterator[Work]:
    """For each size of block, the rows of taps are divided no more than the registers demand, or twice as much."""
    for warps in (4, 8, 16):
        divisions = [(1, 1)]
        if with_gradient:
            spare, pairs = max(1, warps // tile.channels), ceil_div(tile.view.row_taps, 2)
            divisions = [(min(n, spare), ceil_div(n, spare)) for n in (1, 2, 4, 8, 16, 32) if n < 2 * pairs]
        if any(planes.sweep(warps * WARP).moves > _MOST_MOVES for planes in (tile.sources, tile.targets)):
            continue
        has_room = 2 * 4 * tile.octets <= _SHEAF_SHARE * REGISTERS / (warps * WARP)
        for sheaf in (1, 2) if with_target and tile.lines > RUN and has_room else (1,):
            works = (Work(tile, with_target, with_gradient, warps, *division, sheaf) for division in divisions)
            for work in itertools.islice((work for work in works if work.registers <= work.most_registers), 2):
                if work.shared_bytes <= card.shared_bytes and not (with_target and work.teams > 1):
                    yield work


def _plans(card: Card, work: Work) -> Iterator[BandedPlan]:
    """Workers for a few whole waves of blocks, as far as the partial gradients' size and accuracy allow."""
    conv, tile = work.conv, work.tile
    least, most = 1, tile.count
    if work.with_gradient:
        turns = conv.longest_sum // (_TRUNCATION * work.gradient_runs * tile.octets)
        least, most = ceil_div(tile.count, turns), min(most, conv.most_parts // work.splits)
    wave = card.multiprocessors * work.resident(card) / (tile.grid.channel * work.teams * conv.copies)
    if least <= most:
        for workers in dict.fromkeys(min(max(least, int(n * wave)), most) for n in (1, 2, 3, 4)):
            yield BandedPlan(work, even_share(tile.count, workers))


def candidates(card: Card, conv: Pass, *, with_target: bool, with_gradient: bool) -> Iterator[BandedPlan]:
    stride = max(max(axis.up, axis.down) for axis in conv.axes)
    if not conv.is_depthwise or conv.is_exact or stride > _MOST_STRIDE:
        return
    if conv.taps <= _FEW_TAPS and not conv.channels_first:
        return
    slabs = [n for n in (1, 2, 4, 8, 16, 32, 64) if n < 2 * conv.groups]
    for view in _views(conv):
        # A flush start spares the gradient some sums. It needs channels last, where any column is aligned.
        aligned, flush = (len(Cut(view.columns, OCTET, OCTET, flag).offsets(OCTET)) for flag in (False, True))
        starts = (False, True) if flush < aligned and with_gradient and not conv.channels_first else (False,)
        for shape, channels, is_flush in itertools.product(_shapes(view), slabs, starts):
            tile = Tile(view, channels, *shape, is_flush)
            fits = (tile.sources.elements + tile.targets.elements) * conv.dtype.itemsize <= card.shared_bytes
            if fits and all(cut.is_regular for cut in (tile.depths, tile.rows, tile.line)) and tile.target_patches:
                for work in _works(card, tile, with_target, with_gradient):
                    yield from _plans(card, work)

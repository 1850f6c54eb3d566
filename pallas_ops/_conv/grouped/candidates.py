"""Lists the tensor-core kernels' plans that fit a card."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

from pallas_ops._conv.geometry import Pass, Tiling
from pallas_ops._conv.grouped.plan import OCTET, GroupedPlan
from pallas_ops._core.card import WARP, Card
from pallas_ops._core.integers import ceil_div, even_share

_MOST_WARPS = 16  # More would leave a thread fewer than 128 registers.
_MOST_WEIGHTS, _MOST_SUMS = 168, 144  # registers
_MOST_KINDS = 16  # A pass with an `up` has code for each of its sets of targets.
_FEWEST_PADDED = 32  # weights of a group at one tap. With fewer, the products would be nearly all zeros.
_MOST_PADDING = 1.2  # of a unit's target channels, so that warps can share them evenly
_FULL_BLOCK = 8  # warps


def _divisors(n: int) -> list[int]:
    return [d for d in range(1, min(n, 16) + 1) if n % d == 0]


def _packings(conv: Pass) -> set[int]:
    """The numbers of groups that a unit may have."""
    packed = OCTET // math.gcd(OCTET, conv.source_width, conv.target_width)
    whole = {packed} if conv.groups % packed == 0 else set()
    return whole | ({1} if conv.source_width * conv.target_width >= _FEWEST_PADDED else set())


def _in_one_block(conv: Pass, is_gradient: bool, packed: int) -> Iterator[GroupedPlan]:
    """With a unit's weights, or all of its gradient, in a block's registers."""
    octets = _divisors(ceil_div(packed * conv.target_width, OCTET))
    tap_splits = (1, 2, 3, 4, 6, 9, 12) if is_gradient else (1,)
    for units, own, taps, pixels in itertools.product(_divisors(conv.groups // packed), octets, tap_splits, (1, 2, 4)):
        yield GroupedPlan(conv, is_gradient, packed, units, own, pixels, taps)


def _large(conv: Pass, is_gradient: bool, packed: int) -> Iterator[GroupedPlan]:
    """For a unit too large for that, or so large that each `ldmatrix` would serve one product."""
    whole = GroupedPlan(conv, is_gradient, packed, 1, 1, 1)
    count = whole.unit_targets // OCTET
    if is_gradient:
        is_small = whole.fragment_registers * count <= _FULL_BLOCK * _MOST_SUMS
    else:
        is_small = whole.fragment_registers * min(_divisors(count)[1:], default=2) <= _MOST_WEIGHTS
    if is_small:
        return
    for octets in {ceil_div(count, shares) for shares in range(1, _MOST_WARPS + 1)} & set(range(1, 9)):
        plan = dataclasses.replace(whole, octets=octets)
        if plan.unit_targets > _MOST_PADDING * whole.unit_targets or (packed > 1 and plan.is_padded):
            continue
        if is_gradient:
            for warps, sums in itertools.product((4, _FULL_BLOCK, 12), (96, _MOST_SUMS)):
                splits = max(1, warps // plan.warp_grid[0])
                parts = ceil_div(plan.octet_pairs, splits * (sums // (4 * octets)))
                yield dataclasses.replace(plan, tap_splits=splits, window_parts=parts)
        elif packed == 1:
            for runs, splits in itertools.product((2, 4), (1, 2, 4, 8)):
                yield dataclasses.replace(plan, streamed_runs=runs, pixel_splits=splits)


def _fits(card: Card, plan: GroupedPlan) -> bool:
    """Whatever the tile."""
    warps = math.prod(plan.warp_grid)
    if warps > _MOST_WARPS or warps * WARP < 0.75 * plan.threads:
        return False
    has_room = plan.fragment_registers <= (_MOST_SUMS if plan.is_gradient else _MOST_WEIGHTS)
    return has_room and card.resident_blocks(plan.threads, plan.registers) > 0


def _tiles(conv: Pass) -> list[tuple[Tiling, ...]]:
    """Channels first, only wide tiles have long runs of adjacent bytes."""
    is_line = conv.rows.targets == conv.planes.targets == 1
    widths = (16, 32, 64, 128, 256) if is_line else (8, 16, 32, 64, 128)[: 5 if conv.channels_first else 3]
    sizes = (1, 2, 4), (1, 2, 4, 7, 10, 16), widths
    axes = conv.planes, conv.rows, conv.columns
    each = (dict.fromkeys(Tiling.even(axis, most) for most in own) for axis, own in zip(axes, sizes, strict=True))
    return list(itertools.product(*each))


def _stages(plan: GroupedPlan) -> tuple[int, ...]:
    """A second stage is no use where threads wait for each load, and little where products take most of the time."""
    if plan.conv.channels_first:
        return (1,)
    return (1, 2) if plan.streamed_runs or plan.window_parts > 1 or len(plan.conv.axes) == 3 else (2,)


def candidates(card: Card, conv: Pass, is_gradient: bool) -> Iterator[GroupedPlan]:
    conv = conv.flattened().as_row()
    if conv.kinds > _MOST_KINDS or (is_gradient and any(axis.up > 1 for axis in conv.axes)):
        return
    tiles = _tiles(conv)
    ways = itertools.product(sorted(_packings(conv)), (_in_one_block, _large))
    for share in (plan for packed, way in ways for plan in way(conv, is_gradient, packed) if _fits(card, plan)):
        for tilings, stages in itertools.product(tiles, _stages(share)):
            plan = dataclasses.replace(share, tilings=tilings, stages=stages)
            bundles = max(buffer.channels // buffer.bundle for buffer in (plan.source_buffer, plan.target_buffer))
            if bundles > plan.threads:
                break
            count = math.prod(plan.tile_grid)
            for resident in range(1, min(plan.resident(card), 4) + 1):
                most = max(1, resident * card.multiprocessors // plan.blocks)
                if is_gradient:
                    # A run is up to two products, and the tensor cores truncate, which doubles their error.
                    most = max(min(most, conv.most_parts), ceil_div(4 * count * plan.runs, conv.longest_sum))
                yield dataclasses.replace(plan, workers=even_share(count, most))

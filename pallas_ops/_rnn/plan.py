"""Chooses a recurrent layer's tiling, and says where the kernels cannot run or XLA is faster.

`tiling.py` says what a plan's numbers mean. The tuned constants here come from timings on an H100 or an H200.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from pallas_ops._core.card import Card
from pallas_ops._core.integers import ceil_div, round_up
from pallas_ops._rnn import cost
from pallas_ops._rnn.cell import THREAD_UNITS
from pallas_ops._rnn.layer import Layer
from pallas_ops._rnn.tiling import MANY_STEPS, QUAD, WARP_UNITS, Plan

_MOST_HIDDEN = 1024  # 16 blocks, the largest cluster, of 64 units each
_FOUR_WARPS = 4 * WARP_UNITS  # the units of a usual block, which has a warp for each of its multiprocessor's schedulers
_ONE_BLOCK = 8 * WARP_UNITS  # the most units whose weights one block holds in registers
_SMALL_BLOCKS = 512  # the most units that a cluster of 16 covers with 32 in each block
_HALF_A_GROUP = 8  # blocks. A processing group has room for only one larger cluster.
_TWO_BLOCKS_FIT = 256  # the most units whose weights about fit in the registers of four warps: half a multiprocessor's

_MIN_STEPS = 4  # Arranging and loading the weights takes as long as two or three of XLA's steps.
_LEAST_GAIN = 1.2  # over a plain scan. Our own XLA path gains nearly as much.
_SAFE_GAIN = 1.5  # The products around the kernels take the same time on both paths, and thin this out to 1.3.

_LEAST_REGISTER_FRAGMENTS = 8  # before those that a wait in the L2 cache displaces
_MOST_UNSPLIT_FRAGMENTS = 32  # of a warp. Halving so few saves less than adding up two splits costs.
_MOST_CLUSTER_FRAGMENTS = 480  # of a block. More take longer than a larger team's exchange through L2.
_MOST_FRAGMENTS_FOR_TWO_TILES = 72  # More leave no room on chip for a second tile's sums and inbox.
_MOST_PROJECTING_FRAGMENTS = 48  # More leave each step waiting for shared memory.
_LEAST_PROJECTING_LOAD = 0.75  # the share of the multiprocessors that projecting blocks must keep busy, over all waves


class Shape(NamedTuple):
    """The free choices of a plan, named as in `Plan`. `shaped` derives the rest."""

    unit_warps: int
    splits: int
    columns: int
    tiles: int = 1
    through_l2: bool = False
    quad_lanes: int = QUAD


def limit(card: Card, hidden: int) -> str | None:
    """Why the kernels cannot take this layer, if they cannot."""
    pairs_of_blocks = max(card.largest_cluster, card.largest_team) // 2  # Each pair serves 128 units.
    most = min(_MOST_HIDDEN, _ONE_BLOCK * max(1, pairs_of_blocks))
    if hidden > most:
        return f"the kernels take at most {most} hidden units on {card.name}, not {hidden}"
    return None


def fits(card: Card, layer: Layer) -> bool:
    """Whether each pass has a plan. A GRU or an LSTM within `limit` has."""
    passes = (_fastest_first(card, layer, backward) for backward in (False, True))
    return all(any(not card.lacks(plan.needs) for plan in plans) for plans in passes)


def slower(card: Card, layer: Layer) -> str | None:
    """Why XLA is faster at this size, if it is."""
    if layer.steps < _MIN_STEPS:
        return f"loading the weights on chip pays from {_MIN_STEPS} steps, and there are {layer.steps}"
    if layer.hidden <= _ONE_BLOCK:
        return None
    plan = make_plan(card, layer, backward=True)
    weight_bytes = layer.hidden * layer.gate_columns * layer.operand_dtype.itemsize
    if plan.l2_fragments and weight_bytes > card.l2_bytes // 2:  # The sequences pass through that cache too.
        return f"the weights of {layer.hidden} units do not fit on the chip of {card.name}"
    gain = cost.scan_us(card, layer) / cost.kernels_us(plan)
    if gain < _LEAST_GAIN:
        return f"XLA's large matrix products are faster for {layer.batch} sequences of {layer.hidden} units"
    if gain < _SAFE_GAIN:
        return card.too_close(f"a batch of {layer.batch} at {layer.hidden} units")
    return None


@functools.lru_cache(maxsize=256)
def make_plan(card: Card, layer: Layer, *, backward: bool) -> Plan:
    """The plan of one pass, for a layer that is within `limit`."""
    # A projection saves memory traffic and lengthens every step, so it pays only if its blocks keep the card busy.
    plan = projecting(card, layer, backward=backward)
    if plan and plan.teams >= _LEAST_PROJECTING_LOAD * round_up(plan.teams, card.multiprocessors):
        return plan
    return next(plan for plan in _fastest_first(card, layer, backward) if not card.lacks(plan.needs))


def _fastest_first(card: Card, layer: Layer, backward: bool) -> Iterator[Plan]:
    """A step is as slow as its busiest block, so the work is spread as thinly as lets every team run at once."""
    plan_of = functools.partial(shaped, card, layer, backward=backward)

    def in_one_wave(shapes: list[Shape]) -> list[Plan]:
        return [plan for plan in map(plan_of, shapes) if plan.teams <= cost.teams_at_once(plan)]

    clusters = _cluster_shapes(card, layer)
    small_l2_blocks = _both_columns(unit_warps=2, splits=4, through_l2=True)
    l2_teams = small_l2_blocks + _both_columns(unit_warps=4, splits=2, through_l2=True)

    # Where teams run in waves, what counts is to keep a multiprocessor busy while a state is on its way: with a
    # second block if its registers allow one, or else with more sequences if the weights leave room for them.
    busy = Shape(unit_warps=4, splits=2, columns=2)
    if plan_of(busy).fragments <= _MOST_FRAGMENTS_FOR_TWO_TILES:
        busy = busy._replace(tiles=2)
    unsplit = Shape(unit_warps=_unsplit_warps(card, layer), splits=1, columns=2)

    for plan in in_one_wave(clusters):
        if plan.team == 1 or plan.fragments * plan.warps <= _MOST_CLUSTER_FRAGMENTS:
            yield plan
    yield from in_one_wave(small_l2_blocks)
    yield from in_one_wave(clusters)
    if _HALF_A_GROUP < plan_of(busy).team <= card.largest_cluster:  # Such clusters leave many multiprocessors idle.
        yield from in_one_wave(l2_teams[-1:])
        yield plan_of(l2_teams[-1]._replace(tiles=2))
    yield plan_of(unsplit if layer.hidden <= _TWO_BLOCKS_FIT else busy)
    yield plan_of(clusters[-1])
    # What follows is for cards that lack such clusters.
    yield from in_one_wave(l2_teams)
    yield plan_of(busy._replace(through_l2=True))
    yield from map(plan_of, reversed(l2_teams))


def _both_columns(*, unit_warps: int, splits: int, through_l2: bool = False) -> list[Shape]:
    """With 4 sequences a team, and then with 8."""
    return [Shape(unit_warps, splits, columns, through_l2=through_l2) for columns in (1, 2)]


def _cluster_shapes(card: Card, layer: Layer) -> list[Shape]:
    """Those of a cluster or a lone block, from the most blocks to the fewest."""
    unsplit = _both_columns(unit_warps=_unsplit_warps(card, layer), splits=1)
    if layer.hidden <= WARP_UNITS * unsplit[0].unit_warps and layer.steps >= MANY_STEPS:
        # A lone block's step waits for its multiprocessor's loads and stores, and each sequence adds to those.
        return [unsplit[0]._replace(quad_lanes=lanes) for lanes in (1, 2)] + unsplit
    fragments = layer.cell.gates * round_up(layer.hidden, _FOUR_WARPS) // WARP_UNITS
    if layer.hidden <= _ONE_BLOCK or fragments <= _MOST_UNSPLIT_FRAGMENTS:
        return unsplit
    if layer.hidden <= _SMALL_BLOCKS:
        return _both_columns(unit_warps=2, splits=2) + _both_columns(unit_warps=4, splits=2)
    return _both_columns(unit_warps=4, splits=2)


def _unsplit_warps(card: Card, layer: Layer) -> int:
    """Four, unless eight make a lone block of what would otherwise have to meet in the L2 cache."""
    has_clusters = card.largest_cluster > 1
    return 8 if _FOUR_WARPS < layer.hidden <= _ONE_BLOCK and not has_clusters else 4


def projecting(card: Card, layer: Layer, *, backward: bool) -> Plan | None:
    """A plan of one block that does the product with the input's weights itself, if they fit and that pays."""
    if not (0 < layer.features <= _ONE_BLOCK and layer.hidden <= _ONE_BLOCK):
        return None
    # Backward, the features are rows of a product as the units are, so the warps must cover both.
    rows = max(layer.hidden, layer.features) if backward else layer.hidden
    shape = Shape(unit_warps=4 if rows <= _FOUR_WARPS else 8, splits=1, columns=2)
    if backward:
        padded_features = shape.unit_warps * WARP_UNITS
    elif layer.features <= 64:  # A thread fetches a power of two, and at least the 4 bytes of an asynchronous copy.
        padded_features = 64
    else:
        padded_features = 128
    plan = shaped(card, layer, shape, backward=backward, projected_features=padded_features)

    features_per_access = THREAD_UNITS if backward else plan.thread_features
    if layer.features % features_per_access or plan.l2_fragments:
        return None
    saves_most_traffic = layer.scaled and not backward  # enough to make up for any number of fragments
    return plan if plan.all_fragments <= _MOST_PROJECTING_FRAGMENTS or saves_most_traffic else None


def shaped(card: Card, layer: Layer, shape: Shape, *, backward: bool, projected_features: int = 0) -> Plan:
    """Completes a plan. The card may lack what it needs."""
    blocks = ceil_div(layer.hidden, WARP_UNITS * shape.unit_warps)
    plan = Plan(
        card,
        layer,
        backward,
        team=round_up(blocks, shape.splits),  # Backward, each split serves the same number of blocks.
        through_l2=shape.through_l2,
        unit_warps=shape.unit_warps,
        splits=shape.splits,
        columns=shape.columns,
        tiles=shape.tiles,
        quad_lanes=shape.quad_lanes,
        stages=_stages(layer, shape),
        register_fragments=_register_fragments(layer, shape, backward, projects=projected_features > 0),
        accumulators=_accumulators(shape, backward),
        projected_features=projected_features,
    )
    while plan.stages > 2 and _is_short_of_shared_memory(plan):
        plan = dataclasses.replace(plan, stages=plan.stages // 2)
    return plan


def _is_short_of_shared_memory(plan: Plan) -> bool:
    if plan.projects and plan.l2_fragments:  # `projecting` would refuse it.
        return True
    return plan.needs.shared_bytes > plan.card.shared_bytes


def _stages(layer: Layer, shape: Shape) -> int:
    """Loads are requested about a microsecond ahead, so the longer a step is, the fewer steps ahead that is."""
    if shape.through_l2 or shape.tiles > 1 or layer.hidden > _SMALL_BLOCKS:
        return 2
    if shape.columns > 1 or layer.hidden > _ONE_BLOCK:
        return 4
    return 8


def _register_fragments(layer: Layer, shape: Shape, backward: bool, *, projects: bool) -> int:
    """Of a thread's 255 registers a fragment takes 4, and each sequence about 40 for its units and addresses."""
    cell = layer.cell
    if shape.tiles > 1:
        count = 32  # Two sequences, each with its own accumulators and operands.
    elif shape.splits == 1:
        count = 40  # Up to two sequences.
    elif shape.columns == 2 or backward:
        count = 44  # One sequence.
    else:
        count = 48  # One sequence, and no second column's sums or gates' gradients to hold.

    sequences = shape.columns if shape.splits == 1 else shape.tiles
    count -= min(count - _LEAST_REGISTER_FRAGMENTS, cell.further_registers(backward=backward) * sequences // 4)
    if shape.through_l2:
        count -= _polling_fragments(layer, shape, backward)
    if projects:  # Its sums take registers too. The recurrent weights, which each step waits for, always stay.
        count = max(count - 6, cell.gates * shape.unit_warps)
    return count


def _polling_fragments(layer: Layer, shape: Shape, backward: bool) -> int:
    """Those that give up their registers to the messages that a thread polls for. With fewer, a kernel spills."""
    if shape.splits == 2:
        return 6
    if backward:
        return 2 * min(layer.cell.states, 4)
    return 6 if shape.columns == 1 or layer.scaled else 0


def _accumulators(shape: Shape, backward: bool) -> int:
    """A second one lets a product start before the last has ended, and costs registers."""
    has_own_scheduler = shape.unit_warps * shape.splits == 4  # No other warp would fill the wait.
    if has_own_scheduler and backward and shape.splits == 1 and shape.columns == 1:
        return 4  # All of its products go into one sum.
    has_spare_registers = backward and (shape.columns == 1 or shape.splits == 4)
    return 2 if has_own_scheduler or has_spare_registers else 1

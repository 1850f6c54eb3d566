"""Chooses a recurrent layer's tiling, and says where the kernels cannot run or XLA is faster."""

import dataclasses
import functools

from pallas_ops._core.card import Card
from pallas_ops._core.integers import ceil_div, round_up
from pallas_ops._rnn import cost
from pallas_ops._rnn.tiling import WARP_UNITS, Layer, Plan

_MOST_HIDDEN = 1024
_ONE_BLOCK = 128  # the most units whose weights one block holds in registers
_MIN_STEPS = 4  # Arranging and loading the weights takes as long as two or three of XLA's steps.
_MOST_CLUSTER_FRAGMENTS = 80  # Reading more from shared memory takes longer than a larger team's exchange through L2.


def limit(card: Card, hidden: int) -> str | None:
    """Why the kernels cannot take this layer, if they cannot. Two blocks serve 128 units."""
    most = min(_MOST_HIDDEN, _ONE_BLOCK * max(1, card.largest_cluster // 2, card.largest_team // 2))
    return f"the kernels take at most {most} hidden units on {card.name}, not {hidden}" if hidden > most else None


def slower(card: Card, layer: Layer) -> str | None:
    """Why XLA is faster at this size, if it is."""
    batch, steps, hidden = layer.batch, layer.steps, layer.hidden
    if steps < _MIN_STEPS:
        return f"loading the weights on chip pays from {_MIN_STEPS} steps, and there are {steps}"
    if hidden <= _ONE_BLOCK:
        return None
    chosen = make_plan(card, layer, backward=True)
    if chosen.cached and 2 * layer.cell.gates * hidden**2 > card.l2_bytes // 2:
        return f"the weights of {hidden} units do not fit on the chip of {card.name}"
    gain = cost.scan_us(card, layer) / cost.kernels_us(chosen)
    if gain < 1.2:  # Our own XLA path gains nearly as much.
        return f"XLA's large matrix products are faster for {batch} sequences of {hidden} units"
    # The products around the kernels take the same time on both paths, and thin out the gain.
    return card.too_close(f"a batch of {batch} at {hidden} units") if gain < 1.5 else None


def shaped(
    card: Card,
    layer: Layer,
    backward: bool,
    through_l2: bool,
    unit_warps: int,
    splits: int,
    columns: int,
    tiles: int = 1,
    projected: int = 0,
) -> Plan:
    team = splits * ceil_div(layer.hidden, WARP_UNITS * unit_warps * splits)
    # Loads are requested about a microsecond ahead, and a wider layer's steps are longer.
    stages = 8 if layer.hidden <= 128 and columns == 1 else 4 if layer.hidden <= 512 and tiles == 1 else 2
    # Of a thread's 255 registers a fragment takes 4, and each sequence about 40 for its units and addresses.
    held = 32 if tiles > 1 else 40 if splits == 1 else 48 if columns == 1 and not backward else 44
    held -= 4 * (layer.cell.states - 1) * (tiles if splits > 1 else columns)
    if through_l2:  # for the messages that it waits for
        held -= 2 * layer.cell.states if backward and splits == 4 else 6
    held = max(held - 6, layer.cell.gates * unit_warps) if projected else held
    # More accumulators pay where one warp has a scheduler to itself, or waits for its weights with registers to spare.
    alone, waits = unit_warps * splits == 4, backward and (columns == 1 or splits == 4)
    chains = 2 if alone or waits else 1
    stages = 2 if through_l2 else stages
    plan = Plan(
        card, layer, backward, team, through_l2, unit_warps, splits, columns, tiles, stages, held, chains, projected
    )
    while plan.stages > 2 and (plan.needs.shared_bytes > card.shared_bytes or (projected and plan.cached)):
        plan = dataclasses.replace(plan, stages=plan.stages // 2)
    return plan


def _runs_at_once(plan: Plan) -> bool:
    return plan.teams <= cost.teams_at_once(plan)


@functools.lru_cache(maxsize=256)
def make_plan(card: Card, layer: Layer, *, backward: bool) -> Plan:
    """A step is as slow as its busiest block, so the work is spread as thinly as lets every team run at once."""
    hidden = layer.hidden
    cluster, l2 = (functools.partial(shaped, card, layer, backward, through_l2) for through_l2 in (False, True))
    # Up to 128 units, a warp's weights are too few to be worth splitting. Clusters of 32 units cover at most 512.
    narrow = (8, 1) if 64 < hidden <= _ONE_BLOCK and card.largest_cluster == 1 else (4, 1)
    blocks = [narrow] if hidden <= _ONE_BLOCK else [(2, 2), (4, 2)] if hidden <= 512 else [(4, 2)]
    near = [cluster(*block, columns) for block in blocks for columns in (1, 2)]
    far = [l2(*block, columns) for block in ((2, 4), (4, 2)) for columns in (1, 2)]
    # Where teams take turns, what counts is to keep a multiprocessor busy while a state is on its way: with a
    # second block if its registers allow one, or else with more sequences if the weights leave room for them.
    tiles = 2 if l2(4, 2, 2).fragments <= 72 else 1
    near_turns, far_turns = cluster(*narrow, 2) if hidden <= 256 else cluster(4, 2, 2, tiles), l2(4, 2, 2, tiles)

    first = far[:2] if near[0].fragments > _MOST_CLUSTER_FRAGMENTS else []
    choices = [*filter(_runs_at_once, first + near), near_turns, near[-1], *filter(_runs_at_once, far), far_turns]
    chosen = next(plan for plan in (*choices, *reversed(far)) if not card.lacks(plan.needs))
    # A projection saves memory traffic and lengthens every step, so it pays only if its blocks keep the card busy.
    if (own := projecting(card, layer, backward)) and own.teams >= 0.75 * round_up(own.teams, card.multiprocessors):
        return own
    return chosen


def projecting(card: Card, layer: Layer, backward: bool) -> Plan | None:
    """A plan of one block that does the product with the input's weights itself, if they fit and that pays."""
    if not (0 < layer.features <= _ONE_BLOCK and layer.hidden <= _ONE_BLOCK):
        return None
    features = max(_ONE_BLOCK // 2, 1 << (layer.features - 1).bit_length())
    warps = 4 if max(layer.hidden, layer.features * backward) <= _ONE_BLOCK // 2 else 8
    plan = shaped(card, layer, backward, False, warps, 1, 2, projected=warps * WARP_UNITS if backward else features)
    is_whole = layer.features % (2 if backward else plan.staged_features) == 0
    # More fragments leave the step waiting for shared memory, which only float32's forward traffic makes up for.
    pays = plan.all_fragments <= 48 or (layer.scaled and not backward)
    return plan if is_whole and pays and not plan.cached else None

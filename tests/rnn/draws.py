"""Random recurrent layers, for `tests.comparison`."""

from pallas_ops._core import options
from pallas_ops._core.card import CARDS
from pallas_ops._core.integers import round_up
from pallas_ops._rnn import plan, weight_plan
from tests.comparison.case import Arrays, Case, pick, size
from tests.rnn import oracle
from tests.support.accuracy import BOUNDS, DTYPES

_DATA = "x", "input_gates", "initial_carry"


def _card():
    return CARDS[options.current.value.card or "H100"]


def hidden_units(rng, large, least):
    """Half of the large layers are too wide for one block."""
    narrow = size(rng, 128, least), int(rng.integers(65, 129))
    wide = int(rng.integers(129, 1025))
    hidden = pick(rng, *narrow, wide, wide) if large else pick(rng, *narrow)
    while plan.limit(_card(), hidden):
        hidden //= 2
    return hidden


def draw(rng, large, cell):
    hidden = hidden_units(rng, large, least=4)
    batch = size(rng, min(3000, 150_000 // hidden) if large else 9)
    if large and hidden <= 128 and rng.random() < 0.3:  # one wave of blocks, which makes a projection pay
        batch = int(8 * _card().multiprocessors * rng.uniform(0.76, 1))
    steps = size(rng, min(100, 4e8 // (batch * hidden * (hidden + 200))) if large else 5, 2)
    if large and hidden <= 256 and rng.random() < 0.4:  # whole vectors, for the weight gradients' kernel
        hidden = round_up(hidden, 8)
        steps = max(steps, min(300, 2048 // batch + 1))
    dtype = pick(rng, *DTYPES)
    flags = {name: rng.random() < 0.3 for name in ("reverse", "time_major")}
    settings = {
        "cell": cell,
        "features": pick(rng, None, size(rng, 70, 3), 8 * size(rng, 16)),
        "lengths": pick(rng, None, True),
        "resets": pick(rng, None, True),
        "without": [name for name in ("bias", "recurrent_bias", "initial_carry") if rng.random() < 0.3],
    }

    def split(args):
        return tuple({name: x for name, x in args.items() if (name in _DATA) == own} for own in (True, False))

    def arrays(seed):
        args, masks, cotangents = oracle.problem(batch, steps, hidden, dtype, **settings, seed=seed)
        return Arrays(*split(args), masks, cotangents)

    def expected(data, weights, masks, cotangents):
        results, grads = oracle.expected(data | weights, masks, cotangents, flags["reverse"])
        return results, split(grads)

    return Case(
        f"{batch} sequences of {steps} steps, {hidden} units, {dtype}, {settings | flags}",
        lambda data, weights, masks: oracle.layer(data | weights, masks, **flags),
        arrays,
        expected,
        lambda _: BOUNDS[dtype],
        {"odd width": hidden % 2, "resets beyond one word": settings["resets"] and steps > 31},
    )


def branches(plans):
    def describe(plan):
        if isinstance(plan, weight_plan.WeightPlan):
            return {
                "weight gradients of the state alone": not plan.with_x,
                "weight gradients of both": plan.with_x,
                **{f"weight gradients in tiles of {n} columns": plan.columns == n for n in (128, 192, 256)},
                **{f"weight gradients in {dtype}": plan.layer.dtype.name == dtype for dtype in DTYPES},
            }
        return {
            **{dtype: plan.layer.dtype.name == dtype for dtype in DTYPES},
            "one block": plan.team == 1,
            "one block of 8 warps": plan.unit_warps == 8,
            "cluster of up to 8": 1 < plan.needs.cluster <= 8,
            "cluster above 8": plan.needs.cluster > 8,
            "exchange through L2": plan.through_l2,
            "teams in waves": plan.teams * plan.team > plan.card.multiprocessors,
            "four splits": plan.splits == 4,
            "blocks of 32 units": plan.unit_warps == 2,
            "two splits": plan.splits == 2,
            "under 4 sequences a tile": plan.quad_lanes < 4,
            "4 sequences a tile": plan.columns == 1,
            "8 sequences a tile": plan.columns == 2,
            "two tiles": plan.tiles == 2,
            "weights in shared memory": plan.shared_fragments,
            "projection in the kernel": plan.projects,
            "all products' gradients": plan.layer.product_gradients > 1,
            "weights in L2": plan.l2_fragments,
            "two steps an iteration": plan.unroll == 2,
            "mapped weights": plan.layer.groups > 1,
        }

    described = list(map(describe, plans))
    return {name: any(each.get(name) for each in described) for own in described for name in own}

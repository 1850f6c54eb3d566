"""Random causal convolutions, for `tests.comparison`."""

import functools

from tests.causal import oracle
from tests.comparison.case import Case, pick, size
from tests.support.accuracy import DTYPES


def draw(rng, large):
    while True:
        batch = size(rng, 3000 if large else 3)
        steps = size(rng, 5000 if large else 70)
        channels = pick(rng, 1, 2, 4, 32) * size(rng, 150 if large else 3)
        if channels >= 3 and batch * steps <= 12_000 and batch * steps * channels <= (4e6 if large else 3000):
            break
    dtype = pick(rng, *DTYPES)
    taps = pick(rng, 3, 4, 4, int(rng.integers(1, 9)), int(rng.integers(1, 9)))
    flags = {name: bool(rng.random() < 0.5) for name in ("silu", "bias", "carry", "lengths", "resets")}
    x_dtype = pick(rng, None, None, None, None, "bfloat16", "float16") if dtype == "float32" else None
    layer = oracle.Layer(
        (batch, steps, channels), taps, dtype, **flags, segment=pick(rng, 0, size(rng, 50, 2)), x_dtype=x_dtype
    )
    unplanned = flags | {
        "segments": layer.segment,
        "resets": layer.segment and layer.resets,
        "one tap": taps == 1,
        "fewer steps than the carry": steps < taps - 1,
    }
    expected = functools.partial(oracle.expected, silu=layer.silu)
    return Case(str(layer), layer.function, layer.arrays, expected, oracle.bound, unplanned)


def branches(plans):
    def any_plan(holds):
        return any(map(holds, plans))

    return {
        **{f"vectors of {n}": plans[0].vector == n for n in (1, 2, 4)},
        "forward strips": any_plan(lambda plan: not plan.backward and plan.strips > 1),
        "forward chunks": any_plan(lambda plan: not plan.backward and plan.strip > plan.chunk),
        "backward strips": any_plan(lambda plan: plan.backward and plan.strips > 1),
        "several rows a thread": any_plan(lambda plan: plan.rows > 1),
        "long chunks": any_plan(lambda plan: plan.chunk > 4),
        "narrower inputs": plans[0].problem.x_dtype != plans[0].problem.dtype,
    }

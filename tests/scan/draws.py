"""Random loops of the lanes and rows kinds, and random associative scans, for `tests.comparison`."""

import functools
import math

import jax
from jax import lax

import pallas_ops
from pallas_ops._core.card import WARP
from pallas_ops._scan.lanes.passes import BackwardPass
from pallas_ops._scan.lanes.plan import Plan
from tests.comparison.case import Case, pick, size
from tests.scan import oracle, steps

_DTYPES = "float32", "float32", "bfloat16", "float16"


def _loop(rng, large, shape, coupling, most_carries):
    most = (1_000_000 if large else 3000) // math.prod(shape) // (shape[-1] if "pairs" in coupling else 1)
    return steps.RandomLoop(
        seed=int(rng.integers(2**31)),
        length=size(rng, min(most, 3000 if large else 20), 2),
        shape=shape,
        dtype=pick(rng, *_DTYPES),
        carries=size(rng, most_carries),
        operations=size(rng, 3),
        coupling=coupling,
        reverse=pick(rng, False, True),
        axis=pick(rng, 0, 0, 1, 1, 2, -1),
    )


def lanes(rng, large):
    own = pick(rng, 1, 1, 1, 2, 3, 16, size(rng, 64))
    channels = pick(rng, 1, 8) * size(rng, 3000 // own if large else 5)
    shape = size(rng, max(1, 30_000 // (own * channels)) if large else 3), channels, own
    coupling = pick(rng, (), (), ("sums",), ("shifts",)) if own > 1 else ()
    return _loop(rng, large, shape, coupling, most_carries=3)


def rows(rng, large):
    coupling = pick(
        rng, ("shifts",), ("shifts", "shifts"), ("shifts", "sums"), ("sums",), ("pairs",), ("pairs", "shifts")
    )
    row = size(rng, (64 if large else 12) if "pairs" in coupling else 2048 if large else 150, 5)
    shape = size(rng, min(300, 20_000 // row) if large else 2), pick(rng, 1, 1, 3), row
    return _loop(rng, large, shape, coupling, most_carries=1 if "pairs" in coupling else 2)


def associative(rng, large):
    lanes = size(rng, 20 if large else 2), size(rng, 300 if large else 20)
    most = (500_000 if large else 3000) // math.prod(lanes)
    return steps.RandomAssociative(
        seed=int(rng.integers(2**31)),
        length=pick(rng, size(rng, most, 2), size(rng, most, most // 2)),
        lanes=lanes,
        dtype=pick(rng, *_DTYPES),
        algebra=pick(rng, *steps.RandomAssociative.ALGEBRAS),
        reverse=pick(rng, False, True),
        axis=pick(rng, 0, 1, 2),
    )


def case(loop):
    is_associative = isinstance(loop, steps.RandomAssociative)
    ours = pallas_ops.associative_scan if is_associative else pallas_ops.scan
    theirs = lax.associative_scan if is_associative else oracle.lax_scan

    def passes(data, weights, constants, cotangents):
        results, pull_back = jax.vjp(lambda *args: loop.function(theirs, *args, constants), data, weights)
        return results, pull_back(cotangents)

    expected = functools.partial(oracle.in_float64, passes)
    return Case(
        str(loop), functools.partial(loop.function, ours), loop.arrays, expected, oracle.bound, may_magnify=True
    )


def draw(rng, large, kind):
    return case({"lanes": lanes, "rows": rows, "associative": associative}[kind](rng, large))


def branches(plans):
    plans = [plan for plan in plans if isinstance(plan, Plan)]
    backward = [plan for plan in plans if isinstance(plan.code, BackwardPass)]
    sums = [layout for plan in backward for layout in plan.gradients.xs if layout and layout.is_summed]

    def any_plan(holds):
        return any(map(holds, plans))

    return {
        "a thread a lane": any_plan(lambda plan: plan.spread == 1),
        "a lane within a warp": any_plan(lambda plan: 1 < plan.spread <= WARP),
        "a lane of several warps": any_plan(lambda plan: plan.spread > WARP),
        "warps that only move": any_plan(lambda plan: plan.workers < plan.threads),
        "every warp works": any_plan(lambda plan: plan.workers == plan.threads),
        "more chunks than stages": any_plan(lambda plan: plan.problem.chunks > plan.stages),
        "a short last chunk": any_plan(lambda plan: plan.problem.length % plan.problem.chunk),
        "segments": any_plan(lambda plan: plan.problem.segments > 1),
        "chunks of one step": any_plan(lambda plan: plan.problem.chunk == 1),
        "sums within a warp": any(layout.lane_bits for layout in sums),
        "sums between warps": any(layout.warp_bits for layout in sums),
        "several loops": len(backward) > 1,
    }

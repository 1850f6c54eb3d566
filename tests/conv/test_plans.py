"""The geometry of tiles, the search for plans, and plans that only large layers would choose, on small ones."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from pallas_ops._conv import grouped
from pallas_ops._conv.cost import Estimate, cheapest, cycles
from pallas_ops._conv.family import BOTH, GRADIENT, TARGET, Operands
from pallas_ops._conv.geometry import Axis
from pallas_ops._conv.launch import sum_partials
from pallas_ops._conv.plan import counters
from pallas_ops._core.card import CARDS, H100
from tests.conv.layers import Layer
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close
from tests.support.data import normal


def test_terms_are_the_products_that_meet_a_source_and_no_others():
    for up, down, dilation, pad in itertools.product((2, 3, 4, 6), (1, 2, 3, 4), (1, 2, 3), range(-3, 4)):
        axis, first = Axis(20, 20, 5, dilation, pad, down, up), -pad // up
        places = {(o, k): down * o + dilation * k - pad for o in range(-5, 9) for k in range(5)}
        assert axis.terms(range(-5, 9)) == [(*key, at // up - first) for key, at in places.items() if at % up == 0]


@pytest.mark.parametrize("goal", [TARGET, GRADIENT, BOTH], ids=["target", "gradient", "both"])
@pytest.mark.parametrize(
    ("card", "conv"),
    [
        ("H100", Layer((128, 14, 14, 384), (7, 7)).forward_pass("bfloat16")),
        ("L4", Layer((2, 57, 57, 24), (7, 7), strides=2).forward_pass("float32").transposed()),
        ("A100", Layer((8, 1, 4000, 256), (1, 31)).forward_pass("bfloat16")),
        ("H100", Layer((2, 12, 12, 12, 6), (3, 3, 3)).forward_pass("float32")),
        ("H100", Layer((64, 7, 7, 120), groups=3).forward_pass("bfloat16")),
    ],
)
def test_the_search_skips_no_plan_that_could_win(card, conv, goal):
    """No plan is under the floor by which the search may skip it, and so the winner is that of a full search."""
    card = CARDS[card]
    estimates = []
    for counter in counters(card, conv, goal):
        own = [Estimate(plan, cycles(card, counts)) for plan, counts in counter.counted()]
        assert all(cycles(card, counter.floor()) <= estimate.cycles for estimate in own)
        estimates += own
    assert cheapest(card, counters(card, conv, goal)) == min(estimates, key=lambda estimate: estimate.cycles)


def candidates(card, conv, goal):
    return (plan for counter in grouped.counters(card, conv, goal) for plan, _ in counter.counted())


@pytest.mark.parametrize("goal", [TARGET, GRADIENT], ids=["target", "gradient"])
@pytest.mark.parametrize("stages", [1, 2])
def test_a_block_loops_over_several_tiles_of_a_long_window(goal, stages):
    layer = Layer((2, 1, 24, 32), (1, 44), groups=1)
    x, kernel, bias, cotangent = arrays = layer.arrays("bfloat16")
    plans = candidates(dataclasses.replace(H100, multiprocessors=1), layer.forward_pass(x.dtype), goal)
    large = (plan for plan in plans if plan.work.is_streamed or plan.work.tap_blocks > 1)
    plan = next(plan for plan in large if (plan.stages, plan.work.n_fragments, plan.workers) == (stages, 4, 1))
    y, (_, dkernel, _) = layer.expected(*arrays)
    launch = jax.jit(lambda operands: grouped.launch(plan, operands)[0])
    if goal == GRADIENT:
        got, want = launch(Operands(x, cotangent=cotangent)).sum(1), dkernel
    else:
        got, want = launch(Operands(x, kernel[None], bias)), y
    assert_close(np.reshape(got, want.shape), want, BOUNDS["bfloat16"])


FUSED = {  # a layer, its dtype, and what the plan must have
    "whole packs, staggered": (Layer((3, 5, 6, 32), groups=2), "bfloat16", lambda plan: plan.is_staggered),
    "packed groups": (Layer((3, 5, 6, 8), (1, 3), groups=2), "float32", lambda plan: plan.work.pack_groups > 1),
    "each gradient with its own padding": (
        Layer((3, 5, 6, 80), (2, 1), groups=2, features=24),
        "float16",
        lambda plan: plan.work.pack_targets != plan.gradient.pack_targets,
    ),
    "one stage": (
        Layer((3, 5, 6, 16), (2, 2), groups=2, channels_first=True),
        "bfloat16",
        lambda plan: plan.stages == 1,
    ),
}


@pytest.mark.parametrize(("layer", "dtype", "wanted"), FUSED.values(), ids=FUSED)
def test_some_warps_of_a_block_give_each_gradient(layer, dtype, wanted):
    x, kernel, _, cotangent = arrays = layer.arrays(dtype)
    plans = filter(wanted, candidates(H100, layer.forward_pass(dtype).transposed(), BOTH))
    plans = (plan for plan in plans if plan.gradient.pixel_warps == 2)
    plan = dataclasses.replace(max(plans, key=lambda plan: plan.pixels), workers=2)
    operands = Operands(layer.stored(cotangent), kernel, cotangent=layer.stored(x))
    dx, partials = jax.jit(lambda operands: grouped.launch(plan, operands))(operands)
    _, (want_dx, want_dkernel, _) = layer.expected(*arrays)
    assert_close((dx, partials.sum(1).reshape(kernel.shape)), (layer.stored(want_dx), want_dkernel), BOUNDS[dtype])


@pytest.mark.parametrize(("dtype", "slices"), [("bfloat16", (2, 3)), ("float32", (2, 1))])
def test_blocks_take_slices_of_a_wide_group(dtype, slices):
    layer = Layer((2, 3, 6, 128), (1, 2), groups=2, features=192)
    x, _, _, cotangent = arrays = layer.arrays(dtype)
    conv = layer.forward_pass(dtype)
    plan = next(plan for plan in candidates(H100, conv, GRADIENT) if plan.work.pack_grid == (1, *slices))
    plan = dataclasses.replace(plan, workers=1)
    (partials,) = jax.jit(lambda operands: grouped.launch(plan, operands))(Operands(x, cotangent=cotangent))
    _, (_, want, _) = layer.expected(*arrays)
    assert_close(partials.reshape(want.shape), want, BOUNDS[dtype])


@pytest.mark.parametrize(
    ("shape", "dtype"), [((2, 33, 259), "float32"), ((1, 300, 516), "bfloat16"), ((3, 1100, 6), "float32")]
)
def test_many_partial_gradients_are_summed(shape, dtype):
    partials = normal(shape, "float32", 0)
    got = jax.jit(sum_partials, static_argnums=1)(partials, dtype)
    assert got.dtype == dtype
    assert_close(got, partials.astype(np.float64).sum(1), EXACT_FLOAT32 if dtype == "float32" else BOUNDS[dtype])

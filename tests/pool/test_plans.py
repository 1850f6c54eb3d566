"""Window arithmetic, and the kernels under plans that small shapes would not get by themselves."""

import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_ops._core import simt
from pallas_ops._core.card import CARDS, WARPGROUP
from pallas_ops._core.integers import ceil_div
from pallas_ops._pool.cost import unrolled_steps
from pallas_ops._pool.kernels import indexing
from pallas_ops._pool.op import launch
from pallas_ops._pool.plan import Plan, limit, plan_for
from pallas_ops._pool.tiling import DirectPlan, Looped, StagedPlan, Unrolled
from pallas_ops._pool.windows import Adaptive, ByAxis, axis_of
from tests.pool import oracle
from tests.pool.layers import Layer, slide, with_holes
from tests.support import interpreter

lengths = st.integers(0, 13).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))
slides = st.builds(slide, st.integers(1, 9), st.integers(1, 9), st.integers(4, 9), st.integers(4, 9))


def assert_spans(axis, want):
    for count in range(1, min(axis.target, 5)):
        assert (want[count - 1 :, 1] - want[: axis.target - count + 1, 0]).max() <= axis.span(count)


def bounds_in_a_kernel(axis):
    """Each thread stores the start and the stop of one target's window."""

    def body(thread, _inputs, bounds, _shared):
        target = thread.block * WARPGROUP + thread.index
        _, start, stop = indexing.window(axis, target)
        simt.store(bounds.at(target, 2), [start, stop], target < axis.target)

    blocks = ceil_div(axis.target, WARPGROUP)
    bounds = jax.ShapeDtypeStruct((axis.target, 2), np.int32)
    with interpreter.as_gpu("H100"):  # A GPU would compile a kernel for each axis.
        return np.asarray(jax.jit(lambda: simt.launch(body, name="bounds", blocks=blocks, inputs=(), outputs=bounds))())


@settings(max_examples=60)
@given(source=lengths, target=lengths)
def test_adaptive_bounds_are_exact(source, target):
    axis, want = Adaptive(source, target), np.array(oracle.windows(source, target))
    np.testing.assert_array_equal(bounds_in_a_kernel(axis), want)
    assert (axis.shortest, axis.longest) == (np.diff(want).min(), np.diff(want).max())
    assert_spans(axis, want)


@settings(max_examples=40)
@given(window=slides)
def test_an_input_gathers_the_fixed_windows_that_hold_it(window):
    axis, want = axis_of(window, 23), np.array(oracle.fixed_windows(23, *window))
    np.testing.assert_array_equal(bounds_in_a_kernel(axis), want)
    holders = bounds_in_a_kernel(axis.swapped)
    for position, (start, stop) in enumerate(holders):
        holds = (want[:, 0] <= position) & (position < want[:, 1])
        assert list(range(max(start, 0), min(stop, len(want)))) == np.flatnonzero(holds).tolist()
    assert_spans(axis, want)
    assert_spans(axis.swapped, holders)


@pytest.mark.parametrize("size", [5, 13])
def test_overlapping_windows_share_their_joins(size):
    gather = Layer("max", (1, 100, 8), (slide(size),)).gather
    assert unrolled_steps(gather, Unrolled(ByAxis(2 * size, 1, 1))).joins < 3 * 2 * size


@settings(max_examples=25)
@given(
    kind=st.sampled_from(["max", "avg"]),
    shape=st.tuples(lengths, lengths, lengths, lengths, st.integers(1, 70)),
    windows=st.lists(lengths, min_size=1, max_size=3) | st.lists(slides, min_size=1, max_size=3),
    dtype=st.sampled_from(["float16", "float32"]),
)
def test_every_shape_has_a_plan_that_fits(kind, shape, windows, dtype):
    forward = Layer(kind, shape[-len(windows) - 2 :], tuple(windows), dtype).gather
    card = CARDS[sorted(CARDS)[shape[0] % len(CARDS)]]
    for gather in [] if limit(forward) else [forward, forward.transposed()]:
        plan = plan_for(card, gather)
        assert not card.lacks(plan.needs)
        if isinstance(plan.tiling, DirectPlan):
            assert gather.channels % (plan.tiling.lanes * plan.tiling.thread.vector) == 0


def check(layer, tiling_for, compares_bfloat16=True):
    """Both passes, each under the tiling that `tiling_for` gives its gather."""
    gathers = layer.gather, layer.gather.transposed()
    forward, backward = (Plan(gather, tiling_for(gather), compares_bfloat16) for gather in gathers)

    def both_passes(x, cotangent):
        y, *codes = launch(forward, x)
        return y, *launch(backward, cotangent, *codes)

    x, cotangent = layer.arrays()
    x = with_holes(x) if layer.kind == "max" else x
    layer.assert_right(jax.jit(both_passes)(x, cotangent), x, cotangent)


def looped(strip, rows, columns, **rest):
    return Looped(strip, ByAxis(rows, 1, columns), **rest)


def test_surplus_lanes_of_a_short_band_reach_the_shuffles():
    plan = StagedPlan(looped(2, 1, 3, column_parts=4), threads=128, siblings=1, planes=1, band=6)
    check(Layer("avg", (2, 8, 23, 1), (10, 2)), lambda _: plan)


PLANS = {  # channels and a plan, in which a band or a strip of 0 stands for all rows
    "direct strips": (16, DirectPlan(looped(3, 2, 5, vector=8), threads=128, lanes=1)),
    "direct, looping over taps": (6, DirectPlan(looped(2, 1, 2, vector=2), threads=256, lanes=3)),
    "direct parts": (3, DirectPlan(looped(1, 2, 1, row_parts=3, column_parts=2), threads=128, lanes=3)),
    "direct runs": (4, DirectPlan(looped(1, 1, 2, vector=4, row_parts=4), threads=128, lanes=1)),
    "staged bands": (3, StagedPlan(looped(2, 2, 5), threads=128, siblings=4, planes=1, band=3)),
    "staged planes": (1, StagedPlan(looped(3, 1, 5), threads=128, siblings=2, planes=4, band=0)),
    "staged parts": (3, StagedPlan(looped(1, 3, 1, column_parts=4), threads=256, siblings=3, planes=3, band=0)),
    "staged parts in strips": (1, StagedPlan(looped(0, 2, 3, column_parts=2), 128, siblings=2, planes=4, band=0)),
    "staged runs": (1, StagedPlan(looped(1, 1, 3, row_parts=4, row_slack=1), 128, siblings=2, planes=4, band=0)),
    "staged padding": (8, StagedPlan(looped(4, 1, 5), 128, 1, planes=2, band=0, source_padding=8, target_padding=24)),
}
WINDOWS = {
    "mean": ("avg", (17, 5), (7, 11)),
    "maximum": ("max", (5, 23), (13, 7)),
    "fixed maximum": ("max", (17, 9), (slide(5, 2, 1, 3), slide(3, 4, 2))),
}


@pytest.mark.parametrize(
    ("name", "windows"),
    [
        pytest.param(name, windows, marks=[pytest.mark.slow] if windows == "fixed maximum" else [])
        for name, (_, plan) in PLANS.items()
        for windows in WINDOWS
        if windows == "mean" or plan.thread.column_parts == 1  # A maximum's parts are runs of rows.
    ],
)
def test_looped_plan(name, windows):
    """Each size leaves a remainder: a short last strip, band, tile and set of siblings."""
    channels, plan = PLANS[name]
    kind, spatial, windows = WINDOWS[windows]

    def tiling_for(gather):
        if isinstance(plan, DirectPlan):
            return plan
        rows = gather.axes.rows.target
        thread = dataclasses.replace(plan.thread, strip=plan.thread.strip or rows)
        return dataclasses.replace(plan, thread=thread, band=plan.band or rows)

    check(Layer(kind, (5, *spatial, channels), windows, "float16"), tiling_for)


@pytest.mark.parametrize("kind", ["max", "avg of inputs"])
@pytest.mark.parametrize("kernel", ["direct", "bands of lines"])
def test_unrolled_plan(kernel, kind):
    """With the comparisons of a card before Hopper."""

    def tiling_for(gather):
        rows, lines, columns = (axis.period for axis in gather.axes)
        targets = ByAxis(2 * rows, lines, 2 * columns)
        if kernel == "direct":
            return DirectPlan(Unrolled(targets, vector=2), threads=128, lanes=1)
        return StagedPlan(Unrolled(targets), threads=128, siblings=1, planes=1, band=2 * targets.rows, lines=2 * lines)

    layer = Layer(kind, (2, 9, 7, 7, 2), (slide(3, 2, 1), slide(2, 1, 1, 0), slide(1, 3)), "bfloat16")
    check(layer, tiling_for, compares_bfloat16=False)

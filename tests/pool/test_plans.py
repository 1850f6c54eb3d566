"""Window arithmetic, and the kernels under plans that small shapes would not get by themselves."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pallas_ops._core.card import CARDS
from pallas_ops._pool.kernels import indexing
from pallas_ops._pool.kernels.direct import gather_direct
from pallas_ops._pool.kernels.staged import gather_staged
from pallas_ops._pool.plan import plan_for
from pallas_ops._pool.tiling import DirectPlan, StagedPlan, ThreadPlan
from pallas_ops._pool.windows import Axis, Gather
from tests.pool import oracle
from tests.pool.checks import POOL_BOUNDS
from tests.support.accuracy import assert_close
from tests.support.data import normal

lengths = st.integers(0, 13).flatmap(lambda bits: st.integers(2**bits, 2 ** (bits + 1)))


@settings(max_examples=150)
@given(source=lengths, target=lengths)
def test_window_bounds_are_exact(source, target):
    axis, want = Axis(source, target), np.array(oracle.windows(source, target))
    starts, stops = indexing.window(axis, np.arange(target, dtype=np.int32))
    np.testing.assert_array_equal(np.stack([starts, stops], 1), want)
    assert (axis.shortest, axis.longest) == (np.diff(want).min(), np.diff(want).max())
    for count in range(1, min(target, 5)):
        assert (want[count - 1 :, 1] - want[: target - count + 1, 0]).max() <= axis.span(count)


@settings(max_examples=40)
@given(planes=lengths, sizes=st.tuples(*[lengths] * 4), channels=st.integers(1, 70), itemsize=st.sampled_from([2, 4]))
def test_every_shape_has_a_plan_that_fits(planes, sizes, channels, itemsize):
    gather = Gather(planes, Axis(*sizes[:2]), Axis(*sizes[2:]), channels, itemsize, backward=False)
    card = CARDS[sorted(CARDS)[planes % len(CARDS)]]
    plan = plan_for(card, gather)
    assert plan.tiling.thread.unrolled_rows * plan.tiling.thread.unrolled_taps <= 32 and not card.lacks(plan.needs)
    if isinstance(plan.tiling, DirectPlan):
        assert channels % (plan.tiling.lanes * plan.tiling.thread.vector) == 0


def test_surplus_lanes_of_a_short_band_reach_the_shuffles():
    gather = Gather(2, Axis(9, 10), Axis(23, 2), channels=1, itemsize=4, backward=False)
    plan = StagedPlan(ThreadPlan(2, 1, 3, column_parts=4), threads=128, siblings=1, planes=1, band=6)
    x = normal((2, 9, 23, 1))
    got = jax.jit(functools.partial(gather_staged, gather=gather, plan=plan))(x)
    assert_close(got.reshape(2, 10, 2, 1), oracle.pool(x, (10, 2)), POOL_BOUNDS["float32"])


PLANS = {  # channels and a plan, in which a band or a strip of 0 stands for all rows
    "direct strips": (16, DirectPlan(ThreadPlan(3, 2, 5, vector=8), threads=128, lanes=1)),
    "direct, looping over taps": (6, DirectPlan(ThreadPlan(2, 1, 2, vector=2), threads=256, lanes=3)),
    "direct parts": (3, DirectPlan(ThreadPlan(1, 2, 1, row_parts=3, column_parts=2), threads=128, lanes=3)),
    "staged bands": (3, StagedPlan(ThreadPlan(2, 2, 5), threads=128, siblings=4, planes=1, band=3)),
    "staged planes": (1, StagedPlan(ThreadPlan(3, 1, 5), threads=128, siblings=2, planes=4, band=0)),
    "staged parts": (3, StagedPlan(ThreadPlan(1, 3, 1, column_parts=4), threads=256, siblings=3, planes=3, band=0)),
    "staged parts in strips": (1, StagedPlan(ThreadPlan(0, 2, 3, column_parts=2), 128, siblings=2, planes=4, band=0)),
    "staged padding": (
        8,
        StagedPlan(ThreadPlan(4, 1, 5), 128, 1, planes=2, band=0, source_padding=8, target_padding=24),
    ),
}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(("rows", "columns"), [(Axis(17, 7), Axis(5, 11)), (Axis(5, 13), Axis(23, 7))])
@pytest.mark.parametrize("name", PLANS)
def test_plan(name, rows, columns, backward):
    """Each size leaves a remainder: a short last strip, band, tile and set of siblings."""
    channels, plan = PLANS[name]
    if isinstance(plan, StagedPlan):
        thread = dataclasses.replace(plan.thread, strip=plan.thread.strip or rows.target)
        plan = dataclasses.replace(plan, thread=thread, band=plan.band or rows.target)
    kernel = gather_staged if isinstance(plan, StagedPlan) else gather_direct
    x = normal((5, rows.source, columns.source, channels), "float16")
    got = jax.jit(functools.partial(kernel, gather=Gather(5, rows, columns, channels, 2, backward), plan=plan))(x)
    want = (oracle.gradient if backward else oracle.pool)(x, (rows.target, columns.target))
    assert_close(got.reshape(want.shape), want, POOL_BOUNDS["float16"])

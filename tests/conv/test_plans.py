"""The geometry of tiles, and plans that only large layers would choose, on small ones."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

from pallas_ops._conv.geometry import TRIVIAL, Axis, Pass
from pallas_ops._conv.grouped.candidates import candidates
from pallas_ops._core.card import H100
from tests.conv.layers import Layer
from tests.support.accuracy import BOUNDS, assert_close


def test_terms_are_the_products_that_meet_a_source_and_no_others():
    for up, down, dilation, pad in itertools.product((2, 3, 4, 6), (1, 2, 3, 4), (1, 2, 3), range(-3, 4)):
        axis, first = Axis(20, 20, 5, dilation, pad, down, up), -pad // up
        places = {(o, k): down * o + dilation * k - pad for o in range(-5, 9) for k in range(5)}
        assert axis.terms(range(-5, 9)) == [(*key, at // up - first) for key, at in places.items() if at % up == 0]


@pytest.mark.parametrize(("is_gradient", "stages"), list(itertools.product([False, True], [1, 2])))
def test_a_block_walks_over_several_tiles_of_a_long_window(is_gradient, stages):
    layer = Layer((2, 24, 32), (44,), groups=1)
    x, kernel, bias, cotangent = arrays = layer.arrays("bfloat16")
    conv = Pass(1, 2, (TRIVIAL, Axis(24, 24, 44, 1, 21, 1)), 1, 32, 32, x.dtype, False)
    plans = candidates(dataclasses.replace(H100, multiprocessors=1), conv, is_gradient)
    plan = next(
        plan
        for plan in plans
        if (plan.streamed_runs or plan.window_parts > 1) and (plan.stages, plan.octets, plan.workers) == (stages, 4, 1)
    )
    y, (_, dkernel, _) = layer.expected(*arrays)
    if is_gradient:
        got, want = jax.jit(plan.partial_gradients)(x, cotangent).sum(1), dkernel
    else:
        got, want = jax.jit(plan.target)(x, kernel[None], bias), y
    assert_close(np.reshape(got, want.shape), want, BOUNDS["bfloat16"])

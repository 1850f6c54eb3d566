"""A few small draws in the interpreter, on each card's plans, and the comparison's power to fail."""

import collections

import numpy as np
import pytest

from pallas_ops._core.card import CARDS
from tests.comparison import OPS, Draw, aimed
from tests.conv.draws import _layer
from tests.support.interpreter.instructions import INSTRUCTIONS


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("seed", "card"), list(enumerate(CARDS)))
def test_a_small_draw(op, seed, card):
    Draw(op, seed, card=card).check()


def test_aiming_finds_the_family_that_is_missing():
    draws = [Draw("conv", seed) for seed in range(6)]
    rare = next(name for name in draws[-1].branches if sum(d.branches.get(name, False) for d in draws) == 1)
    counts = collections.defaultdict(lambda: 1000, {rare: 0})
    assert aimed("conv", range(6), counts).branches[rare]


@pytest.mark.parametrize("seed", [28100200095, 28100000130, 2900100184])
def test_a_long_window_on_one_row_is_drawn_within_the_limits(seed):
    draw = Draw("conv", seed, large=True, card="L4")
    assert any(taken for name, taken in draw.branches.items() if name.endswith("1-D"))


def test_a_window_too_long_for_2d_is_drawn_on_one_row():
    rng = np.random.default_rng(0)
    layers = [_layer(rng, large=True) for _ in range(5000)]
    long = [layer for layer in layers if len(layer.window) == 2 and max(layer.window) > 63]
    assert len(long) > 30 and {(layer.x[1], layer.shapes[3][1]) for layer in long} == {(1, 1)}


def test_a_wrong_instruction_fails(monkeypatch):
    right = INSTRUCTIONS["tanh"]
    monkeypatch.setitem(INSTRUCTIONS, "tanh", lambda block, x: right(block, x * 1.1))
    with pytest.raises(AssertionError, match="relative error"):
        Draw("gru", 100).check()

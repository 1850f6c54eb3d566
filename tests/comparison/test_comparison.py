"""A few small draws in the interpreter, on each card's plans, and the comparison's power to fail."""

import pytest

from pallas_ops._core.card import CARDS
from tests.comparison import OPS, Draw
from tests.support.interpreter.instructions import INSTRUCTIONS


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize(("seed", "card"), list(enumerate(CARDS)))
def test_a_small_draw(op, seed, card):
    Draw(op, seed, card=card).check()


def test_a_wrong_instruction_fails(monkeypatch):
    right = INSTRUCTIONS["tanh"]
    monkeypatch.setitem(INSTRUCTIONS, "tanh", lambda block, x: right(block, x * 1.1))
    with pytest.raises(AssertionError, match="relative error"):
        Draw("gru", 100).check()

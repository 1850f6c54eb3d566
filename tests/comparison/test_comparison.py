"""A few small draws in the interpreter, on each card's plans, and the comparison's power to fail."""

import pytest

from pallas_ops._core.card import CARDS
from tests.comparison import OPS, Draw
from tests.support.interpreter.instructions import INSTRUCTIONS


def draws():
    """`make test` has each op on one card. The plans of a loop over lanes hardly depend on the card."""
    for number, op in enumerate(OPS):
        for seed, card in enumerate(CARDS):
            if seed == number % len(CARDS):
                yield op, seed, card
            elif op not in ("lanes", "rows", "associative") or card == "L4":
                yield pytest.param(op, seed, card, marks=pytest.mark.slow)


@pytest.mark.parametrize(("op", "seed", "card"), list(draws()))
def test_a_small_draw(op, seed, card):
    Draw(op, seed, card=card).check()


def test_a_wrong_instruction_fails(monkeypatch):
    right = INSTRUCTIONS["tanh"]
    monkeypatch.setitem(INSTRUCTIONS, "tanh", lambda block, x: right(block, x * 1.1))
    with pytest.raises(AssertionError, match="relative error"):
        Draw("gru", 100).check()

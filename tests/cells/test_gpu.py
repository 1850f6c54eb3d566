"""Cells on a real GPU."""

import jax
import pytest

import pallas_ops
from tests.cells import steps
from tests.cells.steps import CELLS, Draw
from tests.support.accuracy import assert_same_bits

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("name", "card", "draw"),
    [
        ("gru_with_six_products", None, Draw(7, 5, 97, "bfloat16")),
        ("joined_lstm", None, Draw(6, 9, 257, "float32")),
        ("spiking", None, Draw(9, 3, 13, "float16")),
        ("rates", "L4", Draw(5, 11, 131, "float32")),
        ("peephole", None, Draw(3, 2, 1023, "bfloat16")),
        ("slstm", None, Draw(1, 1, 9, "float32")),
    ],
)
def test_small_odd_shapes(name, card, draw):
    """Small enough to run under compute-sanitizer."""
    with pallas_ops.options(card=card):
        steps.check_cell(CELLS[name](draw), draw.dtype, reverse=draw.steps % 2 == 0)


@pytest.mark.parametrize(
    ("card", "batch", "hidden", "size"),
    [(None, 5, 50, 1e4), (None, 9, 300, 1e-12), (None, 150, 1000, 1e20), ("L4", 9, 200, 1e4)],
)
def test_states_of_any_size(card, batch, hidden, size):
    with pallas_ops.options(card=card):
        steps.check_relu_cell(Draw(6, batch, hidden), size)


@pytest.mark.parametrize(
    ("name", "draw"),
    [
        ("slstm", Draw(20, 33, 1024, "float32")),
        ("joined_lstm", Draw(21, 700, 256, "bfloat16")),
        ("gru_with_six_products", Draw(40, 1000, 128, "float32")),
        ("mixed_precision", Draw(3000, 2, 64, "bfloat16")),
        ("stack", Draw(33, 250, 512, "float16")),
    ],
)
def test_large_cells_give_the_same_bits_every_time(name, draw):
    cell = CELLS[name](draw)
    first = jax.device_get(steps.check_cell(cell, draw.dtype))
    again = jax.jit(steps.with_gradients(cell.ours()))
    arguments = jax.device_put(cell.arguments)
    for _ in range(20):
        assert_same_bits(again(*arguments), first)

"""Cells on the kernels, against `lax.scan` in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from pallas_ops._rnn import plan
from tests.cells import steps
from tests.cells.steps import CELLS, Draw
from tests.support import interpreter


@pytest.mark.parametrize("name", CELLS)
def test_each_cell(name):
    number = list(CELLS).index(name)
    dtype = "bfloat16" if name == "mixed_precision" else "float32"
    cell = CELLS[name](Draw(hidden=17 + number, dtype=dtype))
    interpreter.launches.clear()
    steps.check_cell(cell, dtype, reverse=number % 2 == 1)
    if jax.default_backend() == "cpu":
        assert interpreter.launches.count("cell_forward") == interpreter.launches.count("cell_backward") == cell.loops


@pytest.mark.parametrize(
    ("name", "dtype", "shape"),
    [
        ("gru_with_six_products", "bfloat16", plan.Shape(unit_warps=2, splits=2, columns=1)),
        ("joined_lstm", "float16", plan.Shape(unit_warps=4, splits=2, columns=2, tiles=2)),
        ("peephole", "bfloat16", plan.Shape(unit_warps=4, splits=1, columns=2)),
        ("spiking", "bfloat16", plan.Shape(unit_warps=2, splits=4, columns=2, through_l2=True)),
    ],
)
@pytest.mark.slow
def test_teams_of_several_blocks_in_16_bits(monkeypatch, name, dtype, shape):
    monkeypatch.setattr(plan, "make_plan", functools.partial(plan.shaped, shape=shape))
    steps.check_cell(CELLS[name](Draw(batch=11, hidden=71, dtype=dtype)), dtype)


@pytest.mark.parametrize(
    ("size", "shape"),
    [
        (1e4, plan.Shape(unit_warps=2, splits=2, columns=1)),
        (1e-12, plan.Shape(unit_warps=4, splits=2, columns=2, tiles=2)),
        (1e20, plan.Shape(unit_warps=2, splits=4, columns=1, through_l2=True)),
        (1e-20, plan.Shape(unit_warps=8, splits=1, columns=2)),
    ],
)
def test_a_relu_cell_with_states_of_any_size(monkeypatch, size, shape):
    monkeypatch.setattr(plan, "make_plan", functools.partial(plan.shaped, shape=shape))
    steps.check_relu_cell(Draw(batch=9, hidden=70), size)


def test_a_joined_product_whose_matrix_is_handed_on_in_the_carry():
    @jax.jit
    def step(_, carry, x):
        w, h = carry
        h = jnp.tanh(jnp.concatenate([x, h], -1) @ w)
        return (w, h), h

    draw = Draw(hidden=70, dtype="float16")
    init = draw.matrix(rows=steps.FEATURES + draw.hidden), draw.state()
    steps.check_cell(steps.Cell(step, None, init, draw.features()), "float16")


def test_steps_that_differ_in_the_last_digits_of_a_constant_do_not_share_kernels():
    draw = Draw(steps=4, dtype="bfloat16")
    u, x = np.zeros_like(draw.matrix()), np.zeros(draw.stream().shape, np.float32)

    def final(constant):
        def step(h, x):
            return x + (h.astype(u.dtype) @ u).astype(h.dtype) + constant, None

        return pallas_ops.scan(step, x[0], x, implementation="mosaic")[0][0, 0]

    constants = np.float32([1, 1 + 2**-23])
    np.testing.assert_array_equal([final(float(constant)) for constant in constants], constants)

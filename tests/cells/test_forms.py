"""Unusual ways to write a cell."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.cells import steps
from tests.cells.steps import Cell, Draw

pytestmark = pytest.mark.slow


def linear_with_no_outputs(draw):
    return Cell(lambda u, h, x: (x + h @ u, None), draw.matrix(scale=0.5), draw.state(), draw.stream())


def flags_in_the_state_and_the_outputs(draw):
    def step(u, carry, x):
        h, was_high = carry
        new = jnp.tanh(x + jnp.where(was_high, h, 0) @ u)
        is_high = (x > 0) & (new < 2)
        return (new, is_high), (h, is_high)

    return Cell(step, draw.matrix(), (draw.state(), draw.state() > 0), draw.stream())


def heads_with_their_own_matrices(draw):
    def step(u, h, x):
        h = jnp.tanh(x + jnp.einsum("bnd,nde->bne", h, u))
        return h, h.reshape(len(h), -1)

    def heads(make, axis):
        return np.stack([make(), make()], axis)

    return Cell(step, heads(draw.matrix, 0), heads(draw.state, 1), heads(draw.stream, 2))


def stacked_gates_under_a_checkpoint(draw):
    @jax.checkpoint
    def step(u, state, x):
        c, h = state
        gate, value = jnp.einsum("bi,gio->gbo", h, u) + x
        c = jax.nn.sigmoid(gate) * c + jnp.tanh(value)
        return jnp.stack([c, jnp.tanh(c)]), c

    def pair(make, axis=0):
        return np.stack([make(), make()], axis)

    return Cell(step, pair(draw.matrix), pair(draw.state), pair(draw.stream, 1))


def a_product_with_no_gradient(draw):
    def step(u, h, x):
        gate, value = jnp.split(h @ u, 2, -1)
        return (jnp.tanh(x + value) * jax.nn.sigmoid(lax.stop_gradient(gate)),) * 2

    return Cell(step, draw.matrix(2), draw.state(), draw.stream())


def a_gain_for_each_step_and_a_counter(draw):
    def step(weights, carry, x):
        (u, gains), (time, h) = weights, carry
        h = jnp.tanh(x + (h * gains[time][None]) @ u)
        return (time + 1, h), h

    weights = draw.matrix(), draw.normal(draw.steps, draw.hidden, scale=0.5)
    return Cell(step, weights, (np.int32(0), draw.state()), draw.stream())


@pytest.mark.parametrize(
    "make",
    [
        linear_with_no_outputs,
        flags_in_the_state_and_the_outputs,
        heads_with_their_own_matrices,
        stacked_gates_under_a_checkpoint,
        a_product_with_no_gradient,
        a_gain_for_each_step_and_a_counter,
    ],
)
def test_it_runs_as_a_cell(make):
    cell = make(Draw(hidden=70, dtype="float16"))
    steps.check_cell(cell, "float16")


def test_with_64_bit_types_enabled():
    with jax.enable_x64(True):
        steps.check_cell(steps.gru_with_six_products(Draw(dtype="float16")), "float16")


def test_a_gradient_for_one_argument_under_a_vmap_over_another():
    cell = steps.joined_lstm(Draw(dtype="float16"))
    starts = jax.tree.map(lambda state: np.stack([state, -state]), cell.init)

    def outputs(scan):
        return lambda weights: jax.vmap(lambda init: scan(weights, init, xs(weights))[1][1])(like(starts, weights))

    def like(tree, weights):
        return jax.tree.map(lambda x: x.astype(weights[0].dtype), tree)

    def xs(weights):
        return like(cell.xs[0], weights), cell.xs[1]

    steps.check(outputs(cell.ours()), outputs(cell.scanned(lax.scan)), cell.weights, dtype="float16")

"""Most loops in a program stay as they are, and a cell inside them is still taken."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import pallas_ops
from tests.cells import steps
from tests.support import interpreter, offline
from tests.support.data import normal

HIDDEN, STEPS, BATCH, COUNT = 80, 5, 2, 4
WEIGHTS = normal((COUNT, HIDDEN, HIDDEN), scale=0.5 * HIDDEN**-0.5)
DATA = normal((COUNT, STEPS, BATCH, HIDDEN), seed=1)


def recurrent(u, xs):
    return lax.scan(lambda h, x: (jnp.tanh(x + h @ u),) * 2, jnp.zeros_like(xs[0]), xs)[1]


def dense(u, xs):
    return jnp.tanh(xs @ u)


def microbatches(layer, weights, data):
    """The gradient is taken inside."""

    def add(total, xs):
        return total + jax.grad(lambda u: jnp.sum(layer(u, xs) ** 2))(weights[0]), None

    return lax.scan(add, jnp.zeros_like(weights[0]), data)[0]


def summed_losses(layer, weights, data):
    add = jax.checkpoint(lambda total, xs: (total + jnp.sum(layer(weights[0], xs) ** 2), None))
    return lax.scan(add, jnp.zeros((), data.dtype), data)[0]


def layers(layer, weights, data):
    return lax.scan(lambda xs, u: (layer(u, xs), None), data[0], weights)[0]


def rollout(layer, weights, data):
    """A policy reads a window of observations, and its action moves the environment."""

    def act(window, noise):
        action = jax.nn.softmax(layer(weights[0], window)[-1] @ weights[1])
        return jnp.concatenate([window[1:], (action + noise)[None]]), action

    return lax.scan(act, data[0], data[1])[1]


@pytest.mark.parametrize("program", [microbatches, summed_losses, layers, rollout])
def test_a_loop_that_gains_nothing_lowers_to_the_same_program(program):
    def function(weights, data):
        return program(dense, weights, data)

    with offline.as_on_h100():
        ours, theirs = (offline.lower(f, WEIGHTS, DATA).as_text() for f in (pallas_ops.accelerate(function), function))
    assert ours == theirs


@pytest.mark.parametrize(
    "program", [layers, *(pytest.param(own, marks=pytest.mark.slow) for own in (microbatches, summed_losses, rollout))]
)
def test_a_cell_inside_it_is_taken(program):
    def function(weights, data):
        return program(recurrent, weights, data)

    fast = pallas_ops.accelerate(function)
    with offline.as_on_h100():
        lowered = offline.lower(fast, WEIGHTS, DATA)
    assert offline.kernel_count(lowered) > 0
    with interpreter.as_gpu():
        steps.check(fast, function, WEIGHTS, DATA)


def test_our_own_xla_path_stays_on_xla():
    def layer(gates, u):
        return pallas_ops.gru_scan(gates, u, implementation="xla")

    arguments = normal((BATCH, STEPS, 3 * HIDDEN)), normal((HIDDEN, 3 * HIDDEN))
    assert steps.launches_and_loops(pallas_ops.accelerate(layer), *arguments) == (0, 2)

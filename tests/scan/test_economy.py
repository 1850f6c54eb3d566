"""Under `accelerate`, a loop that is there to save memory stays as it is, and a recurrence inside it is taken."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

import pallas_ops
from tests.support import interpreter, offline
from tests.support.accuracy import EXACT_FLOAT32, assert_close
from tests.support.data import normal

WEIGHTS = normal((3, 200, 200), scale=0.05)
XS = normal((5, 6, 200), seed=1)


def recurrence(xs):
    return lax.scan(lambda h, x: (jnp.tanh(h / 2 + x),) * 2, jnp.zeros_like(xs[0]), xs)[1]


def microbatches(inner, weights, xs):
    def step(total, x):
        return total + jax.grad(lambda w: jnp.sum(jnp.sin(inner(x @ w[0]) @ w[1])))(weights), None

    return lax.scan(step, jnp.zeros_like(weights), xs)[0]


def layers(inner, weights, xs):
    return lax.scan(lambda x, w: (x + inner(x @ w), None), xs, weights)[0]


def rollout(inner, weights, xs):
    def step(carry, _):
        state, key = carry
        key, own = jax.random.split(key)
        action = jax.random.categorical(own, inner(state @ weights[0]))
        return (jnp.tanh(state + jnp.take(weights[1], action, 0)), key), action

    return lax.scan(step, (xs[0], jax.random.key(0)), length=5)[0][0]


def mapping(inner, weights, xs):
    return lax.map(lambda x: inner(x @ weights[0]) @ weights[1], xs)


def lowered(function):
    with offline.as_on_h100():
        return offline.lower(lambda *args: function(*args), WEIGHTS, XS).as_text()


@pytest.mark.parametrize("outer", [microbatches, layers, rollout, mapping])
def test_it_stays_exactly_as_it_was(outer):
    def function(weights, xs):
        return outer(jnp.tanh, weights, xs)

    assert lowered(pallas_ops.accelerate(function)) == lowered(function)
    with offline.as_on_h100():
        (row,) = pallas_ops.explain(pallas_ops.accelerate(function))(WEIGHTS, XS)
    assert (row.op, row.path) == ("scan", "xla")


@pytest.mark.parametrize("outer", [microbatches, layers, rollout, mapping])
def test_a_recurrence_inside_it_is_taken(outer):
    def function(weights, xs):
        return outer(recurrence, weights, xs)

    with interpreter.as_gpu(), jax.default_matmul_precision("highest"):
        assert_close(jax.jit(pallas_ops.accelerate(function))(WEIGHTS, XS), function(WEIGHTS, XS), EXACT_FLOAT32)
    assert lowered(pallas_ops.accelerate(function)).count("stablehlo.while") == lowered(
        lambda *args: outer(jnp.tanh, *args)
    ).count("stablehlo.while")


def test_work_that_would_not_fit_for_all_steps_stays_in_its_loop():
    def function(weights, xs):
        def step(h, x):
            return h / 2 + jnp.tanh(jnp.sort(x[:, None] * weights[0][None])).sum(-1), h

        return lax.scan(step, xs[0], xs)

    with offline.as_on_h100():
        (row,) = pallas_ops.explain(pallas_ops.accelerate(function))(WEIGHTS, XS)
    assert row.path == "xla" and "more memory" in row.reason


def paths(keys):
    return lax.scan(lambda x, key: (x + x * jax.random.normal(key, x.shape) / 100, None), jnp.ones(2**20), keys)[0]


def blockwise_attention(q, keys, values):
    def step(carry, block):
        largest, total, weighted = carry
        scores = q @ block[0].T
        new = jnp.maximum(largest, scores.max(1))
        weights = jnp.exp(scores - new[:, None])
        decay = jnp.exp(largest - new)
        return (new, total * decay + weights.sum(1), weighted * decay[:, None] + weights @ block[1]), None

    start = jnp.full(len(q), -jnp.inf), jnp.zeros(len(q)), jnp.zeros_like(q)
    return lax.scan(jax.checkpoint(step), start, (keys, values))[0]


@pytest.mark.parametrize(
    ("function", "shapes", "dtype"),
    [(paths, [(20_000, 2)], "uint32"), (blockwise_attention, [(8192, 128), *[(64, 128, 128)] * 2], "float32")],
    ids=["a long simulation", "blockwise attention"],
)
def test_a_loop_that_saves_memory_over_its_steps_stays(function, shapes, dtype):
    with offline.as_on_h100():
        (row,) = pallas_ops.explain(pallas_ops.accelerate(function))(*(jax.ShapeDtypeStruct(s, dtype) for s in shapes))
    assert row.path == "xla" and "more memory" in row.reason


def test_our_own_xla_path_is_left_alone():
    def function(weights, xs):
        return pallas_ops.scan(lambda h, x: (jnp.tanh(h + x), h), xs[0], xs, implementation="xla")

    assert lowered(pallas_ops.accelerate(function)) == lowered(function)

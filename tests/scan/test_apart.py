"""Taking a step apart, with no kernel: each loop that is left runs as a `lax.scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_ops._scan.apart.body import Flattener
from pallas_ops._scan.apart.split import Counter, Delay, Loop, split
from pallas_ops._scan.apart.stages import Run
from tests.comparison.case import pick
from tests.scan import oracle
from tests.scan.steps import RandomLoop
from tests.support.accuracy import assert_close


class Coin:
    """A judge that lets a loop take on work with some probability."""

    def __init__(self, seed, probability):
        self.rng = np.random.default_rng(seed)
        self.probability = probability

    def lets_grow(self, loop, grown, joining, *, is_before):
        return self.rng.random() < self.probability


def taken_apart(judge, step, init, xs):
    """The pieces, the arrays that the step closes over, and the structure of its results."""
    x = jax.tree.map(lambda x: x[0], xs)
    jaxpr, results = jax.make_jaxpr(step, return_shape=True)(init, x)
    flattener = Flattener()
    body = flattener.body(jaxpr, consts=0, carries=len(jax.tree.leaves(init)))
    return split(body, lambda _: judge), list(flattener.captured.values()), jax.tree.structure(results)


def scan_in_pieces(judge, step, init, xs, reverse, axis):
    pieces, consts, tree = taken_apart(judge, step, init, xs)
    length = len(jax.tree.leaves(xs)[0])

    def run_loop(loop, consts, init, xs):
        def own_step(carry, x):
            results = loop.body.function(*consts, *carry, *x)
            return results[: len(carry)], results[len(carry) :]

        return lax.scan(own_step, list(init), xs, length, reverse)

    run = Run(pieces, length, reverse, recomputes=False, run_loop=run_loop)
    carry, ys = run(consts, jax.tree.leaves(init), jax.tree.leaves(xs))
    return tree.unflatten([*carry, *ys])


@pytest.mark.parametrize("seed", [*range(6), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(6, 24))])
def test_a_random_step_in_random_pieces_is_lax_scan(seed):
    rng = np.random.default_rng(seed)
    loop = RandomLoop(
        seed,
        length=pick(rng, 1, 2, 5),
        shape=(2, 3, 4),
        carries=pick(rng, 1, 2, 3),
        operations=pick(rng, 1, 2),
        coupling=pick(rng, (), (), ("shifts",), ("pairs",)),
        reverse=pick(rng, False, True),
    )
    ours = functools.partial(scan_in_pieces, Coin(seed, pick(rng, 0, 0.5, 0.8, 1)))
    data, weights, resets, _ = loop.arrays()

    def passes(scan):
        return oracle.with_gradients(lambda *args: loop.function(scan, *args, resets))

    assert_close(jax.jit(passes(ours))(data, weights), oracle.in_float64(passes(oracle.lax_scan), data, weights), 1e-5)


def test_each_layer_is_a_loop_and_what_needs_none_has_none():
    def step(carry, x):
        first, second, count, earlier, parameter = carry
        first = parameter * first + jnp.sin(x + earlier)
        second = jnp.tanh(second + jnp.cos(first))
        return (first, second, count + 2, x, parameter), jnp.exp(second) * count

    init = jnp.zeros(3), jnp.zeros(3), 0, jnp.zeros(3), jnp.ones(3)
    pieces, *_ = taken_apart(Coin(0, 0), step, init, jnp.ones((5, 3)))
    assert list(map(type, pieces.stages)) == [Delay, Counter, Loop, Loop]
    names = [[equation.primitive.name for equation in stage.body.equations] for stage in pieces.stages[2:]]
    assert names == [["mul", "add"], ["add", "tanh"]]

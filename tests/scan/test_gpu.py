"""The kernels on odd shapes and at full size, on a GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from benchmarks.suites.scan import TABLES
from tests.scan import draws, oracle
from tests.scan.steps import RandomAssociative, RandomLoop
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import tiled_noise

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "loop",
    [
        RandomLoop(0, 37, (3, 67, 1), "bfloat16", carries=2),
        RandomLoop(1, 35, (5, 13, 3), "float16", axis=1, reverse=True),
        RandomLoop(2, 19, (2, 37, 13), coupling=("sums",), axis=-1),
        RandomLoop(3, 11, (3, 1, 131), "bfloat16", coupling=("shifts", "sums")),
        RandomLoop(4, 7, (5, 1, 19), coupling=("pairs",), reverse=True),
        RandomLoop(5, 5, (1, 1, 1031), coupling=("shifts",), axis=1),
        RandomAssociative(6, 2053, (3, 5), algebra="complex"),
        RandomAssociative(7, 77, (3, 41), "bfloat16", algebra="shared gate", axis=1),
    ],
    ids=lambda loop: str(loop.seed),
)
def test_small_odd_shapes(loop):
    case = draws.case(loop)
    arrays = loop.arrays()

    def passes(data, weights, constants, cotangents):
        results, pull_back = jax.vjp(lambda *args: case.function(*args, constants), data, weights)
        return results, pull_back(cotangents)

    with pallas_ops.options(implementation="mosaic"):
        assert_close(jax.jit(passes)(*arrays), case.expected(*arrays), oracle.bound(loop.dtype))


@pytest.mark.parametrize("case", [case for case in TABLES["scan_lanes"] if not case.variant], ids=lambda c: c.workload)
def test_a_workload_gives_the_same_bits_twice(case):
    ours = case.entries()[0]
    run = functools.partial(jax.jit(ours.function), *ours.inputs.make(0))
    assert jax.tree.all(jax.jit(lambda a, b: jax.tree.map(jnp.array_equal, a, b))(run(), run()))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.usefixtures("most_of_the_memory")
def test_more_than_two_billion_elements(axis):
    shape = (2**8 + 3, 33, 2**18) if axis == 0 else (33, 2**8 + 3, 2**18)

    def passes(scan, xs):
        def step(h, x):
            h = jnp.tanh(h / 2 + x)
            return h, h.astype(x.dtype)

        start = jnp.zeros((33, xs.shape[-1]), jnp.promote_types(xs.dtype, jnp.float32))
        ys, pull_back = jax.vjp(lambda xs: scan(step, start, xs, axis=axis)[1], xs)
        return ys, pull_back(xs)

    def ends(x):
        return jnp.concatenate([x[..., :5], x[..., -5:]], -1)

    xs = jax.jit(lambda: tiled_noise(shape, jnp.bfloat16))()
    given, got = jax.jit(lambda xs: jax.tree.map(ends, (xs, passes(oracle.scan, xs))))(xs)
    want = oracle.in_float64(functools.partial(passes, oracle.lax_scan), np.asarray(given))
    assert_close(got, want, BOUNDS["bfloat16"])

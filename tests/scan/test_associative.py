"""`associative_scan`, with time whole and in segments."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops
from pallas_ops._core.explain import sites_of
from tests.comparison import OPS
from tests.scan import oracle
from tests.scan.steps import RandomAssociative
from tests.support import interpreter
from tests.support.data import normal

check = functools.partial(oracle.check, ours=oracle.associative_scan, theirs=lax.associative_scan)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def in_turn(combine, elements, reverse, axis):
    """What lax gives, and quicker to compile."""

    def step(total, x):
        total = combine(total, x)
        return total, total

    xs = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0)[:: -1 if reverse else 1], elements)
    _, later = lax.scan(step, jax.tree.map(lambda x: x[0], xs), jax.tree.map(lambda x: x[1:], xs))
    return jax.tree.map(
        lambda x, y: jnp.moveaxis(jnp.concatenate([x[:1], y])[:: -1 if reverse else 1], 0, axis), xs, later
    )


@pytest.mark.parametrize(
    "loop",
    [
        RandomAssociative(0, 2100, (1, 2)),
        slow(RandomAssociative(1, 2051, (1, 3), algebra="complex", reverse=True, axis=1)),
        slow(RandomAssociative(2, 2048, (2, 1), algebra="matrices", axis=2)),
    ],
    ids=lambda loop: loop.algebra,
)
def test_segments(loop):
    data, weights, *_ = loop.arrays()
    sites = sites_of(lambda *args: loop.function(oracle.associative_scan, *args, None), data, weights)
    assert OPS["associative"].branches([decision.plan for decision in sites[0].decisions])["segments"]
    check(lambda scan, *args: loop.function(scan, *args, None), data, weights, theirs=in_turn)


@pytest.mark.parametrize("length", [1, 2, 7])
@pytest.mark.parametrize("reverse", [False, True])
def test_a_function_that_does_not_commute_and_closes_over_an_array(length, reverse):
    def states(scan, scale, a, x):
        def combine(earlier, later):
            return {"a": later["a"] + earlier["a"], "x": jnp.exp(scale * later["a"]) * earlier["x"] + later["x"]}

        return scan(combine, {"a": a, "x": x}, reverse, 1)

    check(states, normal((3, 1), scale=0.3), normal((3, length), seed=1), normal((3, length), seed=2))


@pytest.mark.parametrize("implementation", ["mosaic", "xla"])
def test_a_negative_axis_in_reverse(implementation):
    x = np.arange(12, dtype=np.int32).reshape(2, 6)
    sums = pallas_ops.associative_scan(jnp.add, x, True, -1, implementation=implementation)
    np.testing.assert_array_equal(sums, x[:, ::-1].cumsum(1)[:, ::-1])


def test_a_first_element_that_cannot_be_combined_with_itself():
    def means(scan, scale, weights, values):
        def combine(a, b):
            return a[0] + b[0], scale * (a[0] * a[1] + b[0] * b[1]) / (scale * (a[0] + b[0]))

        return scan(combine, (weights, values))

    check(lambda scan, *args: means(scan, args[0][1], *args), np.arange(6, dtype=np.float32), normal(6))


def test_integers_and_masks():
    x = np.random.default_rng(0).integers(-9, 9, (40, 3), np.int32)
    np.testing.assert_array_equal(oracle.associative_scan(jnp.add, x), x.cumsum(0))
    np.testing.assert_array_equal(oracle.associative_scan(jnp.logical_or, x > 6), (x > 6).cumsum(0) > 0)


@pytest.mark.parametrize(
    "args", [(None, jnp.ones(4)), (jnp.add, (jnp.ones(4), jnp.ones(5))), (jnp.add, jnp.ones(4), False, 2)]
)
def test_errors_are_those_of_lax(args):
    with pytest.raises((TypeError, ValueError)) as theirs:
        lax.associative_scan(*args)
    with pytest.raises(theirs.type) as ours:
        oracle.associative_scan(*args)
    assert str(ours.value) == str(theirs.value)


@pytest.mark.parametrize(("shape", "path"), [((500, 1), "mosaic"), ((2**22, 1), "xla"), ((2**22, 9), "mosaic")])
def test_the_default_leaves_one_very_long_lane_to_lax(shape, path):
    with interpreter.as_gpu():
        (row,) = pallas_ops.explain(pallas_ops.associative_scan)(jnp.add, jax.ShapeDtypeStruct(shape, "float32"))
    assert row.path == path


def test_what_the_kernels_lack_goes_to_lax():
    def merged(x, **options):
        return pallas_ops.associative_scan(lambda a, b: jnp.sort(jnp.concatenate([a, b], -1))[:, :3], x, **options)

    x = np.sort(normal((9, 3)))
    with interpreter.as_gpu():
        (row,) = pallas_ops.explain(merged)(x)
        np.testing.assert_array_equal(merged(x)[-1], np.sort(x.ravel())[:3])
    assert row.path == "xla" and "sort" in row.reason
    with pytest.raises(NotImplementedError, match="sort"):
        merged(x, implementation="mosaic")

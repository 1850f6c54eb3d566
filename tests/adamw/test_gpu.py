"""The kernels on a GPU, at sizes that the interpreter cannot reach."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_ops
from pallas_ops._adamw import plan
from tests.adamw.common import (
    SLICED_USES,
    advance,
    assert_matches_oracle,
    both_methods,
    oracle,
    random_tree,
    warm_state,
)
from tests.support.accuracy import DTYPES, assert_close, assert_same_bits

pytestmark = pytest.mark.gpu

SHAPES = {"a": (), "b": (7,), "c": (0,), "d": (1025,), "e": (513, 257), "f": (1024, 1024)}
OPTIONS = {"learning_rate": 0.1, "weight_decay": 0.3, "nesterov": True, "max_grad_norm": 100.0}


def check(shapes, dtype="float32", method="step", **options):
    tx = pallas_ops.adamw(**options, implementation="mosaic")
    grads, params = random_tree(0, shapes, dtype), random_tree(1, shapes, dtype)
    args = (grads, warm_state(tx, params), params)
    run = jax.jit(getattr(tx, method))
    assert_matches_oracle(result := run(*args), method, *args, **options)
    return run, args, result


@both_methods
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rounding", [None, False])
def test_values_are_right_and_the_same_every_time(method, dtype, rounding):
    run, args, result = check(SHAPES, dtype, method, **OPTIONS, skip_nonfinite=True, stochastic_rounding=rounding)
    for _ in range(10):
        assert_same_bits(run(*args), result)


@both_methods
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_both_paths_round_alike(method, dtype):
    """Their float32 results differ in the last bits, so now and then the same noise falls on different sides."""
    grads, params = (random_tree(seed, {"w": (1031, 1031)}, dtype, scale=0.02) for seed in (0, 1))

    def run(implementation):
        tx = pallas_ops.adamw(2e-5, implementation=implementation)
        new, (adam, *_) = jax.jit(advance, static_argnums=(0, 1))(tx, method, grads, tx.init(params), params)
        return [np.asarray(x) for x in jax.tree.leaves((new, adam)) if x.dtype == dtype]

    for got, want in zip(run("mosaic"), run("xla"), strict=True):
        assert np.mean(got != want) < 0.01


@both_methods
@pytest.mark.parametrize("use", SLICED_USES.values(), ids=SLICED_USES)
def test_operands_and_results_that_are_slices(use, method):
    rows = random_tree(0, {"rows": (3, 4096)})["rows"]
    got, want = (
        jax.jit(use, static_argnums=(0, 1))(pallas_ops.adamw(**OPTIONS, implementation=path), method, rows)
        for path in ("mosaic", "xla")
    )
    assert_close(got, want, 2e-5)


def test_more_leaves_than_a_launch_takes():
    shapes = {f"leaf{i}": ([3, 64, 4099][i % 3],) for i in range(plan.MAX_LEAVES + 1)}
    check(shapes, learning_rate=0.1, weight_decay=0.3, mask={name: i % 2 == 0 for i, name in enumerate(shapes)})


def test_an_embedding_table_matches_the_xla_path():
    @jax.jit
    def errors(key):
        grads, params = ([x, x[0, :7]] for x in jax.random.normal(key, (2, 50257, 768)))
        got, want = (
            (tx := pallas_ops.adamw(**OPTIONS, implementation=path)).step(grads, tx.init(params), params)
            for path in ("mosaic", "xla")
        )
        return jax.tree.map(lambda a, b: jnp.abs(a - b).max() / jnp.abs(b).max(), got, want)

    assert all(error < 2e-5 for error in jax.tree.leaves(errors(jax.random.key(0))))


@pytest.mark.usefixtures("most_of_the_memory")
def test_more_than_2_to_the_31_elements():
    """Only the last gradients are large, so the norm too is wrong unless it reaches them."""
    size = 2**31 + 4099
    last = 8200
    tail_grads, tail_params = (random_tree(seed, {"w": (last,)}, "bfloat16")["w"] for seed in (0, 1))
    options = {"learning_rate": 0.25, "weight_decay": 1.0, "max_grad_norm": 1.0}
    tx = pallas_ops.adamw(**options, stochastic_rounding=False, implementation="mosaic")

    @jax.jit
    def run(tail_grads, tail_params):
        grads = jax.lax.pad(tail_grads, jnp.bfloat16(0), [(size - last, 0, 0)])
        params = jax.lax.pad(tail_params, jnp.bfloat16(1), [(size - last, 0, 0)])
        params, (adam, *_) = tx.step(grads, tx.init(params), params)
        tails = [jax.lax.slice(x, [size - last], [size]) for x in (params, adam.mu, adam.nu)]
        return tails, jax.lax.slice(params, [0], [size - last], [1021])

    tails, samples = run(tail_grads, tail_params)
    updates, adam = oracle(tail_grads, tx.init(tail_params)[0], tail_params, **options)
    assert_close(tails, [np.asarray(tail_params, np.float64) + updates, adam.mu, adam.nu], 4e-3)
    assert (samples == 0.75).all()


def test_a_donated_step_keeps_its_buffers_and_follows_its_schedule():
    schedule = optax.linear_schedule(0.1, 0.01, 5)
    tx = pallas_ops.adamw(schedule)
    grads = random_tree(0)
    params = random_tree(1)
    step = jax.jit(lambda params, state: tx.step(grads, state, params), donate_argnums=(0, 1))
    state = tx.init(params)
    address = params["kernel"].unsafe_buffer_pointer()
    for count in range(5):
        before = jax.tree.map(np.array, (state, params))
        params, state = step(params, state)
        assert_matches_oracle((params, state), "step", grads, *before, learning_rate=float(schedule(count)))
    assert params["kernel"].unsafe_buffer_pointer() == address
    assert "mosaic_gpu" in step.lower(params, state).as_text()


def test_many_seeds_with_odd_sizes():
    seeds = 4500
    shapes = {"a": (), "b": (7,), "c": (1031,)}
    grads, params = (random_tree(seed, shapes, lead=(seeds,)) for seed in (0, 1))

    def run(implementation):
        def one(rate, grads, params):
            tx = pallas_ops.adamw(rate, max_grad_norm=1.0, implementation=implementation)
            return tx.step(grads, tx.init(params), params)

        return jax.jit(jax.vmap(one))(jnp.linspace(0.1, 1, seeds), grads, params)

    assert_close(run("mosaic"), run("xla"), 2e-5)


def test_arrays_on_the_cpu_take_the_xla_path():
    tx = pallas_ops.adamw(**OPTIONS)
    args = jax.device_put((random_tree(0), warm_state(tx, random_tree(1)), random_tree(1)), jax.devices("cpu")[0])
    assert_matches_oracle(tx.step(*args), "step", *args, **OPTIONS)

"""With default arguments, 16-bit parameters train as float32 ones do."""

import contextlib
import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_ops
from tests.adamw.common import advance, both_methods, both_paths, random_tree, train
from tests.support.accuracy import assert_close, assert_same_bits, relative_error
from tests.support.data import normal

STEPS = 4000
SIZE = 512
RATE = 2e-5
both_halves = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
long_paths = pytest.mark.parametrize("implementation", ["xla", pytest.param("mosaic", marks=pytest.mark.gpu)])

# Each is a method, and a way to wrap `adamw` that leaves the learning rate at RATE.
USES = {
    "step": ("step", lambda adamw: adamw(RATE)),
    "update": ("update", lambda adamw: adamw(RATE)),
    "optax.chain": ("update", lambda adamw: optax.chain(optax.clip(10.0), adamw(RATE), optax.zero_nans())),
    "optax.partition": ("update", lambda adamw: optax.partition({"a": adamw(RATE), "b": optax.sgd(1.0)}, "a")),
    "MultiSteps": ("update", lambda adamw: optax.MultiSteps(adamw(RATE), 2)),
    "inject_hyperparams": ("update", lambda adamw: optax.inject_hyperparams(adamw)(RATE)),
    "apply_if_finite": ("update", lambda adamw: optax.apply_if_finite(adamw(RATE), 3)),
    "scaled down": ("update", lambda adamw: pallas_ops.chain(adamw(10 * RATE), optax.scale(0.1))),
    "scaled by group": (
        "step",
        lambda adamw: pallas_ops.chain(
            pallas_ops.partition({"a": adamw(1.0)}, "a"), pallas_ops.partition({"a": optax.scale(RATE)}, "a")
        ),
    ),
}


@functools.cache
def small_steps(dtype):
    """Weights of which a step is a sixth of a bfloat16 ulp, their gradients, and where float32 optax takes them."""
    start = jnp.full(SIZE, 0.02, dtype)
    grads = (1 + normal((STEPS, SIZE), scale=0.3)).astype(jnp.dtype(dtype))
    want, _ = train(optax.adamw(RATE), start.astype(jnp.float32), grads.astype(np.float32), method="update")
    return start, grads, np.float64(want)


@long_paths
@both_halves
@pytest.mark.parametrize("use", USES)
def test_thousands_of_small_steps_follow_float32(use, dtype, implementation):
    method, wrap = USES[use]
    start, grads, want = small_steps(dtype)
    if use == "MultiSteps":
        grads = np.repeat(grads, 2, axis=0)
    tx = wrap(functools.partial(pallas_ops.adamw, implementation=implementation))
    with pytest.warns(match="hyperparam_dtype") if use == "inject_hyperparams" else contextlib.nullcontext():
        got, _ = train(tx, start, grads, method=method)
    moved, should_move = np.float64(got) - np.float64(start), want - np.float64(start)
    assert got.dtype == dtype and relative_error(moved, should_move) < 0.05
    assert abs(moved.mean() / should_move.mean() - 1) < 0.01


@long_paths
def test_bfloat16_nu_follows_gradients_that_shrink(implementation):
    grads = np.where(np.arange(10_000) < 500, 0.05, 0.0005)[:, None] * np.ones(256)
    tx = pallas_ops.adamw(1e-3, implementation=implementation)
    _, (adam, *_) = train(tx, jnp.ones(256, jnp.bfloat16), grads.astype(jnp.bfloat16))
    want = np.sum(0.001 * 0.999 ** np.arange(10_000)[::-1] * grads[:, 0] ** 2)
    np.testing.assert_allclose(np.float64(adam.nu).mean(), want, rtol=0.02)


@both_paths
@pytest.mark.parametrize("scale", [1e3, 1e-7])
def test_float16_gradients_at_the_ends_of_its_range(scale, implementation):
    start = jnp.zeros(256, jnp.float16)
    grads = (scale * (2 + normal((20, 256)))).astype(np.float16)
    got, (adam, *_) = train(pallas_ops.adamw(1e-3, implementation=implementation), start, grads)
    want, (peer, *_) = train(optax.adamw(1e-3), np.float32(start), np.float32(grads), method="update")
    assert_close(got, want, 4e-3)
    assert_close(adam, peer, 2e-5)


@both_paths
@pytest.mark.parametrize("scale", [1e3, 1e-3])
def test_moments_that_were_asked_to_be_float16_neither_freeze_nor_hurl(scale, implementation):
    tx = pallas_ops.adam(1e-3, mu_dtype="float16", nu_dtype="float16", implementation=implementation)
    grads = np.float16(scale * (np.arange(90) < 80))[:, None] * np.ones(64, np.float16)
    got, (adam, _) = train(tx, jnp.zeros(64), grads)
    want, _ = train(optax.adam(1e-3), jnp.zeros(64), np.float32(grads), method="update")
    assert adam.nu.dtype == jnp.float16
    assert (got / want > 0.25).all() and (got / want < 1.25).all()


@both_paths
@both_halves
def test_update_leads_to_the_parameters_of_step(dtype, implementation):
    """Its dtype is the parameters', so a plain sum, as in `equinox.apply_updates`, leads there too."""
    tx = pallas_ops.adamw(2.0**-10, weight_decay=0.0, implementation=implementation)
    grads = random_tree(0, {"w": (999,)}, dtype)
    params = {"w": (1 + abs(normal(999))).astype(jnp.dtype(dtype))}
    stepped, state = tx.step(grads, tx.init(params), params)
    updates, same_state = tx.update(grads, tx.init(params), params)
    assert_same_bits((params["w"] + updates["w"], same_state), (stepped, state))
    assert 0 < np.count_nonzero(stepped["w"] != params["w"]) < 999


@both_halves
@both_methods
def test_false_rounds_to_nearest(dtype, method):
    ones = jnp.ones(512, dtype)
    tx = pallas_ops.adam(2.0**-13, stochastic_rounding=False)
    for whole in (tx, pallas_ops.chain(tx, pallas_ops.partition({0: optax.identity()}, 0))):
        assert_same_bits(advance(whole, method, ones, whole.init(ones), ones)[0], ones)


@both_halves
def test_update_without_params_says_that_it_cannot_round(dtype, recwarn):
    half, wide = jnp.ones(4, dtype), jnp.ones(4)
    tx = pallas_ops.adam(2.0**-13)
    with pytest.warns(UserWarning, match="adam's update got no params"):
        updates, _ = tx.update(half, tx.init(half))
    assert_same_bits(updates, -(2.0**-13) * half)
    tx.update(wide.astype(jnp.bfloat16), tx.init(wide))
    pallas_ops.adam(0.1, stochastic_rounding=False).update(half, tx.init(half))
    assert not recwarn


def test_a_float16_state_is_optaxs_tree_with_wider_moments():
    params = {"half": jnp.ones(2, jnp.float16), "brain": jnp.ones(2, jnp.bfloat16), "full": jnp.ones(2)}
    tx = pallas_ops.adamw(0.1)
    state = tx.init(params)
    theirs = optax.adamw(0.1).init(params)
    for moment in (state[0].mu, state[0].nu):
        assert [x.dtype.name for x in jax.tree.leaves(moment)] == ["bfloat16", "float32", "float32"]
    assert jax.tree.structure(state) == jax.tree.structure(theirs)
    assert optax.tree_map_params(tx, lambda _: "param", state)[0].nu == dict.fromkeys(params, "param")
    assert_same_bits(jax.tree.unflatten(jax.tree.structure(state), jax.tree.leaves(theirs)), state)
    assert b"pallas_ops" not in pickle.dumps(state)
    assert tx.step(params, theirs, params)[1][0].nu["half"].dtype == jnp.float16  # A step changes no dtype.


def test_rounding_takes_symbolic_shapes():
    tx = pallas_ops.adamw(0.01, implementation="xla")
    step = jax.jit(lambda x: tx.step(x, tx.init(x), x)[0])
    exported = jax.export.export(step)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b"), jnp.bfloat16))
    x = normal((5, 7), "bfloat16")
    assert_same_bits(exported.call(x), step(x))

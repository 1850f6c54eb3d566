"""Inputs that have broken AdamW in other libraries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_ops
from tests.adamw.common import advance, assert_matches_oracle, both_methods, both_paths, random_tree, train
from tests.support.accuracy import assert_close, assert_same_bits

pytestmark = both_paths


def first_step(implementation, grads, params, method="step", **options):
    tx = pallas_ops.adamw(0.1, **options, implementation=implementation)
    return getattr(tx, method)(grads, tx.init(params), params)


def test_eps_is_added_after_bias_correction(implementation):
    params, _ = first_step(implementation, jnp.full(4, 1e-8), jnp.zeros(4), weight_decay=0)
    np.testing.assert_allclose(params, -0.05, rtol=1e-5)


def test_decay_is_decoupled_and_uses_the_old_parameter(implementation):
    params, state = first_step(implementation, jnp.ones(4), jnp.full(4, 2.0), weight_decay=0.5)
    np.testing.assert_allclose(params, 2 - 0.1 * (1 + 0.5 * 2), rtol=1e-6)
    np.testing.assert_allclose(state[0].mu, 0.1, rtol=1e-6)


def test_an_infinite_parameter_that_does_not_decay_stays_as_it_is(implementation):
    params, _ = first_step(implementation, jnp.zeros(4), jnp.full(4, -jnp.inf), mask=False)
    assert jnp.isneginf(params).all()


@both_methods
def test_empty_scalar_and_none_leaves(implementation, method):
    shapes = {"a": (1,), "b": (1,), "c": (0,), "d": (1,), "e": (3, 0), "scalar": ()}
    grads, params = (random_tree(seed, shapes) | {"none": None} for seed in (0, 1))
    result = first_step(implementation, grads, params, method, max_grad_norm=0.1)
    state = optax.adamw(0.1).init(params)
    assert_matches_oracle(result, method, grads, state, params, learning_rate=0.1, max_grad_norm=0.1)
    assert jax.tree.structure(result) == jax.tree.structure((params, state))


@both_methods
@pytest.mark.parametrize("tree", [{}, (), None, [np.zeros((0, 3), np.float32)]], ids=str)
def test_a_tree_with_no_elements(implementation, method, tree):
    first, state = first_step(implementation, tree, tree, method, max_grad_norm=1.0, skip_nonfinite=True)
    assert jax.tree.structure(first) == jax.tree.structure(tree) and state[0].count == 1


def test_a_gradient_of_none_freezes_its_parameter(implementation):
    params = {"frozen": {"w": jnp.ones(3)}, "live": jnp.zeros(4)}
    grads = {"frozen": None, "live": jnp.ones(4)}
    new, state = first_step(implementation, grads, params)
    assert_same_bits((new["frozen"], state[0].mu["frozen"]), (params["frozen"], jnp.zeros(3)))
    np.testing.assert_allclose(new["live"], -0.1, rtol=1e-5)
    assert first_step(implementation, grads, params, "update")[0]["frozen"] is None


def test_float16_with_a_zero_gradient_takes_a_finite_step(implementation):
    params, _ = first_step(implementation, jnp.zeros(4, jnp.float16), jnp.ones(4, jnp.float16), weight_decay=0.5)
    np.testing.assert_allclose(params, 0.95, rtol=1e-3)


def test_the_norm_of_float16_gradients_does_not_overflow(implementation):
    _, state = first_step(implementation, jnp.full(4, 300, jnp.float16), jnp.ones(4), b1=0, max_grad_norm=1)
    np.testing.assert_allclose(state[0].mu, 0.5, rtol=1e-6)


def test_a_zero_norm_with_a_zero_limit_and_an_integer_b1(implementation):
    params, state = first_step(implementation, jnp.zeros(4), jnp.ones(4), b1=0, weight_decay=0, max_grad_norm=0)
    assert_same_bits((params, state[0].mu, state[0].nu), (jnp.ones(4), jnp.zeros(4), jnp.zeros(4)))


@both_methods
def test_state_dtypes_stay_fixed_in_a_scan(implementation, method):
    tx = pallas_ops.adamw(0.125, weight_decay=0, implementation=implementation)
    params, (adam, *_) = train(tx, jnp.ones(4, jnp.bfloat16), jnp.ones(4, jnp.float32), 3, method)
    assert params.dtype == adam.mu.dtype == adam.nu.dtype == jnp.bfloat16
    assert_close(params, np.full(4, 0.625), 2e-2)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_injected_hyperparameters_over_16_bits(implementation, dtype, recwarn):
    """Their dtype rounds the default b2 to 1, or the default eps to 0."""
    grads, params = jnp.array([1, 0], dtype), jnp.ones(2, dtype)

    def check(hyperparam_dtype):
        make = optax.inject_hyperparams(pallas_ops.adam, hyperparam_dtype=hyperparam_dtype)
        tx = make(0.125, implementation=implementation)
        new, state = advance(tx, "update", grads, tx.init(params), params)
        assert_close((new, state.inner_state[0].nu), (np.array([0.875, 1]), np.array([1e-3, 0])), 0.03)

    check(jnp.float32)
    assert not recwarn
    with pytest.warns(UserWarning, match=rf"arrived in {dtype}.*hyperparam_dtype=jnp\.float32"):
        check(None)


def test_nnx_optimizer_shows_init_and_update_different_trees(implementation):
    nnx = pytest.importorskip("flax.nnx")

    def trained(tx):
        model = nnx.Linear(3, 5, rngs=nnx.Rngs(0))
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        for _ in range(2):
            optimizer.update(model, nnx.grad(lambda model: jnp.sum((model(jnp.ones(3)) - 1) ** 2))(model))
        return nnx.state((model, optimizer))

    options = {"weight_decay": 0.5, "mask": lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)}
    got = trained(pallas_ops.adamw(0.1, **options, implementation=implementation))
    assert_close(got, trained(optax.adamw(0.1, **options)), 2e-5)


def test_numpy_arrays_and_python_numbers(implementation):
    params, _ = first_step(implementation, [np.ones(4, np.float32), 1.0], [np.zeros(4, np.float32), 0.0])
    assert_close(params, [np.full(4, -0.1), -0.1], 1e-6)


def test_arguments_are_not_modified_and_may_be_one_array(implementation):
    x = jnp.ones(4)
    tx = pallas_ops.adamw(0.1, implementation=implementation)
    state = jax.tree.map(lambda leaf: x if leaf.ndim else leaf, tx.init(x))
    result = jax.jit(lambda x: tx.step(x, jax.tree.map(lambda leaf: x if leaf.ndim else leaf, state), x))(x)
    assert_matches_oracle(result, "step", np.ones(4), state, np.ones(4), learning_rate=0.1)
    assert_same_bits(x, np.ones(4, np.float32))

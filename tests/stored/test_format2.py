"""What users stored with commit 6ef3064 (0.2.0) opens in every later release: LSTM layers, and optimizers' states."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import pallas_ops
from tests.stored.common import SCHEDULE, Format, every_layer, gradients

STORED = Format("format2")
OPTIMIZERS = {  # each with its parameters' dtype
    "adam": (pallas_ops.adam(SCHEDULE), "float32"),
    "chain": (pallas_ops.chain(optax.clip(0.5), optax.ema(0.9), pallas_ops.adamw(SCHEDULE)), "float32"),
    "bfloat16": (pallas_ops.adamw(0.1), "bfloat16"),
    "float16": (pallas_ops.adamw(SCHEDULE), "float16"),
    "float16_mu": (pallas_ops.adam(0.1, nu_dtype=jnp.float32), "float16"),
    "injected": (optax.inject_hyperparams(pallas_ops.adamw, hyperparam_dtype=jnp.float32)(0.1), "float16"),
}

every_tool = pytest.mark.parametrize("tool", ["flax", "orbax", "equinox"])


def restored(name, tool, tx, dtype, scratch):
    """The parameters and the state."""
    params = {"w": jnp.zeros((3, 4), dtype), "b": jnp.zeros(4, dtype)}
    target = params, tx.init(params)
    if tool == "orbax":
        return STORED.from_orbax(name, target, scratch)
    return STORED.from_msgpack(name, target) if tool == "flax" else STORED.from_equinox(name, target)


@every_tool
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(name, tool, tmp_path):
    tx, dtype = OPTIMIZERS[name]
    params, state = restored(name, tool, tx, dtype, tmp_path)
    updates, state = tx.update(gradients(params), state, params)
    STORED.assert_as_recorded(name, (optax.apply_updates(params, updates), state))


@every_tool
@pytest.mark.parametrize("implementation", ["xla", "mosaic"])
def test_a_state_whose_nu_float16_had_lost(tool, implementation, tmp_path):
    """It had 300 steps of these gradients, after which `nu` was 0 for one leaf and infinite for the other."""
    tx = pallas_ops.adam(2.0**-4, implementation=implementation)
    start, state = restored("float16_lost", tool, tx, "float16", tmp_path)
    assert (state[0].nu["w"] == 0).all() and np.isinf(state[0].nu["b"]).all()
    grads = {"w": jnp.full((3, 4), 1e-3, jnp.float16), "b": jnp.full(4, 1e3, jnp.float16)}
    params = start
    for _ in range(8):
        params, state = tx.step(grads, state, params)
    for name in params:  # With a steady gradient, each of Adam's steps is the learning rate.
        np.testing.assert_allclose(np.float32(start[name]) - np.float32(params[name]), 8 * 2.0**-4, rtol=0.01)


def test_nnx_variables_that_were_given_float16_moments_still_step():
    """`nnx.update` puts stored arrays into the variables as they are."""
    layer = nnx.Linear(3, 2, param_dtype=jnp.float16, rngs=nnx.Rngs(0))
    stored = nnx.state(nnx.Optimizer(layer, optax.adam(0.1), wrt=nnx.Param))
    for cls in (nnx.Optimizer, pallas_ops.nnx.Optimizer):
        optimizer = cls(layer, pallas_ops.adam(0.1), wrt=nnx.Param)
        nnx.update(optimizer, stored)
        step = nnx.jit(lambda layer, optimizer: optimizer.update(layer, jax.tree.map(jnp.ones_like, nnx.state(layer))))
        for _ in range(2):
            step(layer, optimizer)
        np.testing.assert_allclose(optimizer.opt_state[0].mu["bias"][...], 0.19, rtol=4e-3)


def test_nnx_optimizer_with_float16_moments(tmp_path):
    layer = pallas_ops.nnx.LSTM(3, 2, param_dtype=jnp.float16, rngs=nnx.Rngs(0))
    optimizer = pallas_ops.nnx.Optimizer(layer, pallas_ops.adam(SCHEDULE), wrt=nnx.Param)
    both = STORED.into_module("nnx_optimizer", nnx.Dict(model=layer, optimizer=optimizer), tmp_path)
    nnx.jit(lambda both: both.optimizer.update(both.model, gradients(nnx.state(both.model))))(both)
    STORED.assert_as_recorded("nnx_optimizer", nnx.state(both))


@every_layer
def test_nnx_lstm(kind, tmp_path):
    STORED.check_nnx_layer(pallas_ops.nnx.LSTM, kind, tmp_path)


@every_layer
def test_linen_lstm(kind):
    STORED.check_linen_layer(pallas_ops.linen.LSTM, kind)


@every_layer
def test_equinox_lstm(kind):
    STORED.check_equinox_layer(pallas_ops.equinox.LSTM, kind)

"""What users stored with commit 6ef3064 (0.2.0) opens in every later release: LSTM layers, and optimizers' states."""

import jax.numpy as jnp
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

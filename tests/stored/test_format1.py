"""What users stored with commit 1a1a74b opens in every later release: GRU layers, and the state of `adamw`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import pallas_ops
from tests.stored.common import SCHEDULE, Format, X, every_layer, gradients

STORED = Format("format1")
OPTIMIZERS = {
    "constant": {"learning_rate": 0.1},
    "scheduled": {"learning_rate": SCHEDULE, "weight_decay": SCHEDULE, "mask": {"w": True, "b": False}},
    "bfloat16": {"learning_rate": 0.1, "mu_dtype": jnp.bfloat16, "nu_dtype": jnp.bfloat16},
    "guarded": {"learning_rate": SCHEDULE, "max_grad_norm": 1.0, "skip_nonfinite": True},
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_adamw(kind):
    tx = pallas_ops.adamw(**OPTIMIZERS[kind])
    params = {"w": np.zeros((3, 4), "f"), "b": np.zeros(4, "f")}
    params, state = STORED.from_msgpack(f"adamw_{kind}", (params, tx.init(params)))
    STORED.assert_as_recorded(f"adamw_{kind}", jax.jit(tx.step)(gradients(params), state, params))


@every_layer
def test_nnx_gru(kind, tmp_path):
    STORED.check_nnx_layer(pallas_ops.nnx.GRU, kind, tmp_path)


@every_layer
def test_linen_gru(kind):
    STORED.check_linen_layer(pallas_ops.linen.GRU, kind)


@every_layer
def test_equinox_gru(kind):
    STORED.check_equinox_layer(pallas_ops.equinox.GRU, kind)


def test_nnx_optimizer(tmp_path):
    layer = pallas_ops.nnx.GRU(3, 2, rngs=nnx.Rngs(0))
    optimizer = pallas_ops.nnx.Optimizer(layer, pallas_ops.adamw(SCHEDULE), wrt=nnx.Param)
    both = STORED.into_module("nnx_optimizer", nnx.Dict(model=layer, optimizer=optimizer), tmp_path)
    nnx.jit(lambda both: both.optimizer.update(both.model, gradients(nnx.state(both.model))))(both)
    STORED.assert_as_recorded("nnx_optimizer", nnx.state(both))


def test_linen_train_state():
    layer = pallas_ops.linen.GRU(2)
    params = jax.eval_shape(layer.init, jax.random.key(0), X)["params"]
    new = jax.eval_shape(
        lambda params: pallas_ops.linen.TrainState.create(apply_fn=None, params=params, tx=pallas_ops.adamw(SCHEDULE)),
        params,
    )
    step = jax.jit(lambda state: state.apply_gradients(grads=gradients(state.params)))
    STORED.assert_as_recorded("linen_train_state", step(STORED.from_msgpack("linen_train_state", new)))

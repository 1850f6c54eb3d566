"""What users stored with commit 1a1a74b opens in every later release.

The files in format1/ were written by 1a1a74b and must never be regenerated: if this test fails, fix the package. Each
case has a checkpoint, saved with its library's usual tool, and an .npz of what that commit computed from it. Optimizers
were saved after three steps. A new format gets a new folder.
"""

import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

import pallas_ops
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close

FOLDER = Path(__file__).resolve().parent / "format1"
X = np.sin(np.arange(30, dtype=np.float32)).reshape(2, 5, 3)
STACKED = {"num_layers": 2, "bidirectional": True}
LAYERS = {"stacked": STACKED, "dropout": {"num_layers": 2, "dropout_rate": 0.5}, "unbiased": {"use_bias": False}}
SCHEDULE = optax.linear_schedule(0.1, 0.01, 10)
OPTIMIZERS = {
    "constant": {"learning_rate": 0.1},
    "scheduled": {"learning_rate": SCHEDULE, "weight_decay": SCHEDULE, "mask": {"w": True, "b": False}},
    "bfloat16": {"learning_rate": 0.1, "mu_dtype": jnp.bfloat16, "nu_dtype": jnp.bfloat16},
    "guarded": {"learning_rate": SCHEDULE, "max_grad_norm": 1.0, "skip_nonfinite": True},
}


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def gradients(params):
    return jax.tree.map(lambda x: jnp.cos(3 * x), params)


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


def from_msgpack(name, target):
    stored = serialization.msgpack_restore((FOLDER / f"{name}.msgpack").read_bytes())
    assert types(stored) == types(serialization.to_state_dict(target))  # Flax would skip what the target lacks.
    return serialization.from_state_dict(target, stored)


def from_orbax(name, target, scratch):
    """Orbax itself refuses a tree with other paths or shapes."""
    shutil.unpack_archive(FOLDER / f"{name}.tar.gz", scratch, filter="data")
    with ocp.StandardCheckpointer() as checkpointer:
        nnx.update(target, checkpointer.restore(scratch / name, nnx.state(target)))
    return target


def from_equinox(name, target):
    with (FOLDER / f"{name}.eqx").open("rb") as file:
        layer = eqx.tree_deserialise_leaves(file, target)
        assert not file.read()
    return layer


def assert_as_recorded(name, results):
    with np.load(FOLDER / f"{name}.npz") as recorded:
        leaves = jax.tree.leaves(results)
        assert len(leaves) == len(recorded)
        for i, leaf in enumerate(leaves):
            assert_close(leaf, recorded[f"arr_{i}"], BOUNDS["bfloat16"] if leaf.dtype == "bfloat16" else EXACT_FLOAT32)


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_adamw(kind):
    tx, params = pallas_ops.adamw(**OPTIMIZERS[kind]), {"w": np.zeros((3, 4), "f"), "b": np.zeros(4, "f")}
    params, state = from_msgpack(f"adamw_{kind}", (params, tx.init(params)))
    assert_as_recorded(f"adamw_{kind}", jax.jit(tx.step)(gradients(params), state, params))


@pytest.mark.parametrize("kind", LAYERS)
def test_nnx_gru(kind, tmp_path):
    """Dropout is on, so its key and count must be the stored ones."""
    layer = from_orbax(f"nnx_{kind}", pallas_ops.nnx.GRU(3, 2, **LAYERS[kind], rngs=nnx.Rngs(0)), tmp_path)
    assert_as_recorded(f"nnx_{kind}", nnx.jit(lambda layer: layer(X))(layer))


@pytest.mark.parametrize("kind", LAYERS)
def test_linen_gru(kind):
    layer = pallas_ops.linen.GRU(2, **LAYERS[kind], deterministic=True)
    variables = from_msgpack(f"linen_{kind}", jax.eval_shape(layer.init, jax.random.key(0), X))
    assert_as_recorded(f"linen_{kind}", jax.jit(layer.apply)(variables, X))


@pytest.mark.parametrize("kind", LAYERS)
def test_equinox_gru(kind):
    """It was saved in inference mode, so it needs no key."""
    new = eqx.filter_eval_shape(pallas_ops.equinox.GRU, 3, 2, **LAYERS[kind], key=jax.random.key(0))
    assert_as_recorded(f"equinox_{kind}", eqx.filter_jit(from_equinox(f"equinox_{kind}", new))(X))


def test_nnx_optimizer(tmp_path):
    layer = pallas_ops.nnx.GRU(3, 2, rngs=nnx.Rngs(0))
    optimizer = pallas_ops.nnx.Optimizer(layer, pallas_ops.adamw(SCHEDULE), wrt=nnx.Param)
    both = from_orbax("nnx_optimizer", nnx.Dict(model=layer, optimizer=optimizer), tmp_path)
    nnx.jit(lambda both: both.optimizer.update(both.model, gradients(nnx.state(both.model))))(both)
    assert_as_recorded("nnx_optimizer", nnx.state(both))


def test_linen_train_state():
    layer = pallas_ops.linen.GRU(2)
    params = jax.eval_shape(layer.init, jax.random.key(0), X)["params"]
    new = jax.eval_shape(
        lambda params: pallas_ops.linen.TrainState.create(apply_fn=None, params=params, tx=pallas_ops.adamw(SCHEDULE)),
        params,
    )
    step = jax.jit(lambda state: state.apply_gradients(grads=gradients(state.params)))
    assert_as_recorded("linen_train_state", step(from_msgpack("linen_train_state", new)))

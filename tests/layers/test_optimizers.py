"""`nnx.Optimizer` and `linen.TrainState` against Flax's classes with optax."""

import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx
from flax.linen.fp8_ops import OVERWRITE_WITH_GRADIENT
from flax.training import train_state

import pallas_ops
from tests.layers.libraries import normal, randomised
from tests.support import offline
from tests.support.accuracy import EXACT_FLOAT32, assert_close

X = normal(0, 6, 3)
OURS = {
    "step": lambda: pallas_ops.adamw(0.1, weight_decay=0.1, implementation="mosaic"),
    "chain": lambda: optax.chain(pallas_ops.adamw(0.1, weight_decay=0.1)),
    "our chain": lambda: pallas_ops.chain(pallas_ops.adamw(0.1, weight_decay=0.1)),
    "partition": lambda: by_rank(pallas_ops, OURS["step"]()),
}


def by_rank(library, tx):
    return library.partition({2: tx, 1: optax.sgd(0.1, 0.9)}, lambda params: jax.tree.map(jnp.ndim, params))


def optax_like(kind):
    tx = optax.adamw(0.1, weight_decay=0.1)
    if kind == "partition":
        return by_rank(optax, tx)
    return optax.chain(tx) if "chain" in kind else tx


def trained_nnx(cls, tx, wrt):
    model = nnx.eval_shape(lambda: nnx.Linear(3, 2, rngs=nnx.Rngs(0)))
    model = jax.tree.map(jnp.asarray, randomised(model))
    optimizer = cls(model, tx, wrt=wrt)

    @nnx.jit
    def step(model, optimizer):
        return optimizer.update(model, nnx.grad(lambda model: jnp.sum(model(X) ** 2))(model))

    updates = [step(model, optimizer) for _ in range(3)]
    return nnx.state((model, optimizer)), updates[-1]


@pytest.mark.parametrize(
    ("kind", "wrt"),
    [*((kind, nnx.Param) for kind in OURS), ("step", nnx.PathContains("bias"))],
)
def test_nnx_optimizer(kind, wrt, caplog):
    with caplog.at_level("INFO", "pallas_ops"):
        got, updates = trained_nnx(pallas_ops.nnx.Optimizer, OURS[kind](), wrt)
    want, _ = trained_nnx(nnx.Optimizer, optax_like(kind), wrt)
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_close(got, want, EXACT_FLOAT32)
    assert (updates is None) == ("adamw.step" in caplog.text) == ("has no step" not in caplog.text) == (kind != "chain")


@pytest.mark.parametrize(("kind", "fp8"), [*((kind, False) for kind in OURS), ("step", True)])
def test_linen_train_state(kind, fp8, caplog):
    params = {"params": {"w": X}, OVERWRITE_WITH_GRADIENT: {"scale": X[0]}} if fp8 else {"w": X}

    def trained(base, tx):
        class State(base):
            seen: int

        state = State.create(apply_fn=None, params=params, tx=tx, seen=0)
        step = jax.jit(lambda state, grads: state.apply_gradients(grads=grads, seen=state.seen + 5))
        for seed in range(3):
            state = step(state, randomised(params, seed))
        return state.step, state.seen, state.params, state.opt_state

    with caplog.at_level("INFO", "pallas_ops"):
        got = trained(pallas_ops.linen.TrainState, OURS[kind]())
    want = trained(train_state.TrainState, optax_like(kind))
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_close(got, want, EXACT_FLOAT32)
    assert ("adamw.step" in caplog.text) == ("has no step" not in caplog.text) == (kind != "chain")


@pytest.mark.lowering
def test_nnx_optimizer_updates_a_donated_model_in_place():
    def new():
        model = nnx.Linear(1024, 1024, rngs=nnx.Rngs(0))
        return model, pallas_ops.nnx.Optimizer(model, OURS["step"](), wrt=nnx.Param)

    def step(model, optimizer, grads):
        optimizer.update(model, grads)
        return model, optimizer

    model, optimizer = nnx.eval_shape(new)
    compiled = offline.compile_for(step, model, optimizer, model, donate_argnums=(0, 1))
    memory = compiled.memory_analysis()
    assert offline.kernel_count(compiled) == 1
    assert memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 1024 * 1024

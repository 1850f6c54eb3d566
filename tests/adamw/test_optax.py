"""It stands in for `optax.adamw`: in wrappers, in Flax and in checkpoints."""

import copy
import functools

import jax
import jax.numpy as jnp
import optax
import pytest

import pallas_ops
from tests.adamw.common import advance, both_paths, random_tree, train
from tests.support.accuracy import assert_close, assert_same_bits

SHAPES = {"bias": (8,), "kernel": (5, 8)}
RATE = optax.linear_schedule(0.1, 0.01, 5)
DECAY = optax.linear_schedule(0.0, 0.9, 5)


def matrices(tree):
    return jax.tree.map(lambda x: x.ndim > 1, tree)


RECIPES = {
    "schedules": lambda adamw: adamw(RATE, weight_decay=DECAY),
    "nesterov": lambda adamw: adamw(0.1, 0.8, 0.9, 1e-3, 1e-3, nesterov=True),
    "mask function": lambda adamw: adamw(0.1, weight_decay=DECAY, mask=matrices),
    "mask prefix": lambda adamw: adamw(0.1, weight_decay=0.5, mask=False),
    "chain": lambda adamw: optax.chain(optax.clip(0.5), adamw(0.1), optax.scale(0.5)),
    "inject_hyperparams": lambda adamw: optax.inject_hyperparams(adamw)(RATE, b1=optax.linear_schedule(0.9, 0.5, 5)),
    "MultiSteps": lambda adamw: optax.MultiSteps(adamw(RATE), 2),
    "apply_if_finite": lambda adamw: optax.apply_if_finite(adamw(RATE), 3),
    "partition": lambda adamw: optax.partition({"a": adamw(0.1), "b": optax.sgd(0.1)}, {"bias": "b", "kernel": "a"}),
}


@both_paths
@pytest.mark.parametrize("recipe", RECIPES)
def test_same_values_and_state_tree(implementation, recipe):
    params = random_tree(0, SHAPES)
    grads = random_tree(1, SHAPES, lead=(6,))
    if recipe == "apply_if_finite":
        grads["bias"] = grads["bias"].at[2, 0].set(jnp.nan)
    tx = RECIPES[recipe](functools.partial(pallas_ops.adamw, implementation=implementation))
    got, want = (train(t, params, grads, method="update") for t in (tx, RECIPES[recipe](optax.adamw)))
    if recipe == "inject_hyperparams":
        assert got[1].hyperparams.keys() == want[1].hyperparams.keys()
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert [x.dtype for x in jax.tree.leaves(got)] == [x.dtype for x in jax.tree.leaves(want)]
    assert_close(got, want, 2e-5)


def test_extra_arguments_add_nothing_to_the_state():
    params = random_tree(0, SHAPES)
    shared = {"mu_dtype": jnp.bfloat16, "weight_decay": DECAY, "mask": matrices}
    tx = pallas_ops.adamw(RATE, **shared, stochastic_rounding=True, max_grad_norm=1.0, skip_nonfinite=True)
    state = tx.init(params)
    want = optax.adamw(RATE, **shared).init(params)
    assert jax.tree.structure(state) == jax.tree.structure(want)
    assert_same_bits(state, want)
    assert optax.tree_map_params(tx, lambda x: "param", state)[0].nu == dict.fromkeys(SHAPES, "param")


def test_it_is_an_optax_transformation_with_one_more_method():
    tx = pallas_ops.adamw(0.1)
    params = random_tree(0, SHAPES)
    assert isinstance(tx, optax.GradientTransformationExtraArgs)
    init, update = tx
    assert_same_bits(update(params, init(params), params, value=1.0), update(params, init(params), params))
    for same in (copy.deepcopy(tx), jax.tree.map(lambda f: f, tx)):
        assert_same_bits(same.step(params, init(params), params), tx.step(params, init(params), params))
    assert not hasattr(tx._replace(update=optax.sgd(0.1).update), "step")
    assert jax.jit(lambda tx: tx.init(params)[0].count, static_argnums=0)(tx) == 0


@both_paths
def test_an_injected_value_does_not_recompile(implementation):
    tx = optax.inject_hyperparams(pallas_ops.adamw)(0.1, max_grad_norm=1.0, implementation=implementation)
    params = random_tree(0, SHAPES)
    state = tx.init(params)
    compiled = jax.jit(tx.update).lower(params, state, params).compile()
    first, _ = compiled(params, state, params)
    state.hyperparams["learning_rate"] *= 3
    assert_close(compiled(params, state, params)[0], optax.tree.scale(3.0, first), 1e-6)


@both_paths
def test_flax_train_state(implementation):
    train_state = pytest.importorskip("flax.training.train_state")
    params, grads = random_tree(0, SHAPES), random_tree(1, SHAPES)
    got, want = (
        jax.jit(lambda s: s.apply_gradients(grads=grads))(
            train_state.TrainState.create(apply_fn=None, params=params, tx=tx)
        )
        for tx in (pallas_ops.adamw(0.1, implementation=implementation), optax.adamw(0.1))
    )
    assert_close(jax.tree.leaves(got), jax.tree.leaves(want), 2e-5)


def test_equinox_module_as_parameters_and_mask():
    eqx = pytest.importorskip("equinox")
    params = eqx.filter(eqx.nn.LayerNorm(4), eqx.is_array)
    options = {"weight_decay": 0.5, "mask": jax.tree.map(lambda x: bool(x.any()), params)}
    got = train(pallas_ops.adamw(0.1, **options), params, params, steps=2)
    assert_close(got, train(optax.adamw(0.1, **options), params, params, 2, "update"), 2e-5)


@both_paths
@pytest.mark.parametrize("direction", [1, -1], ids=["to optax", "from optax"])
def test_orbax_checkpoints_move_both_ways(implementation, direction, tmp_path):
    ocp = pytest.importorskip("orbax.checkpoint")
    options = {"weight_decay": DECAY, "mask": matrices}
    ours = (pallas_ops.adamw(RATE, **options, implementation=implementation), "step")
    peer = (optax.adamw(RATE, **options), "update")
    before, after = (ours, peer)[::direction]
    start = random_tree(0, SHAPES)

    def run(optimizer, params, state, seeds):
        for seed in seeds:
            params, state = advance(*optimizer, random_tree(seed, SHAPES), state, params)
        return {"params": params, "state": state}

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "saved", run(before, start, before[0].init(start), [1, 2]))
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "saved", {"params": start, "state": after[0].init(start)})
    assert_close(run(after, **restored, seeds=[3, 4]), run(peer, start, peer[0].init(start), [1, 2, 3, 4]), 2e-5)

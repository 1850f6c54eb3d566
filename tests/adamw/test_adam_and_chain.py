"""`adam` and `chain` against optax's."""

import inspect

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_ops
from pallas_ops import adam, chain
from tests.support.accuracy import EXACT_FLOAT32, assert_close
from tests.support.data import normal

PARAMS = {"w": normal((4, 3))}
GRADS = [{"w": normal((4, 3), seed=seed)} for seed in (1, 2, 3)]
SCHEDULE = optax.linear_schedule(0.1, 0.01, 3)


def by_value():
    """Has a state, and needs an extra argument."""
    return optax.GradientTransformationExtraArgs(
        lambda _: jnp.zeros(()), lambda g, total, _, *, value: (jax.tree.map(lambda g: g + total, g), total + value)
    )


PAIRS = {
    "adam": (adam(0.1, implementation="mosaic"), optax.adam(0.1)),
    "scheduled": (
        adam(SCHEDULE, 0.8, 0.9, 1e-3, 1e-4, nesterov=True),
        optax.adam(SCHEDULE, 0.8, 0.9, 1e-3, 1e-4, nesterov=True),
    ),
    "chain": (
        chain(optax.clip(0.5), chain(by_value(), pallas_ops.adamw(SCHEDULE))),
        optax.chain(optax.clip(0.5), optax.chain(by_value(), optax.adamw(SCHEDULE))),
    ),
}


@pytest.mark.parametrize("name", PAIRS)
def test_checkpoints_move_both_ways(name):
    ours, theirs = PAIRS[name]

    def updating(tx):
        @jax.jit
        def step(grads, state, params):
            updates, state = tx.update(grads, state, params if name == "chain" else None, value=0.25)
            return optax.apply_updates(params, updates), state

        return step

    their_step = updating(theirs)
    turns = [(ours, jax.jit(lambda *args: ours.step(*args, value=0.25))), (theirs, their_step), (ours, updating(ours))]
    got, want = (PARAMS, theirs.init(PARAMS)), (PARAMS, theirs.init(PARAMS))
    for grads, (tx, step) in zip(GRADS, turns, strict=True):
        state = flax.serialization.from_bytes(tx.init(PARAMS), flax.serialization.to_bytes(got[1]))
        got, want = step(grads, state, got[0]), their_step(grads, want[1], want[0])
        assert jax.tree.structure(got) == jax.tree.structure(want)
        assert_close(got, want, EXACT_FLOAT32)


def test_adam_has_the_keywords_of_adamw():
    arguments = inspect.signature(pallas_ops.adamw).parameters.values()
    assert [*inspect.signature(adam).parameters.values()] == [
        a for a in arguments if a.name not in ("weight_decay", "mask")
    ]
    tx = optax.inject_hyperparams(adam)(0.1, max_grad_norm=1.0, skip_nonfinite=True)
    updates, _ = jax.jit(tx.update)({"w": PARAMS["w"] * np.inf}, tx.init(PARAMS))
    assert not updates["w"].any()


def test_adam_goes_by_its_own_name():
    tx = adam(0.1)
    state = tx.init(PARAMS)
    assert [row.op for row in pallas_ops.explain(tx.step)(PARAMS, state, PARAMS)] == ["adam.step"]
    assert [row.op for row in pallas_ops.explain(tx.update)(PARAMS, state)] == ["adam.update"]
    with pytest.raises(ValueError, match="what adam's init returned"):
        tx.step(PARAMS, optax.adamw(0.1).init(PARAMS), PARAMS)
    with pytest.raises(ValueError, match="adam needs params"):
        tx.step(PARAMS, state, None)
    with pytest.raises(ValueError, match="learning_rate is a schedule"):
        adam(SCHEDULE).update(PARAMS, state)
    with pytest.raises(ValueError, match=r"must have the shape of grads\['w'\]"):
        tx.update({"w": PARAMS["w"].T}, state)


def test_a_chain_has_step_if_its_last_member_does():
    tx = chain(optax.clip(1.0), adam(0.1))
    assert hasattr(jax.tree.map(lambda f: f, tx), "step")
    assert not hasattr(tx._replace(update=lambda *_: None), "step")
    assert not hasattr(chain(adam(0.1), optax.scale(2.0)), "step")


def test_a_chain_keeps_a_step_that_is_not_ours():
    class Halving(optax.GradientTransformation):
        def step(self, grads, state, params):
            return optax.tree.scale(0.5, params), state

    tx = chain(optax.clip(1.0), Halving(*optax.identity()))
    assert_close(tx.step(PARAMS, tx.init(PARAMS), PARAMS)[0], [PARAMS["w"] / 2], EXACT_FLOAT32)


def test_chain_errors():
    with pytest.raises(ValueError, match="at least one"):
        chain()
    with pytest.raises(TypeError, match=r"transformations\[0\] must have init and update, but got list"):
        chain([adam(0.1)])
    with pytest.raises(ValueError, match="what chain's init returned, a tuple of length 1, but got dict"):
        chain(adam(0.1)).step(PARAMS, PARAMS, PARAMS)

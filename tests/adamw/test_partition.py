"""`partition` against optax's, and skipped steps in chains and partitions."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pallas_ops
from pallas_ops import chain, partition
from tests.adamw.common import advance, both_methods, both_paths, random_tree, train
from tests.support import offline
from tests.support.accuracy import EXACT_FLOAT32, assert_close, assert_same_bits

SHAPES = {"bias": (8,), "embedding": (3, 8), "frozen": (2,), "kernel": (5, 8)}
LABELS = {"bias": "fast", "embedding": "slow", "frozen": "frozen", "kernel": "muon"}


def groups(library, adamw):
    members = {
        "fast": adamw(optax.linear_schedule(0.1, 0.01, 3)),
        "slow": library.chain(optax.clip(0.5), adamw(0.01, weight_decay=0.5)),
        "muon": optax.contrib.muon(0.02),
        "frozen": optax.set_to_zero(),
        "unused": adamw(1.0),
    }
    return library.partition(members, LABELS)


@both_methods
def test_same_values_and_state_tree(method):
    params = random_tree(0, SHAPES)
    grads = random_tree(1, SHAPES, lead=(3,))
    with jax.default_matmul_precision("highest"):
        ours = groups(pallas_ops, functools.partial(pallas_ops.adamw, implementation="mosaic"))
        got = train(ours, params, grads, method=method)
        want = train(groups(optax, optax.adamw), params, grads, method="update")
    assert jax.tree.structure(got) == jax.tree.structure(want)
    assert_close(got, want, EXACT_FLOAT32)


def test_each_member_keeps_its_fused_step():
    tx = groups(pallas_ops, pallas_ops.adamw)
    params = random_tree(0, SHAPES)
    with offline.as_on_h100():
        rows = pallas_ops.explain(tx.step)(params, tx.init(params), params)
    assert [(row.op, row.path) for row in rows] == [("adamw.step", "mosaic")] * 2


@pytest.mark.parametrize("gradient", ["float0", "none", "zeros"])
def test_frozen_leaves_may_be_quantized(gradient):
    frozen = {"packed": jnp.uint32([2**32 - 3, 2**24 + 1]), "codes": jnp.int8([-7, 9]), "flag": jnp.array([True])}
    params = {"frozen": frozen | {"eighths": jnp.ones(2, jnp.float8_e4m3fn)}, "w": jnp.ones(3)}
    grads = jax.grad(lambda params: params["w"].sum(), allow_int=True)(params)
    if gradient == "none":
        grads["frozen"] = None
    if gradient == "zeros":
        grads["frozen"] |= optax.tree.zeros_like(frozen, jnp.float32)
    tx = partition(
        {True: pallas_ops.adam(0.5, skip_nonfinite=True), False: optax.set_to_zero()},
        lambda params: jax.tree.map(lambda x: x.dtype == jnp.float32, params),
    )
    if gradient == "none":
        tx = partition({"w": pallas_ops.adam(0.5), "frozen": optax.set_to_zero()}, {name: name for name in params})
    for step in (tx.step, jax.jit(tx.step)):
        new, _ = step(grads, tx.init(params), params)
        assert_same_bits(new["frozen"], params["frozen"])
        assert_close(new["w"], np.full(3, 0.5), EXACT_FLOAT32)


@both_methods
@pytest.mark.parametrize("masks", [False, True])
def test_extra_arguments(method, masks):
    def add_the_sum(updates, state, params, *, extra, factor):
        return jax.tree.map(lambda g: g + factor * optax.tree.sum(extra), updates), state

    member = optax.GradientTransformationExtraArgs(lambda _: (), add_the_sum)
    params = {"a": jnp.ones(2), "b": {"c": jnp.ones(3)}}
    arguments = {"a": member, "b": optax.sgd(1.0)}, {"a": "a", "b": "b"}
    ours, theirs = (library.partition(*arguments, mask_compatible_extra_args=masks) for library in (pallas_ops, optax))
    want, _ = theirs.update(params, theirs.init(params), params, extra=params, factor=2.0)
    got, _ = getattr(ours, method)(params, ours.init(params), params, extra=params, factor=2.0)
    assert_same_bits(got, optax.apply_updates(params, want) if method == "step" else want)


def test_errors():
    params = {"a": jnp.ones(2)}
    tx = partition({"x": pallas_ops.adam(0.1)}, {"a": "x"})
    state = tx.init(params)
    with pytest.raises(TypeError, match="transforms must map each label to a transformation, but got list"):
        partition([tx], "x")
    with pytest.raises(TypeError, match=r"transforms\['x'\] must have init and update, but got function"):
        partition({"x": pallas_ops.adam}, "x")
    with pytest.raises(ValueError, match="no corresponding transformation"):
        partition({"x": tx}, "y").init(params)
    with pytest.raises(ValueError, match=r"param_labels holds 'y', but transforms has only \['x'\]"):
        partition({"x": tx}, "y").step(params, state, params)
    with pytest.raises(ValueError, match=r"state was made for the labels \['x'\]"):
        partition({"y": tx}, "y").step(params, state, params)
    with pytest.raises(ValueError, match="what partition's init returned, but got dict"):
        tx.step(params, params, state)
    with pytest.raises(ValueError, match="partition needs params"):
        tx.step(params, state, None)
    with pytest.raises(ValueError, match="param_labels must have the structure of grads"):
        tx.step({"b": params["a"]}, state, params)


def beside(first, second):
    return partition({"bias": first, "kernel": second}, {"bias": "bias", "kernel": "kernel"})


# Each is given a function that makes an `adam`, and one that makes an `adam` that skips.
WHOLES = {
    "last in a chain": lambda _, guarded: chain(optax.ema(0.9), optax.add_noise(1e-3, 0.5, key=0), guarded()),
    "first in a chain": lambda plain, guarded: chain(guarded(), optax.trace(0.9), optax.scale(-1), plain()),
    "beside others": lambda _, guarded: beside(guarded(), optax.sgd(0.1, momentum=0.9)),
    "beside ours": lambda plain, guarded: beside(guarded(), plain()),
    "nested": lambda _, guarded: chain(optax.ema(0.9), beside(chain(optax.trace(0.5), guarded()), guarded())),
}


@both_methods
@pytest.mark.parametrize(("name", "implementation"), [*((name, "xla") for name in WHOLES), ("beside ours", "mosaic")])
def test_a_skipped_step_is_as_if_it_had_not_been(name, implementation, method):
    plain = functools.partial(pallas_ops.adam, optax.linear_schedule(0.1, 0.01, 5), implementation=implementation)
    tx = WHOLES[name](plain, functools.partial(plain, skip_nonfinite=True))
    shapes = {"bias": (8,), "kernel": (5, 8)}
    step = jax.jit(functools.partial(advance, tx, method))
    start, grads = random_tree(0, shapes), random_tree(1, shapes)
    params, state = step(grads, tx.init(start), start)
    assert all((params[key] != start[key]).all() for key in shapes)

    skipped = step(grads | {"bias": grads["bias"].at[3].set(jnp.nan)}, state, params)
    assert jax.tree.all(jax.tree.map(jnp.array_equal, skipped, (params, state)))


@both_paths
def test_training_goes_on_after_a_nan_has_passed_through_an_average(implementation):
    tx = chain(optax.ema(0.9), pallas_ops.adam(0.1, skip_nonfinite=True, implementation=implementation))
    grads = np.float32([np.nan, *[1] * 50])[:, None]
    assert_close(train(tx, jnp.zeros(1), grads)[0], np.full(1, -5.0), EXACT_FLOAT32)


@pytest.mark.lowering
def test_members_that_skip_together_still_work_in_place():
    guarded = pallas_ops.adamw(0.1, skip_nonfinite=True, implementation="mosaic")
    members = {"a": guarded, "b": pallas_ops.adamw(0.01, implementation="mosaic"), "c": optax.set_to_zero()}
    tx = partition(members, {name: name for name in members})
    params = dict.fromkeys(members, jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16))
    compiled = offline.compile_for(
        lambda grads, params, state: tx.step(grads, state, params),
        *(params, params, jax.eval_shape(tx.init, params)),
        donate_argnums=(1, 2),
    )
    assert offline.kernel_count(compiled) == 3 and compiled.memory_analysis().temp_size_in_bytes < 2**16

"""Values against float64."""

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import strategies as st

import pallas_ops
from pallas_ops._adamw import plan
from tests.adamw.common import (
    SHAPES,
    assert_accurate,
    assert_matches_oracle,
    both_methods,
    both_paths,
    oracle,
    random_tree,
    train,
    warm_state,
)
from tests.support import interpreter, offline
from tests.support.accuracy import DTYPES, assert_close, assert_same_bits

EVERYTHING = {
    "b1": 0.8,
    "b2": 0.95,
    "eps": 1e-2,
    "eps_root": 1e-2,
    "weight_decay": 0.3,
    "mask": {"bias": False, "kernel": True, "scale": True},
    "nesterov": True,
    "max_grad_norm": 9.0,
}


def check(implementation, method, grads, params, count=3, scale=1.0, **options):
    tx = pallas_ops.adamw(0.1, **options, implementation=implementation)
    state = warm_state(tx, params, count, scale)
    result = getattr(tx, method)(grads, state, params)
    assert_matches_oracle(result, method, grads, state, params, learning_rate=0.1, **options)
    return result


@both_paths
@both_methods
@pytest.mark.parametrize("options", [{}, EVERYTHING], ids=["defaults", "everything"])
def test_one_step(implementation, method, options):
    check(implementation, method, random_tree(0), random_tree(1), **options)


@both_paths
@pytest.mark.parametrize("count", [0, 1, 2, 248, 249, 250, 10**4, 2**31 - 2])
def test_bias_correction_at_any_count(implementation, count):
    check(implementation, "update", random_tree(0), random_tree(1), count)


@both_paths
def test_count_saturates(implementation):
    tx = pallas_ops.adamw(0.1, implementation=implementation)
    params = random_tree(1)
    assert tx.step(random_tree(0), warm_state(tx, params, 2**31 - 1), params)[1][0].count == 2**31 - 1


@both_paths
@pytest.mark.parametrize("scale", [1e-12, 1e8])
def test_extreme_gradient_scales(implementation, scale):
    options = EVERYTHING | {"eps": 1e-2 * scale, "eps_root": 0.0, "max_grad_norm": 9 * scale}
    check(implementation, "update", random_tree(0, scale=scale), random_tree(1), scale=scale, **options)


@both_paths
def test_a_norm_under_the_limit_clips_nothing(implementation):
    check(implementation, "step", random_tree(0), random_tree(1), **EVERYTHING | {"max_grad_norm": 1e3})


@both_paths
@both_methods
@pytest.mark.parametrize("stochastic_rounding", [None, False])
def test_mixed_dtypes(implementation, method, stochastic_rounding):
    pairs = [("bfloat16", "float32"), ("float16", "float16"), ("float32", "bfloat16"), ("float16", "bfloat16")]
    params, grads = ([random_tree(i, {"w": (43,)}, pair[i])["w"] for pair in pairs] for i in (0, 1))
    first, _ = check(implementation, method, grads, params, stochastic_rounding=stochastic_rounding)
    promoted = ["float32", "float16", "float32", "float32"]
    assert [x.dtype.name for x in first] == ([param for param, _ in pairs] if method == "step" else promoted)


@both_paths
@hypothesis.settings(max_examples=6)
@hypothesis.given(
    sizes=st.lists(st.sampled_from([0, 1, 3, 8, 1023, 1024, 2049]) | st.integers(2, 9000), min_size=1, max_size=4),
    dtypes=st.tuples(*[st.sampled_from(DTYPES)] * 4),
    method=st.sampled_from(["step", "update"]),
    options=st.fixed_dictionaries({"nesterov": st.booleans(), "max_grad_norm": st.sampled_from([None, 2.0])}),
)
def test_any_tree(implementation, sizes, dtypes, method, options):
    shapes = {f"leaf{i}": (size,) for i, size in enumerate(sizes)}
    grads, params = random_tree(0, shapes, dtypes[0]), random_tree(1, shapes, dtypes[1])
    check(implementation, method, grads, params, mu_dtype=dtypes[2], nu_dtype=dtypes[3], **options)


def test_several_launches_shared_table_rows_and_several_passes(monkeypatch):
    """What otherwise takes hundreds of leaves and millions of elements."""
    monkeypatch.setattr(plan, "MAX_LEAVES", 2)
    monkeypatch.setattr(plan, "MAX_ROWS", 1)
    monkeypatch.setattr(plan, "NORM_MIN_BLOCKS", 1)
    shapes = {"a": (3,), "b": (131, 97), "c": (5001,)}
    mask = {"a": True, "b": False, "c": True}
    check("mosaic", "step", random_tree(0, shapes), random_tree(1, shapes), max_grad_norm=3, weight_decay=1, mask=mask)


@pytest.mark.parametrize(
    ("implementation", "steps"), [("xla", 1000), ("mosaic", 40), pytest.param("mosaic", 1000, marks=pytest.mark.gpu)]
)
def test_a_long_run_tracks_optax_and_float64(implementation, steps):
    shapes = {"w": (10, 20)}
    schedule = optax.warmup_cosine_decay_schedule(0, 1e-2, 20, steps)
    start = random_tree(0, shapes, scale=0.1)
    grads = random_tree(1, shapes, lead=(steps,))
    params, state = train(pallas_ops.adamw(schedule, weight_decay=0.1, implementation=implementation), start, grads)
    assert_close((params, state), train(optax.adamw(schedule, weight_decay=0.1), start, grads, method="update"), 2e-5)

    want = {"w": np.asarray(start["w"], np.float64)}
    adam = optax.scale_by_adam().init(start)
    for grad, rate in zip(np.asarray(grads["w"]), np.asarray(schedule(jnp.arange(steps))), strict=True):
        updates, adam = oracle({"w": grad}, adam, want, float(rate), weight_decay=0.1)
        want = {"w": want["w"] + updates["w"]}
    assert_accurate((params, state[0]), (want, adam))


@both_paths
@both_methods
def test_nonfinite_gradients_are_skipped(implementation, method):
    options = {"weight_decay": lambda count: 0.1, "skip_nonfinite": True, "implementation": implementation}
    tx = pallas_ops.adamw(lambda count: 0.1, **options)
    params = random_tree(1)
    grads = random_tree(0)
    run = getattr(tx, method)
    for state in (tx.init(params), warm_state(tx, params)):
        for name, position, bad in [("kernel", (32, 60), np.nan), ("kernel", (0, 0), np.inf), ("bias", 6, -np.inf)]:
            result = run(grads | {name: grads[name].at[position].set(bad)}, state, params)
            assert_same_bits(result, (params if method == "step" else optax.tree.zeros_like(params), state))

    result = run(grads, state, params)
    assert_matches_oracle(result, method, grads, state, params, learning_rate=0.1, weight_decay=0.1)
    assert jax.tree.leaves(result[1][1:]) == [4, 4]
    huge = jax.tree.map(lambda x: jnp.full_like(x, 1e19), grads)
    assert run(huge, state, params)[1][0].count == 4, "finite gradients whose norm overflows are not skipped"


@both_paths
def test_without_clipping_a_nan_stays_in_its_element(implementation):
    tx = pallas_ops.adamw(0.1, implementation=implementation)
    params = random_tree(1)
    grads = random_tree(0)
    new, _ = tx.step(grads | {"kernel": grads["kernel"].at[3, 4].set(np.nan)}, tx.init(params), params)
    assert [int(np.isnan(x).sum()) for x in jax.tree.leaves(new)] == [0, 1, 0]


def test_float64_is_computed_in_float64():
    with jax.enable_x64():
        tx = pallas_ops.adamw(0.1, **EVERYTHING)
        params, grads = (random_tree(seed, dtype="float64") for seed in (0, 1))
        state = warm_state(tx, params)
        updates, (adam, *_) = tx.update(grads, state, params)
    assert_close((updates, adam), oracle(grads, state[0], params, 0.1, **EVERYTHING), 1e-13)


@both_paths
def test_float32_stays_float32_under_x64_and_strict_promotion(implementation):
    grads, params = random_tree(0, dtype="bfloat16"), random_tree(1)
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        new, _ = check(implementation, "step", grads, params, stochastic_rounding=True, **EVERYTHING)
    assert new["kernel"].dtype == jnp.float32


def test_complex_leaves_match_optax_beside_real_ones():
    params, grads = (random_tree(i) | {"z": random_tree(2)["bias"] * (1 + 2j * i) + 1j} for i in (0, 1))
    with offline.as_on_h100():
        got = train(pallas_ops.adamw(0.1, max_grad_norm=2.0), params, grads, steps=3)
    peer = optax.chain(optax.clip_by_global_norm(2.0), optax.adamw(0.1))
    for a, b in zip(*map(jax.tree.leaves, (got, train(peer, params, grads, 3, "update"))), strict=True):
        assert a.dtype == b.dtype
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.skipif(jax.default_backend() != "cpu", reason="counts the interpreter's launches")
@both_methods
def test_all_leaves_share_a_launch(method):
    interpreter.launches.clear()
    check("mosaic", method, random_tree(0), random_tree(1), **EVERYTHING)
    assert len(SHAPES) > 1 and interpreter.launches == ["adamw_norm", f"adamw_{method}"]

"""Values on four devices."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import pallas_ops
from tests.adamw.common import assert_matches_oracle, both_methods, both_paths, random_tree, warm_state
from tests.support.accuracy import assert_close, assert_same_bits

pytestmark = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")

SHAPES = {"both": (6, 10), "columns": (3, 6), "replicated": (3,)}
SPECS = {"both": P("y", "x"), "columns": P(None, "x"), "replicated": P()}
OPTIONS = {"learning_rate": 0.1, "max_grad_norm": 2.0, "skip_nonfinite": True}


def mesh(kind=AxisType.Explicit):
    return jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), axis_types=(kind,) * 2))


def specs_of(state, specs=SPECS):
    return state[0]._replace(count=P(), mu=specs, nu=specs), *state[1:]


def arguments(tx):
    params = random_tree(1, SHAPES)
    return random_tree(0, SHAPES), warm_state(tx, params), params


def spread(function, style, in_specs, out_specs):
    """`function` under Explicit axes, or inside `shard_map`."""
    if style == "shard_map":
        function = jax.shard_map(function, in_specs=in_specs, out_specs=out_specs)
    jitted = jax.jit(function)
    return lambda *args: jitted(*jax.device_put(args, in_specs))


both_styles = pytest.mark.parametrize("style", ["explicit", "shard_map"])


@both_paths
@both_methods
@both_styles
def test_shards_share_one_norm_and_skip_together(implementation, method, style):
    tx = pallas_ops.adamw(**OPTIONS, implementation=implementation)
    grads, state, params = arguments(tx)
    poisoned = grads | {"both": grads["both"].at[5, 9].set(jnp.inf)}
    with mesh():
        run = spread(getattr(tx, method), style, (SPECS, specs_of(state), SPECS), (SPECS, specs_of(state)))
        result = run(grads, state, params)
        skipped = run(poisoned, state, params)
    assert_matches_oracle(result, method, grads, state, params, **OPTIONS)
    assert result[0]["both"].sharding.spec == result[1][0].nu["both"].sharding.spec == SPECS["both"]
    assert_same_bits(skipped[1], state)


@both_paths
def test_moments_may_be_sharded_where_parameters_are_not(implementation):
    tx = pallas_ops.adamw(**OPTIONS, implementation=implementation)
    whole = dict.fromkeys(SHAPES, P())
    args = arguments(tx)
    with mesh():
        params, state = spread(tx.step, "explicit", (whole, specs_of(args[1]), whole), None)(*args)
    assert_matches_oracle((params, state), "step", *args, **OPTIONS)
    assert params["both"].is_fully_replicated and state[0].mu["both"].sharding.spec == SPECS["both"]


@both_paths
def test_shards_round_independently_and_replicas_agree(implementation):
    tx = pallas_ops.adamw(2.0**-9, weight_decay=1, implementation=implementation)
    params = {"split": jnp.ones((2, 1024), jnp.bfloat16), "whole": jnp.ones(1024, jnp.bfloat16)}
    specs = {"split": P("x"), "whole": P()}

    def step(params):
        return tx.step(jax.tree.map(jnp.zeros_like, params), tx.init(params), params)[0]

    with mesh():
        new = spread(step, "explicit", (specs,), specs)(params)
    for x in new.values():
        for a, b in itertools.combinations(x.addressable_shards, 2):
            agreement = np.mean(np.asarray(a.data) == np.asarray(b.data))
            assert agreement == 1 if a.index == b.index else abs(agreement - 0.5) < 0.07


@both_paths
@pytest.mark.parametrize("style", ["gathered", "unchecked", "pmap"])
def test_replicas_agree_where_types_cannot_tell_them_from_shards(implementation, style):
    norm_axes = None if style == "gathered" else "d"
    tx = pallas_ops.adamw(2.0**-9, weight_decay=1, norm_axes=norm_axes, implementation=implementation)

    def step(part):
        params = jax.lax.all_gather(part, "d", tiled=True)
        return tx.step(jnp.zeros_like(params), tx.init(params), params)[0]

    parts = np.ones((4, 256), jnp.bfloat16)
    if style == "pmap":
        new = jax.pmap(step, "d")(parts)
    else:
        with jax.set_mesh(jax.make_mesh((4,), ("d",))):
            step = jax.shard_map(step, in_specs=P("d"), out_specs=P("d"), check_vma=style == "gathered")
            new = jax.jit(step)(jax.device_put(parts, P("d")))
    copies = np.float32(new).reshape(4, 1024)
    assert (copies == copies[0]).all() and abs(np.mean(copies < 1) - 0.5) < 0.07


@both_paths
def test_seeds_mapped_over_a_sharded_axis(implementation):
    tx = pallas_ops.adamw(**OPTIONS, implementation=implementation)
    args = tuple(random_tree(seed, {"w": (6,)}, lead=(4,)) for seed in (0, 1))
    run = jax.vmap(lambda grads, params: tx.step(grads, tx.init(params), params)[0])
    want = run(*args)
    with mesh():
        assert_close(spread(run, "explicit", (P("x", "y"),) * 2, None)(*args), want, 1e-6)


@both_styles
def test_derivatives_on_a_mesh(style):
    def derivative(implementation, wrap):
        tx = pallas_ops.adamw(0.1, eps=1, max_grad_norm=2, stochastic_rounding=True, implementation=implementation)
        step = wrap(lambda x: tx.step(x, tx.init(x), x)[0])
        return jax.jit(jax.grad(lambda x: sum(jnp.sum(y**2) for y in step(x).values())))

    x = random_tree(0, SHAPES)
    want = derivative("xla", jax.jit)(x)
    wrap = jax.shard_map(in_specs=(SPECS,), out_specs=SPECS) if style == "shard_map" else jax.jit
    with mesh():
        got = derivative("mosaic", wrap)(jax.device_put(x, SPECS))
    assert_close(got, want, 2e-5)


@both_paths
@pytest.mark.parametrize(("norm_axes", "norm"), [((), 0.8), ("x", 0.8 * 2**0.5), (("x", "y"), 1.6), (None, 1.6)])
def test_norm_axes_with_gathered_parameters(implementation, norm_axes, norm):
    tx = pallas_ops.adamw(0.1, b1=0, max_grad_norm=1, norm_axes=norm_axes, implementation=implementation)

    @jax.shard_map(in_specs=P(("x", "y")), out_specs=P(("x", "y")))
    def clipped(part):
        grad = jax.lax.all_gather(part, ("x", "y"), tiled=True)
        return tx.step(grad, tx.init(grad), grad)[1][0].mu

    with mesh():
        assert_close(
            jax.jit(clipped)(jax.device_put(np.full(4, 0.4, "f4"), P(("x", "y")))),
            np.full(16, 0.4 / max(norm, 1)),
            2e-5,
        )


@both_paths
@pytest.mark.parametrize("case", ["step", "update with no params", "invarying"])
def test_a_gathered_gradient_counts_once_by_default(implementation, case):
    tx = pallas_ops.adam(0.1, b1=0, max_grad_norm=1, implementation=implementation)
    axes = ("x", "y")

    @jax.shard_map(in_specs=(P(axes), P()), out_specs=P(axes))
    def clipped(part, params):
        grad = jax.lax.all_gather(part, axes, tiled=True, to="invarying" if case == "invarying" else "varying")
        if case == "update with no params":
            return tx.update(grad, tx.init(params))[1][0].mu
        params = grad if case == "invarying" else params
        return tx.step(grad, tx.init(params), params)[1][0].mu

    with mesh():
        got = jax.jit(clipped)(jax.device_put(np.full(4, 3, "f4"), P(axes)), jnp.ones(4))
    assert_close(got, np.full(16, 0.5), 2e-5)


@both_paths
@pytest.mark.parametrize(("norm_axes", "skipped"), [((), [True, False]), ("i", [True, True])])
def test_norm_axes_under_pmap(implementation, norm_axes, skipped):
    tx = pallas_ops.adamw(0.1, skip_nonfinite=True, norm_axes=norm_axes, implementation=implementation)
    params = jax.pmap(lambda g, p: tx.step(g, tx.init(p), p)[0], "i")(np.array([np.nan, 1], "f4"), np.ones(2, "f4"))
    assert (np.asarray(params) == 1).tolist() == skipped


def test_norm_axes_must_exist():
    tx = pallas_ops.adamw(0.1, max_grad_norm=1, norm_axes="data")
    x = jnp.ones(3)
    with pytest.raises(ValueError, match=r"norm_axes=\('data',\) must name axes"):
        tx.step(x, tx.init(x), x)

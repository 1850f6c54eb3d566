"""Every op on a mesh with two axes, and on symbolic shapes, against the same call on one device."""

import contextlib
import functools

import jax
import pytest
from jax import P

import pallas_ops
from tests.support import offline
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import normal
from tests.support.ops import OPS, X, gradients

EXPLICIT, AUTO = jax.sharding.AxisType.Explicit, jax.sharding.AxisType.Auto


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.fixture(params=["xla", "mosaic", None])
def implementation(request):
    """None chooses as on an H100, and then finds its arrays on a CPU."""
    with offline.as_on_h100():
        yield request.param


def mesh(types=(EXPLICIT, EXPLICIT)):
    return jax.make_mesh((2, 2), ("a", "b"), types, devices=jax.devices("cpu"))


def hessian_product(function):
    return lambda x, weight: jax.jvp(gradients(function), (x, weight), (x, weight))


def check(name, implementation, transform, on, specs, *, x=X, enter=True, on_mesh=lambda function: function):
    op, weight = OPS[name]
    want = jax.jit(transform(functools.partial(op, implementation="xla")))(x, weight)
    placed = [
        a if s is None else jax.device_put(a, jax.NamedSharding(on, s)) for a, s in zip((x, weight), specs, strict=True)
    ]
    with jax.set_mesh(on) if enter else contextlib.nullcontext():
        got = jax.jit(transform(on_mesh(functools.partial(op, implementation=implementation))))(*placed)
    assert_close(got, want, BOUNDS["float32"])


@pytest.mark.parametrize(
    ("name", "enter"), [*((name, True) for name in OPS if name != "gru"), ("depthwise", False), ("gru", False)]
)
@pytest.mark.slow
def test_replicas_are_counted_once_in_both_derivatives(name, enter, implementation):
    check(name, implementation, hessian_product, mesh(), (P("a"), P()), enter=enter)


@pytest.mark.parametrize("name", ["depthwise", "batch second"])
@pytest.mark.parametrize("types", [(AUTO, AUTO), (EXPLICIT, AUTO), (AUTO, EXPLICIT)], ids=str)
@pytest.mark.parametrize("batch", [2, 4])
@pytest.mark.slow
def test_replicas_are_counted_once_under_auto_axes(name, types, batch):
    check(name, None, hessian_product, mesh(types), (P("a"), P()), x=X[:batch])


@pytest.mark.parametrize("name", ["depthwise", "dense", "general"])
@pytest.mark.parametrize("inner", [lambda function: function, jax.jit], ids=["traced", "jitted"])
@pytest.mark.parametrize(
    ("types", "spec"),
    [((EXPLICIT, EXPLICIT), P("a")), ((EXPLICIT, AUTO), P("a")), ((AUTO, AUTO), P("a")), ((AUTO, AUTO), P(None, "a"))],
    ids=str,
)
@pytest.mark.slow
def test_replicas_are_counted_once_under_vmap(name, inner, types, spec):
    def transform(function):
        return gradients(jax.vmap(inner(function), (0, None)))

    check(name, None, transform, mesh(types), (spec, P()), x=X.reshape(2, 2, 4, 4, 4))


@pytest.mark.parametrize(
    ("sizes", "specs", "batch"),
    [((2, 2), (P(), P("a")), 4), ((2, 2), (P("a"), P()), 4), ((4,), (P(), P(None, None, None, "a")), 8)],
    ids=["kernel split", "batch split", "shards cut the groups"],
)
def test_where_lax_doubles_the_kernel_gradient_or_aborts(sizes, specs, batch, implementation):
    on = jax.make_mesh(sizes, ("a", "b")[: len(sizes)], (AUTO,) * len(sizes), devices=jax.devices("cpu"))
    arrays = normal((batch, 5, 5, 8)), normal((4, 3, 4, 8), seed=1, scale=0.2)
    layer = functools.partial(pallas_ops.conv2d, feature_group_count=2)
    shardings = [jax.NamedSharding(on, spec) for spec in specs]
    got = jax.jit(gradients(functools.partial(layer, implementation=implementation)), in_shardings=shardings)(*arrays)
    assert_close(got, gradients(functools.partial(layer, implementation="xla"))(*arrays), BOUNDS["float32"])


def test_replicas_are_counted_once_with_an_out_sharding():
    def convolve(x, kernel, out_sharding):
        return pallas_ops.conv_general_dilated(
            x, kernel, (1, 1), "SAME", feature_group_count=4, out_sharding=out_sharding
        )

    kernel = normal((4, 1, 3, 3), seed=1, scale=0.3)
    want = gradients(functools.partial(convolve, out_sharding=None))(X, kernel)
    with jax.set_mesh(mesh()):
        got = jax.jit(gradients(functools.partial(convolve, out_sharding=P("a"))))(
            *jax.device_put((X, kernel), (P("a"), P()))
        )
    assert_close(got, want, BOUNDS["float32"])


@pytest.mark.parametrize("name", ["gru", "depthwise", "pool", "max pool"])
@pytest.mark.slow
def test_vmap_inside_a_partly_manual_shard_map(name, implementation):
    def on_mesh(function):
        mapped = jax.vmap(function, (0, None))
        return jax.shard_map(mapped, in_specs=(P("a"), P()), out_specs=P("a"), axis_names={"a"})

    check(name, implementation, gradients, mesh(), (P(("a", "b")), P()), on_mesh=on_mesh)


@pytest.mark.parametrize("name", ["gru", "depthwise"])
@pytest.mark.slow
def test_reduced_weights(name, implementation):
    def on_mesh(function):
        return lambda x, weight: function(x, jax.reshard(weight, P(reduced={"a"})))

    check(name, implementation, gradients, mesh(), (P("a"), P()), on_mesh=on_mesh)


def test_pooling_a_reduced_array(implementation):
    run = functools.partial(pallas_ops.adaptive_avg_pool2d, output_size=3, implementation=implementation)
    want = run(X)
    with jax.set_mesh(mesh()):
        assert_close(run(jax.device_put(X, P(reduced={"a"}))), want, BOUNDS["float32"])


@pytest.mark.parametrize("name", ["depthwise", "dense"])
@pytest.mark.parametrize(
    ("x", "specs"),
    [
        pytest.param(X.reshape(2, 2, 4, 4, 4), (P("b", "a"), P()), id="two batch axes"),
        pytest.param(X, (P("a"), None), id="NumPy kernel"),
        pytest.param(X, (P("a"), P(None, None, None, "a")), id="kernel"),
        pytest.param(X, (P(None, "a", None, "b"), P()), id="rows and channels"),
    ],
)
@pytest.mark.slow
def test_conv2d_takes_any_explicit_sharding(name, x, specs, implementation):
    check(name, implementation, gradients, mesh(), specs, x=x)


def test_adamw_with_an_unplaced_gradient(implementation):
    tx = pallas_ops.adamw(0.1, max_grad_norm=1.0, implementation=implementation)
    step = jax.jit(lambda grads, params: tx.step(grads, tx.init(params), params))
    grads = normal(X.shape, seed=1)
    assert_close(step(grads, jax.device_put(X, jax.NamedSharding(mesh(), P()))), step(grads, X), BOUNDS["float32"])

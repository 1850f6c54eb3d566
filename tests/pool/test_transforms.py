"""Pooling under JAX's transforms and over a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_ops import adaptive_avg_pool2d
from pallas_ops._core.card import H100
from pallas_ops._pool.op import launch, pool_op
from pallas_ops._pool.plan import plan_for
from pallas_ops._pool.windows import Reduction
from tests.pool import oracle
from tests.pool.checks import both_passes, both_paths, expected, pooled_shape
from tests.pool.layers import Layer, slide, with_holes
from tests.support.accuracy import EXACT_FLOAT32, assert_close
from tests.support.data import normal

SPATIAL, SIZE = (6, 5), (4, 7)
X, COTANGENT = normal((4, *SPATIAL, 4)), normal((4, *SIZE, 4), seed=1)
WANT = expected(X, COTANGENT, SIZE)
MAXIMUM = Layer("max", X.shape, (slide(3, 2, 1), slide(2, 1, 0, 1)))

four_devices = pytest.mark.skipif("jax.device_count() < 4", reason="needs four devices")

TRANSFORMS = {
    "vmap": jax.vmap,
    "vmap over channels": lambda f: jax.vmap(lambda x: f(x[..., None])[..., 0], -1, -1),
    "scan": lambda f: lambda x: lax.scan(lambda _, image: (None, f(image)), None, x)[1],
    "checkpoint": jax.checkpoint,
}


def pooler(implementation):
    return functools.partial(adaptive_avg_pool2d, output_size=SIZE, implementation=implementation)


def value_and_gradient(function, x, cotangent):
    y, pull_back = jax.vjp(function, x)
    return y, pull_back(cotangent)[0]


@both_paths
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(transform, implementation):
    function = TRANSFORMS[transform](pooler(implementation))
    assert_close(value_and_gradient(function, X, COTANGENT), WANT, EXACT_FLOAT32)


@both_paths
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform_of_a_maximum(transform, implementation):
    function = TRANSFORMS[transform](functools.partial(MAXIMUM, implementation=implementation))
    arrays = MAXIMUM.arrays()
    MAXIMUM.assert_right(value_and_gradient(function, *arrays), *arrays)


def test_second_derivatives_of_a_maximum():
    def curvature(implementation):
        gradient = jax.grad(lambda x: jnp.sum(MAXIMUM(x, implementation) ** 3))
        return jax.jit(jax.grad(lambda x: jnp.vdot(gradient(x), jnp.cos(X))))(X)

    assert_close(curvature("mosaic"), curvature("xla"), EXACT_FLOAT32)


@pytest.mark.parametrize("layer", [MAXIMUM, Layer("max", (2, 40, 7, 4), (1, 3))], ids=str)
def test_the_reference_saves_the_kernels_codes(layer):
    """Under Auto mesh axes, the backward kernel may read what XLA's forward pass saved."""
    x = with_holes(layer.arrays()[0])
    op = pool_op(Reduction.ARGMAX, layer.windows, layer.shape[-1:])
    _, want = jax.jit(functools.partial(launch, plan_for(H100, layer.gather)))(x)
    _, got = jax.jit(op.reference_saving)(x, None)
    np.testing.assert_array_equal(got.ravel(), want.ravel())


@both_paths
def test_per_example_gradients(implementation):
    got = jax.vmap(functools.partial(value_and_gradient, pooler(implementation)))(X, COTANGENT)
    assert_close(got, WANT, EXACT_FLOAT32)


@both_paths
def test_second_derivatives(implementation):
    gradient = jax.grad(lambda x: jnp.sum(pooler(implementation)(x) ** 2) / 2)
    direction = normal(X.shape, seed=2)
    want = oracle.gradient(oracle.pool(direction, SIZE), SPATIAL)
    assert_close(jax.jit(lambda x: jax.jvp(gradient, [x], [direction])[1])(X), want, EXACT_FLOAT32)
    assert_close(jax.jit(jax.grad(lambda x: jnp.vdot(gradient(x), direction)))(X), want, EXACT_FLOAT32)


def test_xla_path_has_forward_mode():
    assert_close(jax.jvp(pooler("xla"), [2 * X], [X])[1], WANT[0], EXACT_FLOAT32)


def test_kernels_save_nothing_for_the_backward_pass():
    pull_back = jax.eval_shape(lambda x: jax.vjp(pooler("mosaic"), x)[1], X)
    assert jax.tree.leaves(pull_back) == []


@four_devices
@both_paths
def test_shard_map(implementation):
    mesh = jax.make_mesh((4,), ("d",))
    function = jax.shard_map(pooler(implementation), mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    x, cotangent = jax.device_put((X, COTANGENT), jax.NamedSharding(mesh, jax.P("d")))
    with jax.set_mesh(mesh):
        assert_close(jax.jit(functools.partial(value_and_gradient, function))(x, cotangent), WANT, EXACT_FLOAT32)


@four_devices
@both_paths
@pytest.mark.parametrize(
    ("channels_first", "size", "given", "kept"),
    [
        (False, SIZE, (("a", "b"), None, None, None), None),
        (False, (2, 12), ("a", None, None, "b"), None),
        (False, (1, 3), ("a", None, None, "b"), None),
        (True, SIZE, ("a", "b", None, None), None),
        (False, SIZE, ("a", "b", None, None), ("a", None, None, None)),
    ],
)
def test_explicit_axes_keep_batch_and_channels_sharded(channels_first, size, given, kept, implementation):
    shape, kept = (4, 6, 4, 4), kept or given
    x, cotangent = normal(shape), normal(pooled_shape(shape, size, channels_first), seed=1)
    with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"))):
        placed = jax.device_put((x, cotangent), (jax.P(*given), jax.P(*kept)))
        got = both_passes(*placed, size, channels_first, implementation)
    assert [tuple(jax.typeof(array).sharding.spec) for array in got] == [kept, given]
    assert_close(got, expected(x, cotangent, size, channels_first), EXACT_FLOAT32)


@four_devices
@pytest.mark.parametrize("implementation", [None, "mosaic"])
def test_sharded_arrays_need_no_ambient_mesh(implementation):
    sharding = jax.NamedSharding(jax.make_mesh((2, 2), ("a", "b")), jax.P("a", None, None, "b"))
    assert_close(pooler(implementation)(jax.device_put(X, sharding)), WANT[0], EXACT_FLOAT32)

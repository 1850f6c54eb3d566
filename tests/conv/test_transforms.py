"""The convolution under JAX's transforms and over a mesh."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from pallas_ops import conv_general_dilated
from tests.conv.layers import FAMILIES, Layer, all_passes, both_paths, each_family
from tests.support import offline
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close
from tests.support.data import normal

LAYER = FAMILIES["rolling"]
ARRAYS = X, KERNEL, BIAS, COTANGENT = LAYER.arrays()
WANT = LAYER.expected(*ARRAYS)

four_devices = pytest.mark.skipif("jax.device_count() < 4", reason="needs four devices")

TRANSFORMS = {
    "vmap": lambda f: jax.vmap(f, (0, None, None)),
    "two batch axes": lambda f: lambda x, *rest: f(x.reshape(2, 2, *x.shape[1:]), *rest).reshape(x.shape),
    "scan": lambda f: lambda x, *rest: lax.scan(lambda _, image: (None, f(image, *rest)), None, x)[1],
    "checkpoint": jax.checkpoint,
}


def jitted_passes(function):
    return jax.jit(functools.partial(all_passes, function))


@both_paths
def test_eager(implementation):
    assert_close(all_passes(LAYER.function(implementation), *ARRAYS), WANT, EXACT_FLOAT32)


@both_paths
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transform(transform, implementation):
    assert_close(jitted_passes(TRANSFORMS[transform](LAYER.function(implementation)))(*ARRAYS), WANT, EXACT_FLOAT32)


@both_paths
@each_family
@pytest.mark.slow
def test_mapped_weights(layer, implementation):
    arrays = [normal((2, *shape), seed=seed) for seed, shape in enumerate(layer.shapes)]
    want = jax.tree.map(lambda *parts: np.stack(parts), *map(layer.expected, *arrays))
    assert_close(jitted_passes(jax.vmap(layer.function(implementation)))(*arrays), want, BOUNDS["float32"])


@both_paths
def test_empty_vmap(implementation):
    function = jax.vmap(LAYER.function(implementation), (0, None, None))
    y, (_, dkernel, _) = jitted_passes(function)(X[:0], KERNEL, BIAS, COTANGENT[:0])
    assert y.shape == COTANGENT[:0].shape and not dkernel.any()


@both_paths
def test_second_derivatives(implementation):
    gradient = jax.grad(lambda kernel: jnp.sum(LAYER.function(implementation)(X, kernel) ** 2) / 2)
    direction = normal(KERNEL.shape, seed=9)
    moved, _ = LAYER.expected(X, direction, 0 * BIAS, COTANGENT)
    want = LAYER.expected(X, KERNEL, BIAS, moved)[1][1]
    assert_close(jax.jit(lambda k: jax.jvp(gradient, [k], [direction])[1])(KERNEL), want, BOUNDS["float32"])
    assert_close(jax.jit(jax.grad(lambda k: jnp.vdot(gradient(k), direction)))(KERNEL), want, BOUNDS["float32"])


def test_xla_path_has_forward_mode():
    _, tangent = jax.jvp(lambda x: LAYER.function("xla")(x, KERNEL), [2 * X], [X])
    assert_close(tangent, WANT[0] - BIAS, BOUNDS["float32"])


@four_devices
def test_channels_that_come_first_stay_sharded():
    layer = Layer((2, 3, 4, 32), (1, 2), groups=4, channels_first=True)
    arrays, last = layer.arrays(), jax.P(None, None, None, "d")
    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Auto,))):
        placed = jax.device_put(arrays, [last, last, jax.P("d"), last])
        compiled = layer.passes("mosaic").lower(*placed).compile()
        assert_close(compiled(*placed), layer.expected(*arrays), BOUNDS["float32"])
    assert offline.collectives(compiled) == []


@four_devices
@both_paths
def test_shard_map(implementation):
    mesh, specs = jax.make_mesh((4,), ("d",)), (jax.P("d"), jax.P(), jax.P())
    function = jax.shard_map(LAYER.function(implementation), mesh=mesh, in_specs=specs, out_specs=jax.P("d"))
    with jax.set_mesh(mesh):
        placed = jax.device_put(ARRAYS, [*specs, jax.P("d")])
        assert_close(jitted_passes(function)(*placed), WANT, EXACT_FLOAT32)


@four_devices
@both_paths
@pytest.mark.parametrize("through_lax_interface", [False, True])
def test_explicit_axes_keep_the_batch_sharded(through_lax_interface, implementation):
    def general(x, kernel, bias):
        options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 4}
        y = conv_general_dilated(x, kernel, (1, 1), "SAME", **options, implementation=implementation)
        return y + bias[None, None, None]

    with jax.set_mesh(jax.make_mesh((4,), ("d",))):
        placed = jax.device_put(ARRAYS, [jax.P("d"), jax.P(), jax.P(), jax.P("d")])
        got = jitted_passes(general if through_lax_interface else LAYER.function(implementation))(*placed)
    assert [jax.typeof(array).sharding.spec[0] for array in jax.tree.leaves(got)] == ["d", "d", None, None]
    assert_close(got, WANT, EXACT_FLOAT32)

"""Each library's pooling layers reach the kernels, and give what they gave before."""

import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen
from jax import lax

import pallas_ops
from pallas_ops import accelerate, explain
from tests.support import interpreter, offline
from tests.support.accuracy import EXACT_FLOAT32, assert_close
from tests.support.data import normal

X = np.maximum(np.round(2 * normal((2, 7, 6, 4))), 0)  # with many ties


def gradient(function):
    return jax.value_and_grad(lambda x: jnp.sum(jnp.sin(function(x))))


def haiku():
    return pytest.importorskip("haiku")


def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    return pytest.importorskip("keras")


def maximum(x, window=(1, 2, 2, 1), **options):
    return lax.reduce_window(x, -np.inf, lax.max, window, window, "VALID", **options)


LAYERS = {
    "Flax's maximum": lambda x: linen.max_pool(x, (3, 3), (2, 2), "SAME"),
    "Flax's average": lambda x: linen.avg_pool(x, (3, 3), (1, 1), "SAME", count_include_pad=False),
    "Equinox's maximum": lambda x: jax.vmap(eqx.nn.MaxPool2d(3, 2, 1, use_ceil=True))(x),
    "Equinox's average": lambda x: eqx.nn.AvgPool3d(3, 1, 1)(x),
    "Haiku's maximum": lambda x: haiku().max_pool(x, (2, 2, 1), (2, 2, 1), "SAME"),
    "Haiku's average": lambda x: haiku().avg_pool(x, (3, 3, 1), (1, 1, 1), "SAME"),
    "Keras's maximum": lambda x: keras().layers.MaxPooling1D(3, 2, "same")(x[0]),
    "Keras's average": lambda x: keras().layers.AveragePooling2D(3, 1, "same")(x),
    "axes that lie apart": lambda x: maximum(x, (2, 1, 3, 1)),
    "in a checkpoint": jax.checkpoint(maximum),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] if name.startswith(("Haiku", "Keras")) else []) for name in LAYERS],
)
def test_a_layer_trains_on_the_kernels(name):
    with jax.numpy_rank_promotion("allow"):
        want = jax.jit(gradient(LAYERS[name]))(X)
        interpreter.launches.clear()
        with interpreter.as_gpu():
            got = jax.block_until_ready(jax.jit(gradient(accelerate(LAYERS[name])))(X))
    assert_close(got, want, EXACT_FLOAT32)
    assert jax.default_backend() == "gpu" or any(name.startswith("pool_backward") for name in interpreter.launches)


LEFT = {  # with a part of the reason
    "dilated": (lambda x: maximum(x, window_dilation=(1, 2, 1, 1)), "dilation"),
    "four axes": (lambda x: maximum(x, (2, 2, 2, 2)), "one to three axes"),
    "no window": (lambda x: maximum(x, (1, 1, 1, 1)), "one to three axes"),
    "integers": (lambda x: maximum(x.astype(np.int32)) * x[0, 0, 0, 0], "not int32"),
    "weakly typed": (lambda x: maximum(jnp.full(x.shape, 2.0)) * x[0, 0, 0, 0], "weakly typed"),
}


@pytest.mark.parametrize("name", LEFT)
def test_a_window_that_is_left_has_a_row_and_the_same_program(name):
    function, reason = LEFT[name]
    with offline.as_on_h100():
        (row,) = explain(accelerate(function))(X)
        assert str(jax.make_jaxpr(accelerate(function))(X)) == str(jax.make_jaxpr(function)(X))
    assert (row.op, row.path) == ("reduce_window_max", "xla") and reason in row.reason


@pytest.mark.lowering
def test_a_small_window_that_is_not_differentiated_stays_in_its_fusion():
    def layer(x):
        return maximum(jax.nn.relu(x + 1))

    x = jax.ShapeDtypeStruct((32, 56, 56, 64), jnp.bfloat16)
    compiled = offline.compile_for(accelerate(layer), x)
    assert offline.kernel_count(compiled) == 0
    assert compiled.as_text().count(" reduce-window(") == compiled.as_text().count(" fusion(") == 1


def test_with_no_gpu_nothing_changes():
    with jax.default_device(jax.devices("cpu")[0]):
        assert str(jax.make_jaxpr(gradient(accelerate(maximum)))(X)) == str(jax.make_jaxpr(gradient(maximum))(X))


def test_a_numpy_array_outside_jit():
    with pallas_ops.options(implementation="mosaic"):
        np.testing.assert_array_equal(accelerate(maximum)(X), maximum(X))


@pytest.mark.skipif("jax.device_count() < 4", reason="needs four devices")
@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=["Auto", "Explicit"])
@pytest.mark.parametrize("name", ["Flax's maximum", "Flax's average"])
def test_a_sharded_batch_and_channels(name, kind):
    with jax.numpy_rank_promotion("allow"):
        want = jax.jit(gradient(LAYERS[name]))(X)
        with jax.set_mesh(jax.make_mesh((2, 2), ("a", "b"), (kind, kind))), interpreter.as_gpu():
            x = jax.device_put(X, jax.P("a", None, None, "b"))
            assert_close(jax.jit(gradient(accelerate(LAYERS[name])))(x), want, EXACT_FLOAT32)


def test_each_window_has_a_row():
    def twice(x):
        return maximum(jax.jit(maximum)(x))

    with offline.as_on_h100():
        rows = explain(gradient(accelerate(twice)))(X)
    assert [(row.op, row.path) for row in rows] == [("reduce_window_max", "mosaic")] * 2


def test_mosaic_raises_beyond_the_limits():
    with pallas_ops.options(implementation="mosaic"), pytest.raises(NotImplementedError, match="no dilation"):
        accelerate(LEFT["dilated"][0])(X)

"""Unmodified models with dropout and batch statistics train as before, and on the kernels."""

import contextlib

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx

from pallas_ops import accelerate
from tests.support import interpreter
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import normal

X, KEY = normal((4, 6, 8)), jax.random.key(0, impl="rbg")  # which compiles the fastest


@contextlib.contextmanager
def on_kernels():
    interpreter.launches.clear()
    with interpreter.as_gpu():
        yield
    assert interpreter.launches


def assert_same_training(train):
    with jax.numpy_rank_promotion("allow"):
        want = train(lambda f: f)
        with on_kernels():
            assert_close(train(accelerate), want, BOUNDS["float32"])


class NoPytree(nnx.Module, pytree=False):
    """As Flax tells users to keep older code running."""

    def __init__(self, *layers):
        self.layers = list(layers)

    __call__ = nnx.Sequential.__call__


@pytest.mark.parametrize("sequence", [nnx.Sequential, NoPytree])
def test_nnx(sequence):
    def train(wrap):
        rngs = nnx.Rngs(KEY)
        conv = nnx.Conv(8, 8, (3,), feature_group_count=8, use_bias=False, kernel_init=lambda *_: X[:3, :1], rngs=rngs)
        model = sequence(conv, nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.5, rngs=rngs))
        step = nnx.jit(nnx.value_and_grad(wrap(lambda model, x: jnp.sum(jnp.sin(model(x))))))
        return [step(model, X) for _ in range(2)], nnx.state(model, (nnx.BatchStat, nnx.RngCount))

    assert_same_training(train)


def test_an_nnx_module_or_its_method_as_the_function():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(KEY))
    assert (accelerate(dropout)(X) != accelerate(dropout.__call__)(X)).any() and dropout.rngs.count[...] == 2


def test_linen():
    class Net(linen.Module):
        @linen.compact
        def __call__(self, x, train):
            x = linen.remat(linen.Conv)(8, (3,), feature_group_count=8, use_bias=False)(x)
            return linen.Dropout(0.5)(linen.BatchNorm(not train)(x), not train)

    def loss(variables, x, *, train):
        y, statistics = Net().apply(variables, x, train, rngs={"dropout": KEY}, mutable="batch_stats")
        return jnp.sum(jnp.sin(y)), statistics

    def train(wrap):
        shapes = jax.eval_shape(lambda: Net().init(KEY, X, False))
        variables = jax.tree.map(lambda t: normal(t.shape), shapes)
        step = jax.value_and_grad(lambda variables, x: wrap(loss)(variables, x, train=True), has_aux=True)
        return jax.jit(jax.vmap(step, (None, 0)))(variables, X.reshape(2, 2, 6, 8))

    assert_same_training(train)


def test_equinox():
    def loss(model, state, x):
        forward = jax.vmap(lambda x: model(x, state, key=KEY), out_axes=(0, None), axis_name="batch")
        y, state = forward(x)
        return jnp.sum(jnp.sin(y)), state

    conv = eqx.nn.Conv1d(6, 6, 11, groups=6, padding=5, use_bias=False, key=KEY)
    layers = [conv, eqx.nn.BatchNorm(6, "batch", mode="batch"), eqx.nn.Lambda(jax.nn.relu), eqx.nn.Dropout(0.5)]
    model, state = eqx.nn.make_with_state(eqx.nn.Sequential)(layers)
    assert_same_training(
        lambda wrap: eqx.filter_jit(eqx.filter_value_and_grad(wrap(loss), has_aux=True))(model, state, X)
    )

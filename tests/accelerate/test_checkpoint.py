"""A checkpoint saves our convolutions wherever its policy would save lax's."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental import jet

import pallas_ops
from pallas_ops import accelerate
from tests.support import interpreter, offline
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import normal

X, K = normal((2, 5, 5, 8)), normal((3, 3, 1, 8), seed=1, scale=0.5)
SETTINGS = {"window_strides": (1, 1), "padding": "SAME", "dimension_numbers": ("NHWC", "HWIO", "NHWC")}
LAX = functools.partial(lax.conv_general_dilated, feature_group_count=8, **SETTINGS)
OURS = {
    "accelerate": accelerate(LAX),
    "conv_general_dilated": functools.partial(pallas_ops.conv_general_dilated, feature_group_count=8, **SETTINGS),
    "conv2d": functools.partial(pallas_ops.conv2d, feature_group_count=8),
}


def depthwise(primitive, *types, **params):
    return primitive is lax.conv_general_dilated_p and params["feature_group_count"] == types[0].shape[-1]


POLICIES = {
    "dots": jax.checkpoint_policies.dots_saveable,
    "no batch": jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    "nothing": None,
    "custom": depthwise,
}


def checkpointed(conv, policy):
    return jax.checkpoint(lambda x, k: jnp.sum(jnp.sin(conv(jnp.sin(conv(x, k)), k))), policy=policy)


def saved_images(f):
    pull_back = jax.eval_shape(lambda x, k: jax.vjp(f, x, k)[1], X, K)
    return sum(residual.size == X.size for residual in jax.tree.leaves(pull_back))


@pytest.mark.parametrize("device", [offline.as_on_h100, contextlib.nullcontext])  # A CPU sums shifted slices.
@pytest.mark.parametrize("policy", POLICIES)
def test_the_same_arrays_are_saved(policy, device):
    original = checkpointed(LAX, POLICIES[policy])
    assert saved_images(original) == (3 if policy in ("dots", "custom") else 1)
    with device():
        assert saved_images(accelerate(original)) == saved_images(original)
        for conv in OURS.values():
            assert saved_images(checkpointed(conv, POLICIES[policy])) == saved_images(original)


def test_a_saved_convolution_runs_once():
    def launches(policy):
        f = checkpointed(jax.vmap(LAX, (0, None)), policy)
        interpreter.launches.clear()
        with interpreter.as_gpu():
            got = jax.block_until_ready(jax.jit(jax.value_and_grad(accelerate(f)))(X[None], K))
        assert_close(got, jax.jit(jax.value_and_grad(f))(X[None], K), BOUNDS["float32"])
        return len(interpreter.launches)

    assert launches(POLICIES["dots"]) == 4  # two outputs, and two input gradients
    assert launches(None) == 6


def test_a_tangent_is_not_saved_and_taylor_series_pass():
    def f(conv):
        def push_forward(x, k):
            return jnp.sum(jax.jvp(lambda x: conv(x, k) ** 2, (x,), (x,))[1])

        gradient = jax.grad(jax.checkpoint(push_forward, policy=POLICIES["dots"]), 1)
        return gradient(X, K), jet.jet(lambda x: conv(x, K), (X,), ([X, X],))

    with interpreter.uninstalled(), jax.default_device(jax.devices("cpu")[0]):
        assert_close(jax.jit(lambda: f(OURS["conv2d"]))(), jax.jit(lambda: f(LAX))(), BOUNDS["float32"])

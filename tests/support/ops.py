"""Every op as a function of `X` and one weight, for the tests that all ops must pass. A new op joins `OPS`."""

import functools

import jax
import jax.numpy as jnp
import pytest

import pallas_ops
from tests.support.data import normal

X = normal((4, 4, 4, 4))


def gru(x, weight, implementation=None):
    lengths = jnp.where(x[..., 0, 0] > 0, 3, 2)
    return pallas_ops.gru(x, weight, weight, seq_lengths=lengths, implementation=implementation)[1]


def lstm(x, weight, implementation=None):
    (c, _), outputs = pallas_ops.lstm(x, weight, weight, resets=x[..., 0] > 1, implementation=implementation)
    return outputs + c[..., None, :]


def conv2d(x, kernel, implementation=None):
    return pallas_ops.conv2d(x, kernel, feature_group_count=4 // kernel.shape[2], implementation=implementation)


def general(x, kernel, implementation=None, layout="NCHW"):
    options = {"dimension_numbers": ("NHWC", "HWIO", layout), "feature_group_count": 2}
    return pallas_ops.conv_general_dilated(x, kernel, (1, 1), "VALID", **options, implementation=implementation)


def causal(x, kernel, implementation=None):
    masks = {"segment_ids": (x.max(-1) > 1).astype(jnp.int32), "seq_lengths": jnp.where(x.max((-2, -1)) > 1.7, 4, 3)}
    carry, outputs = pallas_ops.causal_conv1d(
        x,
        kernel,
        activation="silu",
        initial_carry=jnp.stack([x.mean(-2)] * 2, -2),
        **masks,
        implementation=implementation,
    )
    return outputs + carry.sum(-2, keepdims=True)


def scan(x, weight, implementation=None):
    def step(h, x):
        gate = jax.nn.sigmoid(x * jax.lax.broadcast_to_rank(weight, x.ndim))
        h = gate * h + jnp.tanh(x[..., :1] * h) / 2
        return h, h

    h, ys = pallas_ops.scan(step, x[..., 0, :], x, axis=-2, implementation=implementation)
    return ys + h[..., None, :]


def associative(x, weight, implementation=None):
    def combine(earlier, later):
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    elements = jax.nn.sigmoid(x * weight), x
    return pallas_ops.associative_scan(combine, elements, axis=-2, implementation=implementation)[1]


def pool(x, weight, implementation=None):
    return pallas_ops.adaptive_avg_pool2d(x * weight, 3, implementation=implementation)


def max_pool(x, weight, implementation=None):
    return pallas_ops.max_pool(x * weight, (3, 2), (1, 2), "SAME", implementation=implementation)


def adamw(x, weight, implementation=None):
    tx = pallas_ops.adamw(0.1, eps_root=1.0, max_grad_norm=1.0, implementation=implementation)
    return tx.step(x + weight, tx.init(x), x)[0]


OPS = {
    "gru": (gru, normal((4, 12), seed=1, scale=0.5)),
    "lstm": (lstm, normal((4, 16), seed=1, scale=0.5)),
    "depthwise": (conv2d, normal((3, 3, 1, 4), seed=1, scale=0.3)),
    "dense": (conv2d, normal((3, 3, 4, 4), seed=1, scale=0.2)),
    "general": (general, normal((3, 3, 2, 4), seed=1, scale=0.2)),
    "batch second": (functools.partial(general, layout="CNHW"), normal((3, 3, 2, 4), seed=1, scale=0.2)),
    "causal": (causal, normal((3, 4), seed=1, scale=0.5)),
    "scan": (scan, normal(4, seed=1)),
    "associative": (associative, normal((), seed=1)),
    "pool": (pool, normal((), seed=1)),
    "max pool": (max_pool, normal((), seed=1)),
    "adamw": (adamw, normal((), seed=1)),
}
LINEAR = "depthwise", "dense", "general", "pool"  # in `X`
every_op = pytest.mark.parametrize("name", OPS)


def gradients(function):
    return jax.value_and_grad(lambda x, weight: jnp.sum(jnp.sin(function(x, weight)) ** 2), (0, 1))

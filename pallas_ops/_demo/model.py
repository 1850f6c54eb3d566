"""The language model: an embedding, a causal depthwise convolution, a GRU and a linear read-out."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import pallas_ops

Params = dict[str, Any]

_BYTES, _FEATURES, _TAPS = 256, 64, 4
_TEMPERATURE = 0.7


def init(hidden: int, rng: np.random.Generator) -> Params:
    def normal(*shape: int, fan_in: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32) * fan_in**-0.5

    return {
        "embedding": normal(_BYTES, _FEATURES, fan_in=1),
        "taps": normal(1, _TAPS, 1, _FEATURES, fan_in=4 * _TAPS),
        "gru": {
            "kernel": normal(_FEATURES, 3 * hidden, fan_in=_FEATURES),
            "recurrent_kernel": normal(hidden, 3 * hidden, fan_in=hidden),
            "bias": np.zeros(3 * hidden, np.float32),
            "recurrent_bias": np.zeros(3 * hidden, np.float32),
        },
        "readout": normal(hidden, _BYTES, fan_in=hidden),
    }


def _features(params: Params, tokens: jax.Array, implementation: Any) -> jax.Array:
    x = params["embedding"][tokens]
    causal: dict[str, Any] = {"padding": ((0, 0), (_TAPS - 1, 0)), "feature_group_count": _FEATURES}
    return x + pallas_ops.conv2d(x[:, None], params["taps"], **causal, implementation=implementation)[:, 0]


def loss(params: Params, windows: jax.typing.ArrayLike, implementation: Any) -> jax.Array:
    """The mean cross-entropy of each next byte, in bits."""
    tokens = jnp.asarray(windows, jnp.int32)
    x = _features(params, tokens[:, :-1], implementation)
    _, states = pallas_ops.gru(x, **params["gru"], implementation=implementation)
    return optax.softmax_cross_entropy_with_integer_labels(states @ params["readout"], tokens[:, 1:]).mean() / np.log(2)


@functools.partial(jax.jit, static_argnames="length")
def sample(params: Params, prompt: jax.Array, key: jax.Array, length: int) -> jax.Array:
    """Continues `prompt`, which is at least as long as the convolution, by `length` bytes."""
    tokens = prompt.astype(jnp.int32)[None]

    def step(state: Any, key: jax.Array) -> Any:
        carry, recent = state
        token = jax.random.categorical(key, carry @ params["readout"] / _TEMPERATURE).astype(jnp.int32)
        recent = jnp.concatenate([recent[:, 1:], token[:, None]], 1)
        carry, _ = pallas_ops.gru(_features(params, recent, "xla")[:, -1:], **params["gru"], initial_carry=carry)
        return (carry, recent), token[0]

    carry, _ = pallas_ops.gru(_features(params, tokens, "xla"), **params["gru"])
    return jax.lax.scan(step, (carry, tokens[:, -_TAPS:]), jax.random.split(key, length))[1].astype(jnp.uint8)

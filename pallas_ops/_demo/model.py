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
        "taps": normal(_TAPS, _FEATURES, fan_in=4 * _TAPS),
        "gru": {
            "kernel": normal(_FEATURES, 3 * hidden, fan_in=_FEATURES),
            "recurrent_kernel": normal(hidden, 3 * hidden, fan_in=hidden),
            "bias": np.zeros(3 * hidden, np.float32),
            "recurrent_bias": np.zeros(3 * hidden, np.float32),
        },
        "readout": normal(hidden, _BYTES, fan_in=hidden),
    }


def _layers(params: Params, tokens: jax.Array, carries: Any = (None, None), implementation: Any = None) -> Any:
    """The carries of the convolution and of the GRU, and the GRU's states."""
    x = params["embedding"][tokens]
    recent, mixed = pallas_ops.causal_conv1d(x, params["taps"], initial_carry=carries[0], implementation=implementation)
    last, states = pallas_ops.gru(x + mixed, **params["gru"], initial_carry=carries[1], implementation=implementation)
    return (recent, last), states


def loss(params: Params, windows: jax.typing.ArrayLike, implementation: Any) -> jax.Array:
    """The mean cross-entropy of each next byte, in bits."""
    tokens = jnp.asarray(windows, jnp.int32)
    _, states = _layers(params, tokens[:, :-1], implementation=implementation)
    return optax.softmax_cross_entropy_with_integer_labels(states @ params["readout"], tokens[:, 1:]).mean() / np.log(2)


@functools.partial(jax.jit, static_argnames="length")
def sample(params: Params, prompt: jax.Array, key: jax.Array, length: int) -> jax.Array:
    """Continues `prompt` by `length` bytes."""

    def step(carries: Any, key: jax.Array) -> Any:
        token = jax.random.categorical(key, carries[1] @ params["readout"] / _TEMPERATURE).astype(jnp.int32)
        return _layers(params, token[:, None], carries)[0], token[0]

    carries, _ = _layers(params, prompt.astype(jnp.int32)[None])
    return jax.lax.scan(step, carries, jax.random.split(key, length))[1].astype(jnp.uint8)

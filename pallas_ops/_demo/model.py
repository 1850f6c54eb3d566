"""The language model: an embedding, a causal depthwise convolution, a GRU and a linear read-out."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

import pallas_ops

_BYTES = 256
_FEATURES = 64
_TAPS = 4
_TEMPERATURE = 0.7


class Params(NamedTuple):
    embedding: jax.Array
    taps: jax.Array
    kernel: jax.Array
    recurrent_kernel: jax.Array
    bias: jax.Array
    recurrent_bias: jax.Array
    readout: jax.Array


class _Carry(NamedTuple):
    """What the layers remember of the bytes so far."""

    recent: jax.Array  # the convolution's last inputs
    state: jax.Array  # the GRU's


def init(hidden: int, rng: np.random.Generator) -> Params:
    def normal(*shape: int, fan_in: int) -> jax.Array:
        return jax.device_put(rng.standard_normal(shape, np.float32) * fan_in**-0.5)

    return Params(
        embedding=normal(_BYTES, _FEATURES, fan_in=1),
        taps=normal(_TAPS, _FEATURES, fan_in=4 * _TAPS),
        kernel=normal(_FEATURES, 3 * hidden, fan_in=_FEATURES),
        recurrent_kernel=normal(hidden, 3 * hidden, fan_in=hidden),
        bias=jnp.zeros(3 * hidden, jnp.float32),
        recurrent_bias=jnp.zeros(3 * hidden, jnp.float32),
        readout=normal(hidden, _BYTES, fan_in=hidden),
    )


def _layers(params: Params, tokens: jax.Array, carry: _Carry | None = None) -> tuple[_Carry, jax.Array]:
    """The carry after `tokens`, and the GRU's state at each of them."""
    recent, state = carry or (None, None)
    x = params.embedding[tokens]
    recent, mixed = pallas_ops.causal_conv1d(x, params.taps, initial_carry=recent)
    state, states = pallas_ops.gru(
        x + mixed, params.kernel, params.recurrent_kernel, params.bias, params.recurrent_bias, initial_carry=state
    )
    return _Carry(recent, state), states


def loss(params: Params, windows: ArrayLike) -> jax.Array:
    """The mean cross-entropy of each next byte, in bits."""
    tokens = jnp.asarray(windows, jnp.int32)
    _, states = _layers(params, tokens[:, :-1])
    nats = optax.softmax_cross_entropy_with_integer_labels(states @ params.readout, tokens[:, 1:])
    return nats.mean() / np.log(2)


@functools.partial(jax.jit, static_argnames="length")
def sample(params: Params, prompt: jax.Array, key: jax.Array, length: int) -> jax.Array:
    """Continues `prompt` by `length` bytes."""

    def step(carry: _Carry, key: jax.Array) -> tuple[_Carry, jax.Array]:
        token = jax.random.categorical(key, carry.state @ params.readout / _TEMPERATURE).astype(jnp.int32)
        carry, _ = _layers(params, token[:, None], carry)
        return carry, token[0]

    carry, _ = _layers(params, prompt.astype(jnp.int32)[None])
    _, tokens = jax.lax.scan(step, carry, jax.random.split(key, length))
    return tokens.astype(jnp.uint8)

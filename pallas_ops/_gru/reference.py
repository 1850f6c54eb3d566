"""The GRU in plain JAX: the XLA path, and the specification of the kernels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# On a GPU each iteration of a loop costs launches that unrolling shares: 8 steps halve the time, and more gain little.
_GPU_UNROLL = 8


class Sequences(NamedTuple):
    x: Any  # [..., T, I], or the input gates [..., T, 3H] if there is no `kernel`
    initial_carry: Any  # [..., H] in the state's dtype, or None
    lengths: Any  # [...] int32 within 0..T, or None
    resets: Any  # [..., T] bool, or None


class Weights(NamedTuple):
    kernel: Any  # [I, 3H] in the dtype of `x`, or None
    recurrent_kernel: Any  # [H, 3H] in the dtype of `x`
    bias: Any  # [3H] in the state's dtype, or None
    recurrent_bias: Any  # likewise


def state_dtype(dtype: Any) -> Any:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def _plus(x: jax.Array, bias: jax.Array | None) -> jax.Array:
    return x if bias is None else x + jnp.expand_dims(bias, range(x.ndim - 1))


def gru(data: Sequences, weights: Weights, *, reverse: bool, precision: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the final state `[..., H]` and the outputs `[..., T, H]`."""
    x = jnp.moveaxis(data.x, -2, 0)
    dtype, wide, hidden = x.dtype, state_dtype(x.dtype), len(weights.recurrent_kernel)
    resets = None if data.resets is None else jnp.moveaxis(data.resets, -1, 0)[..., None]
    valid = None
    if data.lengths is not None:
        valid = jnp.expand_dims(jnp.arange(len(x)), range(1, x.ndim)) < data.lengths[None, ..., None]
        x = jnp.where(valid, x, 0)  # A NaN in the padding would reach the gradients as 0 * NaN.
    gates = x if weights.kernel is None else jnp.matmul(x, weights.kernel, precision=precision)
    # Narrowed inside the loop, so that its gradient is summed over time in the wide dtype.
    recurrent_kernel = weights.recurrent_kernel.astype(wide)

    def step(held: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        gates, valid, reset = inputs
        h = held if reset is None else jnp.where(reset, 0, held)
        h = h if valid is None else jnp.where(valid, h, 0)
        product = jnp.dot(h.astype(dtype), recurrent_kernel.astype(dtype), precision=precision)
        a_r, a_z, a_n = jnp.split(_plus(gates.astype(wide), weights.bias), 3, axis=-1)
        b_r, b_z, b_n = jnp.split(_plus(product.astype(wide), weights.recurrent_bias), 3, axis=-1)
        r = jax.nn.sigmoid(a_r + b_r)
        z = jax.nn.sigmoid(a_z + b_z)
        n = jnp.tanh(a_n + r * b_n)
        h = (1 - z) * n + z * h
        if valid is None:
            return h, h.astype(dtype)
        return jnp.where(valid, h, held), jnp.where(valid, h, 0).astype(dtype)

    start = data.initial_carry
    if start is None:
        start = jnp.zeros_like(gates.sum(0)[..., :hidden], wide)  # Only the type of the sum is used: its sharding.
    unroll = _GPU_UNROLL if jax.default_backend() == "gpu" else 1
    carry, outputs = lax.scan(step, start, (gates, valid, resets), reverse=reverse, unroll=unroll)
    return carry, jnp.moveaxis(outputs, 0, -2)

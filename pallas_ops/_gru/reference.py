"""The GRU in plain JAX: the XLA path, and the specification of the kernels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# On a GPU each iteration of a loop costs launches that unrolling shares: 8 steps halve the time, and more gain little.
_GPU_UNROLL = 8


class Sequences(NamedTuple):
    x: Any  # [..., T, I], or the input gates [..., T, 3H] if there is no `kernel`
    initial_carry: Any  # [..., H], or None
    lengths: Any  # [...] int32 within 0..T, or None
    resets: Any  # [..., T] bool, or None


class Weights(NamedTuple):
    kernel: Any  # [I, 3H] in the dtype of `x`, or None
    recurrent_kernel: Any  # [H, 3H] in the dtype of `x`
    bias: Any  # [3H], or None
    recurrent_bias: Any  # [3H], or None


def state_dtype(dtype: Any) -> Any:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def carry_dtype(data: Sequences) -> Any:
    return (data.x if data.initial_carry is None else data.initial_carry).dtype


def _plus(x: jax.Array, bias: jax.Array | None) -> jax.Array:
    return x if bias is None else x + jnp.expand_dims(bias, range(x.ndim - 1))


def _gate_sums(dtype: Any, gates: jax.Array, product: jax.Array, biases: Any) -> list[jax.Array]:
    """The part of a step that is linear."""
    gates, product, biases = jax.tree.map(lambda x: x.astype(dtype), (gates, product, biases))
    a_r, a_z, a_n = jnp.split(_plus(gates, biases[0]), 3, axis=-1)
    b_r, b_z, b_n = jnp.split(_plus(product, biases[1]), 3, axis=-1)
    return [a_r + b_r, a_z + b_z, a_n, b_n]


def _next_state(h: jax.Array, sums: list[jax.Array]) -> jax.Array:
    r, z, a_n, b_n = jax.nn.sigmoid(sums[0]), jax.nn.sigmoid(sums[1]), *sums[2:]
    return (1 - z) * jnp.tanh(a_n + r * b_n) + z * h


def _cell(h: jax.Array, _narrow_h: jax.Array, *terms: Any) -> jax.Array:
    return _next_state(h, _gate_sums(h.dtype, *terms))


_narrow_cell = jax.custom_jvp(_cell)


@_narrow_cell.defjvp
def _narrow_cell_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    """Keeps the saved state and the gates' derivatives in 16 bits, as the kernels do.

    A large layer's step is bound by its bytes. Without the barrier, XLA hands float32 from one fusion to the next.
    """
    h, narrow_h, *terms = primals
    d_sums = lax.optimization_barrier(_gate_sums(narrow_h.dtype, *tangents[2:]))
    point = narrow_h.astype(h.dtype), _gate_sums(h.dtype, *terms)
    return _narrow_cell(*primals), jax.jvp(_next_state, point, (tangents[0], [d.astype(h.dtype) for d in d_sums]))[1]


def gru(data: Sequences, weights: Weights, *, reverse: bool, precision: Any) -> tuple[jax.Array, jax.Array]:
    """Returns the final state `[..., H]` and the outputs `[..., T, H]`."""
    x = jnp.moveaxis(data.x, -2, 0)
    dtype, wide, hidden = x.dtype, state_dtype(x.dtype), len(weights.recurrent_kernel)
    backend = jax.default_backend()
    narrow = wide if backend == "cpu" else dtype  # A CPU's 16-bit products round their partial sums.

    def multiply(rows: jax.Array, matrix: jax.Array) -> jax.Array:
        return jnp.matmul(rows.astype(narrow), matrix.astype(narrow), precision=precision)

    resets = None if data.resets is None else jnp.moveaxis(data.resets, -1, 0)[..., None]
    valid = None
    if data.lengths is not None:
        valid = lax.broadcasted_iota(jnp.int32, (x.shape[0], *[1] * (x.ndim - 1)), 0) < data.lengths[None, ..., None]
        x = jnp.where(valid, x, 0)  # A NaN in the padding would reach the gradients as 0 * NaN.
    gates = x if weights.kernel is None else multiply(x, weights.kernel)
    # What the loop reads in every step enters it wide, so that its gradient is summed over time in the wide dtype.
    recurrent_kernel = weights.recurrent_kernel.astype(wide)
    biases = jax.tree.map(lambda bias: bias.astype(wide), (weights.bias, weights.recurrent_bias))
    # The cell's wide intermediates cost more to store than to recompute.
    cell = jax.checkpoint(_cell if narrow == wide else _narrow_cell, prevent_cse=False)

    def step(held: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        gates, valid, reset = inputs
        h = held if reset is None else jnp.where(reset, 0, held)
        h = h if valid is None else jnp.where(valid, h, 0)
        narrow_h = h.astype(narrow)
        h = cell(h, narrow_h, gates, multiply(narrow_h, recurrent_kernel), biases)
        if valid is None:
            return h, h.astype(dtype)
        return jnp.where(valid, h, held), jnp.where(valid, h, 0).astype(dtype)

    start = data.initial_carry
    if start is None:
        start = jnp.zeros_like(gates.sum(0)[..., :hidden])  # Only the type of the sum is used: its sharding.
    unroll = _GPU_UNROLL if backend == "gpu" else 1
    carry, outputs = lax.scan(step, start.astype(wide), (gates, valid, resets), reverse=reverse, unroll=unroll)
    return carry.astype(carry_dtype(data)), jnp.moveaxis(outputs, 0, -2)

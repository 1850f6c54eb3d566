"""The GRU in plain JAX: the XLA path, and the specification of the kernels."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core.activations import sigmoid, tanh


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


class Slopes(NamedTuple):
    """Of the next state, by each gate's input and by the state before."""

    r: Any
    z: Any
    a_n: Any
    b_n: Any
    h: Any


def slopes_of(h: Any, r: Any, update: Any, n: Any, b_n: Any) -> Slopes:
    z, a_n = 1 - update, update * (1 - n * n)
    return Slopes(r=a_n * r * (b_n - b_n * r), z=(h - n) * (update * z), a_n=a_n, b_n=a_n * r, h=z)


def state_dtype(dtype: Any) -> Any:
    return jnp.dtype(jnp.float64 if dtype == jnp.float64 else jnp.float32)


def carry_dtype(data: Sequences) -> Any:
    return (data.x if data.initial_carry is None else data.initial_carry).dtype


def _unroll() -> int:
    """On a GPU each iteration costs launches that unrolling shares: 8 steps halve the time, and more gain little."""
    return 8 if jax.default_backend() == "gpu" else 1


def _plus(x: jax.Array, bias: jax.Array | None) -> jax.Array:
    return x if bias is None else x + jnp.expand_dims(bias, range(x.ndim - 1))


def _gate_sums(dtype: Any, gates: jax.Array, product: jax.Array, biases: Any) -> list[jax.Array]:
    """The part of a step that is linear."""
    gates, product, biases = jax.tree.map(lambda x: x.astype(dtype), (gates, product, biases))
    a_r, a_z, a_n = jnp.split(_plus(gates, biases[0]), 3, axis=-1)
    b_r, b_z, b_n = jnp.split(_plus(product, biases[1]), 3, axis=-1)
    return [a_r + b_r, a_z + b_z, a_n, b_n]


def _gates(sums: list[jax.Array]) -> list[jax.Array]:
    """r, 1 - z, n and b_n. Subtracting z from 1 would cancel where the memory is long."""
    r, a_n, b_n = sigmoid(sums[0]), *sums[2:]
    return [r, sigmoid(-sums[1]), tanh(a_n + r * b_n), b_n]


def _next_state(h: jax.Array, sums: list[jax.Array]) -> jax.Array:
    _, update, n, _ = _gates(sums)
    return update * n + sigmoid(sums[1]) * h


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


def gru(data: Sequences, weights: Weights, *, reverse: bool, precision: Any, save: bool = False) -> list[jax.Array]:
    """Returns the final state `[..., H]` and the outputs `[..., T, H]`.

    If `save`, the state that each step started from and its `_gates` follow, each shaped as the outputs.
    """
    x = jnp.moveaxis(data.x, -2, 0)
    dtype, wide, hidden = x.dtype, state_dtype(x.dtype), len(weights.recurrent_kernel)
    narrow = wide if jax.default_backend() == "cpu" else dtype  # A CPU's 16-bit products round their partial sums.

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

    def step(held: jax.Array, inputs: Any) -> tuple[jax.Array, list[jax.Array]]:
        gates, valid, reset = inputs
        h = held if reset is None else jnp.where(reset, 0, held)
        h = h if valid is None else jnp.where(valid, h, 0)
        narrow_h = h.astype(narrow)
        terms = gates, multiply(narrow_h, recurrent_kernel), biases
        saved = [h, *_gates(_gate_sums(wide, *terms))] if save else []
        h = output = cell(h, narrow_h, *terms)
        if valid is not None:
            h, output = jnp.where(valid, h, held), jnp.where(valid, h, 0)
        return h, [y.astype(dtype) for y in (output, *saved)]

    start = data.initial_carry
    if start is None:
        start = jnp.zeros_like(gates.sum(0)[..., :hidden])  # Only the type of the sum is used: its sharding.
    carry, outputs = lax.scan(step, start.astype(wide), (gates, valid, resets), reverse=reverse, unroll=_unroll())
    return [carry.astype(carry_dtype(data)), *(jnp.moveaxis(y, 0, -2) for y in outputs)]


def linearized(
    data: Sequences, weights: Weights, kept: Any, d_data: Sequences, d: Weights, *, reverse: bool, precision: Any
) -> list[jax.Array]:
    """The tangents of one sequence's results, from what it saved. None stands for a tangent of zero."""
    steps, wide = len(data.x), state_dtype(data.x.dtype)
    valid = jnp.arange(steps, dtype=jnp.int32)[:, None] < (steps if data.lengths is None else data.lengths)
    goes_on = valid if data.resets is None else valid & ~data.resets[:, None]
    x, previous, *gates = (jnp.where(valid, array, 0) for array in (data.x, *kept))

    def multiply(rows: Any, matrix: Any) -> Any:
        if rows is None or matrix is None:
            return None
        return jnp.matmul(rows.astype(x.dtype), matrix, precision=precision, preferred_element_type=wide)

    def total(*terms: Any) -> jax.Array | None:
        given = [jnp.broadcast_to(t.astype(wide), (steps, t.shape[-1])) for t in terms if t is not None]
        return functools.reduce(jnp.add, given) if given else None

    d_a = total(
        d_data.x if weights.kernel is None else multiply(d_data.x, weights.kernel), multiply(x, d.kernel), d.bias
    )
    d_b = total(multiply(previous, d.recurrent_kernel), d.recurrent_bias)

    def step(held: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        valid, goes_on, kept, d_a, d_b = inputs
        s, d_h = slopes_of(*(array.astype(wide) for array in kept)), jnp.where(goes_on, held, 0)
        new = s.h * d_h
        for terms, last in ((d_a, s.a_n), (d_b, s.b_n), (multiply(d_h, weights.recurrent_kernel), s.b_n)):
            if terms is not None:
                new += sum(map(jnp.multiply, (s.r, s.z, last), jnp.split(terms, 3)))
        return jnp.where(valid, new, held), jnp.where(valid, new, 0).astype(x.dtype)

    inputs = valid, goes_on, [previous, *gates], d_a, d_b
    start = jnp.zeros_like(previous[0], wide) if d_data.initial_carry is None else d_data.initial_carry.astype(wide)
    carry, outputs = lax.scan(step, start, inputs, reverse=reverse, unroll=_unroll())
    return [carry.astype(carry_dtype(data)), outputs]

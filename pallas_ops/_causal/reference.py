"""The causal convolution in plain JAX: a sum of shifted, masked slices."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core.activations import sigmoid
from pallas_ops._core.precision import widened


class Sequences(NamedTuple):
    x: Any  # [..., T, C]
    initial_carry: Any  # [..., K - 1, C], or None
    segments: Any  # [..., T] int32, or None
    lengths: Any  # [...] int32 within 0..T, or None


class Weights(NamedTuple):
    kernel: Any  # [K, C], in the outputs' dtype
    bias: Any  # [C], or None


def carry_dtype(data: Sequences, weights: Weights) -> Any:
    return (weights.kernel if data.initial_carry is None else data.initial_carry).dtype


def convolve(data: Sequences, weights: Weights, *, silu: bool) -> list[jax.Array]:
    """The outputs, and the carry."""
    steps, history, axis = data.x.shape[-2], len(weights.kernel) - 1, data.x.ndim - 2
    wide = widened(weights.kernel.dtype)
    x, kernel = data.x.astype(wide), weights.kernel.astype(wide)
    valid = None
    if data.lengths is not None:
        valid = (lax.broadcasted_iota(jnp.int32, (*[1] * axis, steps), axis) < data.lengths[..., None])[..., None]
        x = jnp.where(valid, x, 0)
    if data.initial_carry is None:
        inputs = _after_zeros(x, history, axis)
    else:
        inputs = jnp.concatenate([data.initial_carry.astype(wide), x], axis)
    starts = None  # for each of `inputs`, whether a segment starts there
    if data.segments is not None and steps != 0:
        starts = _after_zeros(data.segments[..., 1:] != data.segments[..., :-1], history + 1, axis)[..., None]

    total, is_cut = x * lax.expand_dims(kernel[history], range(axis + 1)), None
    for tap in reversed(range(history)):
        shifted = lax.slice_in_dim(inputs, tap, tap + steps, axis=axis)
        if starts is not None:
            is_start = lax.slice_in_dim(starts, tap + 1, tap + 1 + steps, axis=axis)
            is_cut = is_start if is_cut is None else is_cut | is_start
            shifted = jnp.where(is_cut, 0, shifted)
        total += shifted * lax.expand_dims(kernel[tap], range(axis + 1))
    if weights.bias is not None:
        total += lax.expand_dims(weights.bias.astype(wide), range(axis + 1))
    if silu:
        total = total if valid is None else jnp.where(valid, total, 0)  # A zero cotangent does not cancel a NaN slope.
        total *= sigmoid(total)
    outputs = total if valid is None else jnp.where(valid, total, 0)

    carry = _last(inputs, history, data.lengths)
    if starts is not None and history > 1:
        later = _last(starts, history - 1, None if data.lengths is None else data.lengths + 1)
        is_cut = jnp.concatenate([lax.cummax(later.astype(jnp.int8), axis, True) > 0, later[..., :1, :] & False], axis)
        carry = jnp.where(is_cut, 0, carry)
    return [outputs.astype(weights.kernel.dtype), carry.astype(carry_dtype(data, weights))]


def _after_zeros(array: jax.Array, count: int, axis: int) -> jax.Array:
    return jnp.pad(array, [(count * (n == axis), 0) for n in range(array.ndim)])


def _last(rows: jax.Array, count: int, first: jax.Array | None) -> jax.Array:
    """`count` steps of `[..., steps, C]`: those from each row's `first`, or else the last ones."""
    if first is None or count == 0:
        return rows[..., rows.shape[-2] - count :, :]
    take: Any = functools.partial(lax.dynamic_slice_in_dim, slice_size=count, allow_negative_indices=False)
    for _ in first.shape:
        take = jax.vmap(take)
    return take(rows, first)

"""The causal convolution in plain JAX: a sum of shifted, masked slices."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core.activations import sigmoid
from pallas_ops._core.precision import widened


class Sequences[T](NamedTuple):
    """The arguments that have batch axes: their arrays, or something for each, such as a pointer.

    At most one of `segment_ids` and `resets` is given.
    """

    x: T  # [..., T, C]
    initial_carry: T | None  # [..., K - 1, C]
    segment_ids: T | None  # [..., T] int32
    resets: T | None  # [..., T] int32, 1 at the first step of a segment and else 0
    lengths: T | None  # [...] int32 within 0..T


class Weights[T](NamedTuple):
    """The arguments that the batch shares."""

    kernel: T  # [K, C], in the outputs' dtype
    bias: T | None  # [C]


def carry_dtype(data: Sequences[jax.Array], weights: Weights[jax.Array]) -> np.dtype:
    return (weights.kernel if data.initial_carry is None else data.initial_carry).dtype


def convolve(data: Sequences[jax.Array], weights: Weights[jax.Array], *, silu: bool) -> list[jax.Array]:
    """The outputs, and the carry."""
    time_axis = data.x.ndim - 2
    steps = data.x.shape[time_axis]
    history = len(weights.kernel) - 1
    wide = widened(weights.kernel.dtype)
    x = data.x.astype(wide)
    kernel = weights.kernel.astype(wide)

    def per_channel(weight: jax.Array) -> jax.Array:
        return lax.expand_dims(weight, range(time_axis + 1))

    valid = None
    if data.lengths is not None:
        positions = lax.broadcasted_iota(jnp.int32, (*[1] * time_axis, steps), time_axis)
        valid = (positions < data.lengths[..., None])[..., None]
        x = jnp.where(valid, x, 0)
    if data.initial_carry is None:
        inputs = _after_zeros(x, history, time_axis)
    else:
        inputs = jnp.concatenate([data.initial_carry.astype(wide), x], time_axis)
    starts = _segment_starts(data, history)

    total = x * per_channel(kernel[history])
    is_cut = None  # for each step, whether a segment starts after the input that `tap` meets
    for tap in reversed(range(history)):
        shifted = lax.slice_in_dim(inputs, tap, tap + steps, axis=time_axis)
        if starts is not None:
            is_start = lax.slice_in_dim(starts, tap + 1, tap + 1 + steps, axis=time_axis)
            is_cut = is_start if is_cut is None else is_cut | is_start
            shifted = jnp.where(is_cut, 0, shifted)
        total += shifted * per_channel(kernel[tap])
    if weights.bias is not None:
        total += per_channel(weights.bias.astype(wide))
    if silu:
        total = total if valid is None else jnp.where(valid, total, 0)  # A zero cotangent does not cancel a NaN slope.
        total *= sigmoid(total)
    outputs = total if valid is None else jnp.where(valid, total, 0)

    carry = _carry(inputs, starts, data.lengths, history)
    return [outputs.astype(weights.kernel.dtype), carry.astype(carry_dtype(data, weights))]


def _segment_starts(data: Sequences[jax.Array], history: int) -> jax.Array | None:
    """`[..., history + T, 1]`: whether a segment starts at each input, counting those of the initial carry."""
    time_axis = data.x.ndim - 2
    if data.resets is not None:
        return _after_zeros(data.resets != 0, history, time_axis)[..., None]
    if data.segment_ids is not None and data.x.shape[time_axis] != 0:
        changes = data.segment_ids[..., 1:] != data.segment_ids[..., :-1]
        return _after_zeros(changes, history + 1, time_axis)[..., None]
    return None


def _carry(inputs: jax.Array, starts: jax.Array | None, lengths: jax.Array | None, history: int) -> jax.Array:
    """The last `history` valid inputs, with zeros for those of an earlier segment than the newest one's."""
    carry = _window(inputs, history, lengths)
    if starts is None or history <= 1:
        return carry
    time_axis = inputs.ndim - 2
    next_starts = _window(starts, history - 1, None if lengths is None else lengths + 1)
    any_later_starts = lax.cummax(next_starts.astype(jnp.int8), time_axis, reverse=True) > 0
    newest = next_starts[..., :1, :] & False  # which nothing follows
    return jnp.where(jnp.concatenate([any_later_starts, newest], time_axis), 0, carry)


def _after_zeros(array: jax.Array, count: int, axis: int) -> jax.Array:
    return jnp.pad(array, [(count if n == axis else 0, 0) for n in range(array.ndim)])


def _window(rows: jax.Array, count: int, first: jax.Array | None) -> jax.Array:
    """`count` steps of `[..., steps, C]`: those from each row's `first`, or else the last ones."""
    if first is None or count == 0:
        return rows[..., rows.shape[-2] - count :, :]
    if first.ndim == 0:
        return lax.dynamic_slice_in_dim(rows, first, count, allow_negative_indices=False)
    return jax.vmap(_window, (0, None, 0))(rows, count, first)

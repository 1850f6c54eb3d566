"""Checks a recurrent layer's arguments, and brings them to the form that `Sequences` and `Weights` describe."""

from typing import Any

import jax
import jax.numpy as jnp

from pallas_ops._core import checks, masks
from pallas_ops._core.precision import widened
from pallas_ops._rnn.cell import Cell
from pallas_ops._rnn.reference import Sequences, Weights


def checked(cell: Cell, data: Sequences, weights: Weights, time_major: bool) -> tuple[Sequences, Weights, list[Any]]:
    """Also returns the dtype that each state goes back in."""
    weights = _weights(cell, weights)
    data = _sequences(cell, data, weights, time_major)
    dtype = jnp.result_type(data.x, *jax.tree.leaves(weights))
    carry_dtypes = [state.dtype for state in data.initial_carry] if data.initial_carry else [dtype] * cell.states

    def readable(array: jax.Array) -> jax.Array:
        """The kernels widen any dtype of theirs as they load it, which saves a launch."""
        return array.astype(widened(dtype)) if checks.dtype_limit(array.dtype) else array

    data = data._replace(x=data.x.astype(dtype), initial_carry=jax.tree.map(readable, data.initial_carry))
    matrices = jax.tree.map(lambda matrix: matrix.astype(dtype), weights[:2])
    return data, Weights(*matrices, *jax.tree.map(readable, weights[2:])), carry_dtypes


def states(cell: Cell, carry: Any) -> tuple[jax.Array, ...]:
    """The arrays of a user's `initial_carry`."""
    if cell.states == 1:
        return (checks.float_array("initial_carry", carry),)
    if not isinstance(carry, tuple | list) or len(carry) != cell.states:
        given = f"an array of shape {carry.shape}" if hasattr(carry, "shape") else f"a {type(carry).__name__}"
        raise ValueError(f"initial_carry must be the pair (c, h), but got {given}.")
    return tuple(checks.float_array("initial_carry", state) for state in carry)


def _torch_hint(cell: Cell) -> str:
    return f" That is PyTorch's layout: pallas_ops.convert.{cell.name}_from_torch converts its weights."


def _weights(cell: Cell, weights: Weights) -> Weights:
    recurrent = checks.float_array("recurrent_kernel", weights.recurrent_kernel)
    if recurrent.ndim != 2 or recurrent.shape[1] != cell.gates * recurrent.shape[0] or not recurrent.size:
        message = f"recurrent_kernel must have shape [H, {cell.gates}H] with H >= 1, but got {recurrent.shape}."
        if recurrent.ndim == 2 and recurrent.size:
            rows, columns = recurrent.shape
            message += f" Expected {(columns, rows)}.{_torch_hint(cell)}" * (rows == cell.gates * columns)
            message += {3: " That is a GRU's.", 4: " That is an LSTM's."}.get(columns / rows, "")  # type: ignore[call-overload]
        raise ValueError(message)
    biases, beside = {}, f"recurrent_kernel of shape {recurrent.shape}"
    for name in ("bias", "recurrent_bias"):
        if (value := getattr(weights, name)) is not None:
            biases[name] = checks.float_array(name, value)
            checks.require_shape(name, biases[name], recurrent.shape[1:], beside)
    return weights._replace(recurrent_kernel=recurrent, **biases)


def _sequences(cell: Cell, data: Sequences, weights: Weights, time_major: bool) -> Sequences:
    x_name = "input_gates" if weights.kernel is None else "x"
    x = checks.float_array(x_name, data.x)
    if x.ndim < 2:
        raise ValueError(f"{x_name} needs a time axis and a feature axis, but has shape {x.shape}.")
    hidden, gates = weights.recurrent_kernel.shape
    of_x, of_recurrent = f"{x_name} of shape {x.shape}", f"recurrent_kernel of shape {(hidden, gates)}"
    if weights.kernel is None:
        checks.require_shape(x_name, x, (*x.shape[:-1], gates), of_recurrent)
    else:
        hint = _torch_hint(cell) if weights.kernel.shape == (gates, x.shape[-1]) else ""
        checks.require_shape("kernel", weights.kernel, (x.shape[-1], gates), f"{of_x} and {of_recurrent}", hint)

    time_axis = 0 if time_major else x.ndim - 2
    steps, batch_shape = x.shape[time_axis], x.shape[1:-1] if time_major else x.shape[:-2]
    of_x += " (time-major)" * time_major
    carry = lengths = resets = None
    if data.initial_carry is not None:
        for state in (carry := states(cell, data.initial_carry)):
            checks.require_shape("initial_carry", state, (*batch_shape, hidden), f"{of_x} and {of_recurrent}")
    if data.lengths is not None:
        lengths = masks.lengths(data.lengths, steps)
        checks.require_shape("seq_lengths", lengths, batch_shape, of_x)
    if data.resets is not None:
        resets = masks.resets(data.resets)
        checks.require_shape("resets", resets, x.shape[:-1], of_x)
        resets = jnp.moveaxis(resets, time_axis, -1)
    return Sequences(jnp.moveaxis(x, time_axis, -2), carry, lengths, resets)

"""Checks a recurrent layer's arguments, and brings them to the form that `Sequences` and `Weights` describe."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_ops._core import checks, masks
from pallas_ops._core.precision import widened
from pallas_ops._rnn.arrays import Sequences, Weights, carry_dtypes
from pallas_ops._rnn.cell import Cell

type Carry = ArrayLike | Sequence[ArrayLike]  # a GRU's `h`, or an LSTM's `(c, h)`


class UserSequences(NamedTuple):
    """`Sequences` as the user gave them: unchecked, and perhaps time-major."""

    x: ArrayLike
    initial_carry: Carry | None
    lengths: ArrayLike | None
    resets: ArrayLike | None


class Checked(NamedTuple):
    data: Sequences[jax.Array]
    weights: Weights[jax.Array]
    carry_dtypes: list[np.dtype]  # that each state goes back to the user in


def checked(cell: Cell, given: UserSequences, given_weights: Weights[ArrayLike], time_major: bool) -> Checked:
    weights = _checked_weights(cell, given_weights)
    data = _checked_sequences(cell, given, weights, time_major)
    dtype = jnp.result_type(data.x, *jax.tree.leaves(weights))
    data = data._replace(x=data.x.astype(dtype))

    def readable[Tree](arrays: Tree) -> Tree:
        """The kernels widen any dtype of theirs as they load it, which saves a launch."""
        return jax.tree.map(lambda x: x.astype(widened(dtype)) if checks.dtype_limit(x.dtype) else x, arrays)

    weights = Weights(
        kernel=None if weights.kernel is None else weights.kernel.astype(dtype),
        recurrent_kernel=weights.recurrent_kernel.astype(dtype),
        bias=readable(weights.bias),
        recurrent_bias=readable(weights.recurrent_bias),
    )
    return Checked(data._replace(initial_carry=readable(data.initial_carry)), weights, carry_dtypes(cell, data))


def states(cell: Cell, carry: Carry) -> tuple[jax.Array, ...]:
    """The arrays of a user's `initial_carry`."""
    if cell.states == 1:
        return (checks.float_array("initial_carry", carry),)
    if not isinstance(carry, tuple | list) or len(carry) != cell.states:
        raise ValueError(f"initial_carry must be the pair (c, h), but got {_described(carry)}.")
    return tuple(checks.float_array("initial_carry", state) for state in carry)


def _described(carry: Carry) -> str:
    if isinstance(carry, tuple | list):
        return f"a {type(carry).__name__} of length {len(carry)}"
    return f"an array of shape {carry.shape}" if hasattr(carry, "shape") else f"a {type(carry).__name__}"


def _torch_hint(cell: Cell) -> str:
    return f" That is PyTorch's layout: pallas_ops.convert.{cell.name}_from_torch converts its weights."


def _recurrent_kernel_hint(cell: Cell, shape: tuple[int, ...]) -> str:
    """What a `recurrent_kernel` of the wrong shape may have been meant for."""
    if len(shape) != 2 or 0 in shape:
        return ""
    rows, columns = shape
    if rows == cell.gates * columns:
        return f" Expected {(columns, rows)}.{_torch_hint(cell)}"
    if columns == 3 * rows:
        return " That is a GRU's."
    if columns == 4 * rows:
        return " That is an LSTM's."
    return ""


def _checked_weights(cell: Cell, given: Weights[ArrayLike]) -> Weights[jax.Array]:
    """The shape of `kernel` is left for `_checked_sequences`, which knows that of `x`."""
    recurrent = checks.float_array("recurrent_kernel", given.recurrent_kernel)
    if recurrent.ndim != 2 or recurrent.shape[1] != cell.gates * recurrent.shape[0] or not recurrent.size:
        hint = _recurrent_kernel_hint(cell, recurrent.shape)
        raise ValueError(
            f"recurrent_kernel must have shape [H, {cell.gates}H] with H >= 1, but got {recurrent.shape}.{hint}"
        )

    def checked_bias(name: str, value: ArrayLike | None) -> jax.Array | None:
        if value is None:
            return None
        bias = checks.float_array(name, value)
        checks.require_shape(name, bias, recurrent.shape[1:], f"recurrent_kernel of shape {recurrent.shape}")
        return bias

    return Weights(
        kernel=None if given.kernel is None else checks.float_array("kernel", given.kernel),
        recurrent_kernel=recurrent,
        bias=checked_bias("bias", given.bias),
        recurrent_bias=checked_bias("recurrent_bias", given.recurrent_bias),
    )


def _checked_sequences(
    cell: Cell, given: UserSequences, weights: Weights[jax.Array], time_major: bool
) -> Sequences[jax.Array]:
    x_name = "input_gates" if weights.kernel is None else "x"
    x = checks.float_array(x_name, given.x)
    if x.ndim < 2:
        raise ValueError(f"{x_name} needs a time axis and a feature axis, but has shape {x.shape}.")
    hidden, gates = weights.recurrent_kernel.shape
    of_x = f"{x_name} of shape {x.shape}"
    of_recurrent = f"recurrent_kernel of shape {(hidden, gates)}"
    if weights.kernel is None:
        checks.require_shape(x_name, x, (*x.shape[:-1], gates), of_recurrent)
    else:
        hint = _torch_hint(cell) if weights.kernel.shape == (gates, x.shape[-1]) else ""
        checks.require_shape("kernel", weights.kernel, (x.shape[-1], gates), f"{of_x} and {of_recurrent}", hint)

    time_axis = 0 if time_major else x.ndim - 2
    batch_shape = x.shape[1:-1] if time_major else x.shape[:-2]
    if time_major:
        of_x += " (time-major)"
    carry = lengths = resets = None
    if given.initial_carry is not None:
        carry = states(cell, given.initial_carry)
        for state in carry:
            checks.require_shape("initial_carry", state, (*batch_shape, hidden), f"{of_x} and {of_recurrent}")
    if given.lengths is not None:
        lengths = masks.lengths(given.lengths, x.shape[time_axis])
        checks.require_shape("seq_lengths", lengths, batch_shape, of_x)
    if given.resets is not None:
        resets = masks.resets(given.resets)
        checks.require_shape("resets", resets, x.shape[:-1], of_x)
        resets = jnp.moveaxis(resets, time_axis, -1)
    return Sequences(jnp.moveaxis(x, time_axis, -2), carry, lengths, resets)

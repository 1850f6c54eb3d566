"""`gru` and `gru_scan`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_ops._core import binding, checks, masks
from pallas_ops._core.options import Implementation
from pallas_ops._core.precision import resolve_precision
from pallas_ops._gru.op import Gru
from pallas_ops._gru.reference import Sequences, Weights, state_dtype


def gru(
    x: ArrayLike,
    kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    recurrent_bias: ArrayLike | None = None,
    *,
    initial_carry: ArrayLike | None = None,
    seq_lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    precision: Any = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """Runs a GRU layer over whole sequences.

    With the gates in the order r, z, n, each step computes::

        a = x[t] @ kernel + bias    b = h @ recurrent_kernel + recurrent_bias
        r = sigmoid(a_r + b_r)      z = sigmoid(a_z + b_z)      n = tanh(a_n + r * b_n)
        h = (1 - z) * n + z * h

    Args:
      x: `[..., T, I]` with any number of batch axes, or `[T, ..., I]` if `time_major`.
      kernel: `[I, 3H]`.
      recurrent_kernel: `[H, 3H]`.
      bias: `[3H]`.
      recurrent_bias: `[3H]`.
      initial_carry: `[..., H]`; zeros by default.
      seq_lengths: `[...]` integers, clamped to 0..T. Past its length a row outputs zeros and holds its state.
      resets: Shaped as `x` without its last axis. Where non-zero, the state is zeroed before that step.
      reverse: Runs each row from its last valid step down to step 0. Outputs stay in input order.
      time_major: Whether time is the first axis of `x`, `resets` and the outputs.
      precision: Of the matrix products, as in `jax.numpy.dot`.
      implementation: `"mosaic"` for the kernels, `"xla"` for plain JAX, or None for the faster.

    Returns:
      The final state `[..., H]`, and the outputs, shaped as `x` with H features.
    """
    weights = Weights(checks.float_array("kernel", kernel), recurrent_kernel, bias, recurrent_bias)
    data = Sequences(x, initial_carry, seq_lengths, resets)
    return _run("gru", "x", data, weights, reverse, time_major, precision, implementation)


def gru_scan(
    input_gates: ArrayLike,
    recurrent_kernel: ArrayLike,
    recurrent_bias: ArrayLike | None = None,
    *,
    initial_carry: ArrayLike | None = None,
    seq_lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    precision: Any = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The recurrence of `gru` alone, on `input_gates = x @ kernel + bias` of shape `[..., T, 3H]`.

    The other arguments and the results are those of `gru`.
    """
    weights = Weights(None, recurrent_kernel, None, recurrent_bias)
    data = Sequences(input_gates, initial_carry, seq_lengths, resets)
    return _run("gru_scan", "input_gates", data, weights, reverse, time_major, precision, implementation)


def _run(
    name: str,
    x_name: str,
    data: Sequences,
    weights: Weights,
    reverse: bool,
    time_major: bool,
    precision: Any,
    implementation: Implementation,
) -> tuple[jax.Array, jax.Array]:
    reverse, time_major = checks.flag("reverse", reverse), checks.flag("time_major", time_major)
    precision = resolve_precision(precision)
    weights = _checked_weights(weights)
    data = _checked_sequences(x_name, data, weights, time_major)
    dtype = jnp.result_type(data.x, *jax.tree.leaves(weights))
    carry_dtype = dtype if data.initial_carry is None else data.initial_carry.dtype

    def readable(array: jax.Array | None) -> jax.Array | None:
        """The kernels widen any dtype of theirs as they load it, which saves a launch."""
        return array.astype(state_dtype(dtype)) if array is not None and checks.dtype_limit(array.dtype) else array

    data = data._replace(x=data.x.astype(dtype), initial_carry=readable(data.initial_carry))
    weights = Weights(*jax.tree.map(lambda w: w.astype(dtype), weights[:2]), *map(readable, weights[2:]))

    op = Gru(reverse, time_major, precision)
    carry, outputs = binding.run(name, implementation, op, data, weights, batch_ndim=data.x.ndim - 2)
    return carry.astype(carry_dtype), jnp.moveaxis(outputs, -2, 0) if time_major else outputs


def _checked_weights(weights: Weights) -> Weights:
    recurrent = checks.float_array("recurrent_kernel", weights.recurrent_kernel)
    if recurrent.ndim != 2 or recurrent.shape[1] != 3 * recurrent.shape[0] or not recurrent.size:
        message = f"recurrent_kernel must have shape [H, 3H] with H >= 1, but got {recurrent.shape}."
        if recurrent.ndim == 2 and recurrent.shape[0] == 3 * recurrent.shape[1] > 0:
            message += f" Expected {recurrent.shape[::-1]}.{_TORCH_HINT}"
        raise ValueError(message)
    biases = {}
    for name in ("bias", "recurrent_bias"):
        if (value := getattr(weights, name)) is not None:
            biases[name] = checks.float_array(name, value)
            checks.require_shape(
                name, biases[name], recurrent.shape[1:], f"recurrent_kernel of shape {recurrent.shape}"
            )
    return weights._replace(recurrent_kernel=recurrent, **biases)


def _checked_sequences(x_name: str, data: Sequences, weights: Weights, time_major: bool) -> Sequences:
    """Checks the data against the weights, and brings it to the form that `Sequences` describes."""
    x = checks.float_array(x_name, data.x)
    if x.ndim < 2:
        raise ValueError(f"{x_name} needs a time axis and a feature axis, but has shape {x.shape}.")
    hidden, gates = weights.recurrent_kernel.shape
    of_x, of_recurrent = f"{x_name} of shape {x.shape}", f"recurrent_kernel of shape {(hidden, gates)}"
    if weights.kernel is None:
        checks.require_shape(x_name, x, (*x.shape[:-1], gates), of_recurrent)
    else:
        hint = _TORCH_HINT if weights.kernel.shape == (gates, x.shape[-1]) else ""
        checks.require_shape("kernel", weights.kernel, (x.shape[-1], gates), f"{of_x} and {of_recurrent}", hint)

    time_axis = 0 if time_major else x.ndim - 2
    steps, batch_shape = x.shape[time_axis], x.shape[1:-1] if time_major else x.shape[:-2]
    of_x += " (time-major)" * time_major
    carry = lengths = resets = None
    if data.initial_carry is not None:
        carry = checks.float_array("initial_carry", data.initial_carry)
        checks.require_shape("initial_carry", carry, (*batch_shape, hidden), f"{of_x} and {of_recurrent}")
    if data.lengths is not None:
        lengths = masks.lengths(data.lengths, steps)
        checks.require_shape("seq_lengths", lengths, batch_shape, of_x)
    if data.resets is not None:
        resets = masks.resets(data.resets)
        checks.require_shape("resets", resets, x.shape[:-1], of_x)
        resets = jnp.moveaxis(resets, time_axis, -1)
    return Sequences(jnp.moveaxis(x, time_axis, -2), carry, lengths, resets)


_TORCH_HINT = " That is PyTorch's layout: pallas_ops.convert.gru_from_torch converts its weights."

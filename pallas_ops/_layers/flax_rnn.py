"""What the two `RNN` classes share: Flax's conventions on top of `gru` and `lstm`."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_ops._core import checks, compat, masks
from pallas_ops._core.options import Implementation
from pallas_ops._core.request import Request
from pallas_ops._layers import stack
from pallas_ops._rnn.api import gru, lstm


def obstacle(cell: Any, kinds: Mapping[type, Any]) -> str | None:
    """Why `cell` may compute something other than `gru` or `lstm`, as far as both Flax APIs agree."""
    if type(cell) not in kinds:
        return f"its cell is a {type(cell).__name__}, not Flax's own GRUCell, LSTMCell or OptimizedLSTMCell"
    if not (compat.is_same_jit(cell.gate_fn, jax.nn.sigmoid) and compat.is_same_jit(cell.activation_fn, jnp.tanh)):
        return "its cell's activations are not the defaults"
    return None


def left_to_flax(reason: str, inputs: Any, resets: ArrayLike | None, implementation: Implementation, call: Any) -> Any:
    """`call()`, which is Flax's own, unless that would ignore what the caller asked for."""
    if resets is not None:
        raise ValueError(f"RNN cannot take resets, because {reason}.")
    arrays = jax.tree.leaves(inputs)
    return Request.of("RNN", implementation, arrays).limited(reason).on_xla(arrays, call())


def settings(rnn: Any, **given: bool | None) -> dict[str, bool]:
    """Those of the call, or else of the module."""
    return {name: checks.flag(name, getattr(rnn, name) if value is None else value) for name, value in given.items()}


def step_shape(inputs: ArrayLike, time_major: bool) -> tuple[int, ...]:
    """The shape of `inputs` without its time axis."""
    shape = checks.as_array("inputs", inputs).shape
    if len(shape) < 2:
        raise ValueError(f"inputs needs a time axis and a feature axis, but has shape {shape}.")
    return shape[1:] if time_major else (*shape[:-2], shape[-1])


def run(
    rnn: Any,
    weights: stack.Weights,
    inputs: ArrayLike,
    carry: Any,
    seq_lengths: ArrayLike | None,
    resets: ArrayLike | None,
    *,
    return_carry: bool,
    time_major: bool,
    reverse: bool,
    keep_order: bool,
) -> Any:
    """What Flax's `RNN` returns. Its cells compute in their `dtype`, and then promote with the carry."""
    x, states = checks.as_array("inputs", inputs), jax.tree.leaves(carry)
    dtype = rnn.cell.dtype or jnp.result_type(x, *states, *jax.tree.leaves(weights))
    x, weights = jax.tree.map(lambda array: array.astype(dtype), (x, dict(weights)))
    op: Any = gru if type(rnn.cell).__name__ == "GRUCell" else lstm
    options = {"reverse": reverse, "time_major": time_major, "implementation": rnn.implementation}
    carry, outputs = op(x, **weights, initial_carry=carry, seq_lengths=seq_lengths, resets=resets, **options)
    if reverse and not keep_order:
        outputs = _flipped(outputs, seq_lengths, 0 if time_major else x.ndim - 2)
    outputs = outputs.astype(jnp.result_type(outputs, *states))
    return (carry, outputs) if return_carry else outputs


def _flipped(outputs: jax.Array, seq_lengths: ArrayLike | None, axis: int) -> jax.Array:
    """Each row's valid steps in reverse order, and then its padding."""
    if seq_lengths is None:
        return jnp.flip(outputs, axis)
    lengths = jnp.expand_dims(masks.lengths(seq_lengths, outputs.shape[axis]), (axis, -1))
    steps = jax.lax.broadcasted_iota(jnp.int32, (*outputs.shape[:-1], 1), axis)
    return jnp.take_along_axis(outputs, (lengths - 1 - steps) % steps.shape[axis], axis)

"""`gru`, `lstm` and their scans."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from pallas_ops._core import binding, checks
from pallas_ops._core.options import Implementation
from pallas_ops._core.precision import resolve_precision
from pallas_ops._core.request import Request
from pallas_ops._rnn import arguments
from pallas_ops._rnn.arguments import UserSequences
from pallas_ops._rnn.arrays import Sequences, Weights
from pallas_ops._rnn.cell import Cell
from pallas_ops._rnn.gru import Gru
from pallas_ops._rnn.lstm import Lstm
from pallas_ops._rnn.op import Rnn
from pallas_ops._rnn.reference import Recurrence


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
    precision: PrecisionLike = None,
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
    data = UserSequences(x, initial_carry, seq_lengths, resets)
    return _run(Gru(), data, weights, reverse, time_major, precision, implementation)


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
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The recurrence of `gru` alone, on `input_gates = x @ kernel + bias` of shape `[..., T, 3H]`.

    The other arguments and the results are those of `gru`.
    """
    weights = Weights(None, recurrent_kernel, None, recurrent_bias)
    data = UserSequences(input_gates, initial_carry, seq_lengths, resets)
    return _run(Gru(), data, weights, reverse, time_major, precision, implementation)


def lstm(
    x: ArrayLike,
    kernel: ArrayLike,
    recurrent_kernel: ArrayLike,
    bias: ArrayLike | None = None,
    recurrent_bias: ArrayLike | None = None,
    *,
    initial_carry: tuple[ArrayLike, ArrayLike] | None = None,
    seq_lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """Runs an LSTM layer over whole sequences.

    With the gates in the order i, f, g, o, and nothing added to the forget gate, each step computes::

        i, f, g, o = split(x[t] @ kernel + bias + h @ recurrent_kernel + recurrent_bias)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    Args:
      x: `[..., T, I]` with any number of batch axes, or `[T, ..., I]` if `time_major`.
      kernel: `[I, 4H]`.
      recurrent_kernel: `[H, 4H]`.
      bias: `[4H]`.
      recurrent_bias: `[4H]`.
      initial_carry: The pair `(c, h)`, each `[..., H]`; zeros by default. A reset zeroes both.

    The other arguments are those of `gru`.

    Returns:
      The final `(c, h)`, and the outputs, shaped as `x` with H features.
    """
    weights = Weights(checks.float_array("kernel", kernel), recurrent_kernel, bias, recurrent_bias)
    data = UserSequences(x, initial_carry, seq_lengths, resets)
    return _run(Lstm(), data, weights, reverse, time_major, precision, implementation)


def lstm_scan(
    input_gates: ArrayLike,
    recurrent_kernel: ArrayLike,
    recurrent_bias: ArrayLike | None = None,
    *,
    initial_carry: tuple[ArrayLike, ArrayLike] | None = None,
    seq_lengths: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    reverse: bool = False,
    time_major: bool = False,
    precision: PrecisionLike = None,
    implementation: Implementation = None,
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """The recurrence of `lstm` alone, on `input_gates = x @ kernel + bias` of shape `[..., T, 4H]`.

    The other arguments and the results are those of `lstm`.
    """
    weights = Weights(None, recurrent_kernel, None, recurrent_bias)
    data = UserSequences(input_gates, initial_carry, seq_lengths, resets)
    return _run(Lstm(), data, weights, reverse, time_major, precision, implementation)


def _run(cell: Cell, data: UserSequences, weights: Weights, reverse: bool, *settings: Any) -> Any:
    (carry,), outputs = directions(cell, [(data, weights, checks.flag("reverse", reverse))], *settings)
    return carry if cell.states > 1 else carry[0], outputs


def directions(
    cell: Cell,
    calls: Sequence[tuple[UserSequences, Weights, bool]],
    time_major: bool,
    precision: Any,
    implementation: Implementation,
) -> tuple[list[tuple[jax.Array, ...]], jax.Array]:
    """The states of each `(data, weights, reverse)`, and their outputs side by side.

    The calls have one `x`. Those of the same types share their launches.
    """
    time_major, precision = checks.flag("time_major", time_major), resolve_precision(precision)
    *inputs, carry_dtypes = zip(*(arguments.checked(cell, *call[:2], time_major) for call in calls), strict=True)
    pairs, is_checked = list(zip(*inputs, strict=True)), jax.debug_nans.value or jax.debug_infs.value
    ops = [Rnn(Recurrence(cell, call[2], precision), time_major, clears_padding=is_checked) for call in calls]
    name, batch_ndim = cell.name + "_scan" * (calls[0][1].kernel is None), pairs[0][0].x.ndim - 2

    def together() -> Any:
        if len(calls) == 1 or any(
            jax.tree.map(jax.typeof, pair) != jax.tree.map(jax.typeof, pairs[0]) for pair in pairs
        ):
            return None
        request = Request.of(name, implementation, jax.tree.leaves(pairs))
        if binding.screen(request, ops[0], *pairs[0], batch_ndim=batch_ndim).reason:
            return None
        op = dataclasses.replace(ops[0], recurrence=Recurrence(cell, False, precision))
        data, weights = jax.tree.map(lambda *arrays: jnp.stack(arrays), *((d._replace(x=None), w) for d, w in pairs))
        weights = weights._replace(reverse=jnp.array([call[2] for call in calls], jnp.int32))

        def one(data: Sequences, weights: Weights) -> Any:
            return binding.run(request, op, data._replace(x=pairs[0][0].x), weights, batch_ndim=batch_ndim)

        *carry, outputs = jax.vmap(one)(data, weights)
        # XLA transposes at twice the rate at which it stacks, which the gradient of a concatenation would need.
        return zip(*map(jnp.unstack, carry), strict=True), lax.collapse(jnp.moveaxis(outputs, 0, -2), -2)

    def in_turn() -> Any:
        results = [
            binding.run(Request.of(name, implementation, jax.tree.leaves(pair)), op, *pair, batch_ndim=batch_ndim)
            for op, pair in zip(ops, pairs, strict=True)
        ]
        return [own[:-1] for own in results], jnp.concatenate([own[-1] for own in results], -1)

    carries, outputs = together() or in_turn()
    return (
        [tuple(map(jnp.astype, carry, dtypes)) for carry, dtypes in zip(carries, carry_dtypes, strict=True)],
        jnp.moveaxis(outputs, -2, 0) if time_major else outputs,
    )

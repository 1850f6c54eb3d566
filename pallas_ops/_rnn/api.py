"""`gru`, `lstm` and their scans."""

import jax
from jax.lax import PrecisionLike
from jax.typing import ArrayLike

from pallas_ops._core import checks
from pallas_ops._core.options import Implementation
from pallas_ops._rnn.arguments import UserSequences
from pallas_ops._rnn.arrays import Weights
from pallas_ops._rnn.directions import Direction, run_directions
from pallas_ops._rnn.gru import Gru
from pallas_ops._rnn.lstm import Lstm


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
    direction = Direction(data, weights, checks.flag("reverse", reverse))
    [(h,)], outputs = run_directions(Gru(), [direction], time_major, precision, implementation)
    return h, outputs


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
    direction = Direction(data, weights, checks.flag("reverse", reverse))
    [(h,)], outputs = run_directions(Gru(), [direction], time_major, precision, implementation)
    return h, outputs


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
    direction = Direction(data, weights, checks.flag("reverse", reverse))
    [(c, h)], outputs = run_directions(Lstm(), [direction], time_major, precision, implementation)
    return (c, h), outputs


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
    direction = Direction(data, weights, checks.flag("reverse", reverse))
    [(c, h)], outputs = run_directions(Lstm(), [direction], time_major, precision, implementation)
    return (c, h), outputs

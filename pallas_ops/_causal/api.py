"""`causal_conv1d` and the checks on its arguments."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_ops._causal.op import Causal
from pallas_ops._causal.reference import Sequences, Weights, carry_dtype
from pallas_ops._core import binding, checks, masks
from pallas_ops._core.options import Implementation
from pallas_ops._core.request import Request


def causal_conv1d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    activation: Literal["silu"] | None = None,
    initial_carry: ArrayLike | None = None,
    resets: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    seq_lengths: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]:
    """The short causal depthwise convolution of Mamba, DeltaNet and Griffin, over packed or padded sequences.

    With K taps, each step computes::

        outputs[t] = activation(bias + sum(kernel[k] * x[t - (K - 1) + k] for k in range(K)))

    Args:
      x: `[..., T, C]`, with any number of batch axes.
      kernel: `[K, C]`, or Flax's `[K, 1, C]`. The last tap meets the current step.
      bias: `[C]`.
      activation: None or `"silu"`, applied in float32.
      initial_carry: `[..., K - 1, C]`, the inputs before step 0, oldest first; zeros by default.
      resets: `[..., T]`, non-zero at the first step of each segment. The inputs of earlier segments count as zeros,
        so a reset at step 0 drops `initial_carry`.
      segment_ids: `[..., T]` integers, in place of `resets`. A segment starts wherever the id differs from the step
        before, so never at step 0: `initial_carry` belongs to the first segment.
      seq_lengths: `[...]` integers, clamped to 0..T. Past its length a row outputs zeros.
      implementation: `"mosaic"` for the kernels, `"xla"` for plain JAX, or None for the faster.

    Returns:
      The carry, which holds the K - 1 inputs up to each row's last valid step, and the outputs `[..., T, C]`.

    Raises:
      ValueError: For a bad shape or activation, or for both `resets` and `segment_ids`.
      TypeError: For a bad dtype.
      NotImplementedError: If `"mosaic"` was asked for and the kernels cannot serve the call.

    Example:
      >>> x, kernel = jnp.arange(1.0, 6.0)[:, None], jnp.ones((3, 1))
      >>> carry, outputs = causal_conv1d(x, kernel, resets=jnp.array([1, 0, 0, 1, 0]))
      >>> carry.ravel().tolist(), outputs.ravel().tolist()
      ([4.0, 5.0], [1.0, 3.0, 6.0, 4.0, 9.0])
    """
    if not (activation is None or (isinstance(activation, str) and activation == "silu")):
        raise ValueError(f'activation must be None or "silu", but got {activation!r}.')
    x = checks.float_array("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must have shape [..., T, C], but got {x.shape}.")
    weights = _checked_weights(x, kernel, bias)
    taps = len(weights.kernel)
    data = _checked_sequences(x, Sequences(x, initial_carry, segment_ids, resets, seq_lengths), taps)

    dtype = jnp.result_type(x, *jax.tree.leaves(weights))
    weights = jax.tree.map(lambda weight: weight.astype(dtype), weights)
    result_dtype = carry_dtype(data, weights)

    def readable(array: jax.Array) -> jax.Array:
        """The kernels widen any dtype of theirs as they load it, which saves a launch and a copy."""
        return array.astype(dtype if checks.dtype_limit(array.dtype) or checks.dtype_limit(dtype) else array.dtype)

    readable_carry = None if data.initial_carry is None or taps == 1 else readable(data.initial_carry)
    data = data._replace(x=readable(x), initial_carry=readable_carry)
    op = Causal(silu=activation is not None)
    request = Request.of("causal_conv1d", implementation, jax.tree.leaves((data, weights)))
    outputs, carry = binding.run(request, op, data, weights, batch_ndim=x.ndim - 2)
    return carry.astype(result_dtype), outputs


def _checked_weights(x: jax.Array, kernel: ArrayLike, bias: ArrayLike | None) -> Weights[jax.Array]:
    channels = x.shape[-1]
    kernel = checks.float_array("kernel", kernel)
    if kernel.shape[1:] not in ((channels,), (1, channels)) or len(kernel) == 0:
        is_torch = kernel.shape[:-1] in ((channels,), (channels, 1))
        hint = " If it is a PyTorch weight, pass kernel.T." if is_torch else ""
        raise ValueError(
            f"kernel must have shape [K, {channels}] or [K, 1, {channels}] with K >= 1 to go with x of shape "
            f"{x.shape}, but got {kernel.shape}.{hint}"
        )
    if bias is not None:
        bias = checks.float_array("bias", bias)
        checks.require_shape("bias", bias, (channels,), f"x of shape {x.shape}")
    return Weights(kernel[:, 0] if kernel.ndim == 3 else kernel, bias)


def _checked_sequences(x: jax.Array, given: Sequences[ArrayLike], taps: int) -> Sequences[jax.Array]:
    if given.resets is not None and given.segment_ids is not None:
        raise ValueError("resets and segment_ids both say where segments start. Pass one of them, not both.")
    *batch, steps, channels = x.shape
    of_x = f"x of shape {x.shape}"
    carry = segment_ids = resets = lengths = None
    if given.initial_carry is not None:
        carry = checks.float_array("initial_carry", given.initial_carry)
        checks.require_shape("initial_carry", carry, (*batch, taps - 1, channels), f"{of_x} and {taps} taps")
    if given.segment_ids is not None:
        segment_ids = masks.segments(given.segment_ids)
        checks.require_shape("segment_ids", segment_ids, (*batch, steps), of_x)
    if given.resets is not None:
        resets = masks.resets(given.resets).astype(jnp.int32)  # The kernels cannot load single bytes.
        checks.require_shape("resets", resets, (*batch, steps), of_x)
    if given.lengths is not None:
        lengths = masks.lengths(given.lengths, steps)
        checks.require_shape("seq_lengths", lengths, tuple(batch), of_x)
    return Sequences(x, carry, segment_ids, resets, lengths)

"""`conv2d` and the checks on its arguments."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from pallas_ops._conv import reference
from pallas_ops._conv.op import Conv
from pallas_ops._conv.reference import Pair, Settings, Weights
from pallas_ops._core import binding, checkpoint, checks
from pallas_ops._core.options import Implementation
from pallas_ops._core.precision import resolve_precision
from pallas_ops._core.request import Request


def conv2d(
    x: ArrayLike,
    kernel: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    strides: int | Sequence[int] = 1,
    padding: str | int | Sequence[int | Sequence[int]] = "SAME",
    kernel_dilation: int | Sequence[int] = 1,
    feature_group_count: int = 1,
    precision: jax.lax.PrecisionLike = None,
    implementation: Implementation = None,
) -> jax.Array:
    """A 2-D convolution, channels last, with fast kernels for grouped and depthwise layers.

    Args:
      x: `[..., H, W, C]`, with any number of batch axes.
      kernel: `[kh, kw, C // feature_group_count, C_out]`, as in Flax.
      bias: `[C_out]`.
      strides: An int or a pair.
      padding: `"SAME"` or `"VALID"` in any letter case, an int, a pair of ints, or a pair of `(low, high)` pairs.
      kernel_dilation: The spacing of the window's taps: an int or a pair.
      feature_group_count: The number of groups. `C` makes the convolution depthwise.
      precision: As in `jax.lax`. By default, float32 products may be TF32-grade.
      implementation: `"mosaic"` for the kernels, `"xla"` for plain JAX, or None for the fastest, pass by pass.

    Returns:
      `[..., H_out, W_out, C_out]`, in the promoted dtype of the arrays. It is empty if the window is larger than the
      padded input.

    Raises:
      ValueError: For a bad shape or setting.
      TypeError: For an array that is not real floating-point.
      NotImplementedError: If `"mosaic"` was asked for and the kernels cannot serve the call.

    Example:
      >>> x, kernel = jnp.ones((2, 8, 8, 16)), jnp.ones((3, 3, 1, 16))
      >>> conv2d(x, kernel, strides=2, feature_group_count=16).shape
      (2, 4, 4, 16)
    """
    x = checks.float_array("x", x)
    kernel = checks.float_array("kernel", kernel)
    bias = None if bias is None else checks.float_array("bias", bias)
    _check_shapes(x, kernel, bias, feature_group_count)
    strides = _positive_pair("strides", strides)
    dilation = _positive_pair("kernel_dilation", kernel_dilation)
    pads = _padding(padding, x.shape[-3:-1], kernel.shape[:2], strides, dilation)
    dtype = jnp.result_type(*jax.tree.leaves((x, kernel, bias)))
    images, weights = jax.tree.map(lambda array: array.astype(dtype), (x, Weights(kernel, bias)))

    request = Request.of("conv2d", implementation, jax.tree.leaves((images, weights)))
    may_shift = request.implementation is None
    settings = Settings(strides, pads, dilation, (1, 1), resolve_precision(precision), may_shift)
    (y,) = binding.run(request, Conv(settings), images, weights, batch_ndim=images.ndim - 3)
    return checkpoint.saved_like(reference.original(settings, images, weights.kernel), y)


def _check_shapes(x: jax.Array, kernel: jax.Array, bias: jax.Array | None, groups: object) -> None:
    if x.ndim < 3:
        raise ValueError(f"x must have shape [..., H, W, C], but got {x.shape}.")
    if kernel.ndim != 4 or 0 in kernel.shape[:2]:
        raise ValueError(
            "kernel must have shape [kh, kw, C // feature_group_count, C_out] with a window of at least 1×1, "
            f"but got {kernel.shape}."
        )
    if not checks.is_integer(groups) or groups < 1:
        raise ValueError(f"feature_group_count must be a positive int, but got {groups!r}.")
    channels = x.shape[-1]
    features = kernel.shape[-1]
    if channels % groups:
        raise ValueError(f"feature_group_count={groups} must divide the {channels} channels of x {x.shape}.")
    if kernel.shape[2] * groups != channels:
        is_torch = kernel.shape[1] * groups == channels
        hint = " If it is a PyTorch weight, pass kernel.transpose(2, 3, 1, 0)." if is_torch else ""
        raise ValueError(
            f"kernel must have shape [kh, kw, {channels // groups}, C_out] for x {x.shape} and "
            f"feature_group_count={groups}, but got {kernel.shape}.{hint}"
        )
    if features % groups:
        raise ValueError(
            f"feature_group_count={groups} must divide the {features} output channels of kernel {kernel.shape}."
        )
    if bias is not None and bias.shape != (features,):
        raise ValueError(f"bias must have shape {(features,)} for kernel {kernel.shape}, but got {bias.shape}.")


def _two(value: object) -> Sequence[object] | None:
    """A sequence of two as it is, or an int twice."""
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if checks.is_integer(value):
        return value, value
    return value if isinstance(value, list | tuple) and len(value) == 2 else None


def _int_pair(value: object) -> Pair | None:
    first, second = _two(value) or (None, None)
    return (int(first), int(second)) if checks.is_integer(first) and checks.is_integer(second) else None


def _positive_pair(name: str, value: object) -> Pair:
    pair = _int_pair(value)
    if pair is None or min(pair) < 1:
        raise ValueError(f"{name} must be a positive int or a pair of them, but got {value!r}.")
    return pair


def _named_padding(
    name: str, size: Sequence[int], window: Sequence[int], strides: Pair, dilation: Pair
) -> tuple[Pair, ...]:
    """The `(low, high)` pairs that "SAME" or "VALID" stands for."""
    if checks.shape_limit((*size, *window)):
        return name  # type: ignore[return-value]  # lax takes no symbolic pairs, and only lax will read it.
    extent = [(taps - 1) * spacing + 1 for taps, spacing in zip(window, dilation, strict=True)]
    return tuple((int(low), int(high)) for low, high in jax.lax.padtype_to_pads(size, extent, strides, name))


def _padding(
    padding: object, size: Sequence[int], window: Sequence[int], strides: Pair, dilation: Pair
) -> tuple[Pair, ...]:
    if isinstance(padding, str) and padding.upper() in ("SAME", "VALID"):
        return _named_padding(padding.upper(), size, window, strides, dilation)
    rows, columns = map(_int_pair, _two(padding) or (None, None))
    if rows is None or columns is None:
        raise ValueError(
            'padding must be "SAME", "VALID", an int, a pair of ints or a pair of (low, high) pairs, '
            f"but got {padding!r}."
        )
    if not checks.shape_limit(tuple(size)) and (size[0] + sum(rows) < 0 or size[1] + sum(columns) < 0):
        raise ValueError(f"padding {padding!r} crops more than the {size[0]}×{size[1]} pixels that x has.")
    return rows, columns

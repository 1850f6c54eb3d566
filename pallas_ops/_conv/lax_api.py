"""`conv_general_dilated`: lax's interface in front of the channels-last kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._conv import sharded, shifted
from pallas_ops._conv.op import Conv, Weights
from pallas_ops._conv.reference import Settings, lax_conv, named_padding
from pallas_ops._core import binding, checks, meshes
from pallas_ops._core.options import Implementation, check_implementation
from pallas_ops._core.precision import resolve_precision
from pallas_ops._core.request import Request


def conv_general_dilated(
    lhs: Any,
    rhs: Any,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: Any = None,
    preferred_element_type: Any = None,
    out_sharding: Any = None,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with fast kernels for grouped and depthwise layers.

    The arguments, results and errors are lax's, so it fits the `conv_general_dilated` hook of `flax.nnx.Conv` and
    `flax.linen.Conv`. 1-D and 2-D convolutions in any layout can reach the kernels. Channels last is the fastest,
    since other layouts are transposed on the way in and out.

    Args:
      implementation: `"mosaic"` for the kernels, `"xla"` for lax, or None for the fastest, pass by pass.

    Raises:
      NotImplementedError: If `"mosaic"` was asked for and the kernels cannot serve the call.

    Example:
      >>> x, kernel = jnp.ones((2, 100, 16)), jnp.ones((4, 1, 16))
      >>> layout = ("NWC", "WIO", "NWC")
      >>> conv_general_dilated(x, kernel, (1,), [(3, 0)], dimension_numbers=layout, feature_group_count=16).shape
      (2, 100, 16)
    """
    check_implementation(implementation)
    with_lax = functools.partial(
        lax_conv,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    (result,) = jax.make_jaxpr(with_lax)(lhs, rhs).out_avals  # raises lax's errors
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    lhs_axes, rhs_axes, out_axes = lax.conv_dimension_numbers(lhs.shape, rhs.shape, dimension_numbers)

    request = Request.of("conv_general_dilated", implementation, [lhs, rhs])
    request = request.limited(limit := _limit(lhs, result, lhs_dilation, batch_group_count))
    request = request.limited(checks.shape_limit(lhs.shape, rhs.shape))
    request = request.without_kernels("its kernel is empty" if 0 in rhs.shape else None)

    def on_xla() -> jax.Array:
        y = sharded.grouped(with_lax, lhs, rhs, feature_group_count, (lhs_axes[0], out_axes[0]))
        return request.on_xla([lhs, rhs], y)

    # To NHWC and HWIO. A 1-D convolution is one row high.
    missing = 4 - lhs.ndim
    lhs_order, rhs_order = (lhs_axes[0], *lhs_axes[2:], lhs_axes[1]), (*rhs_axes[2:], rhs_axes[1], rhs_axes[0])
    sizes = [rhs.shape[axis] for axis in rhs_order]
    is_shifted = not limit and shifted.is_faster(implementation, lhs, rhs, feature_group_count, sizes)
    if request.reason and not is_shifted:
        return on_xla()

    def channels_last(lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, kernel = lhs.transpose(lhs_order), rhs.transpose(rhs_order)
        return (x[:, None], kernel[None]) if missing else (x, kernel)

    def pair(values: Any) -> Any:
        return (1, 1) if values is None else (1,) * missing + tuple(map(int, values))

    x, kernel = jax.make_jaxpr(channels_last)(lhs, rhs).out_avals
    strides, dilation = pair(window_strides), pair(rhs_dilation)
    if isinstance(padding, str):
        pads = named_padding(padding, x.shape[1:3], kernel.shape[:2], strides, dilation)
    else:
        pads = ((0, 0),) * missing + tuple((int(low), int(high)) for low, high in padding)
    settings = Settings(strides, pads, dilation, resolve_precision(precision), is_shifted)
    conv = Conv(settings, lhs_axes[1] != lhs.ndim - 1)
    request = binding.screen(request, conv, x, Weights(kernel, None), batch_ndim=1)
    if request.reason and not is_shifted:
        return on_xla()

    x, kernel = channels_last(lhs, rhs)
    if is_shifted:
        (y,) = request.on_xla([lhs, rhs], binding.apply_reference(conv, x, Weights(kernel, None), batch_ndim=1))
    else:
        (y,) = binding.apply(request, conv, x, Weights(kernel, None), batch_ndim=1)
    y = y[:, 0] if missing else y
    y = y.transpose(np.argsort((out_axes[0], *out_axes[2:], out_axes[1])).tolist())
    return meshes.resharded([y], [result.sharding.spec], result.sharding.mesh)[0]


def _limit(lhs: jax.Array, result: Any, lhs_dilation: Sequence[int] | None, batch_group_count: int) -> str | None:
    """What lax offers here that `conv2d` does not."""
    if lhs.ndim not in (3, 4):
        return f"the kernels do 1-D and 2-D convolutions, not {lhs.ndim - 2}-D"
    if lhs_dilation is not None and any(spacing != 1 for spacing in lhs_dilation):
        return "the kernels take no lhs_dilation"
    if batch_group_count != 1:
        return "the kernels take no batch_group_count"
    if result.dtype != lhs.dtype:
        return f"the kernels return their operands' dtype, {lhs.dtype}, and preferred_element_type is {result.dtype}"
    return checks.dtype_limit(lhs.dtype)

"""`conv_general_dilated`: lax's interface in front of the channels-last kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._conv import op, sharded
from pallas_ops._conv.reference import Settings
from pallas_ops._core import checks, path
from pallas_ops._core.precision import resolve_precision

_NAME = "conv_general_dilated"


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
    implementation: path.Implementation = None,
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
    path.check_implementation(implementation)
    with_lax = functools.partial(
        lax.conv_general_dilated,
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

    def on_xla() -> jax.Array:
        return sharded.grouped(with_lax, lhs, rhs, feature_group_count, (lhs_axes[0], out_axes[0]))

    if limit := _limit(lhs, result, lhs_dilation, batch_group_count) or checks.shape_limit(lhs.shape, rhs.shape):
        path.use_kernels(_NAME, implementation, [lhs, rhs], limit=limit)
        return on_xla()

    # To NHWC and HWIO. A 1-D convolution is one row high.
    missing = 4 - lhs.ndim
    lhs_order, rhs_order = (lhs_axes[0], *lhs_axes[2:], lhs_axes[1]), (*rhs_axes[2:], rhs_axes[1], rhs_axes[0])

    def channels_last(lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, kernel = lhs.transpose(lhs_order), rhs.transpose(rhs_order)
        return (x[:, None], kernel[None]) if missing else (x, kernel)

    def pair(values: Any) -> Any:
        return (1, 1) if values is None else (1,) * missing + tuple(map(int, values))

    x, kernel = jax.make_jaxpr(channels_last)(lhs, rhs).out_avals
    strides, dilation = pair(window_strides), pair(rhs_dilation)
    if isinstance(padding, str):
        extent = [(taps - 1) * spacing + 1 for taps, spacing in zip(kernel.shape[:2], dilation, strict=True)]
        pads: Any = lax.padtype_to_pads(x.shape[1:3], extent, strides, padding)
    else:
        pads = [(0, 0)] * missing + list(padding)
    pads = tuple((int(low), int(high)) for low, high in pads)
    settings = Settings(strides, pads, dilation, int(feature_group_count), resolve_precision(precision))
    if not op.use_kernels(_NAME, implementation, settings, x, kernel, [lhs, rhs]):
        return on_xla()

    y = op.apply(implementation, settings, *channels_last(lhs, rhs), None)
    y = y[:, 0] if missing else y
    y = y.transpose(np.argsort((out_axes[0], *out_axes[2:], out_axes[1])).tolist())
    return jax.reshard(y, result.sharding) if result.sharding.mesh.explicit_axes else y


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

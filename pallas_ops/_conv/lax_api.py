"""`conv_general_dilated`: lax's interface in front of the kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._conv import sharded, shifted
from pallas_ops._conv.op import Conv, Weights
from pallas_ops._conv.reference import Settings, lax_conv, named_padding
from pallas_ops._core import binding, checks, meshes, scopes
from pallas_ops._core.options import Implementation, check_implementation
from pallas_ops._core.precision import resolve_precision
from pallas_ops._core.request import Request


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with fast kernels for grouped and depthwise layers.

    The arguments, results and errors are lax's, so it fits the `conv_general_dilated` hook of `flax.nnx.Conv` and
    `flax.linen.Conv`. 1-D, 2-D and 3-D convolutions can reach the kernels, transposed ones too, in any layout.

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
    request = request.limited(limit := _limit(lhs, result, batch_group_count))
    request = request.limited(checks.shape_limit(lhs.shape, rhs.shape))
    request = request.without_kernels("its kernel is empty" if 0 in rhs.shape else None)

    @scopes.on_xla()
    def on_xla() -> jax.Array:
        y = sharded.grouped(with_lax, lhs, rhs, feature_group_count, (lhs_axes[0], out_axes[0]))
        return request.on_xla([lhs, rhs], y)

    # To `[N, *space, C]` or `[N, C, *space]`, and `[*window, I, O]`. A 1-D convolution is one row high.
    missing, rhs_order = int(lhs.ndim == 3), (*rhs_axes[2:], rhs_axes[1], rhs_axes[0])
    is_widened, is_spread = result.dtype != lhs.dtype, lhs_dilation is not None and any(n != 1 for n in lhs_dilation)
    sizes = [rhs.shape[axis] for axis in rhs_order]
    is_shifted = not (limit or is_widened or is_spread)
    is_shifted = is_shifted and shifted.is_faster(implementation, lhs, rhs, feature_group_count, sizes)
    if request.reason and not is_shifted:
        return on_xla()

    channels_first = lhs_axes == out_axes == tuple(range(lhs.ndim))
    lhs_order, out_order = (a if channels_first else (a[0], *a[2:], a[1]) for a in (lhs_axes, out_axes))
    row_axis = 1 + channels_first

    def arranged(lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
        x, kernel = lhs.transpose(lhs_order), rhs.transpose(rhs_order)
        return (jnp.expand_dims(x, row_axis), kernel[None]) if missing else (x, kernel)

    def each_axis(values: Sequence[int] | None) -> tuple[int, ...]:
        return (1,) * missing + tuple(map(int, [1] * (lhs.ndim - 2) if values is None else values))

    x, kernel = jax.make_jaxpr(arranged)(lhs, rhs).out_avals
    strides, dilation = each_axis(window_strides), each_axis(rhs_dilation)
    if isinstance(padding, str):
        pads = named_padding(padding, x.shape[row_axis:][: len(strides)], kernel.shape[:-2], strides, dilation)
    else:
        pads = ((0, 0),) * missing + tuple((int(low), int(high)) for low, high in padding)
    geometry = strides, pads, dilation, each_axis(lhs_dilation)
    settings = Settings(*geometry, resolve_precision(precision), is_shifted, channels_first, is_widened)
    conv = Conv(settings, lhs_order[-1] != lhs.ndim - 1)
    request = binding.screen(request, conv, x, Weights(kernel, None), batch_ndim=1)
    if request.reason and not is_shifted:
        return on_xla()

    x, kernel = arranged(lhs, rhs)
    if is_shifted:
        (y,) = request.on_xla([lhs, rhs], binding.apply_reference(conv, x, Weights(kernel, None), batch_ndim=1))
    else:
        (y,) = binding.apply(request, conv, x, Weights(kernel, None), batch_ndim=1)
    y = (y.squeeze(row_axis) if missing else y).transpose(np.argsort(out_order).tolist())
    return meshes.resharded([y], [result.sharding.spec], result.sharding.mesh)[0]


def _limit(lhs: jax.Array, result: Any, batch_group_count: int) -> str | None:
    """What lax offers here that the kernels do not."""
    if lhs.ndim not in (3, 4, 5):
        return f"the kernels do 1-D, 2-D and 3-D convolutions, not {lhs.ndim - 2}-D"
    if batch_group_count != 1:
        return "the kernels take no batch_group_count"
    if result.dtype not in (lhs.dtype, jnp.float32):
        return f"the kernels return {lhs.dtype} or float32, and preferred_element_type is {result.dtype}"
    return checks.dtype_limit(lhs.dtype)

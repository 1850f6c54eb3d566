"""Rewrites lax's convolution as ours, which takes the primitive's parameters as they are."""

import functools
from collections.abc import Callable
from typing import TypedDict, Unpack

import jax
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import primitives

from pallas_ops._conv import xla
from pallas_ops._conv.lax_api import conv_general_dilated
from pallas_ops._conv.plan import ONE_GROUP
from pallas_ops._conv.xla.equation import Equation
from pallas_ops._core import checkpoint, options
from pallas_ops._core.request import Request

_WEIGHT_GRADIENT = (
    "the kernels take no batch_group_count, which JAX uses for a weight's gradient; "
    "take gradients outside, as in jax.grad(accelerate(loss))"
)


class _Params(TypedDict):
    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int
    precision: tuple[lax.Precision, lax.Precision] | None
    preferred_element_type: np.dtype | None
    out_sharding: jax.NamedSharding | None


# Layers that are alike share one trace.
_traced_once = jax.jit(conv_general_dilated, static_argnames=tuple(_Params.__annotations__), inline=True)


def rewrite(lhs: ShapedArray, rhs: ShapedArray, **params: Unpack[_Params]) -> Callable[..., jax.Array] | None:
    if lhs.weak_type and rhs.weak_type:  # lax's result is then weak too, and promotes as ours would not.
        return None

    given = options.current.value
    is_grouped = params["feature_group_count"] != 1
    is_forced = given.implementation == "mosaic"
    is_weight_gradient = params["batch_group_count"] != 1
    if is_grouped or (is_forced and not is_weight_gradient):
        # Under `explain` each layer has its own row, so it needs its own trace.
        return functools.partial(conv_general_dilated if given.record else _traced_once, **params)
    # It stays lax's. But "mosaic" has to refuse it, `explain` to list it, and XLA's partitioner never to see it.
    if is_forced or given.record or jax.device_count() > 1:
        return functools.partial(_left_to_lax, params)
    return None


def _left_to_lax(params: _Params, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """The equation on XLA, with the reason: as a row for `explain`, or as an error under "mosaic"."""
    request = Request.of("conv_general_dilated", None, [lhs, rhs])
    request = request.slower(ONE_GROUP) if params["batch_group_count"] == 1 else request.limited(_WEIGHT_GRADIENT)
    original = checkpoint.Original(primitives.conv_general_dilated_p, [jax.typeof(lhs), jax.typeof(rhs)], {**params})
    return checkpoint.saved_like(original, request.on_xla([lhs, rhs], xla.convolve(Equation(**params), lhs, rhs)))

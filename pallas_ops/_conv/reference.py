"""The convolution in plain JAX."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import conv_general_dilated as lax_conv  # by now, since users may put ours in its place

from pallas_ops._conv import sharded, shifted
from pallas_ops._core import checks

Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything about a 2-D, channels-last convolution that its arrays do not say."""

    strides: Pair
    padding: tuple[Pair, Pair]  # or its name, if the image's size is symbolic
    dilation: Pair
    precision: Any
    is_shifted: bool = False  # whether plain JAX sums shifted slices, in place of lax's convolution


def named_padding(name: str, size: Sequence[int], window: Sequence[int], strides: Pair, dilation: Pair) -> Any:
    """The `(low, high)` pairs that "SAME" or another of lax's names stands for. lax takes no symbolic pairs."""
    if checks.shape_limit((*size, *window)):
        return name
    extent = [(taps - 1) * spacing + 1 for taps, spacing in zip(window, dilation, strict=True)]
    return tuple((int(low), int(high)) for low, high in lax.padtype_to_pads(size, extent, strides, name))


def groups_of(x: Any, kernel: Any) -> int:
    """From the shapes, because a device may hold only some of the groups."""
    return x.shape[-1] // kernel.shape[-2] if kernel.shape[-2] != 0 else 1


def convolve(settings: Settings, x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """`x` is `[..., H, W, C]`, and all three arrays have one dtype."""
    return sharded.on_shards(functools.partial(_on_shard, settings), x, (kernel, bias))


def _on_shard(settings: Settings, x: jax.Array, weights: Any) -> jax.Array:
    if x.ndim == 3:
        return _on_shard(settings, x[None], weights)[0]
    if x.ndim > 4:
        return jax.vmap(lambda images: _on_shard(settings, images, weights))(x)
    kernel, bias = weights
    with_lax = functools.partial(
        lax_conv,
        window_strides=settings.strides,
        padding=settings.padding,
        rhs_dilation=settings.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=groups_of(x, kernel),
        precision=settings.precision,
    )
    if settings.is_shifted:
        y = shifted.convolve(x, kernel, settings.strides, settings.padding, settings.dilation)
    else:
        y = sharded.grouped(with_lax, x, kernel, groups_of(x, kernel), (0, 0))
    if bias is None:
        return y
    wide = jnp.float32 if y.dtype.itemsize < 4 else y.dtype  # so that the bias gradient is not summed in 16 bits
    return (y.astype(wide) + bias.astype(wide)[None, None, None]).astype(y.dtype)

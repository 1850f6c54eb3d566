"""The convolution in plain JAX."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._conv import sharded

Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything about a 2-D, channels-last convolution that its arrays do not say."""

    strides: Pair
    padding: tuple[Pair, Pair]
    dilation: Pair
    groups: int
    precision: Any


def convolve(settings: Settings, x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """`x` is `[..., H, W, C]`, and all three arrays have one dtype."""
    return sharded.over_batch(functools.partial(_on_shard, settings), x, (kernel, bias), x.ndim - 3)


def _on_shard(settings: Settings, x: jax.Array, weights: Any) -> jax.Array:
    if x.ndim == 3:
        return _on_shard(settings, x[None], weights)[0]
    if x.ndim > 4:
        return jax.vmap(lambda images: _on_shard(settings, images, weights))(x)
    with_lax = functools.partial(
        lax.conv_general_dilated,
        window_strides=settings.strides,
        padding=settings.padding,
        rhs_dilation=settings.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=settings.groups,
        precision=settings.precision,
    )
    kernel, bias = weights
    y = sharded.grouped(with_lax, x, kernel, settings.groups, (0, 0))
    if bias is None:
        return y
    wide = jnp.float32 if y.dtype.itemsize < 4 else y.dtype  # so that the bias gradient is not summed in 16 bits
    return (y.astype(wide) + bias.astype(wide)[None, None, None]).astype(y.dtype)

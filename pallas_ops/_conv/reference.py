"""The convolution in plain JAX."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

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
    if x.ndim == 3:
        return convolve(settings, x[None], kernel, bias)[0]
    if x.ndim > 4:
        return jax.vmap(lambda images: convolve(settings, images, kernel, bias))(x)
    y = lax.conv_general_dilated(
        x,
        kernel,
        settings.strides,
        settings.padding,
        rhs_dilation=settings.dilation,
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=settings.groups,
        precision=settings.precision,
    )
    if bias is None:
        return y
    wide = jnp.float32 if y.dtype.itemsize < 4 else y.dtype  # so that the bias gradient is not summed in 16 bits
    return (y.astype(wide) + bias.astype(wide)[None, None, None]).astype(y.dtype)

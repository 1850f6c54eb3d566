"""The convolution in plain JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.lax import conv_general_dilated as lax_conv  # by now, since users may put ours in its place

from pallas_ops._conv import sharded, shifted
from pallas_ops._core import checkpoint, checks
from pallas_ops._core.precision import widened

Pair = tuple[int, int]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything about a 2-D or 3-D convolution that its arrays do not say. Tuples have an entry for each axis."""

    strides: tuple[int, ...]
    padding: tuple[Pair, ...]  # or its name, if the image's size is symbolic
    dilation: tuple[int, ...]
    lhs_dilation: tuple[int, ...]
    precision: Any
    is_shifted: bool = False  # whether plain JAX sums shifted slices, in place of lax's convolution
    channels_first: bool = False
    is_widened: bool = False  # whether 16-bit operands give a float32 result

    @property
    def channel_axis(self) -> int:
        return -1 - len(self.strides) if self.channels_first else -1


def named_padding(
    name: str, size: Sequence[int], window: Sequence[int], strides: Sequence[int], dilation: Sequence[int]
) -> Any:
    """The `(low, high)` pairs that "SAME" or another of lax's names stands for. lax takes no symbolic pairs."""
    if checks.shape_limit((*size, *window)):
        return name
    extent = [(taps - 1) * spacing + 1 for taps, spacing in zip(window, dilation, strict=True)]
    return tuple((int(low), int(high)) for low, high in lax.padtype_to_pads(size, extent, strides, name))


def groups_of(x: Any, kernel: Any, channel_axis: int = -1) -> int:
    """From the shapes, because a device may hold only some of the groups."""
    return x.shape[channel_axis] // kernel.shape[-2] if kernel.shape[-2] != 0 else 1


def convolve(settings: Settings, x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """`x` is `[..., *space, C]` or `[..., C, *space]`, and all three arrays have one dtype."""
    x = jnp.moveaxis(x, settings.channel_axis, -1)
    y = sharded.on_shards(functools.partial(_on_shard, settings), x, (kernel, bias))
    return jnp.moveaxis(y, -1, settings.channel_axis)


def original(settings: Settings, x: jax.Array, kernel: jax.Array) -> checkpoint.Original:
    """lax's equation for the arguments of `convolve`, with channels last and one batch axis."""
    shape = list(x.shape)
    channels = shape.pop(settings.channel_axis)
    rank = len(settings.strides)
    images = jax.ShapeDtypeStruct((math.prod(shape[:-rank]), *shape[-rank:], channels), x.dtype)
    with_lax = _with_lax(settings, groups_of(images, kernel))
    return checkpoint.Original.of(with_lax, images, jax.ShapeDtypeStruct(kernel.shape, kernel.dtype))


def _with_lax(settings: Settings, groups: int) -> Callable[..., jax.Array]:
    space = "DHW"[-len(settings.strides) :]
    return functools.partial(
        lax_conv,
        window_strides=settings.strides,
        padding=settings.padding,
        rhs_dilation=settings.dilation,
        lhs_dilation=settings.lhs_dilation,
        dimension_numbers=(f"N{space}C", f"{space}IO", f"N{space}C"),
        feature_group_count=groups,
        precision=settings.precision,
        preferred_element_type=jnp.float32 if settings.is_widened else None,
    )


def _on_shard(settings: Settings, x: jax.Array, weights: Any) -> jax.Array:
    if x.ndim == len(settings.strides) + 1:
        return _on_shard(settings, x[None], weights)[0]
    if x.ndim > len(settings.strides) + 2:
        return jax.vmap(lambda images: _on_shard(settings, images, weights))(x)
    kernel, bias = weights
    with_lax = _with_lax(settings, groups_of(x, kernel))
    if settings.is_shifted:
        y = shifted.convolve(x, kernel, settings.strides, settings.padding, settings.dilation)
        y = checkpoint.saved_like(original(dataclasses.replace(settings, channels_first=False), x, kernel), y)
    else:
        y = sharded.grouped(with_lax, x, kernel, groups_of(x, kernel), (0, 0))
    if bias is None:
        return y
    wide = widened(y.dtype)  # so that the bias gradient is not summed in 16 bits
    return (y.astype(wide) + bias.astype(wide)[None, None, None]).astype(y.dtype)

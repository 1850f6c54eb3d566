"""The convolution in plain JAX."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.lax import conv_general_dilated as lax_conv  # by now, since users may put ours in its place

from pallas_ops._conv import xla
from pallas_ops._core import checkpoint, meshes
from pallas_ops._core.precision import Precision, widened
from pallas_ops._core.trees import ArrayType

type Pair = tuple[int, int]


class Weights(NamedTuple):
    kernel: jax.Array  # [*window, C // groups, C_out]
    bias: jax.Array | None = None  # [C_out]


@dataclasses.dataclass(frozen=True)
class Settings:
    """Everything about a 2-D or 3-D convolution that its arrays do not say. Tuples have an entry for each axis."""

    strides: tuple[int, ...]
    padding: tuple[Pair, ...]  # or its name, if the image's size is symbolic
    dilation: tuple[int, ...]
    lhs_dilation: tuple[int, ...]
    precision: Precision
    may_shift: bool = False  # whether XLA may sum shifted slices, in place of lax's convolution
    channels_first: bool = False
    is_widened: bool = False  # whether 16-bit operands give a float32 result

    @property
    def channel_axis(self) -> int:
        return -1 - len(self.strides) if self.channels_first else -1


def groups_of(x: jax.Array | ArrayType, kernel: jax.Array, channel_axis: int = -1) -> int:
    """From the shapes, because a device may hold only some of the groups."""
    return x.shape[channel_axis] // kernel.shape[-2] if kernel.shape[-2] != 0 else 1


def convolve(settings: Settings, x: jax.Array, kernel: jax.Array, bias: jax.Array | None = None) -> jax.Array:
    """`x` is `[..., *space, C]` or `[..., C, *space]`, and all three arrays have one dtype."""
    x = jnp.moveaxis(x, settings.channel_axis, -1)
    y = _on_explicit_shards(functools.partial(_channels_last, settings), x, Weights(kernel, bias))
    return jnp.moveaxis(y, -1, settings.channel_axis)


def original(settings: Settings, x: jax.Array, kernel: jax.Array) -> checkpoint.Original:
    """lax's equation for channels-last arguments of `convolve`, with one batch axis."""
    batch_ndim = x.ndim - len(settings.strides) - 1
    images = jax.ShapeDtypeStruct((math.prod(x.shape[:batch_ndim]), *x.shape[batch_ndim:]), x.dtype)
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


def _on_explicit_shards(
    convolve: Callable[[jax.Array, Weights], jax.Array], x: jax.Array, weights: Weights
) -> jax.Array:
    """lax's types refuse some of what Explicit mesh axes may split here, which is the batch and whole groups."""
    mesh = meshes.mesh_of(jax.tree.leaves((x, weights)))
    entries = meshes.entries(x)
    if not any(entries) or (mesh.auto_axes and not entries[-1]):
        return convolve(x, weights)
    specs = jax.tree.map(lambda array: jax.P(*(names or None for names in meshes.entries(array))), (x, weights))
    manual = {name for names in entries for name in names} if mesh.auto_axes else {*mesh.explicit_axes}
    return jax.shard_map(convolve, mesh=mesh, in_specs=specs, out_specs=specs[0], axis_names=manual)(x, weights)


def _channels_last(settings: Settings, x: jax.Array, weights: Weights) -> jax.Array:
    if x.ndim == len(settings.strides) + 1:
        return _channels_last(settings, x[None], weights)[0]
    if x.ndim > len(settings.strides) + 2:
        return jax.vmap(lambda images: _channels_last(settings, images, weights))(x)
    with_lax = _with_lax(settings, groups_of(x, weights.kernel))
    y = xla.convolving_with(with_lax, x, weights.kernel, may_shift=settings.may_shift)
    if weights.bias is None:
        return y
    wide = widened(y.dtype)  # so that the bias gradient is not summed in 16 bits
    return (y.astype(wide) + weights.bias.astype(wide)[None, None, None]).astype(y.dtype)

"""A small depthwise window as a sum of shifted slices, which a CPU runs far faster than lax's grouped convolution.

With one tap that is a product, which is the fastest on any device, because XLA fuses it with its neighbours.
"""

import functools
import math
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._conv.xla.equation import Equation
from pallas_ops._core import checks

MOST_TAPS_ON_CPU = 25  # At 7×7 the gradients are only twice as fast, and take a second to compile.


def convolve(equation: Equation, lhs: jax.Array, rhs: jax.Array, *, most_taps: int) -> jax.Array:
    """As lax does, but by slices for any pass of a 1-D or 2-D depthwise layer of up to `most_taps` taps."""
    result = jax.eval_shape(equation.with_lax, lhs, rhs)
    is_plain = lhs.ndim in (3, 4) and lhs.dtype == rhs.dtype == result.dtype and not checks.dtype_limit(lhs.dtype)
    if not is_plain or checks.shape_limit(lhs.shape, rhs.shape) or 0 in (*lhs.shape, *rhs.shape, *result.shape):
        return equation.with_lax(lhs, rhs)

    # lax lists each array's batch axis or its outputs, then its features, and then space.
    lhs_axes, rhs_axes, out_axes = equation.dimension_numbers
    lhs_batch, lhs_features = (lhs.shape[axis] for axis in lhs_axes[:2])
    channels, _, *window = (rhs.shape[axis] for axis in rhs_axes)
    outputs = [result.shape[axis] for axis in out_axes[2:]]
    if equation.feature_group_count == lhs_features == channels > 1 and math.prod(window) <= most_taps:
        # The output, or the input gradient
        images = _padded(equation, lhs.transpose(lhs_axes[0], *lhs_axes[2:], lhs_axes[1]))
        taps = rhs.transpose(rhs_axes[1], *rhs_axes[2:], rhs_axes[0]).astype(jnp.float32)
        total = _outputs(equation, images, taps, outputs)
    elif equation.batch_group_count == lhs_batch == channels > 1 and math.prod(outputs) <= most_taps:
        # The kernel gradient. JAX writes it with batch and features swapped, the cotangent as `rhs`, and an output
        # for each tap.
        images = _padded(equation, lhs.transpose(lhs_axes[1], *lhs_axes[2:], lhs_axes[0]))
        cotangent = rhs.transpose(rhs_axes[1], *rhs_axes[2:], rhs_axes[0]).astype(jnp.float32)
        total = _kernel_gradient(equation, images, cotangent, outputs)
    else:
        return equation.with_lax(lhs, rhs)
    return total.astype(result.dtype).transpose(np.argsort([out_axes[0], *out_axes[2:], out_axes[1]]).tolist())


def _padded(equation: Equation, images: jax.Array) -> jax.Array:
    """`[N, *space, C]` in float32, with its padding and the zeros of `lhs_dilation`."""
    edges = [(*pads, spacing - 1) for pads, spacing in zip(equation.padding, equation.lhs_dilation, strict=True)]
    return lax.pad(images.astype(jnp.float32), np.float32(0), [(0, 0, 0), *edges, (0, 0, 0)])


def _window(images: jax.Array, starts: Sequence[int], counts: Sequence[int], steps: Sequence[int]) -> jax.Array:
    """A strided slice along each image axis."""
    for axis, (start, count, step) in enumerate(zip(starts, counts, steps, strict=True), 1):
        images = lax.slice_in_dim(images, start, start + (count - 1) * step + 1, step, axis)
    return images


def _outputs(equation: Equation, images: jax.Array, taps: jax.Array, size: Sequence[int]) -> jax.Array:
    """`[N, *size, C]`, from taps `[1, *window, C]`."""

    def term(tap: tuple[int, ...]) -> jax.Array:
        starts = list(map(operator.mul, tap, equation.rhs_dilation))
        ones = [1] * len(tap)
        return _window(images, starts, size, equation.window_strides) * _window(taps, tap, counts=ones, steps=ones)

    return functools.reduce(operator.add, map(term, np.ndindex(taps.shape[1:-1])))


def _kernel_gradient(equation: Equation, images: jax.Array, cotangent: jax.Array, window: Sequence[int]) -> jax.Array:
    """`[1, *window, C]`, from a cotangent `[N, *size, C]`. The taps take turns, or XLA would store every product."""
    size = cotangent.shape[1:-1]
    reach = [(count - 1) * step + 1 for count, step in zip(size, equation.rhs_dilation, strict=True)]

    def one_tap(start: jax.Array) -> jax.Array:
        zero = jnp.zeros((), start.dtype)
        span = lax.dynamic_slice(images, [zero, *start, zero], [len(images), *reach, images.shape[-1]])
        products = _window(span, [0] * len(size), size, equation.rhs_dilation) * cotangent
        return products.sum(tuple(range(images.ndim - 1)))

    starts = np.array([list(map(operator.mul, tap, equation.window_strides)) for tap in np.ndindex(*window)], np.int32)
    gradients = lax.map(one_tap, starts) if len(starts) > 1 else one_tap(starts[0])
    return gradients.reshape(1, *window, -1)

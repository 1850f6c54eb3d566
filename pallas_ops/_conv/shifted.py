"""A small depthwise window as a sum of shifted slices, which a CPU runs far faster than lax's grouped convolution.

With one tap that is a product, which is the fastest on any device, because XLA fuses it with its neighbours.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core import checks, devices, options
from pallas_ops._core.precision import widened

_MOST_TAPS = 25  # At 7×7 the gradients are only twice as fast, and take a second to compile.


def is_faster(
    implementation: options.Implementation, x: jax.Array, kernel: jax.Array, groups: int, sizes: Sequence[int]
) -> bool:
    """Whether a call should take the sum. `sizes` is the kernel's shape, in Flax's order."""
    given, device = options.current.value, devices.device_of([x, kernel])
    if implementation or given.implementation:
        return False
    if checks.shape_limit(x.shape, kernel.shape) or 0 in x.shape or checks.dtype_limit(jnp.result_type(x, kernel)):
        return False
    *window, width, features = sizes
    most = _MOST_TAPS if device and device.platform == "cpu" and not given.card else 1
    return width == 1 and features == groups > 1 and len(window) < 3 and 0 < math.prod(window) <= most


def convolve(
    x: jax.Array, kernel: jax.Array, strides: Sequence[int], padding: Any, dilation: Sequence[int]
) -> jax.Array:
    """`x` is `[N, H, W, C]`, and `kernel` is `[kh, kw, 1, C]`."""
    wide = widened(x.dtype)
    edges = [(low, high, 0) for low, high in ((0, 0), *padding, (0, 0))]
    padded = lax.pad(x.astype(wide), jnp.zeros((), wide), edges)
    taps, window = kernel.astype(wide), kernel.shape[:2]

    def term(tap: tuple[int, ...]) -> jax.Array:
        shifted = padded
        for axis, (k, size, stride, spacing) in enumerate(zip(tap, window, strides, dilation, strict=True), 1):
            count = max(0, padded.shape[axis] - (size - 1) * spacing)  # of the windows that fit, before the stride
            start = k * spacing if count else 0
            shifted = lax.slice_in_dim(shifted, start, start + count, stride, axis)
        return shifted * taps[tap][None, None]

    first, *rest = map(term, itertools.product(*map(range, window)))
    return sum(rest, first).astype(x.dtype)

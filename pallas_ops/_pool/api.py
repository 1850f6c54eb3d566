"""The public function, and the checks on its input."""

from collections.abc import Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from pallas_ops._core import binding, checks
from pallas_ops._core.options import Implementation
from pallas_ops._core.request import Request
from pallas_ops._pool.op import Pool


def _is_size(size: object) -> bool:
    return size is None or checks.is_integer(size)


def _output_size(output_size: object, spatial: tuple[int, ...]) -> tuple[int, int]:
    sizes = output_size.tolist() if isinstance(output_size, np.ndarray) else output_size
    pair = (sizes, sizes) if checks.is_integer(sizes) else sizes
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and all(map(_is_size, pair))):
        raise ValueError(
            f"output_size must be an int or a pair of ints or None, known at trace time, but got {output_size!r}."
        )
    height, width = (own if size is None else int(size) for size, own in zip(pair, spatial, strict=True))
    if any(size is not None and size < 1 for size in pair):
        raise ValueError(f"output_size must be at least 1 along each axis, but got {output_size!r}.")
    return height, width


def adaptive_avg_pool2d(
    x: ArrayLike,
    output_size: int | Sequence[int | None],
    *,
    channels_first: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """Averages each image down, or up, to `output_size`, with PyTorch's windows.

    Along an axis of `n` inputs, output `i` of `m` is the mean of the inputs from `floor(i * n / m)` up to but not
    including `ceil((i + 1) * n / m)`. Windows may overlap, and `m` may exceed `n`. Sums are kept in float32 (float64
    for float64), and a NaN reaches only the windows that hold it.

    Args:
      x: `[..., H, W, C]`, or `[..., C, H, W]` when `channels_first`, with any number of batch axes.
      output_size: An int for both axes, or a pair `(height, width)` in which None keeps that axis's size.
      channels_first: Whether the channels come before the spatial axes, in `x` and in the result.
      implementation: "mosaic" for the kernels, "xla" for plain JAX, or None for the fastest that applies.

    Returns:
      An array like `x`, with `output_size` in place of H and W.

    Raises:
      ValueError: If `x` has fewer than three axes or an empty spatial axis, or an output size is below 1.
      TypeError: If `x` is not a real floating-point array.

    Example:
      >>> import jax.numpy as jnp
      >>> from pallas_ops import adaptive_avg_pool2d
      >>> adaptive_avg_pool2d(jnp.arange(5.0).reshape(1, 5, 1), (1, 3)).ravel().tolist()
      [0.5, 2.0, 3.5]
    """
    x = checks.float_array("x", x)
    channels_first = checks.flag("channels_first", channels_first, ValueError)
    layout = "[..., C, H, W]" if channels_first else "[..., H, W, C]"
    if x.ndim < 3:
        raise ValueError(f"x must be {layout}, with at least three axes, but has shape {x.shape}.")
    row_axis = x.ndim - (2 if channels_first else 3)
    spatial = x.shape[row_axis : row_axis + 2]
    if 0 in spatial:
        raise ValueError(f"x must be {layout} with H and W of at least 1, but has shape {x.shape}.")
    pool = Pool(_output_size(output_size, spatial), channels_first)
    return binding.run(Request.of("adaptive_avg_pool2d", implementation, [x]), pool, x, None, batch_ndim=row_axis)[0]

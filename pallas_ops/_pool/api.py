"""The public functions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_ops._core import binding, checks
from pallas_ops._core.options import Implementation
from pallas_ops._core.precision import widened
from pallas_ops._core.request import Request
from pallas_ops._pool import arguments
from pallas_ops._pool.op import pool_op
from pallas_ops._pool.windows import Reduction


def _fixed(
    name: str,
    reduction: Reduction,
    x: jax.Array,
    window_shape: object,
    strides: object,
    padding: object,
    channels_first: bool,
    implementation: Implementation,
) -> jax.Array:
    sizes = arguments.lengths("window_shape", window_shape)
    given = arguments.layout(x, len(sizes), channels_first)
    op = pool_op(reduction, arguments.sliding_windows(sizes, strides, padding, given), given.channels)
    return binding.run(Request.of(name, implementation, [x]), op, x, None, batch_ndim=len(given.batch))[0]


def max_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    *,
    channels_first: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """The maximum of each window, as `flax.linen.max_pool` gives it.

    The gradient goes to the first of equal elements, and a NaN in a window is its result. Padding is -inf.

    Args:
      x: `[..., *pooled axes, C]`, or `[..., C, *pooled axes]` when `channels_first`, with any number of batch axes.
      window_shape: The window's length along each pooled axis. The kernels take one to three.
      strides: The step between windows along each pooled axis. None is 1 along each, whatever the window.
      padding: "VALID", "SAME", "SAME_LOWER", or a pair `(low, high)` for each pooled axis.
      channels_first: Whether the channels come before the pooled axes, in `x` and in the result.
      implementation: "mosaic" for the kernels, "xla" for plain JAX, or None for the fastest that applies.

    Returns:
      An array like `x`, with a position for each window along the pooled axes.

    Raises:
      ValueError: If `window_shape`, `strides` and `padding` do not go together, or `x` has too few axes for them.

    Example:
      >>> import jax.numpy as jnp
      >>> from pallas_ops import max_pool
      >>> max_pool(jnp.array([1.0, 3, 2, 0, 5]).reshape(1, 5, 1), (2,), (2,), "SAME").ravel().tolist()
      [3.0, 2.0, 5.0]
    """
    x = checks.as_array("x", x)
    return _fixed("max_pool", Reduction.ARGMAX, x, window_shape, strides, padding, channels_first, implementation)


def avg_pool(
    x: ArrayLike,
    window_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    padding: str | Sequence[tuple[int, int]] = "VALID",
    count_include_pad: bool = True,
    *,
    channels_first: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """The mean of each window, as `flax.linen.avg_pool` gives it. Sums of floats are kept in at least float32.

    The other arguments are those of `max_pool`.

    Args:
      count_include_pad: Whether padding counts, as zeros. If not, the result is at least of JAX's default float dtype,
        as in Flax, so 16-bit inputs give float32.

    Raises:
      TypeError: If `x` is boolean.

    Example:
      >>> import jax.numpy as jnp
      >>> from pallas_ops import avg_pool
      >>> avg_pool(jnp.array([1.0, 3, 2, 0, 5]).reshape(1, 5, 1), (2,), (2,), "SAME").ravel().tolist()
      [2.0, 1.0, 2.5]
    """
    x = checks.as_array("x", x)
    if not jnp.issubdtype(x.dtype, jnp.number):
        raise TypeError(f"x must have a numeric dtype, but got {x.dtype}.")
    counts_padding = checks.flag("count_include_pad", count_include_pad, ValueError)
    reduction = Reduction.MEAN if counts_padding else Reduction.MEAN_OF_INPUTS
    y = _fixed("avg_pool", reduction, x, window_shape, strides, padding, channels_first, implementation)
    if counts_padding:
        return y
    with jax.numpy_dtype_promotion("standard"):
        return y.astype(jnp.promote_types(widened(y.dtype), jnp.result_type(float)))


def _adaptive(
    name: str,
    reduction: Reduction,
    rank: int,
    x: ArrayLike,
    output_size: object,
    channels_first: bool,
    implementation: Implementation,
) -> jax.Array:
    x = checks.float_array("x", x)
    given = arguments.layout(x, rank, channels_first)
    op = pool_op(reduction, arguments.output_sizes(output_size, given), given.channels)
    return binding.run(Request.of(name, implementation, [x]), op, x, None, batch_ndim=len(given.batch))[0]


def adaptive_avg_pool1d(
    x: ArrayLike,
    output_size: int | Sequence[int | None],
    *,
    channels_first: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """`adaptive_avg_pool2d` for sequences: `x` is `[..., L, C]`, or `[..., C, L]`."""
    return _adaptive("adaptive_avg_pool1d", Reduction.MEAN, 1, x, output_size, channels_first, implementation)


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
    return _adaptive("adaptive_avg_pool2d", Reduction.MEAN, 2, x, output_size, channels_first, implementation)


def adaptive_avg_pool3d(
    x: ArrayLike,
    output_size: int | Sequence[int | None],
    *,
    channels_first: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """`adaptive_avg_pool2d` for volumes: `x` is `[..., D, H, W, C]`, or `[..., C, D, H, W]`."""
    return _adaptive("adaptive_avg_pool3d", Reduction.MEAN, 3, x, output_size, channels_first, implementation)


def adaptive_max_pool1d(
    x: ArrayLike,
    output_size: int | Sequence[int | None],
    *,
    channels_first: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """`adaptive_max_pool2d` for sequences: `x` is `[..., L, C]`, or `[..., C, L]`."""
    return _adaptive("adaptive_max_pool1d", Reduction.ARGMAX, 1, x, output_size, channels_first, implementation)


def adaptive_max_pool2d(
    x: ArrayLike,
    output_size: int | Sequence[int | None],
    *,
    channels_first: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """The maximum of each of `adaptive_avg_pool2d`'s windows. It has the same arguments and errors.

    The gradient goes to the first of equal elements, and a NaN in a window is its result.

    Example:
      >>> import jax.numpy as jnp
      >>> from pallas_ops import adaptive_max_pool2d
      >>> adaptive_max_pool2d(jnp.arange(5.0).reshape(1, 5, 1), (1, 3)).ravel().tolist()
      [1.0, 3.0, 4.0]
    """
    return _adaptive("adaptive_max_pool2d", Reduction.ARGMAX, 2, x, output_size, channels_first, implementation)


def adaptive_max_pool3d(
    x: ArrayLike,
    output_size: int | Sequence[int | None],
    *,
    channels_first: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """`adaptive_max_pool2d` for volumes: `x` is `[..., D, H, W, C]`, or `[..., C, D, H, W]`."""
    return _adaptive("adaptive_max_pool3d", Reduction.ARGMAX, 3, x, output_size, channels_first, implementation)

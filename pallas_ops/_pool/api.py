"""The public function, and the checks on its input."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike

from pallas_ops._core import binding, checks, meshes, path
from pallas_ops._pool import plan, reference
from pallas_ops._pool.op import Pool


def _output_size(output_size: Any, spatial: tuple[int, ...]) -> tuple[int, int]:
    sizes = output_size.tolist() if isinstance(output_size, np.ndarray) else output_size
    pair = (sizes, sizes) if checks.is_integer(sizes) else sizes
    is_pair = isinstance(pair, tuple | list) and len(pair) == 2
    if not is_pair or not all(size is None or checks.is_integer(size) for size in pair):
        raise ValueError(
            f"output_size must be an int or a pair of ints or None, known at trace time, but got {output_size!r}."
        )
    height, width = (own if size is None else int(size) for size, own in zip(pair, spatial, strict=True))
    if min(height, width) < 1:
        raise ValueError(f"output_size must be at least 1 along each axis, but got {output_size!r}.")
    return height, width


def _with_whole_planes(x: jax.Array, row_axis: int) -> jax.Array:
    """Gathers H and W where Explicit mesh axes split them, since windows cross the shards' edges."""
    sharding = jax.typeof(x).sharding
    spec = jax.P(*(None if axis - row_axis in (0, 1) else entry for axis, entry in enumerate(meshes.entries(x))))
    return x if spec == sharding.spec else jax.reshard(x, sharding.update(spec=spec))


def _on_kernels(x: jax.Array, size: tuple[int, int], row_axis: int, *, strict: bool) -> jax.Array:
    def run(x: jax.Array) -> jax.Array:
        return binding.apply(Pool(size), x, None, batch_ndim=row_axis, strict=strict)[0]

    # The binding keeps only leading axes sharded, but trailing channels are just as independent.
    sharding = jax.typeof(x).sharding
    if (channels := sharding.spec[-1]) is None:
        return run(x)
    spec, names = jax.P(*[None] * (x.ndim - 1), channels), meshes.axis_names(channels)
    return jax.shard_map(run, mesh=sharding.mesh, in_specs=spec, out_specs=spec, axis_names={*names})(x)


def adaptive_avg_pool2d(
    x: ArrayLike,
    output_size: int | Sequence[int | None],
    *,
    channels_first: bool = False,
    implementation: path.Implementation = None,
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
    if not isinstance(channels_first, bool | np.bool_):
        raise ValueError(f"channels_first must be True or False, but got {channels_first!r}.")
    layout = "[..., C, H, W]" if channels_first else "[..., H, W, C]"
    if x.ndim < 3:
        raise ValueError(f"x must be {layout}, with at least three axes, but has shape {x.shape}.")
    row_axis = x.ndim - (2 if channels_first else 3)
    spatial = x.shape[row_axis : row_axis + 2]
    if 0 in spatial:
        raise ValueError(f"x must be {layout} with H and W of at least 1, but has shape {x.shape}.")
    size = _output_size(output_size, spatial)

    x = _with_whole_planes(x, row_axis)
    limit = checks.dtype_limit(x.dtype) or checks.shape_limit(x.shape) or plan.size_limit(*spatial, *size)
    slower = None if limit else plan.slower(spatial, size, x.dtype.itemsize * (1 if channels_first else x.shape[-1]))
    if path.use_kernels(Pool.name, implementation, [x], limit=limit, slower=slower) and x.size:
        return _on_kernels(x, size, row_axis, strict=implementation == "mosaic")
    with meshes.entered([x]):
        return reference.pool(x, size, row_axis)

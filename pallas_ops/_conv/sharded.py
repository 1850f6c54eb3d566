"""Runs lax's convolution shard by shard, where JAX would refuse a sharding or XLA would partition it wrongly."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax

from pallas_ops._core import compat, meshes


def _mesh(*arrays: Any) -> Any:
    return meshes.mesh_of([jax.typeof(array) for array in jax.tree.leaves(arrays)])


def _resharded(x: jax.Array, weights: Any, batch_axes: range) -> tuple[jax.Array, Any, jax.P]:
    """Gathers all that Explicit mesh axes split, but for the batch. Also returns the spec of the new `x`."""
    mesh = _mesh(x, weights)
    spec = jax.P(*(entry if axis in batch_axes else None for axis, entry in enumerate(meshes.entries(x))))
    if mesh.explicit_axes:
        x, weights = jax.reshard((x, weights), (jax.NamedSharding(mesh, spec), jax.NamedSharding(mesh, jax.P())))
    return x, weights, spec


def over_batch(convolve: Callable[..., jax.Array], x: jax.Array, weights: Any, batch_ndim: int) -> jax.Array:
    """Under Explicit mesh axes, keeps the leading batch axes sharded and gathers the rest, as the kernels do."""
    x, weights, spec = _resharded(x, weights, range(batch_ndim))
    mesh = _mesh(x, weights)
    if mesh.auto_axes or not any(spec):
        return convolve(x, weights)
    return jax.shard_map(convolve, mesh=mesh, in_specs=(spec, jax.P()), out_specs=spec)(x, weights)


def grouped(
    with_lax: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array, groups: int, batch_axes: tuple[int, int]
) -> jax.Array:
    """Keeps a grouped convolution's kernel gradient from counting replicas. `batch_axes` are of `x` and the output.

    XLA still partitions all but the derivative by the kernel. That splits the batch over every Auto axis that divides
    it, which for a data-parallel batch is a local slice.
    """
    mesh, (source, _) = _mesh(x, kernel), batch_axes
    open_axes = [name for name, size in mesh.shape.items() if size > 1 and name not in mesh.manual_axes]
    if groups == 1 or not compat.SUMS_REPLICATED_KERNEL_GRADIENTS or len(open_axes) < 2:
        return with_lax(x, kernel)

    def by_kernel(tangent: jax.Array, y: jax.Array, x: jax.Array, _kernel: jax.Array) -> jax.Array:
        x, tangent, spec = _resharded(x, tangent, range(source, source + 1))
        names = meshes.axis_names(spec[source])
        for name in mesh.auto_axes:
            if x.shape[source] % math.prod(mesh.shape[own] for own in (*names, name)) == 0:
                names += (name,)
        x_spec, y_spec = (jax.P(*[None] * axis, names or None) for axis in batch_axes)
        on_shard = functools.partial(with_lax, out_sharding=None)
        moved = jax.shard_map(on_shard, mesh=mesh, in_specs=(x_spec, jax.P()), out_specs=y_spec)(x, tangent)
        return jax.reshard(moved, jax.typeof(y).sharding) if mesh.explicit_axes else moved

    function = jax.custom_jvp(lambda x, kernel: with_lax(x, kernel))
    function.defjvps(lambda tangent, _y, _x, kernel: function(tangent, kernel), by_kernel)
    return function(x, kernel)

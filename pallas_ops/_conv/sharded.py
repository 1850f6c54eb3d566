"""Runs lax's convolution shard by shard, where JAX would refuse a sharding or XLA would partition it wrongly."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from pallas_ops._core import compat, meshes


def _mesh(*arrays: Any) -> Any:
    return meshes.mesh_of([jax.typeof(array) for array in jax.tree.leaves(arrays)])


def on_shards(convolve: Callable[..., jax.Array], x: jax.Array, weights: Any) -> jax.Array:
    """For channels-last operands that Explicit mesh axes split as the kernels' are: by batch and by whole groups."""
    mesh = _mesh(x, weights)
    if not any(meshes.entries(x)) or (mesh.auto_axes and not meshes.entries(x)[-1]):
        return convolve(x, weights)
    specs = jax.tree.map(lambda array: jax.P(*(names or None for names in meshes.entries(array))), (x, weights))
    manual = {name for names in meshes.entries(x) for name in names} if mesh.auto_axes else {*mesh.explicit_axes}
    return jax.shard_map(convolve, mesh=mesh, in_specs=specs, out_specs=specs[0], axis_names=manual)(x, weights)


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
        by_batch = tuple(meshes.Label("batch") if axis == source else None for axis in range(x.ndim))
        x, tangent = meshes.aligned([x, tangent], [by_batch, (None,) * tangent.ndim])
        names = meshes.entries(x)[source]
        for name in mesh.auto_axes:
            if x.shape[source] % meshes.size_of(mesh, (*names, name)) == 0:
                names += (name,)
        x_spec, y_spec = (jax.P(*[None] * axis, names or None) for axis in batch_axes)
        on_shard = functools.partial(with_lax, out_sharding=None)
        moved = jax.shard_map(on_shard, mesh=mesh, in_specs=(x_spec, jax.P()), out_specs=y_spec)(x, tangent)
        return jax.reshard(moved, jax.typeof(y).sharding) if mesh.explicit_axes else moved

    function = jax.custom_jvp(lambda x, kernel: with_lax(x, kernel))
    function.defjvps(lambda tangent, _y, _x, kernel: function(tangent, kernel), by_kernel)
    return function(x, kernel)

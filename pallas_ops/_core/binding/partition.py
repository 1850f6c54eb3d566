"""How a kernel call is split over a mesh."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
from jax import lax

from pallas_ops._core.binding.call import Arrays, Call, Role, run_merged
from pallas_ops._core.meshes import axis_names, entries, mesh_of, shard_shape


@dataclasses.dataclass(frozen=True)
class Partition:
    operands: list[jax.P]
    results: list[jax.P]
    batch_axes: tuple[Any, ...]  # the mesh axes that split the batch


def _labels(call: Call, role: Role, ndim: int) -> list[Hashable]:
    """Names an array's axes. Axes that share a name are sharded alike, and None is never sharded."""
    loops: list[Hashable] = [("loop", axis) for axis in call.loop_axes(role)]
    return loops + [None if role.leaf is None else (role.leaf, axis) for axis in range(ndim - len(loops))]


def partition(call: Call, types: Sequence[Any]) -> Partition:
    """Shards each named axis as the first operand that shards it does, if no array then uses a mesh axis twice."""
    operands = [_labels(call, role, t.ndim) for role, t in zip(call.roles, types, strict=True)]
    results = [_labels(call, r.role, len(call.loop_axes(r.role)) + len(r.shape)) for r in call.results]
    neighbours: dict[Hashable, set[Hashable]] = {}
    for labels in operands:
        for label in labels:
            neighbours.setdefault(label, set()).update(labels)

    chosen: dict[Hashable, Any] = {}
    for labels, t in zip(operands, types, strict=True):
        for label, entry in zip(labels, entries(t), strict=False):
            if label is not None and entry is not None and label not in chosen:
                taken = {name for other in neighbours[label] for name in axis_names(chosen.get(other))}
                if taken.isdisjoint(axis_names(entry)):
                    chosen[label] = entry

    batch = [chosen.get(("loop", axis)) for axis, is_group in enumerate(call.is_group) if not is_group]
    return Partition(
        operands=[jax.P(*map(chosen.get, labels)) for labels in operands],
        results=[jax.P(*map(chosen.get, labels)) for labels in results],
        batch_axes=tuple(name for entry in batch for name in axis_names(entry)),
    )


def resharded(call: Call, operands: Arrays) -> Arrays:
    """Under Explicit mesh axes, brings the operands to the partition that the call runs in."""
    types = [jax.typeof(x) for x in operands]
    mesh = mesh_of(types)
    if not mesh.explicit_axes:
        return operands
    specs = partition(call, types).operands
    return [jax.reshard(x, jax.NamedSharding(mesh, spec)) for x, spec in zip(operands, specs, strict=True)]


def run_on_shards(call: Call, *operands: jax.Array) -> Arrays:
    """Runs the kernel on each device's shard, and sums over devices what it sums over the batch."""
    types = [jax.typeof(x) for x in operands]
    mesh = mesh_of(types)
    if not mesh.explicit_axes:
        return run_merged(call, *operands)
    split = partition(call, types)

    def on_shard(*shards: jax.Array) -> Arrays:
        return [
            lax.psum(y, split.batch_axes) if split.batch_axes and not result.role.batched else y
            for result, y in zip(call.results, run_merged(call, *shards), strict=True)
        ]

    return jax.shard_map(
        on_shard,
        mesh=mesh,
        in_specs=tuple(split.operands),
        out_specs=split.results,
        axis_names={*mesh.axis_names} - {*mesh.manual_axes},
        check_vma=False,
    )(*resharded(call, operands))


def vary_alike(arrays: Arrays) -> Arrays:
    """Inside `shard_map`, marks all `arrays` as varying over the same axes. Its transpose is a gradient's psum."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(sorted(every - own)), to="varying") if every - own else x
        for x, own in zip(arrays, varying, strict=True)
    ]


def shard_size(array: jax.Array, axes: int) -> int:
    """The number of indices of an array's first `axes` axes that one device holds."""
    return math.prod(shard_shape(jax.typeof(array).sharding.mesh, entries(array), array.shape)[:axes])

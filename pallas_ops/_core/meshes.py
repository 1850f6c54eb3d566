"""Reads how arrays are spread over a mesh."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax


def mesh_of(types: Sequence[Any]) -> Any:
    """The operands' mesh. An array that was made outside any mesh has an empty one."""
    return next((t.sharding.mesh for t in types if not t.sharding.mesh.empty), types[0].sharding.mesh)


def entries(array: Any) -> tuple[Any, ...]:
    """For each axis of an array or a type, the Explicit mesh axes that split it, as in a `jax.P`."""
    return (jax.typeof(array) if isinstance(array, jax.Array) else array).sharding.spec.partitions


def axis_names(entry: Any) -> tuple[Any, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def shard_shape(mesh: Any, spec: Iterable[Any], shape: Sequence[int]) -> tuple[int, ...]:
    """What one device holds. `NamedSharding.shard_shape` fails on a mesh that is partly Manual."""
    parts = (math.prod(mesh.shape[name] for name in axis_names(entry)) for entry in spec)
    return tuple(size // count for size, count in zip(shape, parts, strict=True))


def entered(operands: Sequence[jax.Array]) -> contextlib.AbstractContextManager[Any]:
    """Enters the operands' Explicit mesh if the caller has entered none. Scans and transposes need one."""
    mesh = mesh_of([jax.typeof(x) for x in operands])
    if mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()

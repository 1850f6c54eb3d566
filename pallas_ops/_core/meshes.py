"""Reads how arrays are spread over a mesh, and brings related arrays to one split by the labels of their axes."""

import contextlib
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax

Names = tuple[Any, ...]  # of mesh axes


class Label(NamedTuple):
    """Axes with one label are split alike. An axis with None for a label stays whole."""

    name: Hashable
    units: Any = None  # how many pieces the axes hold, if those must not be cut, as a convolution's groups


Labels = tuple[Label | None, ...]  # of an array
Split = dict[Label | None, Names]


def mesh_of(types: Sequence[Any]) -> Any:
    """The operands' mesh. An array that was made outside any mesh has an empty one."""
    return next((t.sharding.mesh for t in types if not t.sharding.mesh.empty), types[0].sharding.mesh)


def size_of(mesh: Any, names: Names) -> int:
    return math.prod(mesh.shape[name] for name in names)


def entries(array: Any) -> tuple[Names, ...]:
    """For each axis of an array or a type, the mesh axes that split it. An array's type has the Explicit ones."""
    spec = (jax.typeof(array) if isinstance(array, jax.Array) else array).sharding.spec.partitions
    return tuple(() if e is None else e if isinstance(e, tuple) else (e,) for e in spec)


def least_shard(array: jax.Array) -> int:
    """The elements that a device holds, if Auto axes split the array as far as they can."""
    mesh = jax.typeof(array).sharding.mesh
    return array.size // size_of(mesh, (*mesh.auto_axes, *(name for names in entries(array) for name in names)))


def choose(mesh: Any, labels: Sequence[Labels], leaders: Sequence[tuple[Labels, Any]]) -> Split:
    """Splits each label as the first of `leaders` that splits it does, if no array then uses a mesh axis twice."""
    neighbours: dict[Label | None, set[Label | None]] = {}
    for own in labels:
        for label in own:
            neighbours.setdefault(label, set()).update(own)
    split: Split = {}
    for own, array in leaders:
        for label, names in zip(own, entries(array), strict=False):
            if label and names and label not in split and (label.units or 0) % size_of(mesh, names) == 0:
                taken = {name for other in neighbours[label] for name in split.get(other, ())}
                if taken.isdisjoint(names):
                    split[label] = names
    return split


def spec_of(labels: Labels, split: Split) -> jax.P:
    return jax.P(*map(split.get, labels))


def resharded(arrays: Sequence[jax.Array], specs: Sequence[jax.P], mesh: Any) -> list[jax.Array]:
    """Moves data under Explicit mesh axes. Under others that is for XLA to do."""
    if not mesh.explicit_axes:
        return list(arrays)
    shardings = (jax.NamedSharding(mesh, spec) for spec in specs)
    return [x if jax.typeof(x).sharding == to else jax.reshard(x, to) for x, to in zip(arrays, shardings, strict=True)]


def aligned(arrays: Sequence[jax.Array], labels: Sequence[Labels], leaders: int | None = None) -> list[jax.Array]:
    """Reshards arrays so that each label is split as in the first few of them."""
    mesh = mesh_of([jax.typeof(x) for x in arrays])
    split = choose(mesh, labels, list(zip(labels, arrays, strict=True))[:leaders])
    return resharded(arrays, [spec_of(own, split) for own in labels], mesh)


def entered(operands: Sequence[jax.Array]) -> contextlib.AbstractContextManager[Any]:
    """Enters the operands' Explicit mesh if the caller has entered none. Scans and transposes need one."""
    mesh = mesh_of([jax.typeof(x) for x in operands])
    if mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(mesh)
    return contextlib.nullcontext()


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks all `arrays` as varying over the same axes. Its transpose is a gradient's psum."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    return [
        jax.lax.pcast(x, tuple(sorted(every - own)), to="varying") if every - own else x
        for x, own in zip(arrays, varying, strict=True)
    ]

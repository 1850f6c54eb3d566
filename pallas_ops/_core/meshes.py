"""Reads how arrays are spread over a mesh, and brings related arrays to one split by the labels of their axes."""

import contextlib
import math
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, Mesh

from pallas_ops._core.trees import ArrayType, Shape

type AnyMesh = Mesh | AbstractMesh
type Names = tuple[Hashable, ...]  # of mesh axes


class Label(NamedTuple):
    """Axes with one label are split alike. An axis with None for a label stays whole."""

    name: Hashable
    units: int | None = None  # how many pieces the axes hold, if those must not be cut, as a convolution's groups


type Labels = tuple[Label | None, ...]  # one for each axis of an array
type Split = dict[Label | None, Names]  # the mesh axes that divide each label


def sharding_of(array: jax.Array | ArrayType) -> jax.NamedSharding:
    """What its type tells, which is the Explicit axes alone."""
    sharding = (array if isinstance(array, jax.ShapeDtypeStruct | jax.core.ShapedArray) else jax.typeof(array)).sharding
    assert isinstance(sharding, jax.NamedSharding)
    return sharding


def mesh_of(arrays: Sequence[jax.Array | ArrayType]) -> AnyMesh:
    """The operands' mesh. An array that was made outside any mesh has an empty one."""
    meshes = [sharding_of(array).mesh for array in arrays]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def size_of(mesh: AnyMesh, names: Iterable[Hashable]) -> int:
    return math.prod(mesh.shape[name] for name in names)


def entries(array: jax.Array | ArrayType) -> tuple[Names, ...]:
    """For each axis of an array, the mesh axes that split it."""

    def names(entry: Hashable) -> Names:
        if entry is None:
            return ()
        return entry if isinstance(entry, tuple) else (entry,)

    return tuple(map(names, sharding_of(array).spec.partitions))


def least_shard(array: jax.Array) -> int:
    """The elements that a device holds, if Auto axes split the array as far as they can."""
    mesh = sharding_of(array).mesh
    explicit = [name for names in entries(array) for name in names]
    return array.size // size_of(mesh, [*mesh.auto_axes, *explicit])


def choose(mesh: AnyMesh, labels: Sequence[Labels], leaders: Iterable[tuple[Labels, Sequence[Names]]]) -> Split:
    """Splits each label as the first of `leaders` that splits it does, if no array then uses a mesh axis twice.

    Args:
      mesh: The mesh.
      labels: Those of every array that will follow the split.
      leaders: The labels and the `entries` of some of those arrays.
    """
    neighbours: dict[Label | None, set[Label | None]] = {}
    for own in labels:
        for label in own:
            neighbours.setdefault(label, set()).update(own)
    split: Split = {}
    for own, splitters in leaders:
        for label, names in zip(own, splitters, strict=False):
            if label is None or not names or label in split:
                continue
            cuts_units = label.units is not None and label.units % size_of(mesh, names) != 0
            taken = {name for other in neighbours[label] for name in split.get(other, ())}
            if not cuts_units and taken.isdisjoint(names):
                split[label] = names
    return split


def spec_of(labels: Labels, split: Split) -> jax.P:
    return jax.P(*map(split.get, labels))


def summed_over(labels: Labels, split: Split) -> Names:
    """The mesh axes along which a sum with these labels is partial: those that split a label that it lacks."""
    return tuple(name for label, names in split.items() if label not in labels for name in names)


def without_padding(x: jax.Array, whole: Shape, labels: Labels, mesh: AnyMesh, split: Split) -> jax.Array:
    """Clears what lies past the whole array in one device's shard. XLA leaves arbitrary values there."""
    for axis, (label, size) in enumerate(zip(labels, whole, strict=True)):
        names = split.get(label, ())
        if size % size_of(mesh, names):
            index = lax.axis_index(names) * x.shape[axis] + lax.broadcasted_iota(jnp.int32, x.shape, axis)
            x = jnp.where(index < size, x, jnp.zeros_like(x))
    return x


def resharded(arrays: Sequence[jax.Array], specs: Sequence[jax.P], mesh: AnyMesh) -> list[jax.Array]:
    """Moves data under Explicit mesh axes. Under others that is for XLA to do."""
    if not mesh.explicit_axes:
        return list(arrays)
    shardings = (jax.NamedSharding(mesh, spec) for spec in specs)
    return [x if sharding_of(x) == to else jax.reshard(x, to) for x, to in zip(arrays, shardings, strict=True)]


def aligned(arrays: Sequence[jax.Array], labels: Sequence[Labels], leaders: int | None = None) -> list[jax.Array]:
    """Reshards arrays so that each label is split as in the first few of them."""
    mesh = mesh_of(arrays)
    split = choose(mesh, labels, zip(labels[:leaders], map(entries, arrays), strict=False))
    return resharded(arrays, [spec_of(own, split) for own in labels], mesh)


def entered(operands: Sequence[jax.Array]) -> contextlib.AbstractContextManager[object]:
    """Enters the operands' Explicit mesh if the caller has entered none. Scans and transposes need one."""
    mesh = mesh_of(operands)
    if mesh.explicit_axes and jax.sharding.get_abstract_mesh().empty:
        return jax.sharding.use_abstract_mesh(mesh.abstract_mesh)
    return contextlib.nullcontext()


def vary_alike(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Inside `shard_map`, marks all `arrays` as varying over the same axes. Its transpose is a gradient's psum."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(sorted(every - own)), to="varying") if every - own else x
        for x, own in zip(arrays, varying, strict=True)
    ]

"""One device's part of a call, and how it reaches the kernels."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core import meshes, scopes
from pallas_ops._core.binding.call import Arrays, Call, Slot, Types
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.meshes import Label, Split


@dataclasses.dataclass(frozen=True)
class Shard:
    call: Call
    mesh: Any
    operands: Sequence[Any]  # the whole arrays' types, with their shardings
    results: Sequence[Any] = ()  # the same, where XLA has proposed shardings for them

    @classmethod
    def of(cls, call: Call, types: Sequence[Any]) -> "Shard":
        """As far as types tell, which is Explicit axes."""
        return cls(call, meshes.mesh_of(types), types)

    @functools.cached_property
    def split(self) -> Split:
        """Data leads, so that it stays where it is. Weights decide only what data has no say in."""
        labels = list(map(self.call.labels, self.call.slots))
        given = list(zip(self.call.slots, labels, [*self.operands, *self.results], strict=False))
        leaders = [(own, t) for slot, own, t in given if slot.batched]
        of_data = {label for slot in self.call.slots if slot.batched for label in slot.labels}
        for slot, own, t in given:
            if not slot.batched:
                leaders.append((tuple(None if label in of_data else label for label in own), t))
        return meshes.choose(self.mesh, labels, leaders)

    def specs(self, slots: Sequence[Slot]) -> list[jax.P]:
        return [meshes.spec_of(self.call.labels(slot), self.split) for slot in slots]

    @property
    def gathers(self) -> bool:
        """Whether some data is split, or is to be, along an axis that the kernels need whole, and XLA does not."""
        return any(
            meshes.size_of(self.mesh, names) > 1
            and (label is None or (label.units not in (None, 1) and label not in self.split))
            for slot, t in zip(self.call.slots, [*self.operands, *self.results], strict=False)
            for label, names in zip(self.call.labels(slot), meshes.entries(t), strict=False)
            if slot.batched
        )

    def _local(self, slots: Sequence[Slot], shapes: Sequence[tuple[int, ...]]) -> Types:
        def local(slot: Slot, shape: tuple[int, ...]) -> jax.ShapeDtypeStruct:
            parts = (meshes.size_of(self.mesh, self.split.get(label, ())) for label in self.call.labels(slot))
            return jax.ShapeDtypeStruct(tuple(map(ceil_div, shape, parts)), slot.dtype)

        return list(map(local, slots, shapes))

    @functools.cached_property
    def local_operands(self) -> Types:
        return self._local(self.call.job.operands, [t.shape for t in self.operands])

    @functools.cached_property
    def local_results(self) -> Types:
        return self._local(self.call.job.results, self.call.result_shapes(self.operands))

    def _merged_shape(self, slot: Slot, shape: tuple[int, ...]) -> tuple[int, ...]:
        loops = [(self.call.is_group[axis], size) for axis, size in zip(self.call.loop_axes(slot), shape, strict=False)]
        groups, batch = (math.prod(size for is_group, size in loops if is_group == kind) for kind in (True, False))
        return groups, *[batch] * slot.batched, *shape[len(loops) :]

    def merged(self) -> tuple[Types, Types]:
        """The operands and the results as the kernels see them."""
        pairs = zip(self.call.slots, [*self.local_operands, *self.local_results], strict=True)
        types = [t.update(shape=self._merged_shape(slot, t.shape)) for slot, t in pairs]
        return types[: len(self.operands)], types[len(self.operands) :]

    def _groups_first(self, slot: Slot) -> list[int]:
        axes = self.call.loop_axes(slot)
        return sorted(range(len(axes)), key=lambda position: not self.call.is_group[axes[position]])

    def _without_padding(self, slot: Slot, x: jax.Array, whole: Any) -> jax.Array:
        """XLA fills an uneven shard with arbitrary values, which would reach the sums."""
        for axis, (label, size) in enumerate(zip(self.call.labels(slot), whole.shape, strict=True)):
            if size % meshes.size_of(self.mesh, names := self.split.get(label, ())):
                index = lax.axis_index(names) * x.shape[axis] + lax.broadcasted_iota(jnp.int32, x.shape, axis)
                x = jnp.where(index < size, x, jnp.zeros_like(x))
        return x

    def run(self, plans: Sequence[Any], *operands: jax.Array) -> Arrays:
        """Runs the job on this device's arrays, and sums over devices what it sums over the batch."""
        job, batch = self.call.job, [Label(axis) for axis, is_group in enumerate(self.call.is_group) if not is_group]
        batch_axes = tuple(name for label in batch for name in self.split.get(label, ()))

        def merge(slot: Slot, x: jax.Array, whole: Any) -> jax.Array:
            order, x = self._groups_first(slot), self._without_padding(slot, x, whole)
            return jnp.moveaxis(x, order, range(len(order))).reshape(self._merged_shape(slot, x.shape))

        def unmerge(slot: Slot, y: jax.Array, local: jax.ShapeDtypeStruct) -> jax.Array:
            order = self._groups_first(slot)
            y = y.reshape((*(local.shape[position] for position in order), *local.shape[len(order) :]))
            y = lax.psum(y.astype(slot.dtype), batch_axes) if batch_axes and not slot.batched else y.astype(slot.dtype)
            return jnp.moveaxis(y, range(len(order)), order)

        results = job.run(plans, self.split, *map(merge, job.operands, operands, self.operands))
        return [unmerge(*each) for each in zip(job.results, results, self.local_results, strict=True)]

    def run_on_each(self, plans: Sequence[Any], *operands: jax.Array) -> Arrays:
        """The same from the whole arrays, where no Auto axis is left."""
        if not self.mesh.explicit_axes:
            return self.run(plans, *operands)
        return jax.shard_map(
            functools.partial(self.run, plans),
            mesh=self.mesh,
            in_specs=tuple(self.specs(self.call.job.operands)),
            out_specs=self.specs(self.call.job.results),
            axis_names={*self.mesh.axis_names} - {*self.mesh.manual_axes},
            check_vma=False,
        )(*resharded(self.call, operands))


def resharded(call: Call, operands: Arrays) -> Arrays:
    """Under Explicit mesh axes, brings the operands to the split that the call runs in."""
    shard = Shard.of(call, [jax.typeof(x) for x in operands])
    return meshes.resharded(operands, shard.specs(call.job.operands), shard.mesh)


@scopes.on_xla()
def run_reference(call: Call, *operands: jax.Array) -> Arrays:
    with meshes.entered(operands):
        return call.job.reference(call, *resharded(call, operands))


def run_on_xla(call: Call, *operands: jax.Array) -> Arrays:
    with meshes.entered(operands):
        return call.job.on_xla(call, *resharded(call, operands))

"""One device's part of a call, and how it reaches the kernels."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import numpy as np
from jax import lax

from pallas_ops._core import meshes, scopes
from pallas_ops._core.binding.call import Call, Launch, Slot
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.meshes import AnyMesh, Label, Split
from pallas_ops._core.trees import Arrays, ArrayType, Shape


@dataclasses.dataclass(frozen=True)
class Shard:
    call: Call
    mesh: AnyMesh
    operands: Sequence[ArrayType]  # the whole arrays' types, with their shardings
    results: Sequence[ArrayType] = ()  # the same, where XLA has proposed shardings for them

    @classmethod
    def of(cls, call: Call, operands: Sequence[jax.Array | ArrayType]) -> "Shard":
        """As far as types tell, which is Explicit axes."""
        types = [jax.typeof(x) if isinstance(x, jax.Array) else x for x in operands]
        return cls(call, meshes.mesh_of(types), types)

    @property
    def _known(self) -> list[tuple[Slot, ArrayType]]:
        """The arrays whose shardings are known."""
        return list(zip(self.call.slots, [*self.operands, *self.results], strict=False))

    @functools.cached_property
    def split(self) -> Split:
        """The mesh axes that divide each label."""
        labels = self.call.labels
        of_data = {label for slot in self.call.slots if slot.is_data for label in slot.labels}
        # Data leads, so that it stays where it is. Weights decide only the labels that no data has.
        leaders = [(labels(slot), meshes.entries(t)) for slot, t in self._known if slot.is_data]
        for slot, t in self._known:
            if not slot.is_data:
                own_labels = tuple(None if label in of_data else label for label in labels(slot))
                leaders.append((own_labels, meshes.entries(t)))
        split = meshes.choose(self.mesh, list(map(labels, self.call.slots)), leaders)
        if self.call.job.signature.op.runs_users_code:
            for slot, t in self._known:
                for label, size in zip(labels(slot), t.shape, strict=True):
                    if size % meshes.size_of(self.mesh, split.get(label, ())):
                        del split[label]
        return split

    def specs(self, slots: Sequence[Slot]) -> list[jax.P]:
        return [meshes.spec_of(self.call.labels(slot), self.split) for slot in slots]

    @property
    def gathers(self) -> bool:
        """Whether some data is split, or is to be, along an axis that the kernels need whole, and XLA does not."""

        def is_needed_whole(label: Label | None) -> bool:
            """A labelled axis is so if its shards would cut its units. XLA would gather an axis of one unit too."""
            return label is None or (label.units not in (None, 1) and label not in self.split)

        return any(
            meshes.size_of(self.mesh, names) > 1 and is_needed_whole(label)
            for slot, t in self._known
            if slot.is_data
            for label, names in zip(self.call.labels(slot), meshes.entries(t), strict=False)
        )

    @functools.cached_property
    def _loop_sizes(self) -> dict[int, int]:
        return {
            axis: size
            for slot, t in zip(self.call.job.operands, self.operands, strict=True)
            for axis, size in zip(self.call.loop_axes(slot), t.shape, strict=False)
        }

    def whole_shape(self, slot: Slot) -> Shape:
        return *(self._loop_sizes[axis] for axis in self.call.loop_axes(slot)), *slot.shape

    def local_shape(self, slot: Slot) -> Shape:
        parts = (meshes.size_of(self.mesh, self.split.get(label, ())) for label in self.call.labels(slot))
        return tuple(map(ceil_div, self.whole_shape(slot), parts))

    def merged(self, slot: Slot) -> jax.ShapeDtypeStruct:
        """The type that the kernels see: one axis for all groups, and in data one for the whole batch."""
        shape = self.local_shape(slot)
        is_group = [self.call.is_group[axis] for axis in self.call.loop_axes(slot)]
        groups = math.prod(size for size, flag in zip(shape, is_group, strict=False) if flag)
        batch = math.prod(size for size, flag in zip(shape, is_group, strict=False) if not flag)
        leading = (groups, batch) if slot.is_data else (groups,)
        return jax.ShapeDtypeStruct((*leading, *shape[len(is_group) :]), slot.dtype)

    def _groups_first(self, slot: Slot) -> list[int]:
        """An array's axes, with its loop axes in the order in which they are merged."""
        axes = self.call.loop_axes(slot)
        order = sorted(range(len(axes)), key=lambda position: not self.call.is_group[axes[position]])
        return [*order, *range(len(axes), len(axes) + len(slot.shape))]

    def _merge(self, slot: Slot, x: jax.Array) -> jax.Array:
        """From a device's array to the kernels'. The padding of an uneven shard becomes zeros."""
        x = meshes.without_padding(x, self.whole_shape(slot), self.call.labels(slot), self.mesh, self.split)
        return x.transpose(self._groups_first(slot)).reshape(self.merged(slot).shape)

    def _unmerge(self, slot: Slot, y: jax.Array) -> jax.Array:
        """The way back. A gradient is also summed over the devices that each computed a part of it."""
        order = self._groups_first(slot)
        shape = self.local_shape(slot)
        y = y.reshape([shape[position] for position in order]).astype(slot.dtype)
        if self.call.job.sums_shards and (names := meshes.summed_over(self.call.labels(slot), self.split)):
            y = lax.psum(y, names)
        return y.transpose(np.argsort(order).tolist())

    def run(self, launch: Launch, *operands: jax.Array) -> Arrays:
        """Runs the job on this device's arrays."""
        job = self.call.job
        results = launch(*map(self._merge, job.operands, operands))
        return [self._unmerge(slot, y) for slot, y in zip(job.results, results, strict=True)]

    def run_on_each(self, launch: Launch, *operands: jax.Array) -> Arrays:
        """The same from the whole arrays, where no Auto axis is left."""
        if not self.mesh.explicit_axes:
            return self.run(launch, *operands)
        return jax.shard_map(
            functools.partial(self.run, launch),
            mesh=self.mesh,
            in_specs=tuple(self.specs(self.call.job.operands)),
            out_specs=self.specs(self.call.job.results),
            axis_names={*self.mesh.axis_names} - {*self.mesh.manual_axes},
            check_vma=False,
        )(*resharded(self.call, operands))


def resharded(call: Call, operands: Arrays) -> Arrays:
    """Under Explicit mesh axes, brings the operands to the split that the call runs in."""
    shard = Shard.of(call, operands)
    return meshes.resharded(operands, shard.specs(call.job.operands), shard.mesh)


@scopes.on_xla()
def run_reference(call: Call, *operands: jax.Array) -> Arrays:
    """The job in plain JAX, for a trace that may go on to transform it."""
    with meshes.entered(operands):
        return call.job.reference(call, *resharded(call, operands))


def run_on_xla(call: Call, *operands: jax.Array) -> Arrays:
    """The same at lowering, where it may read the residuals."""
    with meshes.entered(operands):
        return call.job.on_xla(call, *resharded(call, operands))

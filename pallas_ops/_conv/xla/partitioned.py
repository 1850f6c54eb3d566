"""Shares out a convolution among devices, so that XLA sees only each device's own.

Any of these may be split: the batch, whole groups, the input and output features of a dense layer, and an image axis
whose shards line up with the result's. A device then gets the edges of its neighbours' shards, its *halo*. What is
split in any other way is gathered.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from pallas_ops._conv.xla.equation import Equation
from pallas_ops._core import checks, meshes, partitioner
from pallas_ops._core.meshes import AnyMesh, Label, Labels, Names
from pallas_ops._core.partitioner import OnShards
from pallas_ops._core.trees import Arrays, Shape

type Convolve = Callable[[Equation, jax.Array, jax.Array], jax.Array]


class Each[T](NamedTuple):
    """Something for each array of a convolution."""

    lhs: T
    rhs: T
    result: T


def lower(
    ctx: mlir.LoweringRuleContext, operands: Sequence[ir.Value], equation: Equation, convolve: Convolve, facts: object
) -> Sequence[ir.Value]:
    """`convolve` runs on each shard, and `facts` names it and the equation for the compilation cache."""
    types = Each(*partitioner.types_of([*ctx.avals_in, *ctx.avals_out]))
    whole = _Whole(equation, Each(*(t.shape for t in types)), convolve)
    undecided = partitioner.undecided_devices(ctx)
    if undecided > 1 and not partitioner.obstacle(ctx):

        def callback(mesh: AnyMesh, operands: partitioner.Types, results: partitioner.Types) -> OnShards:
            return whole.on_shards(mesh, Each(*map(meshes.entries, [*operands, *results])))

        return partitioner.lower(ctx, operands, whole.labels, callback, facts=facts, splits_unlabelled=True)

    # Types tell of Explicit axes. Where XLA cannot say what it does with the others, they most likely split the batch.
    mesh = meshes.mesh_of(types)
    if mesh.empty:
        mesh = jax.sharding.AbstractMesh((undecided,), ("devices",))
    entries = Each[Sequence[Names]](*map(meshes.entries, types))
    batch = entries.lhs[0]
    for name in mesh.auto_axes:
        if types.lhs.shape[0] % meshes.size_of(mesh, (*batch, name)) == 0:
            batch += (name,)
    answer = whole.on_shards(mesh, entries._replace(lhs=(batch, *entries.lhs[1:])))

    def on_mesh(*arrays: jax.Array) -> Arrays:
        explicit = [_explicit_part(mesh, spec) for spec in answer.operands]
        results = jax.shard_map(
            answer.function,
            mesh=mesh,
            in_specs=tuple(answer.operands),
            out_specs=answer.results,
            axis_names={*mesh.axis_names} - {*mesh.manual_axes},
            check_vma=False,
        )(*meshes.resharded(arrays, explicit, mesh))
        return meshes.resharded(results, [types.result.sharding.spec], mesh)

    return mlir.lower_fun(on_mesh)(ctx, *operands)


def _explicit_part(mesh: AnyMesh, spec: jax.P) -> jax.P:
    """`spec` without its Auto axes, which an array's type may not name."""
    entries = meshes.entries(jax.ShapeDtypeStruct((0,) * len(spec), bool, sharding=jax.NamedSharding(mesh, spec)))
    return jax.P(*(tuple(name for name in names if name in mesh.explicit_axes) or None for names in entries))


class _Halo(NamedTuple):
    """What a shard of `lhs` needs along one image axis."""

    before: int  # positions of the shard before it
    after: int
    padding: tuple[int, int]  # of the shard with its halo


@dataclasses.dataclass(frozen=True)
class _Whole:
    """The convolution before it is shared out."""

    equation: Equation
    shapes: Each[Shape]
    convolve: Convolve

    def _lengths(self, axis: int) -> Each[int]:
        """Of an image axis."""
        orders = self.equation.dimension_numbers
        return Each(*(shape[order[2 + axis]] for shape, order in zip(self.shapes, orders, strict=True)))

    def _image_labels(self, axis: int) -> Each[Label | None]:
        """`lhs` goes with the result or, as in a kernel gradient, with `rhs`, if both cover the same stretch."""
        equation = self.equation
        lhs, rhs, result = self._lengths(axis)
        if not checks.shape_limit((lhs, rhs, result)):
            stretch = lhs * equation.lhs_dilation[axis]
            if result * equation.window_strides[axis] == stretch:
                label = Label(axis, units=math.gcd(lhs, result))
                return Each(label, None, label)
            if rhs * equation.rhs_dilation[axis] == stretch:
                label = Label(axis, units=math.gcd(lhs, rhs))
                return Each(label, label, None)
        return Each(None, None, None)

    @functools.cached_property
    def labels(self) -> Each[Labels]:
        """Axes that have to be split alike share a label. Splitting one that the result lacks leaves a sum to take."""
        equation = self.equation
        batch, inputs, outputs = map(Label, ("batch", "inputs", "outputs"))
        # Each array's first two axes, in lax's order.
        leading: Each[Labels]
        if equation.feature_group_count != 1:
            groups = Label("groups", equation.feature_group_count)
            leading = Each((batch, groups), (groups, None), (batch, groups))
        elif equation.batch_group_count != 1:
            groups = Label("groups", equation.batch_group_count)
            leading = Each((groups, inputs), (groups, inputs), (None, groups))
        else:
            leading = Each((batch, inputs), (outputs, inputs), (batch, outputs))
        image = [self._image_labels(axis) for axis in range(len(equation.padding))]

        def of_array(number: int) -> Labels:
            in_lax_order = (*leading[number], *(own[number] for own in image))
            by_axis = dict(zip(equation.dimension_numbers[number], in_lax_order, strict=True))
            return tuple(by_axis[axis] for axis in sorted(by_axis))

        return Each(*map(of_array, range(3)))

    def _halo(self, axis: int, parts: int) -> _Halo | None:
        """None if a shard would need more than its neighbours hold."""
        equation = self.equation
        labels = self._image_labels(axis)
        lhs, rhs, result = (n // parts if label else n for n, label in zip(self._lengths(axis), labels, strict=True))
        spacing = equation.lhs_dilation[axis]
        # The first and last positions that it reads, from its own start, in the dilated `lhs`.
        first = -equation.padding[axis][0]
        last = first + (result - 1) * equation.window_strides[axis] + (rhs - 1) * equation.rhs_dilation[axis]
        # Dilation puts `spacing - 1` zeros between two positions of `lhs`. Those at the halo's ends become padding.
        before = max(0, -first // spacing)
        after = max(0, last // spacing - (lhs - 1))
        padding = -first - before * spacing, last - (lhs - 1 + after) * spacing
        return _Halo(before, after, padding) if max(before, after) <= lhs else None

    def on_shards(self, mesh: AnyMesh, entries: Each[Sequence[Names]]) -> OnShards:
        """Follows the given shardings as far as it can. `lhs` leads, so that a sharded kernel comes to the data."""
        labels = self.labels
        leaders = (labels.lhs, entries.lhs), (labels.result, entries.result), (labels.rhs, entries.rhs)
        split = meshes.choose(mesh, labels, leaders)
        halos: dict[int, tuple[_Halo, Names]] = {}
        for axis in range(len(self.equation.padding)):
            label = self._image_labels(axis).lhs
            if label in split:
                if halo := self._halo(axis, meshes.size_of(mesh, split[label])):
                    halos[axis] = halo, split[label]
                else:
                    del split[label]

        def on_shard(lhs: jax.Array, rhs: jax.Array) -> Arrays:
            equation = self.equation
            lhs = meshes.without_padding(lhs, self.shapes.lhs, labels.lhs, mesh, split)
            rhs = meshes.without_padding(rhs, self.shapes.rhs, labels.rhs, mesh, split)
            padding = list(equation.padding)
            for axis, (halo, names) in halos.items():
                lhs = _with_halo(lhs, equation.dimension_numbers.lhs_spec[2 + axis], halo, names)
                padding[axis] = halo.padding
            # Each device has its share of the groups. Of the two counts, the one that is not in use stays 1.
            parts = math.prod(meshes.size_of(mesh, split[label]) for label in split if label and label.name == "groups")
            local = dataclasses.replace(
                equation,
                padding=tuple(padding),
                feature_group_count=max(1, equation.feature_group_count // parts),
                batch_group_count=max(1, equation.batch_group_count // parts),
                out_sharding=None,
            )
            result = self.convolve(local, lhs, rhs)
            names = meshes.summed_over(labels.result, split)
            return [lax.psum(result, names) if names else result]

        specs = [meshes.spec_of(own, split) for own in labels]
        return OnShards(on_shard, specs[:2], specs[2:])


def _with_halo(x: jax.Array, axis: int, halo: _Halo, names: Names) -> jax.Array:
    """The first and the last device receive nothing, which gives the zeros of the padding."""
    onward = [(number, number + 1) for number in range(lax.axis_size(names) - 1)]
    pieces = [x]
    if halo.before:
        pieces.insert(0, lax.ppermute(lax.slice_in_dim(x, -halo.before, None, axis=axis), names, onward))
    if halo.after:
        back = [(receiver, sender) for sender, receiver in onward]
        pieces.append(lax.ppermute(lax.slice_in_dim(x, 0, halo.after, axis=axis), names, back))
    return jnp.concatenate(pieces, axis)

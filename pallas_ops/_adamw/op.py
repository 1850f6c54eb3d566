"""The global norm and the update, as the binding sees them.

They have no data, only weights: non-empty leaves that vary over the same axes of any `shard_map`. Any axis of a leaf
may be sharded. Derivatives go through the references.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._adamw import plan as planning
from pallas_ops._adamw import reference, rounding
from pallas_ops._adamw.rule import Hyper, Leaf, LeafInfo, Results, Variant, dtypes_of
from pallas_ops._core import binding, meshes
from pallas_ops._core.card import Card
from pallas_ops._core.trees import Arrays, PyTree


def leaf_axes(number: int, ndim: int) -> binding.Axes:
    """A leaf's four arrays are split alike, and apart from every other leaf's."""
    return binding.Axes({axis: meshes.Label((number, axis)) for axis in range(ndim)})


def _each_leaf_axes(arrays: Arrays) -> list[binding.Axes]:
    return [leaf_axes(number, x.ndim) for number, x in enumerate(arrays)]


class Shards(NamedTuple):
    """All that is planned ahead. The launches follow from it, and ask nothing of the card."""

    card: Card
    mesh_axes: list[meshes.Names]  # for each leaf, those along which devices hold different parts of it

    @classmethod
    def of(cls, planner: binding.Planner, stacks: Arrays) -> "Shards":
        def mesh_axes(number: int, stack: jax.Array) -> meshes.Names:
            labels = leaf_axes(number, stack.ndim - 1).labelled.values()
            return tuple(sorted((name for label in labels for name in planner.split.get(label, ())), key=str))

        return cls(planner.card, [mesh_axes(number, stack) for number, stack in enumerate(stacks)])


def _sizes(stacks: Arrays) -> list[int]:
    """Each *stack* is a leaf with the binding's axis of groups in front."""
    return [math.prod(x.shape[1:]) for x in stacks]


def _flat(x: jax.Array) -> jax.Array:
    """Costs nothing at run time, and Mosaic GPU's compile time grows with the rank of each argument."""
    return lax.reshape(x, (x.size,))


@dataclasses.dataclass(frozen=True)
class SumOfSquares(binding.Op[None, Arrays, Shards]):
    flag_nonfinite: bool

    def reference(self, data: None, weights: Arrays) -> Arrays:
        return [reference.sum_of_squares(weights, self.flag_nonfinite)]

    def output_types(self, data: None, weights: Arrays) -> Sequence[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct((), reference.real_dtype(weights))]

    def axes(self, data: None, weights: Arrays) -> PyTree:
        return None, _each_leaf_axes(weights), binding.WHOLE

    def plan(self, planner: binding.Planner, data: None, weights: Arrays) -> Shards:
        return planner.take("norm", Shards.of(planner, weights))

    def forward(self, plan: Shards, data: None, weights: Arrays) -> Arrays:
        from pallas_ops._adamw.kernels.norm import partial_sums

        kinds = [(grad.dtype, axes) for grad, axes in zip(weights, plan.mesh_axes, strict=True)]
        partials: dict[meshes.Names, list[jax.Array]] = {}
        for members in planning.launches(kinds, _sizes(weights)):
            own = [weights[i] for i in members]
            dtype, axes = kinds[members[0]]
            tiling = planning.plan_norm(plan.card, _sizes(own), len(own[0]), dtype)
            table = planning.table(tiling, _sizes(own), [0] * len(own))
            sums = partial_sums(list(map(_flat, own)), table, plan=tiling, flag_nonfinite=self.flag_nonfinite)
            partials.setdefault(axes, []).append(sums)
        totals = [lax.psum(jnp.concatenate(sums, axis=1).sum(axis=1), axes) for axes, sums in partials.items()]
        return [functools.reduce(jnp.add, totals)]


class Operands(NamedTuple):
    """The moments come first, and so decide the split, because they may be split more finely."""

    mus: list[jax.Array]
    nus: list[jax.Array]
    params: list[jax.Array]
    grads: list[jax.Array]
    hyper: Hyper[jax.Array]
    step_count: jax.Array  # with this step
    key: jax.Array | None

    @property
    def leaves(self) -> list[Leaf[jax.Array]]:
        return list(map(Leaf, self.grads, self.params, self.mus, self.nus))


@dataclasses.dataclass(frozen=True)
class Update(binding.Op[None, Operands, Shards]):
    """Its outputs are three for each leaf: the new parameter or the update, `mu` and `nu`."""

    infos: tuple[LeafInfo, ...]
    variant: Variant

    def reference(self, data: None, weights: Operands) -> Arrays:
        results = reference.update_leaves(
            weights.leaves, self.infos, weights.hyper, weights.step_count, weights.key, self.variant
        )
        return jax.tree.leaves(results)

    def output_types(self, data: None, weights: Operands) -> Sequence[jax.ShapeDtypeStruct]:
        return [
            jax.ShapeDtypeStruct(leaf.param.shape, dtype)
            for leaf in weights.leaves
            for dtype in self.variant.result_dtypes(dtypes_of(leaf))
        ]

    def axes(self, data: None, weights: Operands) -> PyTree:
        each = _each_leaf_axes(weights.params)
        whole = binding.WHOLE
        of_operands = Operands(each, each, each, each, hyper=whole, step_count=whole, key=whole)  # type: ignore[arg-type]
        return None, of_operands, [axes for axes in each for _ in Results._fields]

    def plan(self, planner: binding.Planner, data: None, weights: Operands) -> Shards:
        return planner.take("update", Shards.of(planner, weights.params))

    def forward(self, plan: Shards, data: None, weights: Operands) -> Arrays:
        from pallas_ops._adamw.kernels.update import tag_of, update

        leaves = weights.leaves
        key = weights.key
        # Each shard of a leaf rounds with noise of its own, and replicas with the same.
        kinds = [
            (dtypes_of(leaf), () if key is None else axes) for leaf, axes in zip(leaves, plan.mesh_axes, strict=True)
        ]
        sizes = _sizes(weights.params)
        hyper = jnp.stack(weights.hyper, axis=1)  # often folded to a constant
        count = weights.step_count.astype(jnp.int32)
        results: dict[int, Arrays] = {}
        for members in planning.launches(kinds, sizes):
            own_sizes = [sizes[i] for i in members]
            dtypes, axes = kinds[members[0]]
            tiling = planning.plan_update(own_sizes, len(count), [*dtypes, *self.variant.result_dtypes(dtypes)])
            table = planning.table(tiling, own_sizes, [tag_of(self.infos[i]) for i in members])
            own = jax.tree.map(_flat, [leaves[i] for i in members])
            own_key = None if key is None else rounding.for_shard(key, axes)
            new = update(own, table, hyper, count, own_key, plan=tiling, variant=self.variant)
            results.update(zip(members, new, strict=True))
        return [x for i in range(len(leaves)) for x in results[i]]

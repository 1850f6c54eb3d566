"""The kernels' two jobs. Both functions stand in for their namesakes in `reference.py`.

They take non-empty leaves that vary over the same axes of any `shard_map`. Any axis of a leaf may be sharded.
Derivatives go through the reference.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._adamw import plan, reference, rounding
from pallas_ops._adamw.rule import Hyper, Label, Leaf, Variant
from pallas_ops._core import meshes
from pallas_ops._core.binding.call import Arrays, Call, Job, Part, Slot, Types
from pallas_ops._core.binding.primitive import bind
from pallas_ops._core.card import Card
from pallas_ops._core.request import Request


def axis_labels(number: int, ndim: int) -> meshes.Labels:
    return tuple(meshes.Label((number, axis)) for axis in range(ndim))


def _slot(number: int, x: Any) -> Slot:
    return Slot(x.shape, x.dtype, axis_labels(number, x.ndim), batched=False)


def _mesh_axes(slot: Slot, split: meshes.Split) -> meshes.Names:
    """Those along which devices hold different parts of a leaf. Along the others they are replicas."""
    return tuple(sorted((name for label in slot.labels for name in split.get(label, ())), key=str))


def _sizes(arrays: Sequence[Any]) -> list[int]:
    return [math.prod(x.shape[1:]) for x in arrays]


def _flat(x: jax.Array) -> jax.Array:
    """Costs nothing at run time, and Mosaic GPU's compile time grows with the rank of each argument."""
    return lax.reshape(x, (x.size,))


@dataclasses.dataclass(frozen=True)
class _Norm(Job):
    grads: tuple[Slot, ...]
    flag_nonfinite: bool

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.grads

    @property
    def results(self) -> tuple[Slot, ...]:
        return (Slot((), jnp.dtype(jnp.float32), (), batched=False),)

    def reference(self, call: Call, *operands: jax.Array) -> Arrays:
        return call.over_loops(lambda *grads: [reference.sum_of_squares(grads, self.flag_nonfinite)], *operands)

    def plan(self, card: Card, operands: Types, results: Types) -> Sequence[Part]:
        return [Part("norm", card)]  # The launches also depend on the split, and ask nothing of the card.

    def run(self, plans: Sequence[Any], split: meshes.Split, *operands: jax.Array) -> Arrays:
        from pallas_ops._adamw.kernels.norm import partial_sums

        kinds, partials = [(slot.dtype, _mesh_axes(slot, split)) for slot in self.grads], {}  # type: ignore[var-annotated]
        for members in plan.launches(kinds, _sizes(operands)):
            own, (dtype, axes) = [operands[i] for i in members], kinds[members[0]]
            tiling = plan.plan_norm(plans[0], _sizes(own), len(own[0]), dtype)
            table = plan.table(tiling, _sizes(own), [0] * len(own))
            sums = partial_sums(list(map(_flat, own)), table, plan=tiling, flag_nonfinite=self.flag_nonfinite)
            partials.setdefault(axes, []).append(sums)
        totals = [lax.psum(jnp.concatenate(sums, axis=1).sum(axis=1), axes) for axes, sums in partials.items()]
        return [functools.reduce(jnp.add, totals)]


def sum_of_squares(request: Request, grads: Arrays, flag_nonfinite: bool) -> jax.Array:
    job = _Norm(tuple(_slot(number, grad) for number, grad in enumerate(grads)), flag_nonfinite)
    return bind(Call(job, (), request), *meshes.vary_alike(grads))[0]


@dataclasses.dataclass(frozen=True)
class _Update(Job):
    """Its operands are each leaf's moments, which lead because they may be split more finely, then all the rest."""

    slots: tuple[Slot, ...]
    tree: Any  # of (mus, nus, params, grads, hyper, count, key)
    labels: tuple[Label, ...]
    variant: Variant

    def _unpacked(self, operands: Sequence[Any]) -> tuple[list[Leaf], Any, Any, Any]:
        mus, nus, params, grads, *shared = self.tree.unflatten(operands)
        return list(map(Leaf, grads, params, mus, nus)), *shared  # type: ignore[return-value]

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.slots

    @functools.cached_property
    def results(self) -> tuple[Slot, ...]:
        return tuple(
            leaf.param._replace(dtype=dtype)
            for leaf in self._unpacked(self.slots)[0]
            for dtype in self.variant.result_dtypes(Leaf(*(slot.dtype for slot in leaf)))
        )

    def reference(self, call: Call, *operands: jax.Array) -> Arrays:
        def one_group(*operands: jax.Array) -> Arrays:
            leaves, hyper, count, key = self._unpacked(operands)
            return jax.tree.leaves(reference.update_leaves(leaves, self.labels, hyper, count, key, self.variant))

        return call.over_loops(one_group, *operands)

    def plan(self, card: Card, operands: Types, results: Types) -> Sequence[Part]:
        return [Part("update", card)]

    def run(self, plans: Sequence[Any], split: meshes.Split, *operands: jax.Array) -> Arrays:
        from pallas_ops._adamw.kernels.update import tag_of, update

        leaves, hyper, count, key = self._unpacked(operands)
        # Each shard of a leaf rounds with noise of its own, and replicas with the same.
        kinds = [
            (Leaf(*(slot.dtype for slot in leaf)), () if key is None else _mesh_axes(leaf.param, split))
            for leaf in self._unpacked(self.slots)[0]
        ]
        sizes, hyper = _sizes([leaf.param for leaf in leaves]), jnp.stack(hyper, axis=1)  # often folded to a constant
        results: dict[int, Arrays] = {}
        for members in plan.launches(kinds, sizes):
            own_sizes, (dtypes, axes) = [sizes[i] for i in members], kinds[members[0]]
            tiling = plan.plan_update(own_sizes, len(count), [*dtypes, *self.variant.result_dtypes(dtypes)])
            table = plan.table(tiling, own_sizes, [tag_of(self.labels[i]) for i in members])
            own = jax.tree.map(_flat, [leaves[i] for i in members])
            own_key = None if key is None else rounding.for_shard(key, axes)
            new = update(own, table, hyper, count, own_key, plan=tiling, variant=self.variant)
            results.update(zip(members, new, strict=True))
        return [x for i in range(len(leaves)) for x in results[i]]


def update_leaves(
    request: Request,
    leaves: Sequence[Leaf],
    labels: Sequence[Label],
    hyper: Hyper,
    count: jax.Array,
    key: jax.Array | None,
    variant: Variant,
) -> list[Arrays]:
    grads, params, mus, nus = zip(*leaves, strict=True)
    hyper = Hyper(*(x.astype(jnp.float32) for x in hyper))
    operands, tree = jax.tree.flatten((mus, nus, params, grads, hyper, count.astype(jnp.int32), key))
    slots = tuple(_slot(number % len(leaves), x) for number, x in enumerate(operands))
    results = bind(Call(_Update(slots, tree, tuple(labels), variant), (), request), *meshes.vary_alike(operands))
    return [results[i : i + 3] for i in range(0, len(results), 3)]

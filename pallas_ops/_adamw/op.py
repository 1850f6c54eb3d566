"""Binds the kernels to JAX's transforms. Both functions stand in for their namesakes in `reference.py`.

They take non-empty leaves that share one placement. Derivatives go through the reference.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._adamw import plan, reference
from pallas_ops._adamw.rule import Hyper, Label, Leaf, Variant
from pallas_ops._core.binding.call import WEIGHT, Arrays, Call, Result, Role, map_over_loops
from pallas_ops._core.binding.partition import vary_alike
from pallas_ops._core.binding.primitive import bind

_PER_SHARD = Role(leaf=-1)  # a vector with one element on each shard


def _sizes(arrays: Arrays) -> list[int]:
    return [math.prod(x.shape[1:]) for x in arrays]


def _flat(x: jax.Array) -> jax.Array:
    """Costs nothing at run time, and Mosaic GPU's compile time grows with the rank of each argument."""
    return lax.reshape(x, (x.size,))


def _norm_kernels(flag_nonfinite: bool, shards: jax.Array, *grads: jax.Array) -> Arrays:
    from pallas_ops._adamw.norm import partial_sums

    partials = []
    for members in plan.launches([grad.dtype for grad in grads], _sizes(grads)):
        own, sizes = [_flat(grads[i]) for i in members], _sizes([grads[i] for i in members])
        tiling = plan.plan_norm(sizes, len(shards), own[0].dtype)
        table = plan.table(tiling, sizes, [0] * len(own))
        partials.append(partial_sums(own, table, plan=tiling, flag_nonfinite=flag_nonfinite))
    return [jnp.concatenate(partials, axis=1).sum(axis=1, keepdims=True)]


def sum_of_squares(grads: Arrays, flag_nonfinite: bool, shards: jax.Array, *, strict: bool) -> jax.Array:
    def one_group(shards: jax.Array, *grads: jax.Array) -> Arrays:
        return [jnp.where(shards == 0, reference.sum_of_squares(grads, flag_nonfinite), 0)]

    call = Call(
        name="adamw",
        kernel=functools.partial(_norm_kernels, flag_nonfinite),
        reference=functools.partial(map_over_loops, one_group),
        roles=(_PER_SHARD, *(Role(leaf=i) for i in range(len(grads)))),
        results=(Result(_PER_SHARD, shards.shape, jnp.dtype(jnp.float32)),),
        is_group=(),
        strict=strict,
    )
    return bind(call, *vary_alike([shards, *grads]))[0].sum()


def _update_kernels(labels: Sequence[Label], variant: Variant, tree: Any, *operands: jax.Array) -> Arrays:
    from pallas_ops._adamw.update import tag_of, update

    hyper, count, keys, leaves = tree.unflatten(operands)
    kinds, sizes = [tuple(x.dtype for x in leaf) for leaf in leaves], _sizes([leaf.param for leaf in leaves])
    hyper = jnp.stack(hyper, axis=1)  # XLA folds this into a constant if it can
    results: dict[int, Arrays] = {}
    for members in plan.launches(kinds, sizes):
        own_sizes, dtypes = [sizes[i] for i in members], Leaf(*kinds[members[0]])
        tiling = plan.plan_update(own_sizes, len(count), [*dtypes, *variant.result_dtypes(dtypes)])
        table = plan.table(tiling, own_sizes, [tag_of(labels[i]) for i in members])
        own = jax.tree.map(_flat, [leaves[i] for i in members])
        new = update(own, table, hyper, count, keys, plan=tiling, variant=variant)
        results.update(zip(members, new, strict=True))
    return [lax.reshape(x, leaf.param.shape) for i, leaf in enumerate(leaves) for x in results[i]]


def update_leaves(
    leaves: Sequence[Leaf],
    labels: Sequence[Label],
    hyper: Hyper,
    count: jax.Array,
    keys: jax.Array | None,
    variant: Variant,
    *,
    strict: bool,
) -> list[Arrays]:
    """`keys` has a key for each shard along the explicit axes."""
    hyper = Hyper(*(x.astype(jnp.float32) for x in hyper))
    tree: Any
    operands, tree = jax.tree.flatten((hyper, count.astype(jnp.int32), keys, leaves))

    def one_group(*operands: jax.Array) -> Arrays:
        hyper, count, keys, leaves = tree.unflatten(operands)
        key = None if keys is None else keys.max()  # The reference numbers elements across shards, so any key does.
        return jax.tree.leaves(reference.update_leaves(leaves, labels, hyper, count, key, variant))

    shared_roles = [WEIGHT] * (len(hyper) + 1) + [_PER_SHARD] * (keys is not None)
    leaf_roles = [Role(leaf=i) for i in range(len(leaves))]
    call = Call(
        name="adamw",
        kernel=functools.partial(_update_kernels, labels, variant, tree),
        reference=functools.partial(map_over_loops, one_group),
        roles=(*shared_roles, *(role for role in leaf_roles for _ in Leaf._fields)),
        results=tuple(
            Result(role, leaf.param.shape, dtype)
            for role, leaf in zip(leaf_roles, leaves, strict=True)
            for dtype in variant.result_dtypes(Leaf(*(x.dtype for x in leaf)))
        ),
        is_group=(),
        strict=strict,
    )
    results = bind(call, *vary_alike(operands))
    return [results[i : i + 3] for i in range(0, len(results), 3)]

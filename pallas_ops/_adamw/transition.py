"""One optimizer step on flat leaves: the global norm, the counts, and then each leaf on its path."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from pallas_ops._adamw import op, reference, rounding
from pallas_ops._adamw.placement import Placement, aligned, sharded_like
from pallas_ops._adamw.rule import Hyper, Label, Leaf, Variant
from pallas_ops._core.checks import KERNEL_DTYPES


@dataclasses.dataclass(frozen=True)
class Paths:
    """What runs on kernels, for the leaves whose dtypes they take."""

    norm: bool
    update: bool
    strict: bool


def _fits_kernels(arrays: Sequence[jax.Array]) -> bool:
    return all(x.size and x.dtype in KERNEL_DTYPES for x in arrays)


def _grouped[Key: Hashable](items: Sequence[Any], key: Callable[[Any], Key]) -> dict[Key, list[int]]:
    groups: dict[Key, list[int]] = {}
    for i, item in enumerate(items):
        groups.setdefault(key(item), []).append(i)
    return groups


def _squared_norm(grads: Sequence[jax.Array], flag_nonfinite: bool, paths: Paths) -> jax.Array:
    total = jnp.zeros((), jnp.float32)
    groups = _grouped(grads, lambda grad: (Placement.of([grad]), paths.norm and _fits_kernels([grad])))
    for (placement, on_kernels), members in groups.items():
        own = [grads[i] for i in members]
        if on_kernels:
            part = op.sum_of_squares(own, flag_nonfinite, placement.explicit_shards(), strict=paths.strict)
        else:
            part = reference.sum_of_squares(own, flag_nonfinite)
        total += lax.psum(part, placement.manual) if placement.manual else part
    return total


def _clip_scale(squared_norm: jax.Array, max_norm: jax.Array) -> jax.Array:
    within = jnp.sqrt(squared_norm) <= max_norm
    norm = jnp.sqrt(jnp.where(within, 1, squared_norm))  # keeps derivatives finite at a norm of zero
    return jnp.where(within, 1, max_norm / norm)


def _update_leaves(
    leaves: Sequence[Leaf], labels: Sequence[Label], hyper: Hyper, count: jax.Array, variant: Variant, paths: Paths
) -> list[Sequence[jax.Array]]:
    results: dict[int, Sequence[jax.Array]] = {}
    groups = _grouped(leaves, lambda leaf: (Placement.of(leaf), paths.update and _fits_kernels(leaf)))
    for (placement, on_kernels), members in groups.items():
        own = ([leaves[i] for i in members], [labels[i] for i in members])
        key = None
        if variant.stochastic_rounding:
            key = rounding.fold_in(rounding.fold_in(jnp.uint32(0), count.astype(jnp.uint32)), placement.manual_shard())
            key = rounding.fold_in(key, placement.explicit_shards() if on_kernels else jnp.uint32(0))
        run = functools.partial(op.update_leaves, strict=paths.strict) if on_kernels else reference.update_leaves
        results.update(zip(members, run(*own, hyper, count, key, variant), strict=True))
    return [results[i] for i in range(len(leaves))]


@functools.partial(jax.jit, static_argnames=("labels", "variant", "paths"))
def transition(
    leaves: Sequence[Leaf],
    counts: tuple[jax.Array, Any],
    hyper: Hyper,
    max_grad_norm: Any,
    *,
    labels: tuple[Label, ...],
    variant: Variant,
    paths: Paths,
) -> tuple[list[Sequence[jax.Array]], tuple[jax.Array, Any]]:
    """Returns each leaf's new parameter (or update) and moments, and the new `counts`: Adam's, and the schedules'."""
    with jax.numpy_dtype_promotion("standard"):
        real = reference.real_dtype(jax.tree.leaves(leaves))
        work = [aligned(leaf) for leaf in leaves]
        new_counts = jax.tree.map(optax.safe_increment, counts)
        if max_grad_norm is not None or variant.skip_nonfinite:
            squared_norm = _squared_norm([leaf.grad for leaf in work], variant.skip_nonfinite, paths)
            if max_grad_norm is not None:
                hyper = hyper._replace(grad_scale=_clip_scale(squared_norm, jnp.asarray(max_grad_norm, real)))
            if variant.skip_nonfinite:
                hyper = hyper._replace(skip=jnp.isnan(squared_norm))
                new_counts = jax.tree.map(functools.partial(jnp.where, hyper.skip), counts, new_counts)
        hyper = Hyper(*(jnp.asarray(x, real) for x in hyper))
        results = _update_leaves(work, labels, hyper, new_counts[0], variant, paths)
    return [list(map(sharded_like, new, leaf[1:])) for new, leaf in zip(results, leaves, strict=True)], new_counts

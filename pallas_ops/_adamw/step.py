"""One optimizer step on flat leaves: the global norm, the counts, and then each leaf on its path."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from pallas_ops._adamw import op, reference, rounding
from pallas_ops._adamw.rule import Hyper, Label, Leaf, Variant
from pallas_ops._core import binding, checks, meshes
from pallas_ops._core.request import Request

_FUSES_WITH_APPLY = "XLA fuses it with apply_updates, which a kernel cannot do; tx.step is the fused kernel"


def _for_arrays(request: Request, arrays: Sequence[jax.Array]) -> Request:
    """Some leaves may take XLA while the rest stay on the kernels."""
    for x in arrays:
        request = request.limited(checks.dtype_limit(x.dtype) or checks.shape_limit(x.shape))
    if arrays[0].size == 0:  # which `explain` need not mention
        return dataclasses.replace(request, site=None).without_kernels("they are empty")
    return request


def _manual_axes(arrays: Sequence[jax.Array], norm_axes: meshes.Names | None) -> meshes.Names:
    """The axes of an enclosing `shard_map` or `pmap` along which devices hold different parts of a leaf."""

    def varying(x: jax.Array) -> frozenset[Any]:
        return jax.typeof(x).manual_axis_type.varying

    own = frozenset().union(*map(varying, arrays))
    if norm_axes is None:
        return tuple(sorted(own, key=str))
    try:
        tracked = frozenset().union(*(varying(lax.axis_index(name)) for name in norm_axes))
    except NameError as error:
        raise ValueError(f"norm_axes={norm_axes!r} must name axes of an enclosing shard_map or pmap.") from error
    return tuple(name for name in norm_axes if name in own or name not in tracked)  # Known replicas count once.


def _grouped[Key: Hashable](items: Sequence[Any], key: Callable[[Any], Key]) -> dict[Key, list[int]]:
    groups: dict[Key, list[int]] = {}
    for i, item in enumerate(items):
        groups.setdefault(key(item), []).append(i)
    return groups


def _squared_norm(request: Request, grads: Sequence[jax.Array], variant: Variant) -> jax.Array:
    total = jnp.zeros((), jnp.float32)
    groups = _grouped(grads, lambda grad: (_manual_axes([grad], variant.norm_axes), _for_arrays(request, [grad])))
    for (axes, own_request), members in groups.items():
        own = [grads[i] for i in members]
        (part,) = binding.run(own_request, op.SumOfSquares(variant.skip_nonfinite), None, own, part="norm")
        total += lax.psum(part, axes) if axes else part
    return total


def _clip_scale(squared_norm: jax.Array, max_norm: jax.Array) -> jax.Array:
    within = jnp.sqrt(squared_norm) <= max_norm
    norm = jnp.sqrt(jnp.where(within, 1, squared_norm))  # keeps derivatives finite at a norm of zero
    return jnp.where(within, 1, max_norm / norm)


def _update_leaves(
    request: Request, leaves: Sequence[Leaf], labels: Sequence[Label], hyper: Hyper, count: jax.Array, variant: Variant
) -> list[Sequence[jax.Array]]:
    request = request.slower(None if variant.applies else _FUSES_WITH_APPLY)
    results: dict[int, Sequence[jax.Array]] = {}
    groups = _grouped(leaves, lambda leaf: (_manual_axes(leaf, variant.norm_axes), _for_arrays(request, leaf)))
    for (axes, own_request), members in groups.items():
        key = None
        if variant.stochastic_rounding:
            key = rounding.for_shard(rounding.fold_in(jnp.uint32(0), count.astype(jnp.uint32)), axes)
        grads, params, mus, nus = map(list, zip(*(leaves[i] for i in members), strict=True))
        real = reference.real_dtype([*grads, *params, *mus, *nus])
        operands = op.Operands(mus, nus, params, grads, Hyper(*(x.astype(real) for x in hyper)), count, key)
        update = op.Update(tuple(labels[i] for i in members), variant)
        new = binding.run(own_request, update, None, operands, part="update")
        results.update(zip(members, itertools.batched(new, 3), strict=True))
    return [results[i] for i in range(len(leaves))]


def _aligned(leaf: Leaf) -> Leaf:
    """Shards a leaf's arrays alike under Explicit axes. The moments lead, since they may be split more finely."""
    mu, nu, param, grad = meshes.aligned(
        [leaf.mu, leaf.nu, leaf.param, leaf.grad], [op.leaf_axes(0, leaf.mu.ndim).labels(leaf.mu.ndim)] * 4, 3
    )
    return Leaf(grad, param, mu, nu)


def _as_they_came(results: Sequence[jax.Array], leaf: Leaf) -> list[jax.Array]:
    mesh = meshes.mesh_of(results)
    return meshes.resharded(results, [jax.typeof(x).sharding.spec for x in leaf[1:]], mesh)


@functools.partial(jax.jit, static_argnames=("request", "labels", "variant"))
def step(
    leaves: Sequence[Leaf],
    counts: tuple[jax.Array, Any],
    hyper: Hyper,
    max_grad_norm: Any,
    *,
    request: Request,
    labels: tuple[Label, ...],
    variant: Variant,
) -> tuple[list[Sequence[jax.Array]], tuple[jax.Array, Any]]:
    """Returns each leaf's new parameter (or update) and moments, and the new `counts`: Adam's, and the schedules'."""
    with jax.numpy_dtype_promotion("standard"):
        real = reference.real_dtype(jax.tree.leaves(leaves))
        work = [_aligned(leaf) for leaf in leaves]
        new_counts = jax.tree.map(optax.safe_increment, counts)
        if max_grad_norm is not None or variant.skip_nonfinite:
            squared_norm = _squared_norm(request, [leaf.grad for leaf in work], variant)
            if max_grad_norm is not None:
                hyper = hyper._replace(grad_scale=_clip_scale(squared_norm, jnp.asarray(max_grad_norm, real)))
            if variant.skip_nonfinite:
                hyper = hyper._replace(skip=jnp.isnan(squared_norm))
                new_counts = jax.tree.map(functools.partial(jnp.where, hyper.skip), counts, new_counts)
        hyper = Hyper(*(jnp.asarray(x, real) for x in hyper))
        results = _update_leaves(request, work, labels, hyper, new_counts[0], variant)
    return [_as_they_came(new, leaf) for new, leaf in zip(results, leaves, strict=True)], new_counts

"""One optimizer step on flat leaves, in two passes: the global norm, and then each leaf's update on its path."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from pallas_ops._adamw import op, reference, rounding
from pallas_ops._adamw.hyperparameters import Number
from pallas_ops._adamw.rule import Hyper, Leaf, LeafInfo, Results, Variant, dtypes_of
from pallas_ops._core import binding, checks, meshes
from pallas_ops._core.request import Request
from pallas_ops._core.trees import PyTree

_FUSES_WITH_APPLY = "XLA fuses it with apply_updates, which a kernel cannot do; tx.step is the fused kernel"


class Counts(NamedTuple):
    """The step counts in the state."""

    adam: jax.Array
    schedules: Sequence[PyTree]


class Norm(NamedTuple):
    """What the first pass finds."""

    grads: list[jax.Array]  # now sharded like their moments, so that they move only once
    grad_scale: jax.Array | None  # with clipping
    is_nonfinite: jax.Array | None  # if that was asked


@functools.partial(jax.jit, static_argnames=("request", "norm_axes", "has_params", "flag_nonfinite"))
def measure(
    leaves: Sequence[Leaf[jax.Array]],
    max_grad_norm: Number | None,
    *,
    request: Request,
    norm_axes: meshes.Names | None,
    has_params: bool,
    flag_nonfinite: bool,
) -> Norm:
    """Takes the global norm of the gradients."""
    with jax.numpy_dtype_promotion("standard"):
        grads = [_aligned(leaf).grad for leaf in leaves]

        def kind(leaf: Leaf[jax.Array]) -> tuple[meshes.Names, Request]:
            return _reduced_axes(leaf, norm_axes, has_params), _for_arrays(request, [leaf.grad])

        squared_norm = jnp.zeros((), jnp.float32)
        for (axes, own_request), members in _grouped(leaves, kind).items():
            own_grads = [grads[i] for i in members]
            (part,) = binding.run(own_request, op.SumOfSquares(flag_nonfinite), None, own_grads, part="norm")
            squared_norm += lax.psum(part, axes) if axes else part

        grad_scale = None
        if max_grad_norm is not None:
            real = reference.real_dtype(jax.tree.leaves(leaves))
            grad_scale = _clip_scale(squared_norm, jnp.asarray(max_grad_norm, real))
        return Norm(grads, grad_scale, jnp.isnan(squared_norm) if flag_nonfinite else None)


@functools.partial(jax.jit, static_argnames=("request", "infos", "variant"))
def advance(
    leaves: Sequence[Leaf[jax.Array]],
    counts: Counts,
    hyper: Hyper[Number],
    *,
    request: Request,
    infos: tuple[LeafInfo, ...],
    variant: Variant,
) -> tuple[list[Results[jax.Array]], Counts]:
    """Updates each leaf, and the counts."""
    with jax.numpy_dtype_promotion("standard"):
        new_counts = jax.tree.map(optax.safe_increment, counts)
        if variant.may_skip:
            new_counts = jax.tree.map(functools.partial(jnp.where, hyper.skip), counts, new_counts)
        real = reference.real_dtype(jax.tree.leaves(leaves))
        scalars = Hyper(*(jnp.asarray(x, real) for x in hyper))
        request = request.slower(None if variant.applies else _FUSES_WITH_APPLY)

        def kind(leaf: Leaf[jax.Array]) -> tuple[frozenset[Hashable], Request]:
            """Leaves that share a call come out varying alike, so replicated ones need a call of their own."""
            return _varying(leaf), _for_arrays(request, leaf)

        results: dict[int, Results[jax.Array]] = {}
        for (_, own_request), members in _grouped(leaves, kind).items():
            own_leaves = [_aligned(leaves[i]) for i in members]
            own_infos = [infos[i] for i in members]
            new = _update_leaves(own_request, own_leaves, own_infos, scalars, new_counts.adam, variant)
            results.update(zip(members, new, strict=True))
    return [_sharded_as_it_came(results[i], leaf) for i, leaf in enumerate(leaves)], new_counts


def _update_leaves(
    request: Request,
    leaves: Sequence[Leaf[jax.Array]],
    infos: Sequence[LeafInfo],
    hyper: Hyper[jax.Array],
    count: jax.Array,
    variant: Variant,
) -> list[Results[jax.Array]]:
    needs_noise = any(any(variant.is_stochastic(dtypes_of(leaf))) for leaf in leaves)
    key = rounding.for_step(count) if needs_noise else None
    real = reference.real_dtype(jax.tree.leaves(leaves))
    operands = op.Operands(
        mus=[leaf.mu for leaf in leaves],
        nus=[leaf.nu for leaf in leaves],
        params=[leaf.param for leaf in leaves],
        grads=[leaf.grad for leaf in leaves],
        hyper=Hyper(*(x.astype(real) for x in hyper)),
        step_count=count,
        key=key,
    )
    arrays = binding.run(request, op.Update(tuple(infos), variant), None, operands, part="update")
    return [Results(*own) for own in itertools.batched(arrays, len(Results._fields))]


def _clip_scale(squared_norm: jax.Array, max_norm: jax.Array) -> jax.Array:
    within = jnp.sqrt(squared_norm) <= max_norm
    norm = jnp.sqrt(jnp.where(within, 1, squared_norm))  # keeps derivatives finite at a norm of zero
    return jnp.where(within, 1, max_norm / norm)


def _grouped[Item, Key: Hashable](items: Sequence[Item], key: Callable[[Item], Key]) -> dict[Key, list[int]]:
    """The positions of the items that have each key."""
    groups: dict[Key, list[int]] = {}
    for i, item in enumerate(items):
        groups.setdefault(key(item), []).append(i)
    return groups


def _for_arrays(request: Request, arrays: Sequence[jax.Array]) -> Request:
    """Some leaves may take XLA while the rest stay on the kernels."""
    for x in arrays:
        request = request.limited(checks.dtype_limit(x.dtype) or checks.shape_limit(x.shape))
    if arrays[0].size == 0:  # which `explain` need not mention
        return dataclasses.replace(request, site=None).without_kernels("they are empty")
    return request


def _varying(arrays: Iterable[jax.Array]) -> frozenset[Hashable]:
    """The axes of an enclosing `shard_map` along which any of `arrays` may differ between devices."""
    return frozenset().union(*(jax.typeof(x).manual_axis_type.varying for x in arrays))


def _reduced_axes(leaf: Leaf[jax.Array], norm_axes: meshes.Names | None, has_params: bool) -> meshes.Names:
    """The axes of an enclosing `shard_map` or `pmap` along which devices hold different parts of a gradient."""
    grad_varies = _varying([leaf.grad])
    if norm_axes is None:
        # A gathered gradient is typed as varying too, but then what it updates is replicated.
        updated = [leaf.param, leaf.mu, leaf.nu] if has_params else [leaf.mu, leaf.nu]
        return tuple(sorted(grad_varies & _varying(updated), key=str))
    try:
        tracked = _varying(lax.axis_index(name) for name in norm_axes)
    except NameError as error:
        raise ValueError(f"norm_axes={norm_axes!r} must name axes of an enclosing shard_map or pmap.") from error
    return tuple(name for name in norm_axes if name in grad_varies or name not in tracked)  # Known replicas count once.


def _aligned(leaf: Leaf[jax.Array]) -> Leaf[jax.Array]:
    """Shards a leaf's arrays alike under Explicit axes. The moments lead, since they may be split more finely."""
    arrays = [leaf.mu, leaf.nu, leaf.param, leaf.grad]
    labels = op.leaf_axes(0, leaf.mu.ndim).labels(leaf.mu.ndim)
    mu, nu, param, grad = meshes.aligned(arrays, [labels] * len(arrays), leaders=3)
    return Leaf(grad, param, mu, nu)


def _sharded_as_it_came(results: Results[jax.Array], leaf: Leaf[jax.Array]) -> Results[jax.Array]:
    mesh = meshes.mesh_of(results)
    specs = [jax.typeof(x).sharding.spec for x in (leaf.param, leaf.mu, leaf.nu)]
    return Results(*meshes.resharded(results, specs, mesh))

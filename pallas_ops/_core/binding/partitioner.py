"""Keeps the kernels under Auto mesh axes, where only XLA knows how arrays are split.

The call is lowered as a `custom_partitioning`. XLA calls back once it has chosen the shardings, and only then is the
path decided and the kernel lowered, for one shard.

A callback cannot hand work back to XLA's partitioner. So the reference is in the program too, and its results are
further operands. The callback either passes them on, or ignores them, and XLA then drops what computed them.
"""

import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir

from pallas_ops._core import compat
from pallas_ops._core.binding import dispatch
from pallas_ops._core.binding.call import Arrays, Call
from pallas_ops._core.binding.shard import Shard, run_on_xla

LowerKernels = Callable[..., Any]  # (ctx, shard, plans, *operands)

# The callback's function may have no effects, and a kernel that works in place has one. This hides it.
_opaque_p = Primitive("pallas_ops_on_shard")
_opaque_p.multiple_results = True
_opaque_p.def_abstract_eval(lambda *_, types, lower: types)
mlir.register_lowering(_opaque_p, lambda ctx, *operands, types, lower: lower(ctx, *operands))


def _primes(n: int) -> list[int]:
    first = next((p for p in range(2, n + 1) if n % p == 0), None)
    return [first, *_primes(n // first)] if first else []


def prime_mesh(mesh: Any, devices: int) -> Any:
    """The mesh with each axis cut into primes, since after a reshape XLA may use part of one. None if unknown."""
    sizes = tuple(p for size in ((devices,) if mesh.empty else mesh.axis_sizes) for p in _primes(size))
    if mesh.empty and len(set(sizes)) > 1:
        return None
    return jax.sharding.AbstractMesh(sizes, tuple(f"part{i}" for i in range(len(sizes))))


def _sharding_rule(call: Call, types: Sequence[Any], with_reference: bool) -> SdyShardingRule:
    """Axes with one label and one size share a factor. XLA may split the others only if the reference can step in."""
    factors: dict[Any, str] = {}
    mappings, whole = [], []
    for number, (slot, t) in enumerate(zip(call.slots, types, strict=True)):
        keys = [(label or (number, axis), t.shape[axis]) for axis, label in enumerate(call.labels(slot))]
        names = [factors.setdefault(key, f"f{len(factors)}") for key in keys]
        mappings.append(ArrayMapping(*names))
        whole += [name for name, label in zip(names, call.labels(slot), strict=True) if not (label or with_reference)]
    count = len(call.job.operands)
    operands = mappings if with_reference else mappings[:count]
    return SdyShardingRule(tuple(operands), tuple(mappings[count:]), need_replication_factors=tuple(whole))


def _partition(call: Call, lower_kernels: LowerKernels, mesh: Any, given: Any, results: Any) -> Any:
    """XLA's callback."""
    count = len(call.job.operands)
    shard, shardings = Shard(call, mesh, given[:count], given[count:] or results), [t.sharding for t in given]
    # With no reference to pass on, the kernels run: the request is strict, or the call has no axis to gather.
    plans = dispatch.decide(shard, dispatch.screen(shard, is_final=True) if given[count:] else call.request)
    if plans is None:
        return mesh, lambda *arrays: list(arrays[count:]), shardings[count:], tuple(shardings)

    def run(*arrays: jax.Array) -> Arrays:
        types = tuple(jax.core.ShapedArray(t.shape, t.dtype) for t in shard.local_results)
        # Under a caller's mesh with Explicit axes, psum aborts the GPU compiler.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            lower = lambda ctx, *operands: lower_kernels(ctx, shard, shard.run, plans, *operands)  # noqa: E731
            return _opaque_p.bind(*arrays[:count], types=types, lower=lower)

    wanted = [jax.NamedSharding(mesh, spec) for spec in shard.specs(call.slots)]
    return mesh, run, wanted[count:], (*wanted[:count], *shardings[count:])


@functools.cache
def _source_digest() -> str:
    files = sorted(Path(__file__).parents[2].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _name_by_digest(ctx: mlir.LoweringRuleContext, operation: Any, call: Call, mesh: Any) -> None:
    """The kernel is not in the module, so the compilation cache needs a digest of everything that decides it."""
    request = dataclasses.replace(call.request, site=None), call.request.site and call.request.site.token
    facts = call.job, call.is_group, request, ctx.avals_in, mesh, ctx.module_context.platforms, _source_digest()
    digest, attributes = hashlib.sha256(repr(facts).encode()).hexdigest(), operation.attributes
    attributes["mhlo.frontend_attributes"] = ir.DictAttr.get({"pallas_ops": ir.StringAttr.get(digest)})
    if (callbacks := compat.partition_callbacks()) is not None:  # JAX names one by its address, which never repeats.
        callback = callbacks[attributes["backend_config"].value.encode()]
        ctx.module_context.add_keepalive(callbacks.setdefault(digest.encode(), callback))
        attributes["backend_config"] = ir.StringAttr.get(digest)


def lower(ctx: mlir.LoweringRuleContext, call: Call, mesh: Any, lower_kernels: LowerKernels, *operands: Any) -> Any:
    """`mesh` is a `prime_mesh`."""
    types: list[Any] = [*ctx.avals_in, *ctx.avals_out]
    with_reference = any(slot.batched for slot in call.slots) and not call.request.strict
    inner = ctx
    if with_reference:
        operands = (*operands, *mlir.lower_fun(functools.partial(run_on_xla, call))(ctx.replace(), *operands))
        inner = ctx.replace(avals_in=types)
    function = custom_partitioning(lambda *_: [lax.full(t.shape, 0, t.dtype) for t in types[len(ctx.avals_in) :]])
    function.def_partition(
        functools.partial(_partition, call, lower_kernels), sharding_rule=_sharding_rule(call, types, with_reference)
    )
    # custom_partitioning wants devices, but only counts them.
    devices = tuple(itertools.repeat(jax.local_devices()[0], mesh.size))
    module = ctx.module_context.replace(axis_context=mlir.ShardingContext(mesh.size, devices, mesh))
    results = mlir.lower_fun(function)(inner.replace(module_context=module), *operands)
    _name_by_digest(ctx, results[0].owner, call, mesh)
    if call.request.site:
        call.request.site.awaits_partitioner = True
    return results

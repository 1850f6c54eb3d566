"""The primitive behind every kernel call, and its rules."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from pallas_ops._core import compat, meshes
from pallas_ops._core.binding import dispatch, partitioner
from pallas_ops._core.binding.call import Arrays, Call
from pallas_ops._core.binding.shard import Shard, resharded, run_on_xla, run_reference

call_p = Primitive("pallas_ops")
call_p.multiple_results = True


def bind(call: Call, *operands: jax.Array) -> Arrays:
    return call_p.bind(*operands, call=call)


def zeros(type_: Any) -> jax.Array:
    """With the type's sharding, and varying as it does."""
    return ad.instantiate_zeros(ad.Zero(type_))


def varying_only(function: Callable[..., Any], operands: Sequence[Any], numbers: Sequence[int]) -> Callable[..., Any]:
    """`function` of a list of the operands with these numbers. The rest keep their values."""

    def partial(moving: Arrays) -> Any:
        new = dict(zip(numbers, moving, strict=True))
        return function(*(new.get(number, x) for number, x in enumerate(operands)))

    return partial


def result_types(*types: Any, call: Call) -> list[Any]:
    shard, slots = Shard.of(call, types), call.job.results
    like = {(slot.batched, slot.labels): t for slot, t in zip(call.job.operands, types, strict=True)}
    return [
        like.get((slot.batched, slot.labels), types[0]).update(  # for the mesh axes that it varies over
            shape=shape, dtype=slot.dtype, weak_type=False, sharding=jax.NamedSharding(shard.mesh, spec)
        )
        for slot, shape, spec in zip(slots, call.result_shapes(types), shard.specs(slots), strict=True)
    ]


def _batch(operands: Arrays, dims: Sequence[int | None], *, call: Call) -> tuple[Arrays, list[int]]:
    job, size = call.job, next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    mapped_weight = any(not slot.batched and dim is not None for slot, dim in zip(job.operands, dims, strict=True))
    mapped_data = any(slot.batched and dim is not None for slot, dim in zip(job.operands, dims, strict=True))
    if (request := dispatch.screen_vmap(call, maps_data=mapped_data)).reason:
        results = jax.vmap(functools.partial(run_reference, call), tuple(dims))(*operands)
        return request.on_xla(operands, results), [0] * len(results)
    is_group = mapped_weight or not all(slot.batched for slot in job.results)
    operands = [
        batching.bdim_at_front(x, dim, size) if is_group or slot.batched else x
        for slot, x, dim in zip(job.operands, operands, dims, strict=True)
    ]
    call = dataclasses.replace(call, is_group=(is_group, *call.is_group))
    request = dispatch.screen(Shard.of(call, [jax.typeof(x) for x in operands]))
    results = request.on_xla(operands, run_reference(call, *operands)) if request.reason else bind(call, *operands)
    return results, [0] * len(results)


def _jvp(operands: Arrays, tangents: Sequence[Any], *, call: Call) -> tuple[Arrays, Arrays]:
    numbers = [number for number, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]
    primals = [[operands[number] for number in numbers]], [[tangents[number] for number in numbers]]
    with meshes.entered(operands):
        split, moved = jax.jvp(varying_only(lambda *arrays: resharded(call, arrays), operands, numbers), *primals)
        if own := call.job.jvp(call, split, {number: moved[number] for number in numbers}):
            return own
        results = jax.jvp(varying_only(functools.partial(run_reference, call), operands, numbers), *primals)
    return call.request.without_kernels("it has no kernel").on_xla(operands, results, "derivative")


def _transpose(cotangents: Sequence[Any], *operands: Any, call: Call) -> list[jax.Array | None]:
    linear = tuple(number for number, x in enumerate(operands) if ad.is_undefined_primal(x))
    cotangents = list(map(ad.instantiate_zeros, cotangents))
    with meshes.entered(cotangents):
        given = [zeros(x.aval) if number in linear else x for number, x in enumerate(operands)]
        split, pull_back = jax.vjp(
            varying_only(lambda *xs: resharded(call, xs), given, linear), [given[n] for n in linear]
        )
        if (grads := call.job.transpose(call, cotangents, split, linear)) is None:
            function = varying_only(functools.partial(run_reference, call), split, linear)
            grads = jax.vjp(function, [split[number] for number in linear])[1](cotangents)[0]
        found = dict(zip(linear, grads, strict=True))
        (grads,) = pull_back([found.get(n, _no_cotangent(x)) for n, x in enumerate(split)])
    return list(map(dict(zip(linear, grads, strict=True)).get, range(len(operands))))


def _no_cotangent(x: jax.Array) -> Any:
    return zeros(jax.typeof(x).to_ct_aval())


def _lower_function(ctx: mlir.LoweringRuleContext, function: Callable[..., Arrays], *operands: Any) -> Any:
    # Kernels that write to refs reject shard_map's varying types, which have done their work by now.
    plain = [t.update(manual_axis_type=jax.sharding.ManualAxisType()) for t in ctx.avals_in]  # type: ignore[attr-defined]
    return mlir.lower_fun(function)(ctx.replace(avals_in=plain), *operands)


def _lower_kernels(ctx: mlir.LoweringRuleContext, shard: Shard, run: Any, plans: Any, *operands: Any) -> Any:
    request, types = shard.call.request, list(ctx.avals_out)
    if request.site:  # `explain` needs the decision alone.
        return _lower_function(ctx, lambda *_: [lax.full(t.shape, 0, t.dtype) for t in types], *operands)  # type: ignore[attr-defined]
    with compat.lowering_kernels(request.card.capability):
        return _lower_function(ctx, functools.partial(run, plans), *operands)


def lower(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call, on_gpu: bool) -> Any:
    module, request = ctx.module_context, call.request
    exports = module.lowering_parameters.for_export
    if request.is_named and (exports or request.site):  # The program is for that card, and not for this one.
        call = dataclasses.replace(call, request=dataclasses.replace(request, at_hand=None))
    shard = Shard.of(call, ctx.avals_in)
    request = dispatch.screen_lowering(shard, ctx.platforms or module.platforms, on_gpu=on_gpu, exports=exports)

    # jit(in_shardings=...) spreads a program over devices without leaving a mesh in its types.
    count = getattr(module.axis_context, "num_devices", 1)
    if not request.reason and (count > 1 if shard.mesh.empty else meshes.size_of(shard.mesh, shard.mesh.auto_axes) > 1):
        mesh = partitioner.prime_mesh(shard.mesh, count)
        request = dispatch.screen_partitioning(request, mesh, count, exports=exports)
        if not request.reason:
            return partitioner.lower(ctx, call, mesh, _lower_kernels, *operands)
    if plans := dispatch.decide(shard, request):
        return _lower_kernels(ctx, shard, shard.run_on_each, plans, *operands)
    return _lower_function(ctx, functools.partial(run_on_xla, call), *operands)


call_p.def_impl(functools.partial(xla.apply_primitive, call_p))
call_p.def_abstract_eval(result_types)
batching.primitive_batchers[call_p] = _batch
ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
mlir.register_lowering(call_p, functools.partial(lower, on_gpu=False))
mlir.register_lowering(call_p, functools.partial(lower, on_gpu=True), platform="cuda")

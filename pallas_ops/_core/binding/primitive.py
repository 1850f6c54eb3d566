"""The primitive behind every kernel call, and its rules."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from pallas_ops._core.binding.call import Arrays, Call
from pallas_ops._core.binding.partition import partition, resharded, run_on_shards
from pallas_ops._core.meshes import entered, mesh_of, shard_shape
from pallas_ops._core.path import AUTO_AXES, logger, spans_auto_axes

call_p = Primitive("pallas_ops")
call_p.multiple_results = True


def bind(call: Call, *operands: jax.Array) -> Arrays:
    return call_p.bind(*operands, call=call)


def run_reference(call: Call, *operands: jax.Array) -> Arrays:
    with entered(operands):
        return call.reference(call, *resharded(call, operands))


def jvp_of(
    function: Callable[..., Arrays], call: Call, operands: Arrays, tangents: dict[int, jax.Array]
) -> tuple[Arrays, Arrays]:
    """Differentiates `function(call, *operands)` with respect to the operands that have a tangent."""

    def run(moving: dict[int, jax.Array]) -> Arrays:
        return function(call, *resharded(call, [moving.get(i, x) for i, x in enumerate(operands)]))

    return jax.jvp(run, [{i: operands[i] for i in tangents}], [tangents])


def _result_types(*types: Any, call: Call) -> list[Any]:
    sizes, mesh = call.loop_sizes([t.shape for t in types]), mesh_of(types)
    like = dict(zip(call.roles, types, strict=True))  # for the mesh axes that a result varies over
    return [
        like.get(result.role, types[0]).update(
            shape=(*(sizes[axis] for axis in call.loop_axes(result.role)), *result.shape),
            dtype=result.dtype,
            weak_type=False,
            sharding=jax.NamedSharding(mesh, spec),
        )
        for result, spec in zip(call.results, partition(call, types).results, strict=True)
    ]


def _batch(operands: Arrays, dims: Sequence[int | None], *, call: Call) -> tuple[Arrays, list[int]]:
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    mapped_weight = any(not role.batched and dim is not None for role, dim in zip(call.roles, dims, strict=True))
    is_group = mapped_weight or not all(result.role.batched for result in call.results)
    operands = [
        batching.bdim_at_front(x, dim, size) if is_group or role.batched else x
        for role, x, dim in zip(call.roles, operands, dims, strict=True)
    ]
    call = dataclasses.replace(call, is_group=(is_group, *call.is_group))
    run = bind
    if call.slower and not call.strict:
        split = partition(call, types := [jax.typeof(x) for x in operands])
        shards = [shard_shape(mesh_of(types), spec, x.shape) for x, spec in zip(operands, split.operands, strict=True)]
        if reason := call.slower(*call.merged_sizes(shards)):
            logger.info("%s runs on XLA under this vmap: %s", call.name, reason)
            run = run_reference
    return run(call, *operands), [0] * len(call.results)


def _jvp(operands: Arrays, tangents: Sequence[Any], *, call: Call) -> tuple[Arrays, Arrays]:
    moving = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    with entered(operands):
        return (call.jvp or functools.partial(jvp_of, call.reference))(call, operands, moving)


def _lower(ctx: mlir.LoweringRuleContext, function: Callable[..., Arrays], call: Call, operands: Any) -> Any:
    # Kernels that write to refs reject shard_map's varying types, which have done their work by now.
    plain = [t.update(manual_axis_type=jax.sharding.ManualAxisType()) for t in ctx.avals_in]  # type: ignore[attr-defined]
    return mlir.lower_fun(functools.partial(function, call))(ctx.replace(avals_in=plain), *operands)


def _lower_without_kernel(ctx: mlir.LoweringRuleContext, operands: Any, call: Call, reason: str) -> Any:
    if call.strict:
        raise NotImplementedError(f'{call.name} cannot run with implementation="mosaic": {reason}.')
    logger.info("%s is compiled for XLA after all: %s", call.name, reason)
    return _lower(ctx, run_reference, call, operands)


def lower_for_other_devices(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    platform = "/".join(ctx.platforms or ctx.module_context.platforms)
    reason = f"the kernels need a Hopper GPU (H100, H200), and this call is being compiled for {platform}"
    return _lower_without_kernel(ctx, operands, call, reason)


def lower_for_gpu(ctx: mlir.LoweringRuleContext, *operands: Any, call: Call) -> Any:
    types: Sequence[Any] = ctx.avals_in
    if 0 in call.loop_sizes([t.shape for t in types]).values():
        return _lower(ctx, run_reference, call, operands)
    mesh = mesh_of(types)
    # jit(in_shardings=...) spreads a program over devices without leaving a mesh in its types.
    spread = mesh.empty and getattr(ctx.module_context.axis_context, "num_devices", 1) > 1
    if spread or spans_auto_axes(mesh):
        return _lower_without_kernel(ctx, operands, call, AUTO_AXES)
    return _lower(ctx, run_on_shards, call, operands)


call_p.def_impl(functools.partial(xla.apply_primitive, call_p))
call_p.def_abstract_eval(_result_types)
batching.primitive_batchers[call_p] = _batch
ad.primitive_jvps[call_p] = _jvp
mlir.register_lowering(call_p, lower_for_other_devices)
mlir.register_lowering(call_p, lower_for_gpu, platform="cuda")

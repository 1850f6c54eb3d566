"""The primitive behind every kernel call, and its rules for JAX's transforms."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
from jax.experimental import jet
from jax.extend.core import JaxprEqn, Primitive, mapped_aval
from jax.interpreters import ad, batching, mlir, xla

from pallas_ops._core import compat, meshes
from pallas_ops._core.binding import dispatch, lowering
from pallas_ops._core.binding.call import Call
from pallas_ops._core.binding.dispatch import Known
from pallas_ops._core.binding.shard import Shard, resharded, run_reference
from pallas_ops._core.partitioner import types_of
from pallas_ops._core.trees import Arrays, PyTree

call_p = Primitive("pallas_ops")
call_p.multiple_results = True


def bind(call: Call, *operands: jax.Array) -> Arrays:
    return call_p.bind(*operands, call=call)


def zeros(like: jax.core.ShapedArray) -> jax.Array:
    """With the type's sharding, and varying as it does."""
    return ad.instantiate_zeros(ad.Zero(like))


def of_some(function: Callable[..., Arrays], operands: Arrays, numbers: Sequence[int]) -> Callable[[Arrays], Arrays]:
    """`function` of a list of the operands with these numbers. The rest keep their values."""

    def partial(moving: Arrays) -> Arrays:
        new = dict(zip(numbers, moving, strict=True))
        return function(*(new.get(number, x) for number, x in enumerate(operands)))

    return partial


def result_types(*types: jax.core.ShapedArray, call: Call) -> list[jax.core.ShapedArray]:
    """In a `shard_map`, a result varies over the same mesh axes as the operand with its labels, or else the first."""
    shard = Shard.of(call, types)
    slots = call.job.results
    like = {(slot.is_data, slot.labels): t for slot, t in zip(call.job.operands, types, strict=True)}
    return [
        like.get((slot.is_data, slot.labels), types[0]).update(
            shape=shard.whole_shape(slot),
            dtype=slot.dtype,
            weak_type=False,
            sharding=jax.NamedSharding(shard.mesh, spec),
        )
        for slot, spec in zip(slots, shard.specs(slots), strict=True)
    ]


def _batch(operands: Arrays, dims: Sequence[int | None], *, call: Call) -> tuple[Arrays, list[int]]:
    """Adds a loop axis in front: a batch axis if the weights stay shared, and else a group axis."""
    if all(call.is_group):  # It has no batch axis yet.
        call = call.doing(call.job.mapping([dim is not None for dim in dims]))
    job = call.job
    mapped = [slot for slot, dim in zip(job.operands, dims, strict=True) if dim is not None]
    size = next(x.shape[dim] for x, dim in zip(operands, dims, strict=True) if dim is not None)
    result_dims = [0] * len(job.results)
    if not any(slot.is_data for slot in mapped):
        # XLA can work on one copy of the data, so this `vmap` gives the kernels no advantage over it.
        unmapped = types_of([mapped_aval(size, dim, jax.typeof(x)) for x, dim in zip(operands, dims, strict=True)])
        request = dispatch.screen(Shard.of(call, unmapped), Known.LOOP_AXES)
        if request.reason:
            results = jax.vmap(functools.partial(run_reference, call), tuple(dims))(*operands)
            return request.on_xla(operands, results), result_dims

    # A backward call's results include the weights' gradients, and each index of a `vmap` has to get its own.
    is_group = not all(slot.is_data for slot in (*mapped, *job.results))
    operands = [
        batching.bdim_at_front(x, dim, size) if is_group or slot.is_data else x
        for slot, x, dim in zip(job.operands, operands, dims, strict=True)
    ]
    call = dataclasses.replace(call, is_group=(is_group, *call.is_group))
    request = dispatch.screen(Shard.of(call, operands), Known.SO_FAR)
    if request.reason:
        return request.on_xla(operands, run_reference(call, *operands)), result_dims
    return bind(call, *operands), result_dims


def _jvp(operands: Arrays, tangents: Sequence[jax.Array | ad.Zero], *, call: Call) -> tuple[Arrays, Sequence[PyTree]]:
    """The job's own rule, or else the reference's derivative. The job sees its operands as the call splits them."""
    numbers = [number for number, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def differentiated(function: Callable[..., Arrays]) -> tuple[Arrays, Arrays]:
        primals, moved = ([arrays[number] for number in numbers] for arrays in (operands, tangents))
        return jax.jvp(of_some(function, operands, numbers), [primals], [moved])

    with meshes.entered(operands):
        split, moved = differentiated(lambda *arrays: resharded(call, arrays))
        own = call.job.jvp(call, split, {number: moved[number] for number in numbers})
        if own is None:
            request = call.request.without_kernels("it has no kernel")
            return request.on_xla(operands, differentiated(functools.partial(run_reference, call)), "derivative")
    results, moved = own  # Residuals come last, and have no tangents.
    return results, [*moved, *(ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results[len(moved) :])]


def _transpose(cotangents: Sequence[PyTree], *operands: PyTree, call: Call) -> list[jax.Array | None]:
    """Likewise. The function is linear in the undefined operands, so its pull-back at zero is its transpose."""
    linear = tuple(number for number, x in enumerate(operands) if ad.is_undefined_primal(x))
    call = call.doing(call.job.without_need_of(n for n, ct in enumerate(cotangents) if type(ct) is ad.Zero))
    cotangents = list(map(ad.instantiate_zeros, cotangents))

    def pull_back(function: Callable[..., Arrays], point: Arrays) -> tuple[Arrays, Callable[[Arrays], tuple[Arrays]]]:
        return jax.vjp(of_some(function, point, linear), [point[number] for number in linear])

    with meshes.entered(cotangents):
        given = [zeros(x.aval) if number in linear else x for number, x in enumerate(operands)]
        split, through_resharding = pull_back(lambda *arrays: resharded(call, arrays), given)
        grads = call.job.transpose(call, cotangents, split, linear)
        if grads is None:
            (grads,) = pull_back(functools.partial(run_reference, call), split)[1](cotangents)
        # Each gradient goes back to the sharding that its operand came with.
        found = dict(zip(linear, grads, strict=True))
        every = [found[n] if n in found else zeros(jax.typeof(x).to_ct_aval()) for n, x in enumerate(split)]
        (grads,) = through_resharding(every)
    by_operand = dict(zip(linear, grads, strict=True))
    return [by_operand.get(number) for number in range(len(operands))]


def _drop_dead_code(is_used: Sequence[bool], equation: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    """The call keeps its operands and results, but its job learns which results it need not compute."""
    if not any(is_used):
        return [False] * len(equation.invars), None
    call = equation.params["call"]
    job = call.job.without_need_of(number for number, flag in enumerate(is_used) if not flag)
    return [True] * len(equation.invars), equation.replace(params={"call": call.doing(job)})


def _jet(operands: Arrays, series: Sequence[Arrays], *, call: Call) -> tuple[Arrays, Sequence[Arrays]]:
    """Taylor mode, through the reference. Its rules get their coefficients as `jet` has already scaled them."""
    return jet.jet(functools.partial(run_reference, call), operands, series, factorial_scaled=False)


call_p.def_impl(functools.partial(xla.apply_primitive, call_p))
call_p.def_abstract_eval(result_types)
batching.primitive_batchers[call_p] = _batch
ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
compat.register_dce(call_p, _drop_dead_code)
jet.jet_rules[call_p] = _jet  # type: ignore[assignment]
mlir.register_lowering(call_p, functools.partial(lowering.lower, on_gpu=False))
mlir.register_lowering(call_p, functools.partial(lowering.lower, on_gpu=True), platform="cuda")

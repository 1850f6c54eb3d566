"""Lowers a call: to the kernels on each device's shard, or to plain JAX.

Under Auto mesh axes the shard is known only when XLA calls back (`_core/partitioner.py`), and a callback cannot hand
work back to XLA's partitioner. So the reference is in the program too, and its results are further operands. The
callback either passes them on, or ignores them, and XLA then drops what computed them.
"""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import Mesh

from pallas_ops._core import compat, devices, meshes, partitioner
from pallas_ops._core.binding import dispatch
from pallas_ops._core.binding.call import Call, Launch
from pallas_ops._core.binding.shard import Shard, run_on_xla
from pallas_ops._core.card import Card
from pallas_ops._core.meshes import Label
from pallas_ops._core.partitioner import OnShards, Types
from pallas_ops._core.request import Request
from pallas_ops._core.trees import Arrays

type Values = Sequence[ir.Value]

# The hook for an interpreter of kernels. Each function says whether it can run a request's kernels in a program that is
# not for a GPU.
stand_ins: list[Callable[[mlir.LoweringRuleContext, Request], bool]] = []


def lower(ctx: mlir.LoweringRuleContext, *operands: ir.Value, call: Call, on_gpu: bool) -> Values:
    """The primitive's lowering rule. `on_gpu` is whether JAX took it from its rules for CUDA."""
    on_gpu = on_gpu or any(stands_in(ctx, call.request) for stands_in in stand_ins)
    call = dataclasses.replace(call, request=_for_this_program(ctx, call.request, on_gpu))
    shard = Shard.of(call, partitioner.types_of(ctx.avals_in))
    request = dispatch.screen(shard, dispatch.Known.LOOP_AXES)
    if not request.reason and partitioner.undecided_devices(ctx) > 1:
        request = request.limited(partitioner.obstacle(ctx))
        if not request.reason:
            return _lower_under_auto_axes(ctx, call, operands)
    if launch := dispatch.decide(shard, request):
        return _lower_kernels(ctx, *operands, function=functools.partial(shard.run_on_each, launch), request=request)
    return _lower_function(ctx, functools.partial(run_on_xla, call), operands)


def _for_this_program(ctx: mlir.LoweringRuleContext, request: Request, on_gpu: bool) -> Request:
    """Adds what is known only now: where the program will run."""
    # `explain` with a named card lowers for whatever device is there, and has to decide as on that card.
    only_explains = request.site is not None and request.is_named
    if not (on_gpu or only_explains):
        platforms = "/".join(ctx.platforms or ctx.module_context.platforms)
        return request.limited(f"{devices.NEED}, and this is compiled for {platforms}")
    exports = ctx.module_context.lowering_parameters.for_export
    if exports and not request.is_named:
        return request.slower("an exported program should run anywhere; to keep them, name a card in options")
    if only_explains:
        return dataclasses.replace(request, at_hand=None)
    if exports and request.at_hand:
        return dataclasses.replace(request, at_hand=_as_mosaic_checks(request.card, request.at_hand))
    return request


def _as_mosaic_checks(wanted: Card, at_hand: Card) -> Card:
    """The program is for another card, but Mosaic GPU holds a kernel to this one's shared memory all the same."""
    return dataclasses.replace(wanted, name=at_hand.name, shared_bytes=at_hand.shared_bytes)


def _lower_function(ctx: mlir.LoweringRuleContext, function: Launch, operands: Values) -> Values:
    # Kernels that write to refs reject shard_map's varying types, which have done their work by now.
    plain = [t.update(manual_axis_type=jax.sharding.ManualAxisType()) for t in partitioner.types_of(ctx.avals_in)]
    return mlir.lower_fun(function)(ctx.replace(avals_in=plain), *operands)


def _lower_kernels(ctx: mlir.LoweringRuleContext, *operands: ir.Value, function: Launch, request: Request) -> Values:
    if request.site:  # `explain` needs the decision alone.
        types = partitioner.types_of(ctx.avals_out)
        return _lower_function(ctx, lambda *_: [lax.full(t.shape, 0, t.dtype) for t in types], operands)
    with compat.lowering_kernels(request.card.capability), _collector_paused():
        return _lower_function(ctx, function, operands)


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A kernel's statements are many small objects, and all are freed once it is lowered.

    While they live, their number makes the garbage collector search the whole heap, for a tenth of the lowering time.
    """
    if not gc.isenabled():  # Whoever turned it off, in this thread or another, turns it on again.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _lower_under_auto_axes(ctx: mlir.LoweringRuleContext, call: Call, operands: Values) -> Values:
    labels = list(map(call.labels, call.job.operands))
    of_results = list(map(call.labels, call.job.results))
    # With no reference to pass on, the kernels always run: the request is strict, or there is no data to gather.
    with_reference = any(slot.is_data for slot in call.slots) and not call.request.strict
    if with_reference:
        operands = [*operands, *mlir.lower_fun(functools.partial(run_on_xla, call))(ctx.replace(), *operands)]
        # Each result goes with the reference's along every axis.
        of_results = [
            tuple(label or Label(("result", number, axis)) for axis, label in enumerate(own))
            for number, own in enumerate(of_results)
        ]
        labels += of_results
        ctx = ctx.replace(avals_in=[*ctx.avals_in, *ctx.avals_out])
    site = call.request.site
    if site:
        site.awaits_partitioner = True
    # The compilation cache cannot see into the callback, so it is told all that the callback goes by.
    facts = call.job, call.is_group, dataclasses.replace(call.request, site=None), site.token if site else None
    callback = functools.partial(_on_shards, call)
    return partitioner.lower(
        ctx, operands, labels + of_results, callback, facts=facts, splits_unlabelled=with_reference
    )


def _on_shards(call: Call, mesh: Mesh, given: Types, results: Types) -> OnShards:
    """XLA's callback."""
    count = len(call.job.operands)
    operands = given[:count]
    of_reference = given[count:]  # the reference's results, if the program has them
    as_they_lie = [meshes.sharding_of(t).spec for t in given]
    shard = Shard(call, mesh, operands, of_reference or results)
    request = dispatch.screen(shard, dispatch.Known.SHARD) if of_reference else call.request
    launch = dispatch.decide(shard, request)
    if launch is None:  # The reference's results pass through.
        return OnShards(lambda *arrays: arrays[count:], as_they_lie, as_they_lie[count:])

    def on_kernels(*arrays: jax.Array) -> Arrays:
        types = tuple(jax.core.ShapedArray(shard.local_shape(slot), slot.dtype) for slot in call.job.results)
        lower = functools.partial(_lower_kernels, function=functools.partial(shard.run, launch), request=request)
        return _opaque_p.bind(*arrays[:count], types=types, lower=lower)

    return OnShards(on_kernels, [*shard.specs(call.job.operands), *as_they_lie[count:]], shard.specs(call.job.results))


# The callback's function may have no effects, and a kernel that works in place has one. This hides it.
_opaque_p = Primitive("pallas_ops_on_shard")
_opaque_p.multiple_results = True
_opaque_p.def_abstract_eval(lambda *_, types, lower: types)
mlir.register_lowering(_opaque_p, lambda ctx, *operands, types, lower: lower(ctx, *operands))

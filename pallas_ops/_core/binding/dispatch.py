"""Decides between the kernels and XLA.

`screen` is asked whenever a call's shapes change: at the call, under each `vmap`, and at lowering. Once it says XLA,
the call becomes plain JAX, so that is final. Kernels are final only after `decide`, on one device's shard.
"""

import enum

import jax

from pallas_ops._core import checks, meshes, partitioner
from pallas_ops._core.binding.call import Launch
from pallas_ops._core.binding.op import SavingOp
from pallas_ops._core.binding.planner import Planner
from pallas_ops._core.binding.shard import Shard
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.request import Request


class Known(enum.IntEnum):
    """How much is known about the shapes that the kernels will see."""

    SO_FAR = 0  # A `vmap` may still give the call more groups.
    LOOP_AXES = 1  # None will, but Auto mesh axes may still split the batch.
    SHARD = 2  # They are final.


def screen(shard: Shard, known: Known) -> Request:
    """The call's request, with the reason that it takes XLA if there is one."""
    job = shard.call.job
    request = shard.call.request.limited(checks.shape_limit(*(t.shape for t in shard.operands)))
    if request.reason:
        return request
    if any(0 in shard.whole_shape(slots[0]) for slots in (job.operands, job.results)):
        return request.without_kernels("its input or its output is empty")

    mesh = jax.sharding.get_abstract_mesh() if shard.mesh.empty else shard.mesh
    # Among how many devices XLA may yet share the call out
    undecided = 1 if known is Known.SHARD else meshes.size_of(mesh, mesh.auto_axes)
    if mesh.manual_axes and undecided > 1:
        return request.limited(partitioner.PARTLY_MANUAL)
    signature = job.signature
    types = list(map(shard.merged, signature.arguments))
    request = request.limited(signature.op.limit(request.card, *signature.unflatten(types)))
    if shard.gathers:
        request = request.slower("the kernels would have to gather a sharded axis")
    if request.reason or job.is_committed:
        return request

    def slower(copies: int) -> str | None:
        """The op's reason for XLA, if it had `copies` times as many groups.

        XLA wins at large sizes, and its choice is final. So the batch is taken to be as small as Auto axes can make it.
        """
        resized = []
        for slot, t in zip(signature.arguments, types, strict=True):
            groups, *shape = t.shape
            if slot.is_data:
                shape[0] = ceil_div(shape[0], undecided)
            resized.append(t.update(shape=(copies * groups, *shape)))
        return signature.op.slower(request.card, *signature.unflatten(resized))

    reason = slower(copies=1)
    # If a `vmap` over the weights would turn the scales, it is too early to say. But an op that saves cannot wait,
    # because a derivative may commit it first.
    may_wait = known is Known.SO_FAR and not isinstance(signature.op, SavingOp)
    if reason and may_wait and not slower(copies=2):
        return request
    return request.slower(reason)


def decide(shard: Shard, request: Request) -> Launch | None:
    """Given what `screen` said of the final shard, plans the job. None means that all of it takes XLA."""
    job = shard.call.job
    planner = Planner(request, shard.split, shard.operands, job.idle)
    launch = None
    if request.reason:
        planner.leave("", request.reason)
    else:
        launch = job.plan(planner, list(map(shard.merged, job.signature.arguments)))
    if request.site:
        request.site.decisions.extend(planner.decisions)
    return launch if planner.has_kernels else None

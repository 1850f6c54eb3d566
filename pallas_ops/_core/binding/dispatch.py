"""Decides between the kernels and XLA.

`screen` is asked whenever a call's shapes change: at the call, under each `vmap`, and on the final shard. Once it says
XLA, the call becomes plain JAX, so that is final. The other screens add what only a `vmap` or the lowering knows.
Kernels are final only after `decide`, at lowering.
"""

from collections.abc import Sequence
from typing import Any

import jax

from pallas_ops._core import checks, devices, meshes
from pallas_ops._core.binding.call import Call
from pallas_ops._core.binding.shard import Shard
from pallas_ops._core.card import Needs
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.request import Request

PARTLY_MANUAL = "XLA cannot partition a kernel over the Auto axes that a shard_map leaves; make those Manual too"


def screen(shard: Shard, *, is_final: bool = False) -> Request:
    """The call's request, with the reason that it takes XLA if there is one."""
    request, job = shard.call.request, shard.call.job
    request = request.limited(checks.shape_limit(*(t.shape for t in shard.operands)))
    if request.reason:
        return request
    operands, results = shard.merged()
    if any(0 in t.shape for t in (*operands[:1], *results[:1])):
        return request.without_kernels("its input or its output is empty")

    mesh = jax.sharding.get_abstract_mesh() if shard.mesh.empty else shard.mesh
    undecided = 1 if is_final else meshes.size_of(mesh, mesh.auto_axes)
    request = request.limited(PARTLY_MANUAL if mesh.manual_axes and undecided > 1 else None)
    request = request.limited(job.limit(request.card, operands))
    request = request.slower("the kernels would have to gather a sharded axis" if shard.gathers else None)
    # XLA wins at large sizes, and Auto axes may yet make this one small.
    for number, (slot, t) in enumerate(zip(job.operands, operands, strict=True)):
        if slot.batched:
            operands[number] = t.update(shape=(t.shape[0], ceil_div(t.shape[1], undecided), *t.shape[2:]))  # type: ignore[index]
    return request if request.reason else request.slower(job.slower(request.card, operands))


def screen_vmap(call: Call, *, maps_data: bool) -> Request:
    """Before a `vmap` adds its axis. If it maps weights alone, XLA can still work on one copy of the data."""
    return call.request if maps_data else _unless_mapped(call, call.request)


def screen_lowering(shard: Shard, platforms: Sequence[str], *, on_gpu: bool, exports: bool) -> Request:
    """`screen`, once no `vmap` can follow and it is known where the program will run."""
    request = _unless_mapped(shard.call, screen(shard))
    if not (on_gpu or (request.site and request.is_named)):
        request = request.limited(f"{devices.NEED}, and this is compiled for {'/'.join(platforms)}")
    if exports and not request.is_named:
        request = request.slower("an exported program should run anywhere; to keep them, name a card in options")
    return request


def screen_partitioning(request: Request, mesh: Any, count: int, *, exports: bool) -> Request:
    """For a call that XLA will split over `count` devices. `mesh` is None if their layout is unknown."""
    request = request.limited("a kernel cannot be exported under Auto mesh axes" if exports else None)
    return request.limited(None if mesh else f"only in_shardings tells how the {count} devices are laid out")


def _unless_mapped(call: Call, request: Request) -> Request:
    return request if request.reason or any(call.is_group) else request.slower(call.job.slower_unmapped)


def decide(shard: Shard, request: Request) -> Sequence[Any] | None:
    """Given what `screen` said of the final shard, returns a plan or None for each part, or None if all take XLA."""
    decisions = []
    if request.reason:
        decisions.append(request.decision("", shard.operands))
    else:
        for name, plan, slower in shard.call.job.plan(request.card, *shard.merged()):
            own = request.slower(slower) if plan else request.without_kernels(slower)
            if not own.reason:
                _check_fit(own, getattr(plan, "needs", Needs()))
            decisions.append(own.decision(name, shard.operands, None if own.reason else plan))
    if request.site:
        request.site.decisions.extend(decisions)
    plans = [decision.plan for decision in decisions]
    return plans if any(plans) else None


def _check_fit(request: Request, needs: Needs) -> None:
    assert not request.card.lacks(needs), request.card.lacks(needs)
    if request.at_hand and (lacking := request.at_hand.lacks(needs)):
        raise ValueError(
            f"{request.op} was planned for card={request.card.name!r}, which {request.at_hand.name} cannot run: "
            f"it needs {lacking}."
        )

"""Launches a plan's teams, and gives each thread its shared memory and its team's exchange."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer
from pallas_ops._core.trees import PyTree
from pallas_ops._rnn.kernels.exchange import Exchange, ThroughL2, WithinBlock, WithinCluster
from pallas_ops._rnn.tiling import Buffers, Plan

_COUNTER_WORDS = 32  # One would do, but this keeps the inboxes after it aligned.
# How long a team waits for its last block. That may have to wait for another team, whose step takes microseconds.
_PATIENCE_NS = 10 * 10**9
_PATIENCE_NS_PER_STEP = 10**6


class Context(NamedTuple):
    """What a kernel's thread starts with."""

    plan: Plan
    thread: simt.Thread  # Its `block` is the number of its team, and its `rank` that of its block in the team.
    shared: Buffers[Pointer]
    exchange: Exchange


def launch[Inputs, Outputs](
    plan: Plan, kernel: Callable[[Context, Inputs, Outputs], object], inputs: PyTree, outputs: PyTree
) -> PyTree:
    """Runs `kernel(context, inputs, outputs)` in every thread. The pytrees are as in `simt.launch`."""

    def body(thread: simt.Thread, inputs: Inputs, results: tuple[Outputs, Pointer | None], memory: Pointer) -> None:
        outputs, zeros = results
        shared = Buffers(**memory.carve(plan.shared._asdict()))
        exchange: Exchange
        if zeros is not None:  # The plan is `through_l2`.
            thread = _join_team(plan, thread, counter=zeros, ticket=shared.control.view(jnp.int32))
            exchange = ThroughL2(plan, thread, shared, zeros + _COUNTER_WORDS)
        elif plan.team > 1:
            exchange = WithinCluster(plan, thread, shared)
        else:
            exchange = WithinBlock(plan, thread, shared)
        kernel(Context(plan, thread, shared, exchange), inputs, outputs)
        simt.wait_copies(0)  # Prefetches past the last step still write to shared memory.
        exchange.close()

    # Every launch gets new zeros, so none can meet the messages of the one before.
    zeros = jnp.zeros(_COUNTER_WORDS + ThroughL2.words(plan), jnp.uint32) if plan.through_l2 else None
    results, _ = simt.launch(
        body,
        name=_name(plan),
        blocks=plan.teams * plan.needs.together,  # A cluster counts as one.
        threads=plan.threads,
        cluster=plan.needs.cluster,
        shared_bytes=plan.needs.shared_bytes,
        inputs=inputs,
        outputs=(outputs, zeros),
    )
    return results


def _name(plan: Plan) -> str:
    """In profiles."""
    cell = plan.layer.cell.name
    if plan.backward:
        return f"{cell}_backward"
    return f"{cell}_rescaled" if plan.rescales else f"{cell}_forward"


def _join_team(plan: Plan, thread: simt.Thread, counter: Pointer, ticket: Pointer) -> simt.Thread:
    """Numbers the blocks in the order in which they start.

    The hardware may start them in any order, so teams of fixed blocks could fill the card while each waits for a block
    that has no room. This way only the newest team can be incomplete, and the others finish and make room for it.
    Other launches may hold that room and wait in the same way, so a team's first block gives up in the end. A team that
    is complete never waits for anything else, and its steps need no deadline.
    """
    # One thread takes the block's number, and tells the others through shared memory.
    is_first_thread = thread.index == 0
    simt.store(ticket, [simt.take_ticket(counter, is_first_thread)], is_first_thread)
    simt.sync_block()
    (number,) = simt.load(ticket)
    team, rank = simt.divide(number, plan.team)
    patience = _PATIENCE_NS + _PATIENCE_NS_PER_STEP * plan.layer.steps
    simt.await_tickets(counter, number + plan.team, is_first_thread & (rank == 0), nanoseconds=patience)
    return dataclasses.replace(thread, block=team, rank=rank)

"""How the blocks of a team reach each other's *inbox* in shared memory, once a step, and how a team is launched.

Round `n` uses buffer `n & 1`. Two are enough, with no message to say that one is free. A block sends round `n + 2` only
after receiving round `n + 1` from every block, and they sent that only after reading round `n`.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._rnn.tiling import Plan

Shared = dict[str, Pointer]

_TICKET_WORDS = 32  # One would do, but this keeps the messages after it aligned.
_POLLED = 32  # the messages that a thread waits for at once, in a register each


class Exchange:
    """Within one block. Forward, every value goes to the whole team, and `receiver` is None."""

    def __init__(self, plan: Plan, thread: simt.Thread, shared: Shared) -> None:
        self.plan, self.thread, self.inbox = plan, thread, shared["inbox"].view(plan.inbox_dtype)

    def address(self, round: Scalar, receiver: Scalar | None) -> Pointer:
        """Where a sender finds the start of an inbox."""
        return self.inbox.at(round & 1, self.plan.inbox)

    def send(self, round: Scalar, receiver: Scalar | None, target: Pointer, values: Sequence[Scalar]) -> None:
        simt.store(target, values)

    def receive(self, round: Scalar) -> Pointer:
        """Waits until this block's inbox is complete, and returns it."""
        simt.sync_block()
        return self.address(round, None)

    def close(self) -> None:
        pass


class _Cluster(Exchange):
    """Blocks store into each other's shared memory, where a mailbox for each buffer counts the bytes."""

    def __init__(self, plan: Plan, thread: simt.Thread, shared: Shared) -> None:
        super().__init__(plan, thread, shared)
        self.mailboxes, self.leads = shared["control"], thread.index == 0
        simt.init_mailbox(self.mailboxes, self.leads)
        simt.init_mailbox(self.mailboxes + 8, self.leads)
        simt.sync_cluster()

    def send(self, round: Scalar, receiver: Scalar | None, target: Pointer, values: Sequence[Scalar]) -> None:
        words, mailbox = simt.pack(values, target.dtype), self.mailboxes.at(round & 1, 8)
        for block in range(self.plan.team) if receiver is None else [receiver]:
            simt.send(block, target, words, mailbox)

    def receive(self, round: Scalar) -> Pointer:
        mailbox = self.mailboxes.at(round & 1, 8)
        simt.expect_bytes(mailbox, self.plan.inbox * self.inbox.dtype.itemsize, self.leads)
        simt.wait_mailbox(mailbox, (round >> 1) & 1)
        return self.address(round, None)

    def close(self) -> None:
        simt.sync_cluster()  # No block leaves while its sends are in flight.


class _ThroughL2(Exchange):
    """Blocks post to an image of the inbox in global memory, `[team, buffer, receiver, inbox]`, which starts as zeros.

    A buffer's tag alternates, from 1. The receiver copies the image to its one inbox. That is free, because both
    kernels have a `sync_block` between reading it and the next `receive`.
    """

    def __init__(self, plan: Plan, thread: simt.Thread, shared: Shared, images: Pointer) -> None:
        super().__init__(plan, thread, shared)
        self.images = images.view(plan.inbox_dtype).at(thread.block, 2 * _image_size(plan))

    def address(self, round: Scalar, receiver: Scalar | None) -> Pointer:
        image = self.images.at(round & 1, _image_size(self.plan))
        return image if receiver is None else image + receiver * self.plan.inbox

    def send(self, round: Scalar, receiver: Scalar | None, target: Pointer, values: Sequence[Scalar]) -> None:
        simt.post(target, values, _tag(round))

    def receive(self, round: Scalar) -> Pointer:
        plan, index, size = self.plan, self.thread.index, _words(self.plan, self.plan.inbox)
        count, image = (
            math.gcd(size // plan.threads, 4),
            self.address(round, self.thread.rank if plan.backward else None),
        )
        source, target = (pointer.view(jnp.uint32).at(index, count) for pointer in (image, self.inbox))
        for start in range(0, size, _POLLED * plan.threads):
            offsets = range(start, min(size, start + _POLLED * plan.threads), count * plan.threads)
            for offset, words in zip(offsets, simt.poll(source, offsets, count, _tag(round)), strict=True):
                simt.store_words(target + offset, words)
        simt.sync_block()
        return self.inbox


def _image_size(plan: Plan) -> int:
    return plan.inbox * (plan.team if plan.backward else 1)


def _words(plan: Plan, elements: int) -> int:
    return elements * plan.inbox_dtype.itemsize // 4


def _tag(round: Scalar) -> Scalar:
    return jnp.asarray(~(round >> 1) & 1).astype(jnp.uint32)


def _in_order_of_starting(plan: Plan, thread: simt.Thread, counter: Pointer, shared: Pointer) -> simt.Thread:
    """Blocks join teams as they start, so only the newest team can be waiting for blocks that have not."""
    leads = thread.index == 0
    simt.store(shared, [simt.take_ticket(counter, leads)], leads)
    simt.sync_block()
    team, rank = simt.divide(simt.load(shared)[0], plan.team)
    return dataclasses.replace(thread, block=team, rank=rank)


def launch(plan: Plan, body: Callable[[Exchange, Any, Any, Shared], None], inputs: Any, outputs: Any) -> Any:
    """Runs `body(exchange, inputs, outputs, shared)`. The `block` of `exchange.thread` is its team."""

    def run(thread: simt.Thread, inputs: Any, results: Any, memory: Pointer) -> None:
        (outputs, scratch), shared = results, memory.carve(plan.shared)
        if plan.through_l2:
            thread = _in_order_of_starting(plan, thread, scratch, shared["control"].view(jnp.int32))
            exchange: Exchange = _ThroughL2(plan, thread, shared, scratch + _TICKET_WORDS)
        else:
            exchange = (_Cluster if plan.team > 1 else Exchange)(plan, thread, shared)
        body(exchange, inputs, outputs, shared)
        simt.wait_copies(0)
        exchange.close()

    # Every launch gets new zeros, so none can meet the messages of the one before.
    size = _TICKET_WORDS + _words(plan, plan.teams * 2 * _image_size(plan))
    scratch = jnp.zeros(size, jnp.uint32) if plan.through_l2 else None
    return simt.launch(
        run,
        name=f"{plan.layer.cell.name}_{'backward' if plan.backward else 'forward'}",
        blocks=plan.teams * plan.needs.together,
        threads=plan.threads,
        cluster=plan.needs.cluster,
        shared_bytes=plan.needs.shared_bytes,
        inputs=inputs,
        outputs=(outputs, scratch),
    )[0]

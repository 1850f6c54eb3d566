"""How the blocks of a team reach each other's *inbox* in shared memory, once a step.

Step `n` uses buffer `n & 1`. Two are enough, with no message to say that one is free. A block sends for step `n + 2`
only after receiving step `n + 1` from every block, and they sent that only after reading step `n`.
"""

import abc
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Int, Pointer, Word
from pallas_ops._rnn.kernels.tensor_cores import sum_each
from pallas_ops._rnn.tiling import QUADS, WORD_BYTES, Buffers, Plan

_MAILBOX_BYTES = 8
_MOST_POLLED = 32  # the words that a thread waits for at once, in a register each


class Exchange(abc.ABC):
    """A `receiver` is the rank of a block in the team, or None for all of them, as in the forward pass."""

    receiver_stride = 0  # from one receiver's `address` to the next one's

    def __init__(self, plan: Plan, thread: simt.Thread, shared: Buffers[Pointer]) -> None:
        self._plan = plan
        self._thread = thread
        self._inboxes = shared.inbox.view(plan.inbox_dtype)

    def address(self, step: Int, receiver: Int | None = None) -> Pointer:
        """The start of an inbox, as `send` takes it. It is the same in every block's shared memory."""
        return self._inboxes.at(step & 1, self._plan.inbox)

    @abc.abstractmethod
    def send(self, step: Int, target: Pointer, values: Sequence[jax.Array], receiver: Int | None = None) -> None:
        """Stores `values` at `target`, which lies within `address(step, receiver)`."""

    @abc.abstractmethod
    def send_once(self, step: Int, target: Pointer, value: jax.Array, quad: Int) -> None:
        """Sends all blocks a float32 that every quad of a warp has. The quads share out that work."""

    @abc.abstractmethod
    def receive(self, step: Int) -> Pointer:
        """Waits until this block's inbox is complete, and returns it. Every thread must call it."""

    def close(self) -> None:  # noqa: B027
        """Ends the kernel."""


class WithinBlock(Exchange):
    """A team of one block needs only a barrier."""

    def send(self, step: Int, target: Pointer, values: Sequence[jax.Array], receiver: Int | None = None) -> None:
        simt.store(target, values)

    def send_once(self, step: Int, target: Pointer, value: jax.Array, quad: Int) -> None:
        simt.store(target, [value], quad == 0)

    def receive(self, step: Int) -> Pointer:
        simt.sync_block()
        return self.address(step)


class WithinCluster(Exchange):
    """Blocks store into each other's shared memory, where a mailbox for each buffer counts the bytes."""

    def __init__(self, plan: Plan, thread: simt.Thread, shared: Buffers[Pointer]) -> None:
        super().__init__(plan, thread, shared)
        self._mailboxes = shared.control
        self._is_first_thread = thread.index == 0
        simt.init_mailbox(self._mailboxes, self._is_first_thread)
        simt.init_mailbox(self._mailboxes + _MAILBOX_BYTES, self._is_first_thread)
        simt.sync_cluster()  # No block sends before every mailbox is ready.

    def send(self, step: Int, target: Pointer, values: Sequence[jax.Array], receiver: Int | None = None) -> None:
        # An asynchronous store takes its words from registers and signals the mailbox itself, so it needs no fence.
        words = simt.pack(values, target.dtype)
        mailbox = self._mailbox(step)
        for block in range(self._plan.team) if receiver is None else [receiver]:
            simt.send(block, target, words, mailbox)

    def send_once(self, step: Int, target: Pointer, value: jax.Array, quad: Int) -> None:
        team = self._plan.team
        for first in range(0, team, QUADS):
            receiver = quad + first
            has_receiver = True if first + QUADS <= team else receiver < team
            simt.send(receiver, target, [simt.as_word(value)], self._mailbox(step), has_receiver)

    def receive(self, step: Int) -> Pointer:
        mailbox = self._mailbox(step)
        simt.expect_bytes(mailbox, self._plan.inbox * self._inboxes.dtype.itemsize, self._is_first_thread)
        simt.wait_mailbox(mailbox, (step >> 1) & 1)  # Each mailbox has a phase in every second step.
        return self.address(step)

    def close(self) -> None:
        simt.sync_cluster()  # No block leaves while its sends are in flight.

    def _mailbox(self, step: Int) -> Pointer:
        return self._mailboxes.at(step & 1, _MAILBOX_BYTES)


class ThroughL2(Exchange):
    """Blocks post tagged words to inboxes in global memory, and poll them there (see `simt/messages.py`).

    Those are `[team, buffer, receiver, inbox]`, with one receiver forward, where all blocks get the same. A block
    copies what it has polled to its one inbox in shared memory. Backward, all that a thread polls is shares of the same
    values, so it leaves only their float32 sums there.
    """

    def __init__(self, plan: Plan, thread: simt.Thread, shared: Buffers[Pointer], zeros: Pointer) -> None:
        """`zeros` are `words(plan)` words of global memory."""
        super().__init__(plan, thread, shared)
        self._buffers = zeros.view(plan.inbox_dtype).at(thread.block, 2 * _buffer_elements(plan))
        self.receiver_stride = plan.inbox

    @staticmethod
    def words(plan: Plan) -> int:
        return plan.teams * 2 * _buffer_elements(plan) * plan.inbox_dtype.itemsize // WORD_BYTES

    def address(self, step: Int, receiver: Int | None = None) -> Pointer:
        start = (step & 1) * _buffer_elements(self._plan)
        return self._buffers + (start if receiver is None else start + receiver * self.receiver_stride)

    def send(self, step: Int, target: Pointer, values: Sequence[jax.Array], receiver: Int | None = None) -> None:
        simt.post(target, values, _tag(step))

    def send_once(self, step: Int, target: Pointer, value: jax.Array, quad: Int) -> None:
        plan = self._plan
        copy = target.at(quad, plan.inbox_unscales)
        simt.when(quad < plan.unscale_copies)(lambda: self.send(step, copy, [value]))

    def receive(self, step: Int) -> Pointer:
        plan = self._plan
        index = self._thread.index
        # This frees the inbox. It also holds each poll back until the block has sent its own values, since one that
        # comes too early costs a second round trip.
        simt.sync_block()
        if plan.backward:
            inbox = self._inboxes.view(jnp.float32)
            sums = sum_each(simt.unpack(words, plan.inbox_dtype) for _, words in self._poll(step))
            simt.store(inbox.at(index, len(sums)), sums)
        else:
            inbox = self._inboxes
            target = inbox.view(jnp.uint32).at(index, plan.polled_words)
            for offset, words in self._poll(step):
                simt.store_words(target + offset, words)
        simt.sync_block()  # Every thread reads what the others polled.
        return inbox

    def _poll(self, step: Int) -> Iterator[tuple[int, list[Word]]]:
        """This thread's loads of the inbox, each with its offset. Many are in flight, since L2 is slow to answer."""
        plan = self._plan
        posted = self.address(step, self._thread.rank if plan.backward else None)
        source = posted.view(jnp.uint32).at(self._thread.index, plan.polled_words)
        offsets = range(0, plan.inbox_words, plan.polled_words * plan.threads)
        for at_once in itertools.batched(offsets, _MOST_POLLED // plan.polled_words):
            yield from zip(at_once, simt.poll(source, at_once, plan.polled_words, _tag(step)), strict=True)


def _buffer_elements(plan: Plan) -> int:
    """Of one of a team's two buffers in global memory."""
    return plan.inbox * plan.team if plan.backward else plan.inbox


def _tag(step: Int) -> Word:
    """It alternates with each use of a buffer, and starts at 1 because the buffers start as zeros."""
    return jnp.asarray(~(step >> 1) & 1).astype(jnp.uint32)

"""Messages between the blocks of a cluster.

A *mailbox* is an `mbarrier`: 8 bytes of shared memory that count the bytes sent to its block. It works in phases.
In each, one thread says how many bytes to expect, and the phase ends when they have all landed. Nothing may be sent
for a phase before the previous one has ended.
"""

from collections.abc import Sequence

from pallas_ops._core.simt.pointer import Pointer
from pallas_ops._core.simt.ptx import emit, words_operand
from pallas_ops._core.simt.scalars import Bool, Int, Word


def sync_cluster() -> None:
    emit("sync_cluster", "barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;", [], together=True)


def init_mailbox(mailbox: Pointer, where: Bool) -> None:
    """One thread prepares a mailbox. A `sync_cluster` must come before its first use."""
    code = f"@$0 mbarrier.init.shared::cta.b64 {mailbox.operand(1)[1]}, 1; fence.mbarrier_init.release.cluster;"
    emit("init_mailbox", code, [], where, *mailbox.words, offset=mailbox.offset)


def expect_bytes(mailbox: Pointer, size: int, where: Bool) -> None:
    """One thread says how many bytes end the current phase. They may already be arriving."""
    code = f"@$0 mbarrier.arrive.expect_tx.shared::cta.b64 _, {mailbox.operand(1)[1]}, {size};"
    emit("expect_bytes", code, [], where, *mailbox.words, offset=mailbox.offset, size=size)


def send(block: Int, target: Pointer, words: Sequence[Word], mailbox: Pointer, where: Bool = True) -> None:
    """`st.async`: stores 1, 2 or 4 words at `target` in a block of the cluster, and counts them in its mailbox."""
    kind, source = words_operand(4, len(words))
    guard = "" if where is True else "@$0"
    code = (
        ".reg .b32 t, m; mapa.shared::cluster.u32 t, $2, $1; mapa.shared::cluster.u32 m, $3, $1; "
        f"{guard} st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{kind} "
        f"[t + {target.offset}], {source}, [m + {mailbox.offset}];"
    )
    emit(
        "send",
        code,
        [],
        where,
        block,
        *target.words,
        *mailbox.words,
        *words,
        offset=target.offset,
        mailbox_offset=mailbox.offset,
    )


def wait_mailbox(mailbox: Pointer, parity: Int) -> None:
    """Waits for the end of a phase, given its number modulo 2. What was sent in it can then be read.

    `send` releases at the cluster's scope, so this acquires there. A separate fence would also wait for the thread's
    asynchronous copies, which undoes prefetching.
    """
    code = (
        ".reg .pred done; AGAIN: "
        f"mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, {mailbox.operand(0)[1]}, $1; @!done bra AGAIN;"
    )
    emit("wait_mailbox", code, [], *mailbox.words, parity, offset=mailbox.offset)

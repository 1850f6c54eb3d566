"""The two mailboxes through which the blocks of a cluster receive each other's results, in alternate rounds."""

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar


class Mailboxes:
    """Round `n` uses buffer and mailbox `n & 1`.

    Two are enough, with no message to say that a buffer is free. A block sends round `n + 2` only after receiving
    round `n + 1` from every block, and they sent that only after reading round `n`.
    """

    def __init__(self, thread: simt.Thread, shared: Pointer, round_bytes: int) -> None:
        self.shared, self.round_bytes, self.leader = shared, round_bytes, thread.index == 0
        simt.init_mailbox(shared, self.leader)
        simt.init_mailbox(shared + 8, self.leader)
        simt.sync_cluster()

    def of(self, round: Scalar) -> Pointer:
        return self.shared.at(round & 1, 8)

    def wait(self, round: Scalar) -> None:
        simt.expect_bytes(self.of(round), self.round_bytes, self.leader)
        simt.wait_mailbox(self.of(round), (round >> 1) & 1)

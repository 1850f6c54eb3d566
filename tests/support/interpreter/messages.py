"""The instructions of `pallas_ops._core.simt.messages`. A block must receive every message once, and no stale one."""

import numpy as np

from tests.support.interpreter.instructions import instruction
from tests.support.interpreter.memory import KernelError, cells_of


def _words(block, address, offset, count, mask):
    """The array that the masked threads address, as words, those threads, and the numbers of their words."""
    ((array, threads, offsets),) = block.in_global(*address, offset, mask)
    if not array.writable:
        raise KernelError(f"messages in {array.what}, which is an input")
    if array.posts is None:
        array.posts = np.zeros(array.size // 4, np.int32)
    return array, threads, cells_of(offsets, 4 * count, array.size, array.what)[:, ::2] // 2


@instruction
def take_ticket(block, where, *address, offset):
    (array, threads, places), tickets = (
        _words(block, address, offset, 1, block.active & where),
        np.zeros(block.size, np.int32),
    )
    for thread, (place,) in zip(threads, places, strict=True):
        tickets[thread] = array.data.view(np.int32)[place]
        array.data.view(np.int32)[place] += 1
    return [tickets]


@instruction
def await_tickets(block, where, count, *address, offset):
    """There is no clock here. A wait that would run out is reported as a deadlock."""
    if (block.active & where).any():
        array, threads, places = _words(block, address, offset, 1, block.active & where)
        while (array.data.view(np.int32)[places[:, 0]] < block.each(count)[threads]).any():
            yield


@instruction
def post(block, low, high, *words, offset):
    array, threads, places = _words(block, (low, high), offset, len(words), block.active)
    if len(np.unique(places)) < places.size:
        raise KernelError("race: two threads post to one word")
    array.data.view(np.uint32)[places] = np.stack([block.each(word) for word in words], 1)[threads]
    array.posts[places] += 1


@instruction
def poll(block, low, high, tag, *, starts, count):
    block.require_all("poll")
    found = [_words(block, (low, high), start, count, block.active) for start in starts]
    array, places = found[0][0], np.concatenate([own for _, _, own in found], 1)
    while ((array.data.view(np.uint32)[places] ^ block.each(tag)[:, None]) & 1).any():
        yield
    polls = array.polls.setdefault(block.number, np.zeros_like(array.posts))
    polls[places] += 1
    if (polls[places] != array.posts[places]).any():
        raise KernelError("race: a message was stale, or was overwritten before it was read")
    return list(array.data.view(np.uint32)[places].T)

"""Global and shared memory, which remember their accesses in order to detect races.

Both track 2-byte cells, or single bytes where an operand has those. Shared memory uses vector clocks with one entry
for each warp of the cluster; a warp's own entry ticks whenever its lanes synchronise, so races within a warp are found
too.
"""

import numpy as np

from pallas_ops._core.card import WARP

NOBODY, SEVERAL = -1, -2
POISON = 0xFF  # in every byte: NaN in every float type
SHARED_BASE = 1024


class KernelError(Exception):
    pass


def cell_type(dtypes):
    return np.dtype(np.uint8 if any(dtype.itemsize == 1 for dtype in dtypes) else np.uint16)


def cells_of(addresses, size, limit, what, cell_bytes=2):
    if size < cell_bytes or (addresses % size).any():
        raise KernelError(f"misaligned {size}-byte access to {what}")
    if addresses.size and (addresses.min() < 0 or addresses.max() + size > limit):
        raise KernelError(f"access outside {what}: bytes {addresses.min()}..{addresses.max() + size} of {limit}")
    return addresses[:, None] // cell_bytes + np.arange(size // cell_bytes)


def _overwrite(data, cells, values, what):
    values = np.ascontiguousarray(values).view(data.dtype)
    data[cells] = values
    if (data[cells] != values).any():
        raise KernelError(f"race: threads store different values at one address of {what}")


class GlobalArray:
    """One operand. Accesses are ordered only within a thread, or within a block by `sync_block`."""

    def __init__(self, number, shape, dtype, contents, writable):
        self.what, self.shape, self.dtype, self.writable = f"operand {number} {shape}", shape, dtype, writable
        self.size = int(np.prod(shape)) * dtype.itemsize
        self.data = np.full(self.size, POISON, np.uint8).view(cell_type([dtype]))
        if contents is not None:
            self.data[:] = np.ascontiguousarray(contents).reshape(-1).view(self.data.dtype)
        self.posts, self.polls = None, {}  # for each word: how often it was posted to, and each block has polled it
        if writable:  # the block, thread and barrier count of the last write and of the reads since
            self.writer, self.reader = np.full((2, 3, len(self.data)), NOBODY, np.int32)

    def array(self):
        return self.data.view(self.dtype).reshape(self.shape)

    def _unordered(self, record, cells, block, threads):
        other_block, other_thread, barriers = record[:, cells]
        ordered = (other_block == block.number) & ((other_thread == threads[:, None]) | (barriers < block.barriers))
        return (other_block != NOBODY) & ~ordered

    def read(self, block, threads, addresses, size):
        cells = cells_of(addresses, size, self.size, self.what, self.data.itemsize)
        if self.writable:
            if self._unordered(self.writer, cells, block, threads).any():
                raise KernelError(f"race: read of {self.what} after another thread's write")
            shared, before = self._unordered(self.reader, cells, block, threads), self.reader[0, cells]
            self.reader[0, cells] = np.where((before == NOBODY) | (before == block.number), block.number, SEVERAL)
            self.reader[1, cells], self.reader[2, cells] = threads[:, None], block.barriers
            self.reader[1, cells[shared | (self.reader[1, cells] != threads[:, None])]] = SEVERAL
        return self.data[cells]

    def write(self, block, threads, addresses, values):
        if not self.writable:
            raise KernelError(f"write to {self.what}, which is an input")
        cells = cells_of(addresses, values.itemsize * values.shape[1], self.size, self.what, self.data.itemsize)
        if any(self._unordered(record, cells, block, threads).any() for record in (self.writer, self.reader)):
            raise KernelError(f"race: write to {self.what} after another thread's access")
        _overwrite(self.data, cells, values, self.what)
        self.writer[0, cells], self.writer[1, cells], self.writer[2, cells] = (
            block.number,
            threads[:, None],
            block.barriers,
        )


class SharedMemory:
    """One block's. Threads and warps are numbered across the cluster; `clocks[w]` is warp `w`'s vector clock."""

    def __init__(self, size, clocks, own_warps, cell):
        self.size, self.clocks, self.own_warps = size, clocks, own_warps
        self.data = np.full(size, POISON, np.uint8).view(cell)
        cells = len(self.data)
        self.in_flight = np.zeros(cells, bool)
        self.writer, self.written_at = np.zeros(cells, np.int32), np.zeros(cells, np.int32)
        self.reader, self.read_at = np.zeros((2, cells, len(own_warps)), np.int32)

    def cells(self, addresses, size):
        return cells_of(addresses - SHARED_BASE, size, self.size, "shared memory", self.data.itemsize)

    def _unordered(self, threads, other_threads, other_warps, times):
        warps = threads // WARP
        seen = self.clocks[warps, other_warps] - (warps == other_warps)
        return ((times > seen) & (other_threads != threads)).any()

    def _check_last_write(self, threads, cells, access):
        if self.in_flight[cells].any():
            raise KernelError(f"race: {access} shared memory while an asynchronous write to it is in flight")
        writer = self.writer[cells]
        if self._unordered(threads[:, None], writer, writer // WARP, self.written_at[cells]):
            raise KernelError(f"race: {access} shared memory after another thread's write")

    def read(self, threads, addresses, size):
        cells = self.cells(addresses, size)
        self._check_last_write(threads, cells, "read of")
        warps, mine = threads[:, None] // WARP, threads[:, None]
        where, now = (cells, warps - self.own_warps[0]), self.clocks[warps, warps]
        several = (self.read_at[where] == now) & (self.reader[where] != mine)
        self.reader[where], self.read_at[where] = mine, now
        several |= self.reader[where] != mine
        self.reader[cells[several], np.broadcast_to(where[1], cells.shape)[several]] = SEVERAL
        return self.data[cells]

    def start_write(self, threads, cells):
        self._check_last_write(threads, cells, "write to")
        if self._unordered(threads[:, None, None], self.reader[cells], self.own_warps, self.read_at[cells]):
            raise KernelError("race: write to shared memory after another thread's read")
        self.in_flight[cells] = True

    def finish_write(self, threads, cells, values, times=None):
        _overwrite(self.data, cells, values, "shared memory")
        warps = threads[:, None] // WARP
        self.in_flight[cells] = False
        self.writer[cells] = threads[:, None]
        self.written_at[cells] = self.clocks[warps, warps] if times is None else times[:, None]

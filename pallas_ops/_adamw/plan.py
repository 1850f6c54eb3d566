"""Deals leaves out to launches, and each launch's elements to blocks.

A block owns one *chunk*: a run of consecutive elements of one leaf. It finds that chunk with a single load from a
table, in which a row stands for `2 ** row_shift` consecutive blocks. Each leaf starts a new row, so some of the
blocks of its last row may be idle.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from jax.typing import DTypeLike

from pallas_ops._core.card import VECTOR_BYTES, Card
from pallas_ops._core.integers import ceil_div

# 800 would fit in a launch's 32,764 bytes of arguments, but XLA's time to compile a call grows with the square of its
# operands, while one more launch in a CUDA graph costs about 2 µs.
MAX_LEAVES = 64
# Keeps the table, a constant of the program, near 128 KiB.
MAX_ROWS = 8192
SLOT_BITS = 16

# Both kernels run at the copy rate with 128 or 256 threads. Smaller blocks waste less on small leaves.
THREADS = 128
# For each thread. More would cost 16-bit leaves their occupancy, through the registers of stochastic rounding.
UPDATE_ELEMENTS = 8
NORM_VECTORS = 8  # The norm reads one array, not four, so it needs more of it in flight.
NORM_MIN_BLOCKS = 32  # for each multiprocessor: at least two waves, so that the last one is a small part
NORM_MAX_CHUNK = 2**15  # The last chunk's length shares a word with the slot.

# The mean elements of a leaf above which the kernels win only narrowly. With the norm they save more launches.
_LARGE_LEAF = 2**19
_LARGE_LEAF_WITH_NORM = 2**20


class Row[T](NamedTuple):
    """What the table tells a block about its leaf: four words, which is one load."""

    first_block: T
    whole_chunks: T
    last_length_and_slot: T  # the elements after the whole chunks, and in the low bits the leaf's place in the launch
    tag: T  # whatever else a kernel needs to know


@dataclasses.dataclass(frozen=True)
class Plan:
    """Everything static about a launch."""

    threads: int
    vector: int  # the elements of one access
    vectors: int  # accesses that a thread has in flight to each array
    passes: int  # that a block makes to cover its chunk
    groups: int  # under `vmap`, each leaf is a stack of this many tensors
    blocks: int  # for each group
    row_shift: int
    ragged: bool  # whether any tensor's size is not a multiple of `vector`

    @property
    def chunk(self) -> int:
        return self.threads * self.vector * self.vectors * self.passes


def launches(kinds: Sequence[Hashable], sizes: Sequence[int]) -> list[list[int]]:
    """The leaves of each launch. They are of one kind, and the largest come first, so that small ones fill the tail."""
    by_kind: dict[Hashable, list[int]] = {}
    for i in sorted(range(len(sizes)), key=lambda i: -sizes[i]):
        by_kind.setdefault(kinds[i], []).append(i)
    return [part.tolist() for own in by_kind.values() for part in np.array_split(own, ceil_div(len(own), MAX_LEAVES))]


def _rows(sizes: Sequence[int], chunk: int, row_shift: int) -> list[int]:
    return [ceil_div(size, chunk << row_shift) for size in sizes]


def _plan(sizes: Sequence[int], groups: int, vector: int, vectors: int, passes: int) -> Plan:
    chunk = THREADS * vector * vectors * passes
    row_shift = (sum(sizes) // (chunk * MAX_ROWS)).bit_length()
    blocks = sum(_rows(sizes, chunk, row_shift)) << row_shift
    ragged = any(size % vector != 0 for size in sizes)
    return Plan(THREADS, vector, vectors, passes, groups, blocks, row_shift, ragged)


def _vector(dtypes: Sequence[DTypeLike]) -> int:
    """16 bytes of the widest array. With more, a warp's accesses to that array would not be contiguous."""
    return VECTOR_BYTES // max(np.dtype(dtype).itemsize for dtype in dtypes)


def plan_update(sizes: Sequence[int], groups: int, dtypes: Sequence[DTypeLike]) -> Plan:
    vector = _vector(dtypes)
    return _plan(sizes, groups, vector, vectors=UPDATE_ELEMENTS // vector, passes=1)


def plan_norm(card: Card, sizes: Sequence[int], groups: int, dtype: DTypeLike) -> Plan:
    """Chunks grow, to leave fewer partial sums, for as long as enough blocks remain."""
    vector = _vector([dtype])
    one_pass = THREADS * vector * NORM_VECTORS
    affordable = groups * sum(sizes) // (one_pass * NORM_MIN_BLOCKS * card.multiprocessors)
    rounded_down = 1 << max(affordable.bit_length() - 1, 0)  # to a power of two
    passes = min(rounded_down, NORM_MAX_CHUNK // one_pass)
    return _plan(sizes, groups, vector, NORM_VECTORS, passes)


def slower(card: Card, sizes: Sequence[int], *, with_norm: bool) -> str | None:
    """The kernels save launches. Once those are long, XLA's run at the copy rate too."""
    is_large = sum(sizes) > len(sizes) * (_LARGE_LEAF_WITH_NORM if with_norm else _LARGE_LEAF)
    return card.too_close("a step over leaves this large") if is_large else None


def table(plan: Plan, sizes: Sequence[int], tags: Sequence[int]) -> np.ndarray:
    """The rows that blocks look themselves up in."""
    row_counts = _rows(sizes, plan.chunk, plan.row_shift)
    whole_chunks, last_lengths = np.divmod(np.array(sizes, np.int64), plan.chunk)
    of_each_leaf = Row(
        first_block=(np.cumsum(row_counts) - row_counts) << plan.row_shift,
        whole_chunks=whole_chunks,
        last_length_and_slot=last_lengths << SLOT_BITS | np.arange(len(sizes)),
        tag=np.array(tags),
    )
    return np.repeat(np.stack(of_each_leaf, axis=1).astype(np.int32), row_counts, axis=0)

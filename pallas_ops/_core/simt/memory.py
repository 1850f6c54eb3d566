"""Loads, stores and asynchronous copies within a block, and the barriers that order them.

Each access must be aligned to its size (16 bytes for larger ones, which are split). `where=False` skips it: its
address may then be anything, and a load gives zeros.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_ops._core.card import VECTOR_BYTES
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt.arithmetic import pack, unpack
from pallas_ops._core.simt.pointer import Pointer
from pallas_ops._core.simt.ptx import emit, vector
from pallas_ops._core.simt.scalars import Bool, Scalar, Word

_SUFFIXES = {1: "u8", 2: "u16", 4: "b32", 8: "v2.b32", 16: "v4.b32"}
_SPACES = {"input": "global.nc", "global": "global", "shared": "shared"}


def _pieces(pointer: Pointer, size: int) -> list[tuple[Pointer, int]]:
    as_bytes = pointer.view(jnp.uint8)
    return [(as_bytes + start, min(VECTOR_BYTES, size - start)) for start in range(0, size, VECTOR_BYTES)]


def load_words(pointer: Pointer, count: int, where: Bool = True, *, otherwise: int = 0) -> list[Word]:
    """Loads `count` consecutive elements as raw words. Fewer than 4 bytes fill the low end of one.

    If it is skipped, each word is `otherwise`.
    """
    words = []
    for piece, size in _pieces(pointer, count * pointer.dtype.itemsize):
        n = ceil_div(size, 4)
        prepare, address = piece.operand(n + 1)
        guard = "" if where is True else "".join(f"mov.b32 ${i}, {otherwise}; " for i in range(n)) + f"@${n}"
        target = vector(0, n) if n > 1 else "$0"
        code = f"{prepare} {guard} ld.{_SPACES[piece.space]}.{_SUFFIXES[size]} {target}, {address};"
        words += emit("load", code, [jnp.uint32] * n, where, *piece.words, otherwise=otherwise, **_access(piece, size))
    return words


def store_words(pointer: Pointer, words: Sequence[Word], where: Bool = True, *, size: int | None = None) -> None:
    """Stores raw words. A `size` of 1 or 2 stores only the low bytes of one."""
    for i, (piece, piece_size) in enumerate(_pieces(pointer, size or 4 * len(words))):
        data = words[4 * i : 4 * i + 4]
        first = 1 + len(piece.words)
        prepare, address = piece.operand(1)
        guard = "" if where is True else "@$0"
        source = vector(first, len(data)) if len(data) > 1 else f"${first}"
        code = f"{prepare} {guard} st.{_SPACES[piece.space]}.{_SUFFIXES[piece_size]} {address}, {source};"
        emit("store", code, [], where, *piece.words, *data, **_access(piece, piece_size))


def load(pointer: Pointer, count: int = 1, where: Bool = True) -> list[jax.Array]:
    """Loads `count` consecutive elements. Floats come back as float32."""
    return unpack(load_words(pointer, count, where), pointer.dtype)[:count]


def store(pointer: Pointer, values: Sequence[Scalar], where: Bool = True) -> None:
    """Stores consecutive elements, rounding float32 values to the pointer's dtype."""
    store_words(pointer, pack(values, pointer.dtype), where, size=len(values) * pointer.dtype.itemsize)


def prefetch(pointer: Pointer, where: Bool = True) -> None:
    """Asks the L2 cache for the line at a global address."""
    prepare, address = pointer.operand(1)
    emit("prefetch", f"{prepare} @$0 prefetch.global.L2 {address};", [], where, *pointer.words)


def _access(pointer: Pointer, size: int) -> dict:
    return {"space": pointer.space, "offset": pointer.offset, "size": size}


def load_matrices(row: Pointer, count: int = 4, *, transposed: bool = False) -> list[Word]:
    """`ldmatrix`: loads `count` 8×8 matrices of 16-bit elements from shared memory, one word of each for every lane.

    Lane `8 * m + r` points at the 16 bytes of row `r` of matrix `m`. Lane `4 * r + c` receives columns `2c` and
    `2c + 1` of row `r`, or of the transpose's row `r`.
    """
    shape = f"m8n8.x{count}" + (".trans" if transposed else "")
    code = f"ldmatrix.sync.aligned.{shape}.shared.b16 {vector(0, count)}, {row.operand(count)[1]};"
    options: dict = {"offset": row.offset, "count": count, "transposed": transposed}
    return emit("load_matrices", code, [jnp.uint32] * count, *row.words, together=True, **options)


def copy_async(target: Pointer, source: Pointer, count: int, where: Bool = True) -> None:
    """`cp.async`: starts copying `count` elements (4 bytes or more) from global to shared memory.

    `where=False` writes zeros. This thread sees the data after `wait_copies`, and others after a barrier on top.
    """
    total = count * source.dtype.itemsize
    for (to, size), (start, _) in zip(_pieces(target, total), _pieces(source, total), strict=True):
        prepare, address = start.operand(2)
        cache = "cg" if size == VECTOR_BYTES else "ca"
        code = (
            f"{prepare} .reg .pred skip; not.pred skip, $0; "
            f"cp.async.{cache}.shared.global.L2::128B {to.operand(1)[1]}, {address}, {size}, skip;"
        )
        options: dict = {"target_offset": to.offset, "source_offset": start.offset, "size": size}
        emit("copy_async", code, [], where, *to.words, *start.words, **options)


def commit_copies() -> None:
    """Closes a group of this thread's asynchronous copies."""
    emit("commit_copies", "cp.async.commit_group;", [])


def wait_copies(pending: int) -> None:
    """Waits for all but the newest `pending` groups of this thread's copies."""
    emit("wait_copies", f"cp.async.wait_group {pending};", [], pending=pending)


def sync_warp() -> None:
    emit("sync_warp", "bar.warp.sync 0xffffffff;", [], together=True)


def sync_block() -> None:
    emit("sync_block", "bar.sync 0;", [], together=True)

"""Messages between any blocks, through the L2 cache.

A message is a float32 whose lowest bit is a *tag*. It needs no fence, because the word that carries the data also says
that it has come. A reader must know that the word's last tag was the other one.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from pallas_ops._core.simt.arithmetic import as_float, as_word
from pallas_ops._core.simt.pointer import Pointer
from pallas_ops._core.simt.ptx import Scalar, emit, vector

_DATA = np.uint32(0xFFFFFFFE)


def take_ticket(counter: Pointer, where: Scalar) -> Scalar:
    """Adds 1 to an int32 in global memory, and returns what it held."""
    prepare, address = counter.operand(2)
    code = f"{prepare} mov.b32 $0, 0; @$1 atom.relaxed.gpu.global.add.u32 $0, {address}, 1;"
    return emit("take_ticket", code, [jnp.int32], where, *counter.words, offset=counter.offset)[0]


def post(target: Pointer, values: Sequence[Scalar], tag: Scalar) -> None:
    """Stores 2 or 4 consecutive messages. `tag` is a uint32 of 0 or 1."""
    prepare, address = target.operand(0)
    code = f"{prepare} st.relaxed.gpu.global.v{len(values)}.b32 {address}, {vector(2, len(values))};"
    emit("post", code, [], *target.words, *(as_word(value) & _DATA | tag for value in values), offset=target.offset)


def poll(source: Pointer, offsets: Sequence[int], count: int, tag: Scalar) -> list[list[Scalar]]:
    """Reads 2 or 4 messages at each of some offsets from `source`, again and again until they all have `tag`."""
    total, starts = count * len(offsets), tuple((source + offset).offset for offset in offsets)
    loads = (
        f"ld.relaxed.gpu.global.v{count}.b32 {vector(count * i, count)}, [a + {start}];"
        for i, start in enumerate(starts)
    )
    checks = (f"lop3.b32 wrong, wrong, ${i}, ${total + 2}, 0xf6;" for i in range(total))  # wrong | (word ^ tag)
    code = (
        f"{source.operand(total)[0]} .reg .b32 wrong; .reg .pred early; AGAIN: {' '.join(loads)} mov.b32 wrong, 0; "
        f"{' '.join(checks)} and.b32 wrong, wrong, 1; setp.ne.b32 early, wrong, 0; @early bra AGAIN;"
    )
    words = emit("poll", code, [jnp.uint32] * total, *source.words, tag, starts=starts, count=count)
    return [[as_float(word & _DATA) for word in words[i : i + count]] for i in range(0, total, count)]

"""The instructions of a maximum and its gradient.

They work on raw words, of one float32 or of two 16-bit floats, so 16-bit values are compared in pairs and never
converted. Each call takes a whole vector, which traces far faster than its scalar terms.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core import simt
from pallas_ops._core.simt import Bool, Float

type Bits = simt.Word | np.uint32  # a word, which may be known at trace time

_KINDS = {"float32": "f32", "float16": "f16x2", "bfloat16": "bf16x2"}
_BITWISE_SELECT = "0xCA"  # the truth table of `mask ? a : b`


class Choice(NamedTuple):
    """What is known of a run of a window's elements. Each field is a word, with a half for each 16-bit channel.

    lax goes through a window in order, and moves on to each element unless the one that it holds is at least as large.
    So it holds the first of equal maxima. It takes a NaN, and drops that again for whatever comes next.
    """

    maximum: Bits  # NaN, if any element is
    held: Bits  # the element that lax holds at the end, which is `maximum` unless that is NaN
    code: Bits  # of that element


def maximum(a: Sequence[Bits], b: Sequence[Bits], dtype: np.dtype) -> list[jax.Array]:
    """The larger of each pair of values, or NaN if either is."""
    n = len(a)
    code = " ".join(f"max.NaN.{_KINDS[dtype.name]} ${i}, ${n + i}, ${2 * n + i};" for i in range(n))
    return simt.emit("maximum", code, [jnp.uint32] * n, *a, *b, pure=True, dtype=dtype)


def choose(
    first: Sequence[Choice], second: Sequence[Choice], where: Bool, dtype: np.dtype, *, compares_bfloat16: bool
) -> list[Choice]:
    """For the runs `first` and then `second`. With `where=False`, `second` must be all -inf, and is left out."""
    n = len(first)
    condition = f"${9 * n}"
    lines = [".reg .b32 mask, x, y; .reg .pred low, high;"]
    for i in range(n):
        result, a, b = (Choice._make(f"${3 * (side * n + i) + field}" for field in range(3)) for side in range(3))
        # Against a NaN in the second run, lax drops what it held, whatever that is.
        if dtype == jnp.bfloat16 and not compares_bfloat16:
            lines += [
                f"shl.b32 x, {a.held}, 16; shl.b32 y, {b.maximum}, 16; setp.ltu.and.f32 low, x, y, {condition};",
                f"and.b32 x, {a.held}, 0xffff0000; and.b32 y, {b.maximum}, 0xffff0000;",
                f"setp.ltu.and.f32 high, x, y, {condition};",
                "selp.b32 mask, 0xffff, 0, low; @high or.b32 mask, mask, 0xffff0000;",
            ]
        else:
            lines.append(f"set.ltu.and.u32.{_KINDS[dtype.name]} mask, {a.held}, {b.maximum}, {condition};")
        lines += [
            f"lop3.b32 {result.held}, mask, {b.held}, {a.held}, {_BITWISE_SELECT};",
            f"lop3.b32 {result.code}, mask, {b.code}, {a.code}, {_BITWISE_SELECT};",
            f"max.NaN.{_KINDS[dtype.name]} {result.maximum}, {a.maximum}, {b.maximum};",
        ]
    operands = [word for choice in (*first, *second) for word in choice]
    words = simt.emit("choose", " ".join(lines), [jnp.uint32] * (3 * n), *operands, where, pure=True, dtype=dtype)
    return [Choice(*words[start : start + 3]) for start in range(0, 3 * n, 3)]


def narrow(words: Sequence[Bits], bits: int) -> list[jax.Array]:
    """Packs the low halves of fields of 16 or 32 `bits` into half as many words."""
    selector = "0x6420" if bits == 16 else "0x5410"
    paired = [*words, words[-1]][: len(words) + len(words) % 2]
    n = len(paired) // 2
    code = " ".join(f"prmt.b32 ${i}, ${n + 2 * i}, ${n + 2 * i + 1}, {selector};" for i in range(n))
    return simt.emit("narrow", code, [jnp.uint32] * n, *paired, pure=True, bits=bits)


def add_matching(
    totals: Sequence[Float], values: Sequence[Float], codes: Sequence[Bits], wanted: Bits, bits: int
) -> list[jax.Array]:
    """Adds to each total its value, if its code is the wanted one.

    `codes` are packed in fields of `bits`, and `wanted` has the code in every field. A value that is not wanted is
    skipped, since multiplying by zero would spread a NaN.
    """
    n = len(totals)
    lines = [".reg .b32 difference; .reg .pred same;"]
    for i in range(n):
        word, shift = divmod(i * bits, 32)
        lines += [
            # The truth table of `(a ^ b) & c`. With the comparison, it is one instruction.
            f"lop3.b32 difference, ${3 * n + 1 + word}, ${3 * n}, {(2**bits - 1) << shift:#x}, 0x28;",
            f"setp.eq.b32 same, difference, 0; mov.f32 ${i}, ${n + i}; @same add.f32 ${i}, ${i}, ${2 * n + i};",
        ]
    operands = [*totals, *values, wanted, *codes]
    return simt.emit("add_matching", " ".join(lines), [jnp.float32] * n, *operands, pure=True, count=n, bits=bits)

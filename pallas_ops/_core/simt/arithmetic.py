"""Arithmetic that plain JAX either lacks or lowers to several instructions."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from pallas_ops._core.simt.code import FLOAT, WORD
from pallas_ops._core.simt.ptx import emit
from pallas_ops._core.simt.scalars import Float, Scalar, Word
from pallas_ops._core.simt.trace import apply


def as_word(x: jax.Array) -> Word:
    return apply("bitcast_convert_type", x, dtype=WORD) if x.dtype == FLOAT else x.astype(WORD)


def as_float(word: Word) -> jax.Array:
    return apply("bitcast_convert_type", word, dtype=FLOAT)


def is_finite(x: Float) -> jax.Array:
    return jnp.abs(x) < np.inf


def pack(values: Sequence[Scalar], dtype: DTypeLike) -> list[Word]:
    """The words that hold `values` as `dtype`, rounded to nearest. An odd 16-bit value leaves a zero high half."""
    dtype = jnp.dtype(dtype)
    if dtype.itemsize == 4:
        return [as_word(value.astype(dtype) if isinstance(value, jax.Array) else dtype.type(value)) for value in values]
    values = [*values, 0.0][: len(values) + len(values) % 2]
    count = len(values) // 2
    kind = "bf16x2" if dtype == jnp.bfloat16 else "f16x2"
    code = " ".join(f"cvt.rn.{kind}.f32 ${i}, ${count + 2 * i + 1}, ${count + 2 * i};" for i in range(count))
    return emit("pack", code, [jnp.uint32] * count, *values, pure=True, dtype=dtype)


def unpack(words: Sequence[Word], dtype: DTypeLike) -> list[jax.Array]:
    """The values that `words` hold as `dtype`. Floats come back as float32."""
    dtype = jnp.dtype(dtype)
    if dtype.itemsize == 4:
        return [as_float(word) if dtype == jnp.float32 else word.astype(dtype) for word in words]
    if dtype == jnp.bfloat16:
        start = ""
        split = "shl.b32 {0}, {2}, 16; and.b32 {1}, {2}, 0xffff0000;"
    else:
        start = ".reg .b16 l, h;"
        split = "mov.b32 {{l, h}}, {2}; cvt.f32.f16 {0}, l; cvt.f32.f16 {1}, h;"
    count = len(words)
    code = start + " ".join(split.format(f"${2 * i}", f"${2 * i + 1}", f"${2 * count + i}") for i in range(count))
    return emit("unpack", code, [jnp.float32] * (2 * count), *words, pure=True, dtype=dtype)


def swap_halves(a: Sequence[Word], b: Sequence[Word]) -> list[Word]:
    """Transposes 16-bit values. Each position of `a` and `b` gives a word of their low halves and one of their high."""
    n = len(a)
    lines = (
        f"prmt.b32 ${2 * i + half}, ${2 * n + i}, ${3 * n + i}, {('0x5410', '0x7632')[half]};"
        for i in range(n)
        for half in range(2)
    )
    return emit("swap_halves", " ".join(lines), [jnp.uint32] * (2 * n), *a, *b, pure=True)


def fma(a: Sequence[Float], b: Sequence[Float], c: Sequence[Float]) -> list[jax.Array]:
    """`a * b + c` in float32 for each position of three lists. One call traces far faster than its scalar terms."""
    n = len(c)
    code = " ".join(f"fma.rn.f32 ${i}, ${n + i}, ${2 * n + i}, ${3 * n + i};" for i in range(n))
    return emit("fma", code, [jnp.float32] * n, *a, *b, *c, pure=True)


def _special(name: str, opcode: str, x: Float) -> jax.Array:
    return emit(name, f"{opcode}.f32 $0, $1;", [jnp.float32], x, pure=True)[0]


def tanh(x: Float) -> jax.Array:
    """One special-function instruction, with a relative error below 2^-11."""
    return _special("tanh", "tanh.approx", x)


def exp2(x: Float) -> jax.Array:
    """Within 2 ulp; subnormal results are zero."""
    return _special("exp2", "ex2.approx.ftz", x)


def reciprocal(x: Float) -> jax.Array:
    """Within 1 ulp; subnormal operands and results are zero."""
    return _special("reciprocal", "rcp.approx.ftz", x)


def sqrt(x: Float) -> jax.Array:
    """Within 2 ulp, subnormal operands included."""
    return _special("sqrt", "sqrt.approx", x)

"""Many multiply-adds as one traced operation, which keeps a window's hundreds of terms quick to compile."""

from collections.abc import Iterable, Mapping

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from pallas_ops._core.simt.arithmetic import unpack
from pallas_ops._core.simt.ptx import emit
from pallas_ops._core.simt.scalars import Bool, Float, Scalar, Word

type Product[Key] = tuple[Key, Float, Float] | tuple[Key, Float, Float, Bool]


def add_products[Key](sums: Mapping[Key, Float], products: Iterable[Product[Key]]) -> dict[Key, Float]:
    """`sums`, with `a * b` added at `key` in float32 for each `(key, a, b)`, in order.

    A product `(key, a, b, where)` is skipped unless `where` holds. That costs no instruction, and keeps a NaN out.
    """
    results: dict[Key, int] = {}
    operands: dict[int, tuple[int, Scalar]] = {}

    def number(value: Scalar) -> int:
        return operands.setdefault(id(value), (len(operands), value))[0]

    steps = []
    for product in products:
        key, a, b = product[:3]
        condition = product[3] if len(product) == 4 else True
        start = None if key in results else number(sums[key])
        where = None if condition is True else number(condition)
        steps.append((results.setdefault(key, len(results)), number(a), number(b), start, where))
    if not steps:
        return dict(sums)
    n = len(results)

    def line(result: int, a: int, b: int, start: int | None, where: int | None) -> str:
        fma = f"fma.rn.f32 ${result}, ${n + a}, ${n + b},"
        if where is None:
            return f"{fma} ${result if start is None else n + start};"
        return ("" if start is None else f"mov.f32 ${result}, ${n + start}; ") + f"@${n + where} {fma} ${result};"

    code = " ".join(line(*step) for step in steps)
    values = [value for _, value in operands.values()]
    totals = emit("add_products", code, [jnp.float32] * n, *values, pure=True, steps=tuple(steps))
    return {**sums, **dict(zip(results, totals, strict=True))}


def unpack_each[Key](words: Mapping[Key, list[Word]], dtype: DTypeLike, channels: int) -> dict[Key, list[jax.Array]]:
    """Turns each pixel's raw words into its `channels` float32 values, again in one traced operation."""
    if not words:
        return {}
    values = unpack([word for own in words.values() for word in own], dtype)
    step = len(values) // len(words)
    return {key: values[i * step : i * step + channels] for i, key in enumerate(words)}

"""Many multiply-adds as one traced operation, which keeps a window's hundreds of terms quick to compile."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Scalar


def add_products(sums: Mapping[Any, Scalar], products: Iterable[tuple[Hashable, Scalar, Scalar]]) -> dict[Any, Scalar]:
    """`sums`, with `a * b` added at `key` in float32 for each `(key, a, b)`, in order."""
    results: dict[Hashable, int] = {}
    operands: dict[int, tuple[int, Scalar]] = {}

    def number(value: Scalar) -> int:
        return operands.setdefault(id(value), (len(operands), value))[0]

    steps = []
    for key, a, b in products:
        start = None if key in results else number(sums[key])
        steps.append((results.setdefault(key, len(results)), number(a), number(b), start))
    if not steps:
        return dict(sums)
    n = len(results)
    code = " ".join(
        f"fma.rn.f32 ${result}, ${n + a}, ${n + b}, ${result if start is None else n + start};"
        for result, a, b, start in steps
    )
    values = [value for _, value in operands.values()]
    totals = simt.emit("add_products", code, [jnp.float32] * n, *values, pure=True, steps=tuple(steps))
    return {**sums, **dict(zip(results, totals, strict=True))}


def unpack_each(words: Mapping[Any, list[Scalar]], dtype: Any, channels: int) -> dict[Any, list[Scalar]]:
    """Turns each pixel's raw words into its `channels` float32 values, again in one traced operation."""
    if not words:
        return {}
    values = simt.unpack([word for own in words.values() for word in own], dtype)
    step = len(values) // len(words)
    return {key: values[i * step : i * step + channels] for i, key in enumerate(words)}

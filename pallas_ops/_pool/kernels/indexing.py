"""Exact index arithmetic inside the kernels."""

from collections.abc import Sequence

import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Scalar
from pallas_ops._pool.windows import Axis


def product_digits(a: Scalar, factor: int, b: Scalar, radices: Sequence[int], *, limit: int) -> list[Scalar]:
    """`simt.digits` of `a * factor + b`, with one more digit than there are radices.

    It is formed in 64 bits if `limit`, which bounds it, calls for them.
    """
    if limit < 2**31 or (isinstance(a, int) and isinstance(b, int)):
        return simt.digits(a * factor + b, [*radices, limit])
    count = len(radices) + 1
    code = f".reg .u64 n, q, r; cvt.u64.u32 n, ${count + 1}; mad.wide.u32 n, ${count}, {factor}, n;"
    for place, radix in enumerate(radices):
        code += f" div.u64 q, n, {radix}; mad.lo.s64 r, q, {-radix}, n; cvt.u32.u64 ${place}, r; mov.u64 n, q;"
    code += f" cvt.u32.u64 ${count - 1}, n;"
    return simt.emit("product_digits", code, [jnp.int32] * count, a, b, pure=True, factor=factor, radices=(*radices,))


def edge(axis: Axis, position: Scalar) -> tuple[Scalar, Scalar]:
    """Where the window of a target `position` starts, and where the one before it stops."""
    n, m = axis.ratio
    if m == 1:
        return position * n, position * n
    # Fixed point takes two instructions for each bound. Rounding the ratio up adds less than one unit for each
    # position, so it is exact while the positions are fewer than the units between two multiples of 1/m.
    bits = 31 - (axis.source + 1).bit_length()
    if bits > 0 and axis.target < (gap := 2**bits // m):
        scaled = position * ceil_div(n << bits, m)
        return scaled >> bits, (scaled + (2**bits - gap)) >> bits
    limit = (axis.target + 1) * n + m
    start, stop = (product_digits(position, n, bias, [m], limit=limit)[1] for bias in (0, m - 1))
    return start, stop


def window(axis: Axis, position: Scalar) -> tuple[Scalar, Scalar]:
    """The start and the stop of a target `position`'s window."""
    return edge(axis, position)[0], edge(axis, position + 1)[1]


def inverse_length(axis: Axis, start: Scalar, stop: Scalar) -> Scalar:
    if axis.shortest == axis.longest:
        return 1 / axis.shortest
    return jnp.where(stop - start == axis.shortest, 1 / axis.shortest, 1 / axis.longest)

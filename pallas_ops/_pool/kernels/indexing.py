"""Exact index arithmetic inside the kernels."""

import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Float, Int
from pallas_ops._pool.windows import Axis


def edge(axis: Axis, position: Int) -> tuple[Int, Int]:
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
    start, stop = (simt.product_digits(position, n, bias, [m], limit=limit)[1] for bias in (0, m - 1))
    return start, stop


def window(axis: Axis, position: Int) -> tuple[Int, Int]:
    """The start and the stop of a target `position`'s window."""
    return edge(axis, position)[0], edge(axis, position + 1)[1]


def inverse_length(axis: Axis, start: Int, stop: Int) -> Float:
    """One over a window's length, which is one of only two."""
    if axis.shortest == axis.longest:
        return 1 / axis.shortest
    return jnp.where(stop - start == axis.shortest, 1 / axis.shortest, 1 / axis.longest)

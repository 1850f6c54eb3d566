"""Index arithmetic and conditions, in forms that cost no instruction where the answer is known at trace time."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core.simt.ptx import emit
from pallas_ops._core.simt.scalars import Bool, Int
from pallas_ops._core.simt.trace import apply


def _unsigned(x: Int) -> jax.Array | np.uint32:
    return np.uint32(x % 2**32) if isinstance(x, int) else x.astype(np.uint32)


def plus(*terms: Int) -> Int:
    """The sum, from left to right. A Python 0 adds no operation."""
    total: Int = 0
    for term in terms:
        if isinstance(total, int) and isinstance(term, int):
            total += term
        elif isinstance(total, int) and total == 0:
            total = term
        elif not (isinstance(term, int) and term == 0):
            total = total + term
    return total


def times(x: Int, factor: int) -> Int:
    """The product. A factor of 1 adds no operation."""
    if isinstance(x, int):
        return x * factor
    return x if factor == 1 else x * factor


def divide(x: Int, divisor: int) -> tuple[Int, Int]:
    """`divmod` of a non-negative int32, without the sign corrections of `//` and `%`."""
    if divisor == 1:
        return x, 0
    if isinstance(x, int):
        return divmod(x, divisor)
    quotient = apply("div", _unsigned(x), _unsigned(divisor)).astype(np.int32)
    return quotient, x - quotient * divisor


def digits(number: Int, sizes: Sequence[int]) -> list[Int]:
    """`number` in a mixed radix, fastest digit first. The last digit is not reduced."""
    found = []
    for size in sizes[:-1]:
        number, digit = divide(number, size)
        found.append(digit)
    return [*found, number]


def product_digits(a: Int, factor: int, b: Int, radices: Sequence[int], *, limit: int) -> list[Int]:
    """`digits` of `a * factor + b`, with one more digit than there are radices.

    It is formed in 64 bits if `limit`, which bounds it, calls for them.
    """
    if limit < 2**31 or (isinstance(a, int) and isinstance(b, int)):
        return digits(a * factor + b, [*radices, limit])
    count = len(radices) + 1
    code = f".reg .u64 n, q, r; cvt.u64.u32 n, ${count + 1}; mad.wide.u32 n, ${count}, {factor}, n;"
    for place, radix in enumerate(radices):
        code += f" div.u64 q, n, {radix}; mad.lo.s64 r, q, {-radix}, n; cvt.u32.u64 ${place}, r; mov.u64 n, q;"
    code += f" cvt.u32.u64 ${count - 1}, n;"
    return [*emit("product_digits", code, [jnp.int32] * count, a, b, pure=True, factor=factor, radices=(*radices,))]


def both(*conditions: Bool) -> Bool:
    """The conjunction. It stays True if they all are, so that an access needs no predicate."""
    result: Bool = True
    for condition in conditions:
        if condition is not True:
            result = condition if result is True else result & condition
    return result


def unknown(index: Int) -> jax.Array:
    """`index`, hidden from the compiler. What follows from it is not hoisted out of a loop to crowd the registers."""
    return emit("unknown", "mov.b32 $0, $1;", [jnp.int32], index)[0]


def within(index: Int, size: Int) -> jax.Array:
    """`0 <= index < size` in one comparison."""
    return apply("lt", _unsigned(index), _unsigned(size))

"""Index arithmetic and conditions, in forms that cost no instruction where the answer is known at trace time."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core.simt.ptx import Scalar, emit


def divide(x: Scalar, divisor: int) -> tuple[Scalar, Scalar]:
    """`divmod` of a non-negative int32, without the sign corrections of `//` and `%`."""
    if divisor == 1:
        return x, 0
    if isinstance(x, int):
        return divmod(x, divisor)
    quotient = lax.div(x.astype(jnp.uint32), np.uint32(divisor)).astype(jnp.int32)
    return quotient, x - quotient * divisor


def digits(number: Scalar, sizes: Sequence[int]) -> list[Scalar]:
    """`number` in a mixed radix, fastest digit first. The last digit is not reduced."""
    found = []
    for size in sizes[:-1]:
        number, digit = divide(number, size)
        found.append(digit)
    return [*found, number]


def both(*conditions: Scalar) -> Scalar:
    """The conjunction. It stays True if they all are, so that an access needs no predicate."""
    result = True
    for condition in conditions:
        if condition is not True:
            result = condition if result is True else result & condition
    return result


def unknown(index: Scalar) -> Scalar:
    """`index`, hidden from the compiler. What follows from it is not hoisted out of a loop to crowd the registers."""
    return emit("unknown", "mov.b32 $0, $1;", [jnp.int32], index)[0]


def within(index: Scalar, size: Scalar) -> Scalar:
    """`0 <= index < size` in one comparison."""
    return lax.lt(jnp.asarray(index).astype(jnp.uint32), jnp.asarray(size).astype(jnp.uint32))

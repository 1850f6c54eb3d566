"""The kernels' arrays are floats and int32. A complex array is two *planes* of floats, and a mask is integers.

Only `xs` stay complex, because splitting them would cost a pass over memory. An output's planes cost nothing where
only its real part is read.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray

from pallas_ops._core.trees import Arrays


def stored_type(t: ShapedArray) -> ShapedArray:
    return t.update(dtype=np.dtype(np.int32) if t.dtype == np.bool_ else t.dtype, weak_type=False)


def stored(x: jax.Array) -> jax.Array:
    return lax.convert_element_type(x, stored_type(jax.typeof(x)).dtype)


def types(wholes: Sequence[ShapedArray]) -> list[ShapedArray]:
    def planes(t: ShapedArray) -> list[ShapedArray]:
        return [t.update(dtype=np.dtype(np.float32))] * 2 if t.dtype == np.complex64 else [t]

    return [plane for t in wholes for plane in planes(stored_type(t))]


def split(arrays: Arrays) -> Arrays:
    def planes(x: jax.Array) -> Arrays:
        return [lax.real(x), lax.imag(x)] if x.dtype == np.complex64 else [stored(x)]

    return [plane for x in arrays for plane in planes(jnp.asarray(x))]


def joined(planes: Arrays, wholes: Sequence[ShapedArray]) -> Arrays:
    rest = iter(planes)

    def whole(t: ShapedArray) -> jax.Array:
        return lax.complex(next(rest), next(rest)) if t.dtype == np.complex64 else next(rest).astype(t.dtype)

    return list(map(whole, wholes))

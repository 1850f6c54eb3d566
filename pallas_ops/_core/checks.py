"""Checks on users' arguments that several ops make."""

from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._core.trees import Shape

KERNEL_DTYPES = (jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))


def as_array(name: str, value: object) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be an array, but got {type(value).__name__}.") from error


def float_array(name: str, value: object) -> jax.Array:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must have a real floating-point dtype, but got {array.dtype}.")
    return array


def is_integer(value: object) -> TypeGuard[int]:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def flag(name: str, value: ArrayLike, error: type[Exception] = TypeError) -> bool:
    """Takes an int, or whatever equals False or True and is not traced."""
    if isinstance(value, jax.core.Tracer) or not (isinstance(value, int) or (np.ndim(value) == 0 and value in (0, 1))):
        raise error(f"{name} must be True or False (static under jit), but got {value!r}.")
    return bool(value)


def require_shape(name: str, array: jax.Array, shape: Shape, beside: str, hint: str = "") -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} to go with {beside}, but got {array.shape}.{hint}")


def dtype_limit(dtype: DTypeLike) -> str | None:
    """Why the kernels cannot take `dtype`, if they cannot."""
    if jnp.dtype(dtype) in KERNEL_DTYPES:
        return None
    return f"the kernels take float32, bfloat16 and float16, not {jnp.dtype(dtype)}"


def shape_limit(*shapes: Shape) -> str | None:
    """Why the kernels cannot take arrays of these shapes, if they cannot."""
    if any(jax.export.is_symbolic_dim(size) for shape in shapes for size in shape):
        return "the kernels are planned for fixed shapes, not symbolic ones"
    return None

"""Checks AdamW's arguments. Python and NumPy numbers are checked for range; JAX arrays stay on the device, unread."""

import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def scalar(name: str, value: Any, low: float = -math.inf, below: float | None = None) -> Any:
    """`value` as a Python float or, if it is a JAX array, as one of at least float32's precision."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} must be a real number, but got {value!r}.")
    if array.shape != ():
        raise ValueError(f"{name} must be a scalar, but has shape {array.shape}. To try several values, use jax.vmap.")
    if isinstance(array, jax.Array):
        return array if array.dtype == jnp.float64 else array.astype(jnp.float32)
    if not (low <= float(array) and (below is None or float(array) < below)):
        expected = "a number" if low == -math.inf else f"at least {low:g}" + (f" and below {below:g}" if below else "")
        raise ValueError(f"{name} must be {expected}, but got {value!r}.")
    return float(array)


def require_full_precision(name: str, value: Any) -> None:
    dtype = getattr(value, "dtype", None)
    if isinstance(dtype, np.dtype) and jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        raise ValueError(
            f"{name} must be a Python number or a float32 array, but is {dtype}: half precision can round a b2 of "
            "0.999 to 1, and an eps of 1e-8 to 0. With optax.inject_hyperparams, pass hyperparam_dtype=jnp.float32."
        )


def decay_terms(b: Any) -> tuple[Any, Any, Any]:
    """`b`, `1 - b` and `log(b)`. The floor under the logarithm keeps it and its derivative finite at zero."""
    floor = 1e-30
    return b, 1 - b, math.log(max(b, floor)) if isinstance(b, float) else jnp.log(jnp.maximum(b, floor))


def moment_dtype(name: str, dtype: Any) -> np.dtype | None:
    if dtype is None:
        return None
    try:
        if jnp.issubdtype(canonical := jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)), jnp.inexact):
            return canonical
    except TypeError:
        pass
    raise TypeError(f"{name} must be None or a floating-point dtype, but got {dtype!r}.")


def axis_names(name: str, value: Any) -> tuple[Any, ...] | None:
    names = tuple(value) if isinstance(value, tuple | list) else (value,)
    if value is not None and not (all(isinstance(axis, Hashable) for axis in names) and len(set(names)) == len(names)):
        raise ValueError(f"{name} must be None, an axis name, or a tuple of different axis names, but got {value!r}.")
    return None if value is None else names

"""Checks AdamW's arguments. Python and NumPy numbers are checked for range; JAX arrays stay on the device, unread."""

import math
import warnings
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._adamw.rule import is_half

type Number = float | jax.Array


def scalar(name: str, value: ArrayLike, *, least: float = -math.inf, below: float | None = None) -> Number:
    """`value` as a Python float or, if it is a JAX array, as one of at least float32's precision."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or jnp.issubdtype(array.dtype, jnp.integer)):
        raise TypeError(f"{name} must be a real number, but got {value!r}.")
    if array.shape != ():
        raise ValueError(f"{name} must be a scalar, but has shape {array.shape}. To try several values, use jax.vmap.")
    if isinstance(array, jax.Array):
        return array if array.dtype == jnp.float64 else array.astype(jnp.float32)
    number = float(array)
    if not (least <= number and (below is None or number < below)):
        expected = "a number" if least == -math.inf else f"at least {least:g}"
        if below is not None:
            expected += f" and below {below:g}"
        raise ValueError(f"{name} must be {expected}, but got {value!r}.")
    return number


def scalar_or_schedule(name: str, value: optax.ScalarOrSchedule) -> Number | optax.Schedule:
    return value if callable(value) else scalar(name, value)


def undo_half_precision(name: str, value: ArrayLike, *, degenerate: float, default: float) -> ArrayLike:
    """`value`, or `default` if half precision has rounded it to `degenerate`, with which Adam cannot work.

    `optax.inject_hyperparams` casts every hyperparameter to the parameters' dtype, those left at their default too.
    """
    dtype = getattr(value, "dtype", None)
    if not (isinstance(dtype, np.dtype) and is_half(dtype)):
        return value
    if not isinstance(value, jax.Array):
        raise ValueError(f"{name} must be a Python number or a float32 array, but is {dtype}.")
    warnings.warn(
        f"Adam's hyperparameters arrived in {dtype}, as optax.inject_hyperparams makes them for such parameters. A b2 "
        "that was rounded to 1, or an eps that was rounded to 0, is read as the default. To keep values of your own "
        "exact, pass it hyperparam_dtype=jnp.float32.",
        stacklevel=3,
    )
    wide = value.astype(jnp.float32)
    return jnp.where(wide == degenerate, default, wide)


class Decay(NamedTuple):
    """A moment's decay `b`, in the forms that the rule needs."""

    b: Number
    one_minus_b: Number
    log_b: Number


def decay(b: Number) -> Decay:
    floor = 1e-30  # keeps the logarithm and its derivative finite at zero
    log_b = math.log(max(b, floor)) if isinstance(b, float) else jnp.log(jnp.maximum(b, floor))
    return Decay(b, 1 - b, log_b)


def moment_dtype(name: str, dtype: DTypeLike | None) -> np.dtype | None:
    if dtype is None:
        return None
    expected = f"{name} must be None or a floating-point dtype of at least 16 bits, but got {dtype!r}."
    try:
        canonical = jax.dtypes.canonicalize_dtype(jnp.dtype(dtype))
    except TypeError:
        raise TypeError(expected) from None
    if not jnp.issubdtype(canonical, jnp.inexact) or canonical.itemsize < 2:
        raise TypeError(expected)
    return canonical


def axis_names(name: str, value: Hashable | Sequence[Hashable] | None) -> tuple[Hashable, ...] | None:
    if value is None:
        return None
    names = tuple(value) if isinstance(value, tuple | list) else (value,)
    if not (all(isinstance(axis, Hashable) for axis in names) and len(set(names)) == len(names)):
        raise ValueError(f"{name} must be None, an axis name, or a tuple of different axis names, but got {value!r}.")
    return names

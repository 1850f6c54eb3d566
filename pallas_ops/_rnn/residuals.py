"""Converts between what the scan saves and the kernels' residuals, so that either path can read the other's.

Both save the `h` that each step started from, and the step's slopes. The scan has a `[..., H]` array for each. The
kernels have one for `h` and one for each entry of `Cell.saved`, with padded units in the order of their accesses.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._rnn.cell import THREAD_UNITS, Cell
from pallas_ops._rnn.layer import residual_vector
from pallas_ops._rnn.padding import pad, padded_units


def from_scan(cell: Cell, saved: Sequence[jax.Array]) -> list[jax.Array]:
    remaining = map(pad, saved)
    return [in_kernel_order(list(itertools.islice(remaining, count))) for count in cell.residual_values]


def in_kernel_order(values: Sequence[jax.Array]) -> jax.Array:
    """One residual, from a `[..., padded units]` array for each of its values."""
    array = jnp.concatenate(values, -1)
    return jnp.take(array, _kernel_order(array, units=values[0].shape[-1]), -1, mode="clip")


def to_scan(residuals: Sequence[jax.Array], hidden: int) -> list[jax.Array]:
    """Of one sequence, so each residual is `[T, features]`."""
    units = padded_units(hidden)
    arrays = [jnp.take(array, np.argsort(_kernel_order(array, units)), -1, mode="clip") for array in residuals]
    return [array[:, start : start + hidden] for array in arrays for start in range(0, array.shape[-1], units)]


def _kernel_order(array: jax.Array, units: int) -> np.ndarray:
    """The indices that take features from `[value, unit]` to `[vector, pair of units, value, unit]`."""
    features = array.shape[-1]
    values = residual_vector(features // units, array.dtype) // THREAD_UNITS  # of each unit in one vector
    return np.arange(features).reshape(-1, values, units // THREAD_UNITS, THREAD_UNITS).swapaxes(1, 2).ravel()

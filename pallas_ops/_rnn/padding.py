"""A thread moves two neighbouring units at a time, so a layer with an odd number gets one more, which stays zero."""

import jax
import jax.numpy as jnp

from pallas_ops._core.integers import round_up
from pallas_ops._rnn.arrays import Weights
from pallas_ops._rnn.cell import THREAD_UNITS


def padded_units(hidden: int) -> int:
    return round_up(hidden, THREAD_UNITS)


def pad(array: jax.Array, gates: int = 1) -> jax.Array:
    """Pads each of the `gates` parts of the last axis."""
    hidden = array.shape[-1] // gates
    missing = padded_units(hidden) - hidden
    if not missing:
        return array
    by_gate = array.reshape(*array.shape[:-1], gates, hidden)
    padded = jnp.pad(by_gate, [(0, 0)] * array.ndim + [(0, missing)])
    return padded.reshape(*array.shape[:-1], gates * (hidden + missing))


def unpad(array: jax.Array, gates: int, hidden: int) -> jax.Array:
    """The inverse of `pad`."""
    by_gate = array.reshape(*array.shape[:-1], gates, padded_units(hidden))
    return by_gate[..., :hidden].reshape(*array.shape[:-1], gates * hidden)


def pad_weights(weights: Weights[jax.Array], gates: int) -> Weights[jax.Array]:
    """Pads every weight's columns, and the rows of `recurrent_kernel`."""
    padded = jax.tree.map(lambda weight: pad(weight, gates), weights._replace(reverse=None))
    return padded._replace(recurrent_kernel=pad(padded.recurrent_kernel.mT).mT, reverse=weights.reverse)

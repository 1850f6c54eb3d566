"""Each library's own distributions for a new recurrent cell."""

from typing import Any

import jax
from jax.nn import initializers

from pallas_ops._core.precision import widened


def _orthogonal(key: jax.Array, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    return initializers.orthogonal()(key, shape, widened(dtype)).astype(dtype)  # no 16-bit QR


FLAX: dict[str, Any] = {
    "kernel": initializers.lecun_normal(),
    "recurrent_kernel": _orthogonal,
    "bias": initializers.zeros,
    "recurrent_bias": initializers.zeros,
}


def equinox(key: jax.Array, shape: tuple[int, ...], dtype: Any, hidden: int) -> jax.Array:
    bound = hidden**-0.5
    return jax.random.uniform(key, shape, dtype, -bound, bound)

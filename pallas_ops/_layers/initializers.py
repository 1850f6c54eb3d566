"""Each library's own distributions for a new recurrent cell."""

from collections.abc import Callable

import jax
from jax.nn import initializers
from jax.typing import DTypeLike

from pallas_ops._core.precision import widened
from pallas_ops._core.trees import Shape


def _orthogonal(key: jax.Array, shape: Shape, dtype: DTypeLike) -> jax.Array:
    """JAX has no 16-bit QR decomposition."""
    return initializers.orthogonal()(key, shape, widened(dtype)).astype(dtype)


FLAX: dict[str, Callable[[jax.Array, Shape, DTypeLike], jax.Array]] = {
    "kernel": initializers.lecun_normal(),
    "recurrent_kernel": _orthogonal,
    "bias": initializers.zeros,
    "recurrent_bias": initializers.zeros,
}


def equinox(key: jax.Array, shape: Shape, dtype: DTypeLike, hidden: int) -> jax.Array:
    bound = hidden**-0.5
    return jax.random.uniform(key, shape, dtype, -bound, bound)

"""Random inputs, and the check of results. Both compile ahead, so that measuring compiles nothing."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled

from benchmarks import compiling
from pallas_ops._core.trees import PyTree

_NOISE_SIZE = 4_194_301  # a prime, so that repeats of the noise line up with no axis
_ELEMENT_BOUNDS = 5  # A norm alone lets a few elements of a large array be anything.


@dataclasses.dataclass(frozen=True)
class Normal:
    """Stands for an array of normal values, times `scale`."""

    shape: tuple[int, ...]
    dtype: str
    scale: float = 1.0


@functools.cache
def _noise() -> jax.Array:
    return jax.device_put(np.random.default_rng(0).standard_normal(_NOISE_SIZE, np.float32))


@functools.cache
def _drawer(like: jax.ShapeDtypeStruct) -> Compiled:
    def draw(noise: jax.Array, start: jax.Array, scale: jax.Array) -> jax.Array:
        index = (jax.lax.iota(np.uint32, like.size) + start) % _NOISE_SIZE
        drawn = noise[index]
        if jnp.issubdtype(like.dtype, jnp.complexfloating):
            drawn = jax.lax.complex(drawn, noise[_NOISE_SIZE - 1 - index])
        return (drawn * scale).reshape(like.shape).astype(like.dtype)

    noise = jax.ShapeDtypeStruct((_NOISE_SIZE,), np.float32)
    return compiling.untuned(jax.jit(draw).lower(noise, np.uint32(0), np.float32(1)))


class Inputs:
    """A function's arguments: pytrees of `Normal`s, which differ with the seed, and of NumPy arrays, which do not."""

    def __init__(self, *arguments: PyTree) -> None:
        self.arguments = arguments
        self.types = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments)
        pairs = zip(jax.tree.leaves(arguments), jax.tree.leaves(self.types), strict=True)
        self._drawers = {leaf: _drawer(like) for leaf, like in pairs if isinstance(leaf, Normal)}

    def make(self, seed: int) -> tuple[PyTree, ...]:
        rng = np.random.default_rng(seed)

        def array(leaf: Normal | np.ndarray) -> jax.Array:
            if not isinstance(leaf, Normal):
                return jax.device_put(leaf)
            return self._drawers[leaf](_noise(), rng.integers(_NOISE_SIZE, dtype=np.uint32), np.float32(leaf.scale))

        return jax.tree.map(array, self.arguments)


def _deviations(got: jax.Array, want: jax.Array) -> jax.Array:
    want = want.astype(jnp.promote_types(want.dtype, jnp.float32))
    magnitudes = jnp.abs(got.astype(want.dtype) - want), jnp.abs(want)
    return jnp.stack([*(jnp.sum(x**2) for x in magnitudes), *map(jnp.max, magnitudes)])


@functools.cache
def comparer(got: PyTree, want: PyTree) -> Compiled:
    """Compiles a function of two arrays, or tuples of arrays, of these types. It gives each array's deviations.

    Those are the sums of the squares of `got - want` and of `want`, and then the largest magnitude in each.
    """
    return compiling.untuned(jax.jit(functools.partial(jax.tree.map, _deviations)).lower(got, want))


def checked_error(deviations: Sequence[jax.Array], bound: float, *, norm_only: bool = False) -> float:
    """‖got − want‖ / ‖want‖ over some arrays together. Raises if it, or any element, is too far off."""
    squared_errors, squares, largest_errors, largest = np.array(jax.device_get(deviations), np.float64).T
    error = float(np.sqrt(squared_errors.sum() / np.maximum(squares.sum(), 1e-60)))
    if not error <= bound:
        raise AssertionError(f"wrong values: a relative error of {error:.3g} exceeds {bound}")
    worst = np.max(largest_errors / np.maximum(largest, 1e-30))
    if not (norm_only or worst <= _ELEMENT_BOUNDS * bound):
        raise AssertionError(f"wrong values: an element is off by {worst:.3g} of its array's largest")
    return error

"""Names for arrays, their types and pytrees, and a way to take the arrays out of a user's pytree."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

type PyTree = Any  # Python has no type for these.
type Arrays = Sequence[jax.Array]
type ArrayType = jax.ShapeDtypeStruct | jax.core.ShapedArray  # a shape, a dtype and a sharding, with no values
type Shape = tuple[int, ...]


def _is_array(leaf: object) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def split_arrays(tree: PyTree) -> tuple[list[jax.Array], Callable[[Arrays], PyTree]]:
    """The arrays in `tree`, and a function that rebuilds it around others."""
    leaves, structure = jax.tree.flatten(tree)

    def rebuild(arrays: Arrays) -> PyTree:
        new = iter(arrays)
        return jax.tree.unflatten(structure, [next(new) if _is_array(leaf) else leaf for leaf in leaves])

    return list(filter(_is_array, leaves)), rebuild

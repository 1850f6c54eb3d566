"""Calls a user's function on pytrees of which only some leaves are arrays."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

type PyTree = Any  # Python has no type for these.


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | jax.ShapeDtypeStruct)


def split_arrays(tree: Any) -> tuple[list[Any], Callable[[Sequence[Any]], Any]]:
    """The arrays in `tree`, and a function that rebuilds it around others."""
    structure: Any
    leaves, structure = jax.tree.flatten(tree)

    def rebuild(arrays: Sequence[Any]) -> Any:
        new = iter(arrays)
        return structure.unflatten([next(new) if _is_array(leaf) else leaf for leaf in leaves])

    return list(filter(_is_array, leaves)), rebuild

"""Chooses between pytrees by a mask, for the scan and the kernels alike."""

import jax
import jax.numpy as jnp

from pallas_ops._core.trees import PyTree


def select[Tree](mask: jax.Array | bool, values: Tree, otherwise: PyTree = None) -> Tree:
    """`jnp.where` for each leaf. A `mask` of Python's True traces nothing.

    `otherwise` has the structure of `values`, and may have numbers for leaves. It is zeros by default.
    """
    if mask is True:
        return values
    if otherwise is None:
        return jax.tree.map(lambda value: jnp.where(mask, value, 0.0), values)
    return jax.tree.map(lambda value, other: jnp.where(mask, value, other), values, otherwise)

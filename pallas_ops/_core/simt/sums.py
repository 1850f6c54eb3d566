"""Sums that stay accurate however many terms one thread adds."""

import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core.simt.arithmetic import is_finite
from pallas_ops._core.simt.warp import shuffle_xor


class Sums[Tree](NamedTuple):
    """A pytree of float32 sums for a loop to carry. Compensated ones also keep what rounding took, as Kahan's do."""

    totals: Tree
    lost: Tree | None = None

    @classmethod
    def start(cls, totals: Tree, *, compensated: bool) -> "Sums[Tree]":
        return cls(totals, jax.tree.map(lambda _: np.float32(0), totals) if compensated else None)

    def add(self, add_terms: Callable[[Tree], Tree]) -> "Sums[Tree]":
        """`add_terms` takes a pytree like `totals`, and returns it with a few more terms added."""
        if self.lost is None:
            return Sums(add_terms(self.totals))
        parts = add_terms(self.lost)
        totals = jax.tree.map(operator.add, self.totals, parts)

        def lost(old: jax.Array, part: jax.Array, new: jax.Array) -> jax.Array:
            return jnp.where(is_finite(new), part - (new - old), 0.0)  # An infinity must not become NaN.

        return Sums(totals, jax.tree.map(lost, self.totals, parts, totals))


def across_lanes[Tree](
    values: Tree, masks: Iterable[int], combine: Callable[[jax.Array, jax.Array], jax.Array] = operator.add
) -> Tree:
    """Reduces each leaf of `values` over the lanes whose numbers differ only in `masks`. They all get the result."""
    for mask in masks:
        values = jax.tree.map(lambda value: combine(value, shuffle_xor(value, mask)), values)  # noqa: B023
    return values

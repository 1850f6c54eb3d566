"""The GRU's cell. Its gates are r, z and n."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from pallas_ops._core.activations import sigmoid, tanh
from pallas_ops._rnn.cell import LOG2_E, Cell, Pulled, Terms, Values, folded, unfolded


@dataclasses.dataclass(frozen=True)
class Gru(Cell):
    name, gates, states, apart, saved = "gru", 3, 1, 1, (4, 1)

    def reference(self, state: Values, sums: Values) -> list[Any]:
        (h,), (r, z, a_n, b_n) = state, sums
        return [sigmoid(-z) * tanh(a_n + sigmoid(r) * b_n) + sigmoid(z) * h]

    def step(self, state: Values, terms: Terms) -> tuple[Values, Callable[[], Values]]:
        (h,), half = state, terms.total(0, 0.5)
        centred = terms.tanh(half)  # n waits for r, and this is the shortest way to it
        update, z = terms.sigmoid(1, -1)
        b_n = terms.products[2] * terms.unscale + terms.recurrent_bias[2]
        inner = (0.5 * centred + 0.5) * b_n + (terms.inputs[2] + terms.bias[2])
        n = terms.tanh(inner)

        def slopes() -> Values:
            larger = 0.5 * jnp.abs(centred) + 0.5  # of r and 1 - r
            smaller = larger * terms.exp2(-2 * LOG2_E * jnp.abs(half))
            by_n = update * terms.tanh_slope(inner, n)
            by_r, by_z = by_n * b_n * (larger * smaller), (h - n) * (update * z)
            return by_r, by_z, by_n, by_n * jnp.where(half > 0, larger, smaller), folded(z, update)

        return [update * n + (h - update * h)], slopes

    def pull(self, slopes: Values, d_state: Values) -> Pulled:
        (d_h,) = d_state
        return Pulled([d_h * slope for slope in slopes[:4]], [d_h * unfolded(slopes[4])])

"""The LSTM's cell. Its gates are i, f, g and o, and its state is c and h."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from pallas_ops._core.activations import sigmoid, tanh
from pallas_ops._rnn.cell import Cell, Pulled, Terms, Values, folded, is_signed, unfolded


@dataclasses.dataclass(frozen=True)
class Lstm(Cell):
    name, gates, states, saved = "lstm", 4, 2, (4, 2)

    def reference(self, state: Values, sums: Values) -> list[Any]:
        i, f, g, o = sums
        c = sigmoid(f) * state[0] + sigmoid(i) * tanh(g)
        return [c, sigmoid(o) * tanh(c)]

    def step(self, state: Values, terms: Terms) -> tuple[Values, Callable[[], Values]]:
        (i, not_i), (f, not_f), (o, not_o) = (terms.sigmoid(gate) for gate in (0, 1, 3))
        before, inner = state[0], terms.total(2)
        g = terms.tanh(inner)
        # Near 1, f is rounded the same way in every step, and a long memory would add those errors up.
        c = jnp.where(f > 0.5, before + (i * g - not_f * before), f * before + i * g)
        squashed = terms.tanh(c)

        def slopes() -> Values:
            gates = g * (i * not_i), before * (f * not_f), i * terms.tanh_slope(inner, g), squashed * (o * not_o)
            return *gates, folded(f, not_f), -1.0 * o * terms.tanh_slope(c, squashed)  # whose sign tells from padding

        return [c, o * squashed], slopes

    def pull(self, slopes: Values, d_state: Values) -> Pulled:
        (by_i, by_f, by_g, by_o, f, by_c), d_h = slopes, d_state[1]
        d_c = d_state[0] - d_h * by_c
        sums = [d_c * by_i, d_c * by_f, d_c * by_g, d_h * by_o]
        return Pulled(sums, [d_c * unfolded(f), jnp.where(is_signed(by_c), 0.0, d_h)])

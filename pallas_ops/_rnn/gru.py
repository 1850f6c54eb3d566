"""The GRU's cell. Its gates are r, z and n, and its state is h."""

import dataclasses

import jax.numpy as jnp

from pallas_ops._core.activations import sigmoid, tanh
from pallas_ops._rnn.cell import LOG2_E, Cell, StepGradients, StepResult, Terms, Values, folded, unfolded

_R, _Z, _N = range(3)


@dataclasses.dataclass(frozen=True)
class Gru(Cell):
    name = "gru"
    gates = 3
    states = 1
    apart = 1  # r multiplies the product of n, and not its input.
    saved = (4, 1)  # the slope of the new h by each sum, and by the old h

    def reference(self, state: Values, sums: Values) -> Values:
        (h,) = state
        r, z, n_input, n_product = sums
        return [sigmoid(-z) * tanh(n_input + sigmoid(r) * n_product) + sigmoid(z) * h]

    def step(self, state: Values, terms: Terms) -> StepResult:
        (h,) = state
        # n waits for r, and the shortest way to r is one instruction: sigmoid(x) = (tanh(x / 2) + 1) / 2.
        half_r_sum = terms.total(_R, 0.5)
        centred_r = terms.tanh(half_r_sum)
        not_z, z = terms.sigmoid(_Z, sign=-1)
        n_product = terms.product(_N)
        n_sum = (0.5 * centred_r + 0.5) * n_product + terms.input(_N)
        n = terms.tanh(n_sum)

        def slopes() -> Values:
            # Of r and 1 - r, the tanh is precise only for the larger.
            larger = 0.5 * jnp.abs(centred_r) + 0.5
            smaller = larger * terms.exp2(-2 * LOG2_E * jnp.abs(half_r_sum))
            by_n_input = not_z * terms.tanh_slope(n_sum, n)
            by_r = by_n_input * n_product * (larger * smaller)
            by_z = (h - n) * (not_z * z)
            by_n_product = by_n_input * jnp.where(half_r_sum > 0, larger, smaller)
            return by_r, by_z, by_n_input, by_n_product, folded(z, not_z)

        return StepResult([not_z * n + (h - not_z * h)], slopes)

    def pull_back(self, slopes: Values, d_state: Values) -> StepGradients:
        *by_sums, folded_z = slopes
        (d_h,) = d_state
        return StepGradients(sums=[d_h * slope for slope in by_sums], state=[d_h * unfolded(folded_z)])

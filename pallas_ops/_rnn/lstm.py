"""The LSTM's cell. Its gates are i, f, g and o, and its state is c and h."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core.activations import sigmoid, tanh
from pallas_ops._rnn.cell import (
    EXPONENT_BIAS,
    MANTISSA_BITS,
    Cell,
    StepGradients,
    StepResult,
    Terms,
    Values,
    folded,
    is_signed,
    unfolded,
)

_I, _F, _G, _O = range(4)
_LARGE = 2.0**15  # for a float16


@dataclasses.dataclass(frozen=True)
class Lstm(Cell):
    name = "lstm"
    gates = 4
    states = 2
    saved = (4, 2)  # a slope for each gate; then that of the new c by the old, and of h by the new c

    def saving_in(self, dtype: np.dtype) -> Cell:
        return _Float16Lstm() if dtype == np.float16 else self

    def reference(self, state: Values, sums: Values) -> Values:
        old_c, _ = state
        i, f, g, o = sums
        c = sigmoid(f) * old_c + sigmoid(i) * tanh(g)
        return [c, sigmoid(o) * tanh(c)]

    def step(self, state: Values, terms: Terms) -> StepResult:
        old_c, _ = state
        i, not_i = terms.sigmoid(_I)
        f, not_f = terms.sigmoid(_F)
        o, not_o = terms.sigmoid(_O)
        g_sum = terms.total(_G)
        g = terms.tanh(g_sum)
        # Near 1, f is rounded the same way in every step, and a long memory would add those errors up.
        c = jnp.where(f > 0.5, old_c + (i * g - not_f * old_c), f * old_c + i * g)
        tanh_c = terms.tanh(c)

        def slopes() -> Values:
            c_by_i = g * (i * not_i)
            c_by_f = old_c * (f * not_f)
            c_by_g = i * terms.tanh_slope(g_sum, g)
            h_by_o = tanh_c * (o * not_o)
            folded_f = folded(f, not_f)
            # Negated, so that its sign bit tells a real step from the +0 of padding.
            minus_h_by_c = -1.0 * o * terms.tanh_slope(c, tanh_c)
            return c_by_i, c_by_f, c_by_g, h_by_o, folded_f, minus_h_by_c

        return StepResult([c, o * tanh_c], slopes)

    def pull_back(self, slopes: Values, d_state: Values) -> StepGradients:
        c_by_i, c_by_f, c_by_g, h_by_o, folded_f, minus_h_by_c = slopes
        d_c, d_h = d_state
        d_c = d_c - d_h * minus_h_by_c
        d_sums = [d_c * c_by_i, d_c * c_by_f, d_c * c_by_g, d_h * h_by_o]
        d_old_c = d_c * unfolded(folded_f)
        d_old_h = jnp.where(is_signed(minus_h_by_c), 0.0, d_h)  # Only padding passes h on.
        return StepGradients(sums=d_sums, state=[d_old_c, d_old_h])


@dataclasses.dataclass(frozen=True)
class _Float16Lstm(Lstm):
    """`c` has no bound, and nor has its slope by f. Where that is large, so is the new `c`, and its tanh is flat.

    The slope of `h` by `c` is then zero, and otherwise at most 1. So its place is free for the large slope's exponent.
    """

    def step(self, state: Values, terms: Terms) -> StepResult:
        result = super().step(state, terms)

        def slopes() -> Values:
            c_by_i, c_by_f, *others, minus_h_by_c = result.slopes()
            is_large = jnp.abs(c_by_f) > _LARGE
            bits = lax.bitcast_convert_type(jnp.abs(c_by_f), jnp.int32)
            exponent = ((bits >> MANTISSA_BITS) - (EXPONENT_BIAS + 1)).astype(jnp.float32)
            mantissa = jnp.where(is_large, c_by_f * terms.exp2(-exponent), c_by_f)
            return c_by_i, mantissa, *others, jnp.where(is_large, -exponent, minus_h_by_c)

        return StepResult(result.state, slopes)

    def pull_back(self, slopes: Values, d_state: Values) -> StepGradients:
        c_by_i, mantissa, *others, last = slopes
        is_large = last < -2
        power = lax.bitcast_convert_type((EXPONENT_BIAS - last.astype(jnp.int32)) << MANTISSA_BITS, jnp.float32)
        c_by_f = jnp.where(is_large, mantissa * power, mantissa)
        return super().pull_back([c_by_i, c_by_f, *others, jnp.where(is_large, 0.0 * last, last)], d_state)

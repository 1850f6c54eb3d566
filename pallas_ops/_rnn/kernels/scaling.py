"""Scales float32 values to fit the tensor cores' float16 operands.

float16 has TF32's mantissa, but little range. So values are multiplied by the power of two that brings the largest to
the top of that range, and their products by its inverse, the *unscale*. Neither multiplication rounds.

A scale serves few values, so that a large one cannot wipe out those that matter elsewhere: one column of the recurrent
weights, one row of a projection's, or one warp's 16 units of one sequence in one step. `forward_product.py` tries a
fixed scale first.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core import simt
from pallas_ops._core.simt import Bool, Pointer, Registers
from pallas_ops._rnn.cell import EXPONENT_BIAS, MANTISSA_BITS
from pallas_ops._rnn.kernels.ownership import Owner
from pallas_ops._rnn.kernels.tensor_cores import as_tree

_SCALED_EXPONENT = 14  # The largest value lands in [2^14, 2^15), where rounding cannot reach float16's infinity.
_EXPONENT_MASK = 0xFF << MANTISSA_BITS
_INVERTED = (2 * EXPONENT_BIAS) << MANTISSA_BITS  # This less the bits of 2^e gives those of 2^-e.


def largest_magnitude(values: Sequence[jax.Array]) -> jax.Array:
    return as_tree([jnp.abs(value) for value in values], jnp.maximum)


def exponent(magnitude: jax.Array) -> jax.Array:
    """The logarithm of a float32 to base 2, rounded down."""
    return (lax.bitcast_convert_type(magnitude, jnp.int32) >> MANTISSA_BITS) - EXPONENT_BIAS


def power_of_two(exponent: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type((exponent + EXPONENT_BIAS) << MANTISSA_BITS, jnp.float32)


def scale_for(largest: jax.Array) -> jax.Array:
    """The scale for values up to a float32 magnitude."""
    exponent = lax.bitcast_convert_type(largest, jnp.int32) & _EXPONENT_MASK
    # Tiny values get a smaller scale than they could take, so that it and its inverse are both normal numbers.
    exponent = jnp.maximum(exponent, (_SCALED_EXPONENT + 1) << MANTISSA_BITS)
    return lax.bitcast_convert_type(_INVERTED - exponent + (_SCALED_EXPONENT << MANTISSA_BITS), jnp.float32)


def scales_in_warp(owner: Owner, values: Registers[jax.Array]) -> Registers[jax.Array]:
    """For `[sequence, ...]`, the scale of each sequence's values in the whole warp. One for more costs a barrier."""
    largest = Registers(largest_magnitude(own.flat) for own in values)

    def of_sequence(magnitude: jax.Array) -> jax.Array:
        """One warp-wide maximum for each sequence of a quad. Unlike the rounds of a shuffle, they all run at once."""
        word = simt.as_word(magnitude)  # These are ordered as the magnitudes are, with NaN last.
        found = word
        for lane in range(owner.plan.quad_lanes):
            has_turn = owner.quad_lane == lane
            found = jnp.where(has_turn, simt.warp_maximum(jnp.where(has_turn, word, 0)), found)
        return scale_for(simt.as_float(found))

    return largest.map(of_sequence)


def inverse(scale: jax.Array) -> jax.Array:
    """The exact reciprocal of a power of two, in one integer subtraction."""
    return lax.bitcast_convert_type(_INVERTED - lax.bitcast_convert_type(scale, jnp.int32), jnp.float32)


def load_unscales(largest: Pointer, count: int, where: Bool = True) -> list[jax.Array]:
    """The unscale for each of `count` consecutive magnitudes in memory."""
    return [inverse(scale_for(magnitude)) for magnitude in simt.load(largest, count, where)]

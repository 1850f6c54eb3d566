"""The sizes of one call of the recurrent kernels, and the layout of its arrays in global memory."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core.card import VECTOR_BYTES
from pallas_ops._rnn.cell import THREAD_UNITS, Outline

WIDE_LAYER = 512  # units. Above that, a copy costs less than wasted columns in the product for the weights' gradient.


@dataclasses.dataclass(frozen=True)
class Layer[Kind: Outline]:
    """Sequence arrays are `[groups, batch, steps, ...]`, or `[groups, steps, batch, ...]` if `time_major`."""

    cell: Kind
    groups: int  # sets of weights, each with its own batch: the seeds of a `vmap`, or a layer's two directions
    batch: int
    steps: int
    hidden: int  # a multiple of `THREAD_UNITS`
    dtype: np.dtype
    time_major: bool = False
    reverse: bool = False
    features: int = 0  # of the input, or 0 if that holds the gates

    @property
    def scaled(self) -> bool:
        """float32 goes through the tensor cores as scaled float16: TF32's mantissa in half the registers."""
        return self.dtype == jnp.float32

    @property
    def operand_dtype(self) -> np.dtype:
        """What the tensor cores multiply."""
        return jnp.dtype(jnp.float16 if self.scaled else self.dtype)

    @property
    def gate_columns(self) -> int:
        """The width of the weights."""
        return self.cell.gates * self.hidden

    @property
    def product_gradients(self) -> int:
        """For how many gates, the last ones, the backward kernel writes the product's gradient beside the input's.

        The two differ only for the gates kept apart, so those are enough. A wide layer takes all, because a copy costs
        it less than the columns that the matrix product for its weights' gradient would waste.
        """
        if self.cell.apart and self.hidden > WIDE_LAYER:
            return self.cell.gates
        return self.cell.apart

    def sequence_shape(self, width: int) -> tuple[int, ...]:
        """Of an array with `width` elements for each step of each sequence."""
        if self.time_major:
            return self.groups, self.steps, self.batch, width
        return self.groups, self.batch, self.steps, width

    def as_stored(self, array: jax.Array) -> jax.Array:
        """From `[groups, batch, steps, ...]` to the order of `sequence_shape`. It is its own inverse."""
        return jnp.swapaxes(array, 1, 2) if self.time_major else array


def residual_vector(per_unit: int, dtype: np.dtype) -> int:
    """The elements in one access to a residual that has `per_unit` values for each unit.

    No user reads residuals, so a thread's values lie side by side there, as far as one access reaches.
    """
    return min(THREAD_UNITS * per_unit, VECTOR_BYTES // dtype.itemsize)

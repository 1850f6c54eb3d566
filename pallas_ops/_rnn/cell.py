"""What the engine knows about a recurrent cell.

In each step the engine multiplies the input by `kernel` and one value of the state, `h`, by `recurrent_kernel`. The
cell does the rest. Its methods are elementwise, so they serve both whole arrays in plain JAX and one unit's scalars in
a kernel.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

type Values = Sequence[jax.Array]  # one for each state, gate or slope
type Addend = jax.Array | float  # Python's 0.0 stands for a term that is absent.

THREAD_UNITS = 2  # A thread owns this many neighbouring units, because a tensor-core product leaves it two rows.
LOG2_E = math.log2(math.e)
# A float32 of 2^e has the bits `(e + EXPONENT_BIAS) << MANTISSA_BITS`.
MANTISSA_BITS = 23
EXPONENT_BIAS = 127


@dataclasses.dataclass(frozen=True)
class Terms:
    """What a step's gates are made of, each by gate, and the functions that the kernels have an instruction for."""

    inputs: Values
    products: Values  # of `h` and the recurrent weights, still to be multiplied by `unscales`
    bias: Sequence[Addend]
    recurrent_bias: Sequence[Addend]
    unscales: Sequence[jax.Array | float]
    exp2: Callable[[jax.Array], jax.Array] = jnp.exp2
    reciprocal: Callable[[jax.Array], jax.Array] = jnp.reciprocal
    tanh: Callable[[jax.Array], jax.Array] = jnp.tanh

    def input(self, gate: int) -> jax.Array:
        """The gate's input with its bias."""
        return self.inputs[gate] + self.bias[gate]

    def product(self, gate: int) -> jax.Array:
        """The gate's product with its bias."""
        return self.products[gate] * self.unscales[gate] + self.recurrent_bias[gate]

    def total(self, gate: int, factor: float = 1.0) -> jax.Array:
        """`factor * (input + product)`. The product comes last in a step, and only one multiply-add waits for it."""
        known = factor * self.inputs[gate] + factor * (self.bias[gate] + self.recurrent_bias[gate])
        return self.products[gate] * (factor * self.unscales[gate]) + known

    def sigmoid(self, gate: int, sign: int = 1) -> tuple[jax.Array, jax.Array]:
        """The sigmoid of `sign * total`, and 1 less that. Neither cancels where it is small."""
        odds = self.exp2(self.total(gate, -sign * LOG2_E))
        value = self.reciprocal(1 + odds)
        return value, jnp.where(value > 0.5, odds * value, 1 - value)

    def tanh_slope(self, x: jax.Array, tanh: jax.Array) -> jax.Array:
        """`1 - tanh²` at `x`, which does not cancel either."""
        return jnp.square(1 + jnp.abs(tanh)) * self.exp2(-2 * LOG2_E * jnp.abs(x))


class StepResult(NamedTuple):
    state: Values
    # The partial derivatives that `pull_back` needs. The next step does not, so the kernel asks for them later.
    slopes: Callable[[], Values]


class StepGradients(NamedTuple):
    sums: Values  # see `Cell.sums`
    state: Values  # of the state before the step, without what reaches `h` through the recurrent weights


class Outline(abc.ABC):
    """What the plans and the products with the recurrent weights need to know of a cell. It is hashable."""

    name: str
    gates: int
    states: int
    apart: int = 0  # how many gates, the last ones, take their input and their product separately

    @abc.abstractmethod
    def read_bytes(self, dtype: np.dtype, *, backward: bool) -> int:
        """What a thread reads from global memory for its units of one sequence, in each step of a layer of `dtype`."""

    def further_registers(self, *, backward: bool) -> int:
        """How many more than for a GRU a thread needs for each sequence. A state brings its own gate and slopes."""
        return 16 * (self.states - 1)

    # A step's *sums* are its pre-activations. A GRU has four: those of r and z, n's input, and n's product.

    @property
    def sum_count(self) -> int:
        return self.gates + self.apart

    def sums[Term: Addend](self, inputs: Sequence[Term], products: Sequence[Term]) -> Sequence[jax.Array | Term]:
        """Each gate's input plus its product, but for those kept apart only the input, and then their products."""
        joined = self.gates - self.apart
        return [*map(jnp.add, inputs[:joined], products[:joined]), *inputs[joined:], *products[joined:]]

    def of_inputs[T](self, sums: Sequence[T]) -> Sequence[T]:
        """Of a list like `sums`, the entry that each gate's input is in."""
        return sums[: self.gates]

    def of_products[T](self, sums: Sequence[T]) -> Sequence[T]:
        """Of a list like `sums`, the entry that each gate's product is in."""
        return [*sums[: self.gates - self.apart], *sums[self.gates :]]


class Cell(Outline):
    """A cell that is written for the engine. Subclasses are frozen dataclasses with no fields."""

    saved: tuple[int, ...]  # how many of a step's slopes go in each residual array

    @property
    def residual_values(self) -> tuple[int, ...]:
        """For each residual array, its values for each unit. The first has the `h` that a step started from."""
        return 1, *self.saved

    def read_bytes(self, dtype: np.dtype, *, backward: bool) -> int:
        values = 1 + sum(self.saved) if backward else self.gates  # the output's gradient and the slopes, or the inputs
        return THREAD_UNITS * values * dtype.itemsize

    def saving_in(self, dtype: np.dtype) -> "Cell":
        """The same cell, with slopes that fit in `dtype`."""
        return self

    @abc.abstractmethod
    def reference(self, state: Values, sums: Values) -> Values:
        """The next state. This is the specification."""

    @abc.abstractmethod
    def step(self, state: Values, terms: Terms) -> StepResult:
        """The next state as the kernels compute it, and its slopes.

        Slopes are saved, and not gates, because 16 bits cannot tell a saturated gate from 1.
        """

    @abc.abstractmethod
    def pull_back(self, slopes: Values, d_state: Values) -> StepGradients:
        """From the gradient of the next state. Slopes of zero stand for padding, which passes that on as it is."""

    # The engine assumes two things about a state, and reaches into one only through what follows.
    # 1. `h`, the value that the recurrent weights multiply, is the last state.

    def h(self, state: Values) -> jax.Array:
        return state[-1]

    def with_h(self, state: Values, h: jax.Array) -> Values:
        return [*state[:-1], h]

    def h_transposed(self, d_h: jax.Array) -> Sequence[Addend]:
        """What a gradient of `h` adds to that of each state."""
        return [*[0.0] * (self.states - 1), d_h]

    # 2. `h` is the only output.

    def output(self, state: Values) -> jax.Array:
        return self.h(state)

    def output_transposed(self, d_output: jax.Array) -> Sequence[Addend]:
        """What a gradient of the output adds to that of each state."""
        return self.h_transposed(d_output)


def is_signed(x: jax.Array) -> jax.Array:
    """Whether the sign bit of a float32 is set, as it is in -0."""
    return lax.bitcast_convert_type(x, jnp.int32) < 0


def folded(kept: jax.Array, lost: jax.Array) -> jax.Array:
    """The share of a state that a step keeps, as one number that is precise in 16 bits near both 0 and 1.

    It is `lost = 1 - kept` where that is the smaller, and otherwise `-kept`. So the +0 of padding keeps everything.
    """
    return jnp.where(kept > 0.5, lost, -1.0 * kept)


def unfolded(x: jax.Array) -> jax.Array:
    """The `kept` that `folded` was given."""
    return jnp.where(is_signed(x), jnp.abs(x), 1 - x)

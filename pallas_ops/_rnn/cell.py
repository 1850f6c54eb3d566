"""What the engine knows about a recurrent cell.

A cell's methods are elementwise, so they serve both arrays in plain JAX and one unit's scalars in a kernel.
"""

import abc
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from jax import lax

Values = Sequence[Any]
LOG2_E = math.log2(math.e)


@dataclasses.dataclass(frozen=True)
class Terms:
    """What a step's gates are made of, each by gate, and the functions that the kernels have an instruction for."""

    inputs: Values
    products: Values  # of the state and the recurrent weights, divided by `unscale`
    bias: Values
    recurrent_bias: Values
    unscale: Any = 1.0
    exp2: Callable[[Any], Any] = jnp.exp2
    reciprocal: Callable[[Any], Any] = jnp.reciprocal
    tanh: Callable[[Any], Any] = jnp.tanh

    def total(self, gate: int, factor: float = 1.0) -> Any:
        """The gate's sum times `factor`, in which only one multiply-add waits for the product."""
        known = factor * self.inputs[gate] + factor * (self.bias[gate] + self.recurrent_bias[gate])
        return self.products[gate] * (factor * self.unscale) + known

    def sigmoid(self, gate: int, sign: int = 1) -> tuple[Any, Any]:
        """Of the gate's sum times `sign`, and 1 less that. Neither cancels where it is small."""
        odds = self.exp2(self.total(gate, -sign * LOG2_E))
        value = self.reciprocal(1 + odds)
        return value, jnp.where(value > 0.5, odds * value, 1 - value)

    def tanh_slope(self, x: Any, tanh: Any) -> Any:
        """`1 - tanh²`, which does not cancel either."""
        return jnp.square(1 + jnp.abs(tanh)) * self.exp2(-2 * LOG2_E * jnp.abs(x))


class Pulled(NamedTuple):
    """The gradients within one step."""

    sums: Values  # see `Cell.sums`
    state: Values  # of the state before, apart from what reaches `h` through the recurrent weights


class Cell(abc.ABC):
    """Subclasses are frozen dataclasses with no fields. A state is a sequence of values, and `h` is its last."""

    name: ClassVar[str]
    gates: ClassVar[int]
    states: ClassVar[int]
    apart: ClassVar[int] = 0  # how many gates, the last ones, take their input and their product separately
    saved: ClassVar[tuple[int, ...]]  # how many of a step's slopes go in each residual array

    def sums(self, inputs: Values, products: Values) -> list[Any]:
        """Each gate's input plus its product, but for those kept apart only the input, and then their products."""
        joined = self.gates - self.apart
        return [*map(jnp.add, inputs[:joined], products[:joined]), *inputs[joined:], *products[joined:]]

    def of_products(self, sums: Values) -> list[Any]:
        """Of a list like `sums`, the entry that each gate's product is in."""
        return [*sums[: self.gates - self.apart], *sums[self.gates :]]

    @abc.abstractmethod
    def reference(self, state: Values, sums: Values) -> list[Any]:
        """The next state. This is the specification."""

    @abc.abstractmethod
    def step(self, state: Values, terms: Terms) -> tuple[Values, Callable[[], Values]]:
        """The next state as the kernels compute it, and a function for the slopes, which nothing waits for.

        Slopes are saved, and not gates, because 16 bits cannot tell a saturated gate from 1.
        """

    @abc.abstractmethod
    def pull(self, slopes: Values, d_state: Values) -> Pulled:
        """From the gradient of the next state. Slopes of zero stand for padding, which passes that on as it is."""


def is_signed(x: Any) -> Any:
    """Whether the sign bit of a float32 is set, as it is in -0."""
    return lax.bitcast_convert_type(x, jnp.int32) < 0


def folded(kept: Any, lost: Any) -> Any:
    """A share and its complement as one number that is precise for both: the smaller, negated if it is the share."""
    return jnp.where(kept > 0.5, lost, -1.0 * kept)


def unfolded(x: Any) -> Any:
    return jnp.where(is_signed(x), jnp.abs(x), 1 - x)

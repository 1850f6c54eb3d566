"""The AdamW rule for one element. The reference applies it to arrays, and the kernel to a thread's scalars."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np


class Leaf(NamedTuple):
    """One tensor's gradient, parameter and moments."""

    grad: Any
    param: Any
    mu: Any
    nu: Any


class Label(NamedTuple):
    """What is static about a leaf, apart from its arrays' types."""

    number: int  # its position in the tree, which seeds its rounding noise
    decays: bool


class Hyper(NamedTuple):
    """The scalars that all leaves share in one step.

    `1 - b` and `log(b)` come with each `b`, because float32 loses four digits in deriving them from 0.999.
    """

    learning_rate: Any
    weight_decay: Any
    eps: Any
    eps_root: Any
    b1: Any
    one_minus_b1: Any
    log_b1: Any
    b2: Any
    one_minus_b2: Any
    log_b2: Any
    grad_scale: Any = 1.0  # from clipping
    skip: Any = 0.0  # 1 if the step must change nothing


@dataclasses.dataclass(frozen=True)
class Variant:
    """The switches that change the compiled code."""

    applies: bool  # whether the first result is the new parameter, or the update
    nesterov: bool
    stochastic_rounding: bool
    skip_nonfinite: bool
    norm_axes: tuple[Any, ...] | None

    def result_dtypes(self, dtypes: Leaf) -> tuple[np.dtype, np.dtype, np.dtype]:
        return dtypes.param if self.applies else jnp.promote_types(dtypes.param, dtypes.grad), dtypes.mu, dtypes.nu

    def noisy(self, dtypes: Leaf) -> tuple[bool, bool, bool]:
        """Which results are rounded stochastically."""
        param, mu, nu = (self.stochastic_rounding and dtype == jnp.bfloat16 for dtype in dtypes[1:])
        return param and self.applies, mu, nu


class Corrections(NamedTuple):
    """The bias corrections, as factors."""

    mu: Any
    nu: Any
    grad: Any  # the gradient's own share of Nesterov momentum, or None


def corrections(hyper: Hyper, count: Any, nesterov: bool, invert: Callable[[Any], Any]) -> Corrections:
    """`count` is a float that includes this step, and `invert(x)` is `1 / (1 - exp(x))`."""
    first, second = invert(count * hyper.log_b1), invert(count * hyper.log_b2)
    if not nesterov:
        return Corrections(first, second, None)
    return Corrections(hyper.b1 * invert((count + 1) * hyper.log_b1), second, hyper.one_minus_b1 * first)


def _lost_variance(squared_momentum: Any, hyper: Hyper, divide: Callable[[Any, Any], Any]) -> Any:
    """A floor for a `nu` that float16 has rounded away while `mu` lives on, which would make steps huge.

    It keeps the old momentum's step to the learning rate, and to far less once that is too small for float16 to decay.
    It never exceeds what rounding can have taken: half the least float16 in each step that `nu` remembers.
    """
    floor = jnp.where(squared_momentum > 0.0, squared_momentum + 2.0**-28, 0.0)
    return jnp.minimum(floor, divide(2.0**-25, hyper.one_minus_b2))


def advance(
    leaf: Leaf,
    hyper: Hyper,
    correct: Corrections,
    *,
    applies: bool,
    nu_dtype: np.dtype,
    square: Callable[[Any], Any],
    sqrt: Callable[[Any], Any],
    divide: Callable[[Any, Any], Any],
) -> tuple[Any, Any, Any]:
    """The new parameter (or the update) and the new moments, unrounded. A `weight_decay` of None means no decay."""
    grad = leaf.grad * hyper.grad_scale
    mu = hyper.b1 * leaf.mu + hyper.one_minus_b1 * grad
    nu = hyper.b2 * leaf.nu + hyper.one_minus_b2 * square(grad)
    momentum = mu * correct.mu if correct.grad is None else mu * correct.mu + grad * correct.grad
    variance = nu * correct.nu
    if nu_dtype == jnp.float16:
        variance = jnp.maximum(variance, _lost_variance(square(hyper.b1 * leaf.mu * correct.mu), hyper, divide))
    direction = divide(momentum, sqrt(variance + hyper.eps_root) + hyper.eps)
    if hyper.weight_decay is not None:
        direction += hyper.weight_decay * leaf.param
    change = hyper.learning_rate * direction
    return leaf.param - change if applies else -change, mu, nu

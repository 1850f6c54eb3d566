"""The AdamW rule for one element. The reference applies it to arrays, and the kernel to a thread's scalars."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

_LEAST_FLOAT16 = 2.0**-24


class Leaf[T](NamedTuple):
    """One tensor's gradient, parameter and moments, or something for each, such as its dtype or a pointer."""

    grad: T
    param: T
    mu: T
    nu: T


class Results[T](NamedTuple):
    """What a step makes of a leaf."""

    output: T  # the new parameter, or the update
    mu: T
    nu: T


class LeafInfo(NamedTuple):
    """What is static about a leaf, apart from its arrays' types."""

    number: int  # its position in the tree, which seeds its rounding noise
    decays: bool


class Hyper[T](NamedTuple):
    """The scalars that all leaves share in one step.

    `1 - b` and `log(b)` come with each `b`, because float32 loses four digits in deriving them from 0.999.
    """

    learning_rate: T
    weight_decay: T
    eps: T
    eps_root: T
    b1: T
    one_minus_b1: T
    log_b1: T
    b2: T
    one_minus_b2: T
    log_b2: T
    grad_scale: T  # from clipping
    skip: T  # 1 if the step must change nothing, and else 0


def is_half(dtype: np.dtype) -> bool:
    return dtype in (jnp.bfloat16, jnp.float16)


def dtypes_of(leaf: Leaf[jax.Array]) -> Leaf[np.dtype]:
    return Leaf(*(array.dtype for array in leaf))


@dataclasses.dataclass(frozen=True)
class Variant:
    """The switches that change the compiled code."""

    applies: bool  # whether the output is the new parameter, or the update
    nesterov: bool
    rounds_params: bool  # stochastically, if they have 16 bits
    rounds_moments: bool
    may_skip: bool

    def result_dtypes(self, dtypes: Leaf[np.dtype]) -> Results[np.dtype]:
        """An update has optax's dtype. A wider one would widen the parameter in `equinox.apply_updates`."""
        output = dtypes.param if self.applies else np.dtype(jnp.promote_types(dtypes.param, dtypes.grad))
        return Results(output, dtypes.mu, dtypes.nu)

    def is_stochastic(self, dtypes: Leaf[np.dtype]) -> Results[bool]:
        return Results(
            output=self.rounds_params and is_half(dtypes.param),
            mu=self.rounds_moments and is_half(dtypes.mu),
            nu=self.rounds_moments and is_half(dtypes.nu),
        )


class Arithmetic(NamedTuple):
    """The operations that the reference and the kernel each do in their own way."""

    square: Callable[[jax.Array], jax.Array]
    sqrt: Callable[[jax.Array], jax.Array]
    divide: Callable[[jax.Array | float, jax.Array], jax.Array]
    inverse_of_one_minus_exp: Callable[[jax.Array], jax.Array]


class Corrections(NamedTuple):
    """The bias corrections, as factors."""

    mu: jax.Array
    nu: jax.Array
    grad: jax.Array | None  # the gradient's own share of Nesterov momentum


def corrections(hyper: Hyper[jax.Array], count: jax.Array, nesterov: bool, math: Arithmetic) -> Corrections:
    """`count` is a float that includes this step. Each factor is `1 / (1 - b ** count)`."""
    for_mu = math.inverse_of_one_minus_exp(count * hyper.log_b1)
    for_nu = math.inverse_of_one_minus_exp(count * hyper.log_b2)
    if not nesterov:
        return Corrections(mu=for_mu, nu=for_nu, grad=None)
    for_next_mu = math.inverse_of_one_minus_exp((count + 1) * hyper.log_b1)
    return Corrections(mu=hyper.b1 * for_next_mu, nu=for_nu, grad=hyper.one_minus_b1 * for_mu)


def advance(
    leaf: Leaf[jax.Array],
    dtypes: Leaf[np.dtype],
    hyper: Hyper[jax.Array],
    correct: Corrections,
    math: Arithmetic,
    *,
    decays: bool | jax.Array,
    applies: bool,
) -> Results[jax.Array]:
    """One step, unrounded. `leaf` has been widened from `dtypes`."""
    grad = leaf.grad * hyper.grad_scale
    mu = hyper.b1 * leaf.mu + hyper.one_minus_b1 * grad
    nu = hyper.b2 * leaf.nu + hyper.one_minus_b2 * math.square(grad)
    momentum = mu * correct.mu
    if correct.grad is not None:
        momentum += grad * correct.grad
    variance = nu * correct.nu

    # The float32 `nu` of a float16 parameter may come from a checkpoint that held it in float16.
    if jnp.float16 in (dtypes.param, dtypes.nu):
        is_lost = _is_lost_to_float16(leaf, math)
        estimate = jnp.maximum(math.square(momentum), math.square(grad))  # exact if the gradient is steady
        variance = jnp.where(is_lost, estimate, variance)
        nu = jnp.where(is_lost, math.divide(estimate, correct.nu), nu)
    if dtypes.nu == jnp.float16:
        old_momentum = hyper.b1 * leaf.mu * correct.mu
        variance = jnp.maximum(variance, _float16_floor(old_momentum, hyper, math))

    direction = math.divide(momentum, math.sqrt(variance + hyper.eps_root) + hyper.eps)
    if decays is not False:
        decayed = direction + hyper.weight_decay * leaf.param
        # A decay of zero would not do for the other leaves: it would turn an infinite parameter into NaN.
        direction = decayed if decays is True else jnp.where(decays, decayed, direction)
    change = hyper.learning_rate * direction
    return Results(leaf.param - change if applies else -change, mu, nu)


def _is_lost_to_float16(leaf: Leaf[jax.Array], math: Arithmetic) -> jax.Array:
    """Whether `nu` has overflowed, which would freeze the parameter, or is 0 while `mu` is not, which would hurl it."""
    has_vanished = (leaf.nu == 0.0) & (math.square(leaf.mu) >= _LEAST_FLOAT16**2)
    return has_vanished | (leaf.nu == np.inf)


def _float16_floor(old_momentum: jax.Array, hyper: Hyper[jax.Array], math: Arithmetic) -> jax.Array:
    """A floor for the variance while `nu` stays in float16, which drops the squares of gradients under about 0.005.

    It keeps the old momentum's step to the learning rate, and to far less once that is too small for float16 to decay.
    It never exceeds what rounding can have taken: half the least float16 in each step that `nu` remembers.
    """
    squared = math.square(old_momentum)
    floor = jnp.where(squared > 0.0, squared + _LEAST_FLOAT16 / 16, 0.0)
    return jnp.minimum(floor, math.divide(_LEAST_FLOAT16 / 2, hyper.one_minus_b2))

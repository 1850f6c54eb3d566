"""Recurrences as a user would write them. Parameters and carries are float32, and sequences may have 16 bits."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.nn import sigmoid, softplus

from benchmarks.values import Normal
from pallas_ops._core.trees import PyTree

type Step = Callable[[PyTree, PyTree, PyTree], tuple[PyTree, jax.Array]]  # (parameters, carry, x) -> (carry, y)
type AssociativeScan = Callable[..., tuple[jax.Array, jax.Array]]


@dataclasses.dataclass(frozen=True)
class Sizes:
    time: int
    batch: int
    channels: int
    dtype: str
    states: int = 0  # of each channel, in Mamba
    axis: int = 0  # of time

    def sequence(self, width: int | None = None) -> Normal:
        rows = (self.batch, self.time) if self.axis else (self.time, self.batch)
        return Normal((*rows, width or self.channels), self.dtype)

    def parameter(self, *trailing: int, scale: float = 1.0) -> Normal:
        return Normal((self.channels, *trailing), "float32", scale)

    def state(self, *trailing: int, dtype: str = "float32") -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.batch, self.channels, *trailing), dtype)


@dataclasses.dataclass(frozen=True)
class Recurrence:
    step: Step
    parameters: PyTree
    carry: PyTree  # the types of the first one, which is zero
    xs: PyTree
    associative: Callable[[AssociativeScan, PyTree, PyTree], jax.Array] | None = None  # the same ys, with no step
    has_spikes: bool = False


def linear_states(associative_scan: AssociativeScan, decays: jax.Array, inputs: jax.Array) -> jax.Array:
    """Every state of `h = decay·h + input`."""

    def combine(earlier: tuple[jax.Array, jax.Array], later: tuple[jax.Array, jax.Array]) -> PyTree:
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    return associative_scan(combine, (decays, inputs))[1]


def _widened(arrays: PyTree) -> PyTree:
    return jax.tree.map(lambda x: x.astype(jnp.float32), arrays)


def _linear(terms: Callable[[PyTree, PyTree], PyTree], parameters: PyTree, carry: PyTree, xs: PyTree) -> Recurrence:
    """`h = decay·h + input`, where `terms(parameters, x)` gives those two for one step or for all."""

    def step(parameters: PyTree, h: jax.Array, x: PyTree) -> tuple[jax.Array, jax.Array]:
        decay, value = terms(parameters, _widened(x))
        h = decay * h + value
        return h, h.astype(x[0].dtype)

    def associative(scan: AssociativeScan, parameters: PyTree, xs: PyTree) -> jax.Array:
        return linear_states(scan, *terms(parameters, _widened(xs))).astype(xs[0].dtype)

    return Recurrence(step, parameters, carry, xs, associative)


def mingru(sizes: Sizes) -> Recurrence:
    def terms(_: None, inputs: PyTree) -> PyTree:
        a, x = inputs
        return sigmoid(a), x

    return _linear(terms, None, sizes.state(), (sizes.sequence(),) * 2)


def rglru(sizes: Sizes) -> Recurrence:
    def terms(p: jax.Array, inputs: PyTree) -> PyTree:
        r, i, x = inputs
        a = jnp.exp(-8 * jax.lax.broadcast_to_rank(softplus(p), r.ndim) * sigmoid(r))
        return a, jnp.sqrt(1.001 - a**2) * sigmoid(i) * x

    return _linear(terms, sizes.parameter(), sizes.state(), (sizes.sequence(),) * 3)


@jax.custom_jvp
def spike(v: jax.Array) -> jax.Array:
    return (v > 0).astype(v.dtype)


@spike.defjvp
def _surrogate_slope(primals: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    (v,) = primals
    return spike(v), tangents[0] / (1 + 10 * jnp.abs(v)) ** 2


def lif(sizes: Sizes) -> Recurrence:
    def step(p: jax.Array, carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        i, v = carry
        i = 0.75 * i + x
        v = sigmoid(p)[None] * v + i
        z = spike(v - 1)
        return (i, v - z), z

    return Recurrence(step, sizes.parameter(), (sizes.state(),) * 2, sizes.sequence(), has_spikes=True)


def _selective_terms(a: jax.Array, inputs: PyTree) -> tuple[jax.Array, jax.Array]:
    """The decay and the input of each of Mamba's states, for one step or for all."""
    dt, x, b, _ = _widened(inputs)
    d = softplus(dt - 3)[..., None]
    return jnp.exp(-d * jax.lax.broadcast_to_rank(jnp.abs(a), d.ndim)), d * x[..., None] * b[..., None, :]


def _selective_output(h: jax.Array, inputs: PyTree) -> jax.Array:
    c = inputs[-1]
    return jnp.sum(h * c[..., None, :], -1).astype(c.dtype)


def selective_step(a: jax.Array, h: jax.Array, inputs: PyTree) -> tuple[jax.Array, jax.Array]:
    """`inputs` are `(dt, x, B, C)`."""
    decay, value = _selective_terms(a, inputs)
    h = decay * h + value
    return h, _selective_output(h, inputs)


def selective_associative(scan: AssociativeScan, a: jax.Array, inputs: PyTree) -> jax.Array:
    return _selective_output(linear_states(scan, *_selective_terms(a, inputs)), inputs)


def mamba(sizes: Sizes) -> Recurrence:
    xs = sizes.sequence(), sizes.sequence(), sizes.sequence(sizes.states), sizes.sequence(sizes.states)
    a = sizes.parameter(sizes.states)
    return Recurrence(selective_step, a, sizes.state(sizes.states), xs, selective_associative)


def biquad(sizes: Sizes) -> Recurrence:
    """In the transposed direct form II. The feedback is small enough for every lane to be stable."""

    def step(coefficients: PyTree, carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        b0, b1, b2, a1, a2 = (coefficient[None] for coefficient in coefficients)
        first, second = carry
        y = b0 * x + first
        return (b1 * x - a1 * y + second, b2 * x - a2 * y), y

    coefficients = (sizes.parameter(),) * 3 + (sizes.parameter(scale=0.15),) * 2
    return Recurrence(step, coefficients, (sizes.state(),) * 2, sizes.sequence())


def lru(sizes: Sizes) -> Recurrence:
    def eigenvalues(parameters: PyTree) -> jax.Array:
        nu, theta = parameters
        return jnp.exp(jax.lax.complex(-jnp.exp(nu - 2), theta))[None]

    def step(parameters: PyTree, h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = eigenvalues(parameters) * h + x
        return h, h.real

    def associative(scan: AssociativeScan, parameters: PyTree, xs: jax.Array) -> jax.Array:
        # As in S5, the gate is repeated over time, and the batch shares it.
        decays = jnp.expand_dims(eigenvalues(parameters), sizes.axis).repeat(sizes.time, sizes.axis)
        return linear_states(scan, decays, xs).real

    xs = dataclasses.replace(sizes.sequence(), dtype="complex64")
    return Recurrence(step, (sizes.parameter(),) * 2, sizes.state(dtype="complex64"), xs, associative)


def _product(value: jax.Array, matrix: jax.Array, like: jax.Array) -> jax.Array:
    """In the sequence's dtype, as mixed-precision training has it."""
    return value.astype(like.dtype) @ matrix.astype(like.dtype)


def elman(sizes: Sizes) -> Recurrence:
    def step(u: jax.Array, h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        h = jnp.tanh(_widened(x) + _product(h, u, x))
        return h, h.astype(x.dtype)

    u = sizes.parameter(sizes.channels, scale=sizes.channels**-0.5)
    return Recurrence(step, u, sizes.state(), sizes.sequence())


def spiking_cell(sizes: Sizes) -> Recurrence:
    """Each spike raises its neuron's threshold for a while."""

    def step(u: jax.Array, carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
        v, adaptation, z = carry
        v = 0.9 * v + x + _product(z, u, x) - z
        adaptation = 0.95 * adaptation + z
        z = spike(v - 1 - 0.1 * adaptation)
        return (v, adaptation, z), z.astype(x.dtype)

    # The coupling is weak, so that a spike which rounding flips dies out, and does not change its whole row.
    u = sizes.parameter(sizes.channels, scale=0.03 * sizes.channels**-0.5)
    return Recurrence(step, u, (sizes.state(),) * 3, sizes.sequence(), has_spikes=True)


def crf(sizes: Sizes) -> Recurrence:
    """The forward algorithm, with a channel for each tag."""

    def step(transitions: jax.Array, alpha: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        alpha = jax.nn.logsumexp(alpha[:, :, None] + transitions[None], 1) + x
        return alpha, alpha

    return Recurrence(step, sizes.parameter(sizes.channels), sizes.state(), sizes.sequence())

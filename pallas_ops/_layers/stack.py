"""A stacked, bidirectional GRU, apart from how a library holds its weights."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_ops import gru
from pallas_ops._core import checks, masks, options

Weights = Mapping[str, Any]  # `gru`'s four weight arguments


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack:
    """The checked settings of a GRU layer. Calling it runs the layer on given weights."""

    in_features: int
    hidden_features: int
    num_layers: int
    bidirectional: bool
    dropout_rate: float
    use_bias: bool
    time_major: bool
    dtype: Any
    param_dtype: Any
    precision: Any
    implementation: options.Implementation

    def __post_init__(self) -> None:
        for name in ("in_features", "hidden_features", "num_layers"):
            if not checks.is_integer(value := getattr(self, name)) or value < 1:
                raise ValueError(f"{name} must be a positive int, but got {value!r}.")
        for name in ("bidirectional", "use_bias", "time_major"):
            checks.flag(name, getattr(self, name))
        if not (isinstance(self.dropout_rate, numbers.Real) and 0 <= self.dropout_rate <= 1):
            raise ValueError(f"dropout_rate must be a number from 0 to 1, but got {self.dropout_rate!r}.")
        for name in ("dtype", "param_dtype"):
            if not jnp.issubdtype(dtype := jnp.dtype(getattr(self, name)), jnp.floating):
                raise TypeError(f"{name} must be a real floating-point dtype, but got {dtype}.")
        options.check_implementation(self.implementation)

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def drops(self) -> bool:
        """Whether there is any dropout to do. It acts between layers."""
        return self.num_layers > 1 and self.dropout_rate > 0

    def shapes(self, layer: int) -> dict[str, tuple[int, ...] | None]:
        """The shapes of one direction's weights, with None for absent biases."""
        hidden = self.hidden_features
        inputs = self.directions * hidden if layer else self.in_features
        bias = (3 * hidden,) if self.use_bias else None
        kernels = {"kernel": (inputs, 3 * hidden), "recurrent_kernel": (hidden, 3 * hidden)}
        return {**kernels, "bias": bias, "recurrent_bias": bias}

    def __call__(
        self,
        forward: Sequence[Weights],
        backward: Sequence[Weights],
        dropout: Callable[[jax.Array, int], jax.Array],
        x: ArrayLike,
        initial_carry: ArrayLike | None,
        seq_lengths: ArrayLike | None,
        resets: ArrayLike | None,
    ) -> tuple[jax.Array, jax.Array]:
        """`forward` and `backward` have an entry a layer. `dropout(x, layer)` acts on the input of `layer`."""
        x = checks.float_array("x", x)
        if features(x) != self.in_features:
            raise ValueError(f"x must have in_features={self.in_features} features, but has shape {x.shape}.")
        starts = self._starts(initial_carry, x)
        carries: list[jax.Array] = []

        def run(x: jax.Array, weights: Weights, resets: ArrayLike | None, reverse: bool) -> jax.Array:
            if self.dtype is not None:
                x, weights = jax.tree.map(lambda array: array.astype(self.dtype), (x, dict(weights)))
            carry, outputs = gru(
                x,
                **weights,
                initial_carry=starts[len(carries)],
                seq_lengths=seq_lengths,
                resets=resets,
                reverse=reverse,
                time_major=self.time_major,
                precision=self.precision,
                implementation=self.implementation,
            )
            carries.append(carry)
            return outputs

        for layer in range(self.num_layers):
            if layer and self.drops:
                x = dropout(x, layer)
            outputs = [run(x, forward[layer], resets, reverse=False)]  # First, because it checks the arguments.
            if self.bidirectional:
                ends = None if resets is None else _segment_ends(resets, seq_lengths, self.time_major)
                outputs.append(run(x, backward[layer], ends, reverse=True))
            x = jnp.concatenate(outputs, axis=-1)
        return jnp.stack(carries), x

    def _starts(self, initial_carry: ArrayLike | None, x: jax.Array) -> Sequence[jax.Array | None]:
        count = self.num_layers * self.directions
        if initial_carry is None:
            return [None] * count
        carry = checks.float_array("initial_carry", initial_carry)
        shape = (count, *(x.shape[1:-1] if self.time_major else x.shape[:-2]), self.hidden_features)
        if carry.shape != shape:
            raise ValueError(
                f"initial_carry must have shape [num_layers * directions, ..., H], which is {shape} for x of shape "
                f"{x.shape}, but got {carry.shape}."
            )
        return jnp.unstack(carry)


def dropped(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    """Dropout. linen's own fails under Explicit mesh axes, and Equinox's has NaN gradients at a rate of 1."""
    if (keep := 1 - float(rate)) == 0:
        return jnp.zeros_like(x)
    sharding = jax.typeof(x).sharding
    kept = jax.random.bernoulli(key, keep, x.shape, out_sharding=sharding if sharding.mesh.explicit_axes else None)
    return jnp.where(kept, x / keep, 0)


def features(x: ArrayLike) -> int:
    shape = checks.float_array("x", x).shape
    if len(shape) < 2:
        raise ValueError(f"x needs a time axis and a feature axis, but has shape {shape}.")
    return shape[-1]


def _segment_ends(resets: ArrayLike, seq_lengths: ArrayLike | None, time_major: bool) -> jax.Array:
    """The steps that come before a reset. They are where the backward direction enters a new segment."""
    time_axis = 0 if time_major else -1
    starts = jnp.moveaxis(masks.resets(resets), time_axis, -1)
    if seq_lengths is not None:  # A reset in the padding must not wipe the initial carry.
        steps = jnp.arange(starts.shape[-1], dtype=jnp.int32).reshape((1,) * (starts.ndim - 1) + starts.shape[-1:])
        starts &= masks.lengths(seq_lengths, starts.shape[-1])[..., None] > steps
    ends = jnp.concatenate([starts[..., 1:], jnp.zeros_like(starts[..., :1])], axis=-1)
    return jnp.moveaxis(ends, -1, time_axis)

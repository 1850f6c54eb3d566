"""A stacked, bidirectional recurrent layer, apart from how a library holds its weights."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from pallas_ops._core import checks, masks, options
from pallas_ops._rnn import api, arguments, arrays
from pallas_ops._rnn.cell import Cell
from pallas_ops._rnn.gru import Gru

Weights = Mapping[str, Any]  # the four weight arguments of `gru` and `lstm`
Pair = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stack:
    """The checked settings of a layer. Calling it runs the layer on given weights."""

    cell: Cell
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

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"cell": Gru()} | state)  # A layer that 0.1.0 pickled names no cell.

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def drops(self) -> bool:
        """Whether there is any dropout to do. It acts between layers."""
        return self.num_layers > 1 and self.dropout_rate > 0

    def shapes(self, layer: int) -> dict[str, tuple[int, ...] | None]:
        """The shapes of one direction's weights, with None for absent biases."""
        hidden, gates = self.hidden_features, self.cell.gates
        inputs = self.directions * hidden if layer else self.in_features
        bias = (gates * hidden,) if self.use_bias else None
        kernels = {"kernel": (inputs, gates * hidden), "recurrent_kernel": (hidden, gates * hidden)}
        return {**kernels, "bias": bias, "recurrent_bias": bias}

    def __call__(
        self,
        forward: Sequence[Weights],
        backward: Sequence[Weights],
        dropout: Callable[[jax.Array, int], jax.Array],
        x: ArrayLike,
        initial_carry: Any,
        seq_lengths: ArrayLike | None,
        resets: ArrayLike | None,
    ) -> tuple[Any, jax.Array]:
        """`forward` and `backward` have an entry a layer. `dropout(x, layer)` acts on the input of `layer`."""
        x = checks.float_array("x", x)
        if features(x) != self.in_features:
            raise ValueError(f"x must have in_features={self.in_features} features, but has shape {x.shape}.")
        starts, carries = iter(self._starts(initial_carry, x)), []

        def call(x: jax.Array, weights: Weights, resets: ArrayLike | None, reverse: bool) -> Any:
            if self.dtype is not None:
                x, weights = jax.tree.map(lambda array: array.astype(self.dtype), (x, dict(weights)))
            own = arrays.Weights(**{"bias": None, "recurrent_bias": None, **weights})
            own = own._replace(kernel=checks.float_array("kernel", own.kernel))
            return arguments.UserSequences(x, next(starts), seq_lengths, resets), own, reverse

        for layer in range(self.num_layers):
            if layer and self.drops:
                x = dropout(x, layer)
            calls = [call(x, forward[layer], resets, reverse=False)]
            if self.bidirectional:
                arguments.checked(self.cell, calls[0][0], calls[0][1], self.time_major)  # before masks are combined
                ends = None if resets is None else _segment_ends(resets, seq_lengths, self.time_major)
                calls.append(call(x, backward[layer], ends, reverse=True))
            own, x = api.directions(self.cell, calls, self.time_major, self.precision, self.implementation)
            carries += own
        stacked = tuple(map(jnp.stack, zip(*carries, strict=True)))
        return stacked if self.cell.states > 1 else stacked[0], x

    def _starts(self, initial_carry: Any, x: jax.Array) -> Sequence[Any]:
        count = self.num_layers * self.directions
        if initial_carry is None:
            return [None] * count
        shape = (count, *(x.shape[1:-1] if self.time_major else x.shape[:-2]), self.hidden_features)
        for state in (states := arguments.states(self.cell, initial_carry)):
            if state.shape != shape:
                raise ValueError(
                    f"initial_carry must have shape [num_layers * directions, ..., H], which is {shape} for x of "
                    f"shape {x.shape}, but got {state.shape}."
                )
        return list(zip(*map(jnp.unstack, states), strict=True)) if self.cell.states > 1 else jnp.unstack(states[0])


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

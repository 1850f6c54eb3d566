"""A stacked, bidirectional recurrent layer, apart from how a library holds its weights."""

import dataclasses
import numbers
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._core import checks, masks, options
from pallas_ops._core.trees import PyTree, Shape
from pallas_ops._rnn import arguments, arrays
from pallas_ops._rnn.cell import Cell
from pallas_ops._rnn.directions import Direction, run_directions
from pallas_ops._rnn.gru import Gru

type Weights = Mapping[str, jax.Array | None]  # the four weight arguments of `gru` and `lstm`
type Shapes = dict[str, Shape | None]  # theirs, with None for absent biases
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
    dtype: DTypeLike | None
    param_dtype: DTypeLike
    precision: PrecisionLike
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
            if not jnp.issubdtype(dtype := jnp.dtype(getattr(self, name)), jnp.floating):  # None reads as a float.
                raise TypeError(f"{name} must be a real floating-point dtype, but got {dtype}.")
        options.check_implementation(self.implementation)

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update({"cell": Gru()} | state)  # A layer that 0.1.0 pickled names no cell.

    @property
    def directions(self) -> int:
        return 2 if self.bidirectional else 1

    @property
    def drops(self) -> bool:
        """Whether there is any dropout to do. It acts between layers."""
        return self.num_layers > 1 and self.dropout_rate > 0

    def shapes(self, layer: int) -> Shapes:
        """The shapes of one direction's weights."""
        inputs = self.in_features if layer == 0 else self.directions * self.hidden_features
        width = self.cell.gates * self.hidden_features
        bias = (width,) if self.use_bias else None
        return {
            "kernel": (inputs, width),
            "recurrent_kernel": (self.hidden_features, width),
            "bias": bias,
            "recurrent_bias": bias,
        }

    def __call__(
        self,
        forward: Sequence[Weights],
        backward: Sequence[Weights],
        dropout: Callable[[jax.Array, int], jax.Array],
        x: ArrayLike,
        initial_carry: PyTree,
        seq_lengths: ArrayLike | None,
        resets: ArrayLike | None,
    ) -> tuple[PyTree, jax.Array]:
        """`forward` and `backward` have an entry a layer. `dropout(x, layer)` acts on the input of `layer`.

        A carry is a GRU's array, or an LSTM's pair of them.
        """
        x = checks.float_array("x", x)
        if features(x) != self.in_features:
            raise ValueError(f"x must have in_features={self.in_features} features, but has shape {x.shape}.")
        starts = iter(self._starts(initial_carry, x))
        carries = []

        for layer in range(self.num_layers):
            if layer > 0 and self.drops:
                x = dropout(x, layer)
            if self.dtype is not None:
                x = x.astype(self.dtype)
            data = arguments.UserSequences(x, next(starts), seq_lengths, resets)
            weights = self._cast(forward[layer])
            calls = [Direction(data, weights, reverse=False)]
            if self.bidirectional:
                # Bad masks must raise their own errors, before `_segment_ends` combines them.
                arguments.checked(self.cell, data, weights, self.time_major)
                ends = None if resets is None else _segment_ends(resets, seq_lengths, self.time_major)
                data = arguments.UserSequences(x, next(starts), seq_lengths, ends)
                calls.append(Direction(data, self._cast(backward[layer]), reverse=True))
            layer_carries, x = run_directions(self.cell, calls, self.time_major, self.precision, self.implementation)
            carries += layer_carries

        states = tuple(jnp.stack(state) for state in zip(*carries, strict=True))
        return (states[0] if self.cell.states == 1 else states), x

    def _cast(self, weights: Weights) -> arrays.Weights[ArrayLike]:
        """One direction's weights, in the layer's `dtype`."""
        present = {name: weight for name, weight in weights.items() if weight is not None}
        if self.dtype is not None:
            present = {name: weight.astype(self.dtype) for name, weight in present.items()}
        return arrays.Weights(
            kernel=checks.float_array("kernel", present.pop("kernel", None)),
            recurrent_kernel=checks.float_array("recurrent_kernel", present.pop("recurrent_kernel", None)),
            bias=present.pop("bias", None),
            recurrent_bias=present.pop("recurrent_bias", None),
            **present,  # A misspelt name is an error, and not an absent bias.
        )

    def _starts(self, initial_carry: PyTree, x: jax.Array) -> Sequence[PyTree]:
        """The initial carry of each layer and direction."""
        count = self.num_layers * self.directions
        if initial_carry is None:
            return [None] * count
        batch_shape = x.shape[1:-1] if self.time_major else x.shape[:-2]
        shape = (count, *batch_shape, self.hidden_features)
        states = arguments.states(self.cell, initial_carry)
        for state in states:
            if state.shape != shape:
                raise ValueError(
                    f"initial_carry must have shape [num_layers * directions, ..., H], which is {shape} for x of "
                    f"shape {x.shape}, but got {state.shape}."
                )
        if self.cell.states == 1:
            return jnp.unstack(states[0])
        return list(zip(*map(jnp.unstack, states), strict=True))


def dropped(x: jax.Array, rate: float | jax.Array, key: jax.Array) -> jax.Array:
    """Dropout. linen's own fails under Explicit mesh axes, and Equinox's has NaN gradients at a rate of 1."""
    keep = 1 - (jax.lax.stop_gradient(rate) if isinstance(rate, jax.Array) else float(rate))
    sharding = jax.typeof(x).sharding
    kept = jax.random.bernoulli(key, keep, x.shape, out_sharding=sharding if sharding.mesh.explicit_axes else None)
    divisor = jnp.where(keep == 0, 1, keep).astype(x.dtype)
    return jnp.where(kept, x / divisor, 0)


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
        *batch_shape, count = starts.shape
        steps = jnp.expand_dims(jnp.arange(count, dtype=jnp.int32), range(len(batch_shape)))
        starts &= steps < masks.lengths(seq_lengths, count)[..., None]
    ends = jnp.concatenate([starts[..., 1:], jnp.zeros_like(starts[..., :1])], axis=-1)
    return jnp.moveaxis(ends, -1, time_axis)

"""What the two `RNN` classes share. Each is Flax's own call under `accelerate`, with resets and lengths of 0 on top."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import linen, nnx
from flax.linen.recurrent import flip_sequences
from jax import lax
from jax.typing import ArrayLike

from pallas_ops._accelerate import loop
from pallas_ops._accelerate.trace import rewriting
from pallas_ops._core import checks, masks
from pallas_ops._core.options import Implementation, options
from pallas_ops._core.trees import PyTree, Shape

type Step = Callable[[PyTree, jax.Array], tuple[PyTree, PyTree]]


class Settings(NamedTuple):
    return_carry: bool
    time_major: bool
    reverse: bool
    keep_order: bool

    @classmethod
    def of(cls, rnn: nnx.RNN | linen.RNN, **given: bool | None) -> "Settings":
        """Those of the call, or else of the module."""
        return cls(**{name: getattr(rnn, name) if value is None else value for name, value in given.items()})


class Counted(NamedTuple):
    """A cell's carry, with the number of the step. Flax gives a cell nothing else by which to find its resets."""

    step: jax.Array  # [1], since Flax indexes each array of a carry by the batch
    carry: PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Resets:
    flags: jax.Array  # [T, ...], in the order of processing

    def step(self, cell: Step, counted: Counted, x: jax.Array) -> tuple[Counted, PyTree]:
        flags = lax.dynamic_index_in_dim(self.flags, counted.step[0], keepdims=False)

        def cleared(state: jax.Array) -> jax.Array:
            return jnp.where(jnp.expand_dims(flags, range(flags.ndim, jnp.ndim(state))), jnp.zeros_like(state), state)

        carry, y = cell(jax.tree.map(cleared, counted.carry), x)
        return Counted(counted.step + 1, carry), y


# Flax's call, from the inputs, the initial carry and the lengths. With resets, its cell must take `Resets.step`.
type FlaxCall = Callable[[jax.Array, PyTree, jax.Array | None, Resets | None], PyTree]


@dataclasses.dataclass(frozen=True)
class Call:
    """One call of an `RNN`."""

    inputs: jax.Array
    feature_axes: int
    settings: Settings

    def __post_init__(self) -> None:
        if self.inputs.ndim <= self.feature_axes:
            raise ValueError(f"inputs needs a time axis and a feature axis, but has shape {self.inputs.shape}.")

    @property
    def time_axis(self) -> int:
        return 0 if self.settings.time_major else self.inputs.ndim - self.feature_axes - 1

    @property
    def step_shape(self) -> Shape:
        return self.inputs.shape[: self.time_axis] + self.inputs.shape[self.time_axis + 1 :]

    @property
    def batch_shape(self) -> Shape:
        return self.step_shape[: len(self.step_shape) - self.feature_axes]

    def run(
        self,
        flax_call: FlaxCall,
        carry: PyTree,
        seq_lengths: ArrayLike | None,
        resets: ArrayLike | None,
        implementation: Implementation,
    ) -> PyTree:
        lengths = None if seq_lengths is None else jnp.asarray(seq_lengths)
        flags = None if resets is None else masks.resets(resets)
        if flags is not None:
            shape = self.inputs.shape
            checks.require_shape("resets", flags, shape[: len(shape) - self.feature_axes], f"inputs of shape {shape}")
        if self.inputs.shape[self.time_axis] == 0:  # There is no step to reset, and no last one for Flax to pick.
            lengths = flags = None
        chosen = options(implementation=implementation) if implementation else contextlib.nullcontext()
        with chosen, loop.insists(True):
            if lengths is None or not self.settings.return_carry:
                return self._accelerated(flax_call, carry, lengths, flags)
            if lengths.ndim > 1:
                final, outputs = self._with_one_batch_axis(flax_call, carry, lengths, flags)
            else:
                final, outputs = self._accelerated(flax_call, carry, lengths, flags)

        def unless_empty(new: jax.Array, old: jax.Array) -> jax.Array:
            """Flax would take the carry after step -1, which is the last."""
            return jnp.where(jnp.expand_dims(lengths > 0, range(lengths.ndim, new.ndim)), new, old)

        return jax.tree.map(unless_empty, final, carry), outputs

    def _with_one_batch_axis(
        self, flax_call: FlaxCall, carry: PyTree, lengths: jax.Array, flags: jax.Array | None
    ) -> PyTree:
        """Flax can pick each row's last carry along one axis only."""
        batch = self.batch_shape
        first = 1 if self.settings.time_major else 0  # the first batch axis of an array that has time

        def merged(x: jax.Array, axis: int = 0) -> jax.Array:
            return x.reshape(*x.shape[:axis], math.prod(batch), *x.shape[axis + len(batch) :])

        def restored(x: jax.Array, axis: int = 0) -> jax.Array:
            return x.reshape(*x.shape[:axis], *batch, *x.shape[axis + 1 :])

        call = dataclasses.replace(self, inputs=merged(self.inputs, first))
        flags = None if flags is None else merged(flags, first)
        final, outputs = call._accelerated(flax_call, jax.tree.map(merged, carry), merged(lengths), flags)
        return jax.tree.map(restored, final), jax.tree.map(lambda y: restored(y, first), outputs)

    def _accelerated(
        self, flax_call: FlaxCall, carry: PyTree, lengths: jax.Array | None, flags: jax.Array | None
    ) -> PyTree:
        """Flax's call with its loop rewritten. If there are resets, the carry counts the steps while it runs."""
        if flags is None:
            return rewriting(flax_call, self.inputs, carry, lengths, None)
        for state in jax.tree.leaves(carry):
            if jnp.shape(state)[: len(self.batch_shape)] != self.batch_shape:
                raise ValueError(
                    f"With resets, each array of the carry must start with the batch shape {self.batch_shape}, "
                    f"but one has shape {jnp.shape(state)}."
                )
        if self.settings.reverse:
            flags = flip_sequences(flags, lengths, len(self.batch_shape), self.settings.time_major)
        counted = Counted(jnp.zeros(1, jnp.int32), carry)
        results = rewriting(flax_call, self.inputs, counted, lengths, Resets(jnp.moveaxis(flags, self.time_axis, 0)))
        if not self.settings.return_carry:
            return results
        final, outputs = results
        return final.carry, outputs

"""A recurrent layer as the binding sees it: the recurrence kernels, with the large matrix products around them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core import binding
from pallas_ops._core.card import Card
from pallas_ops._core.precision import allows_tf32
from pallas_ops._core.trees import Arrays, PyTree
from pallas_ops._rnn import plan as planning
from pallas_ops._rnn import weight_plan
from pallas_ops._rnn.arrays import Sequences, Weights
from pallas_ops._rnn.layer import Layer, residual_vector
from pallas_ops._rnn.reference import Recurrence
from pallas_ops._rnn.tiling import Plan

type Arguments = binding.Arguments[Sequences, Weights]


class BackwardPlans(NamedTuple):
    recurrence: Plan
    weight_gradients: weight_plan.WeightPlan | None  # None leaves them to XLA's products.


@dataclasses.dataclass(frozen=True)
class Rnn(binding.SavingOp[Sequences, Weights, Plan, BackwardPlans]):
    """Arrays come and go batch-major. With `time_major` the kernels see them transposed back, which XLA cancels.

    Its residuals are the `h` that each step started from, and the cell's arrays of slopes.
    """

    recurrence: Recurrence
    time_major: bool
    clears_padding: bool  # whether its residuals, which the kernel leaves unwritten, are set to zero

    def reference(self, data: Sequences, weights: Weights) -> Arrays:
        return self.recurrence.run(data, weights)

    def reference_saving(self, data: Sequences, weights: Weights) -> Arrays:
        cell = self.recurrence.cell
        results = self.recurrence.run(data, weights, save=True)
        saved = map(_pad, results[cell.states + 1 :])
        arrays = [jnp.concatenate([*itertools.islice(saved, count)], -1) for count in (1, *cell.saved)]
        residuals = [jnp.take(x, _interleaving(x, arrays[0].shape[-1]), -1, mode="clip") for x in arrays]
        return [*results[: cell.states + 1], *residuals]

    def linearized(self, data: Sequences, weights: Weights, residuals: Arrays, moved: Arguments) -> Arrays:
        hidden, even = len(weights.recurrent_kernel), residuals[0].shape[-1]
        arrays = [jnp.take(x, np.argsort(_interleaving(x, even)), -1, mode="clip") for x in residuals]
        kept = [x[:, start : start + hidden] for x in arrays for start in range(0, x.shape[-1], even)]
        return self.recurrence.linearized(data, weights, kept, *moved)

    def axes(self, data: Sequences, weights: Weights) -> PyTree:
        features = binding.channels(-1, units=1)
        return Sequences(features, features, binding.WHOLE, binding.WHOLE), binding.WHOLE, features

    def limit(self, card: Card, data: Sequences, weights: Weights) -> str | None:
        if not allows_tf32(precision := self.recurrence.precision, data.x.dtype):
            return f"the kernels' float32 products have TF32's precision, which does not meet precision={precision}"
        return planning.limit(card, weights.recurrent_kernel.shape[1])

    def slower(self, card: Card, data: Sequences, weights: Weights) -> str | None:
        return planning.slower(card, self._layer(data, weights))

    def plan(self, planner: binding.Planner, data: Sequences, weights: Weights) -> Plan:
        return planner.take("forward", planning.make_plan(planner.card, self._layer(data, weights), backward=False))

    def plan_backward(
        self, planner: binding.Planner, data: Sequences, weights: Weights, wanted: Arguments
    ) -> BackwardPlans:
        layer = self._layer(data, weights)
        recurrence = planner.take("backward", planning.make_plan(planner.card, layer, backward=True))
        sums = None
        if wanted.weights.recurrent_kernel is not None:
            sums = weight_plan.best(planner.card, layer, wants_kernel=wanted.weights.kernel is not None)
        return BackwardPlans(recurrence, planner.take("weight gradients", sums) if sums else None)

    def forward(self, plan: Plan, data: Sequences, weights: Weights) -> Arrays:
        return self._forward(plan, data, weights, save=False)

    def forward_saving(self, plan: Plan, data: Sequences, weights: Weights) -> Arrays:
        return self._forward(plan, data, weights, save=True)

    def _forward(self, plan: Plan, data: Sequences, weights: Weights, *, save: bool) -> Arrays:
        from pallas_ops._rnn.kernels.forward import forward

        hidden, padded = weights.recurrent_kernel.shape[1], self._padded(weights)
        x, gates = self._stored(data.x), self.recurrence.cell.gates
        if padded.kernel is None:
            x = _pad(x, gates)
        elif not plan.projects:
            x = self._einsum("gabi,gij->gabj", x, padded.kernel)
        data = data._replace(x=x, initial_carry=jax.tree.map(_pad, data.initial_carry))
        carry, outputs, saved = forward(plan, data, padded, save=save)
        if self.clears_padding:
            saved = [self._without_padding(array, data) for array in saved]
        return [*(state[..., :hidden] for state in carry), *map(self._stored, (outputs[..., :hidden], *saved))]

    def backward(
        self,
        plan: BackwardPlans,
        data: Sequences,
        weights: Weights,
        residuals: Arrays,
        cotangents: Arrays,
        wanted: Arguments,
    ) -> PyTree:
        """Writes out every product. XLA drops those that are not wanted."""
        from pallas_ops._rnn.kernels.backward import backward

        cell, hidden, padded = self.recurrence.cell, weights.recurrent_kernel.shape[1], self._padded(weights)
        previous, *slopes = map(self._stored, residuals)
        d_carry, d_outputs = list(map(_pad, cotangents[:-1])), _pad(self._stored(cotangents[-1]))
        grads = backward(plan.recurrence, data, padded, slopes, d_carry, d_outputs)

        def unpadded(array: jax.Array) -> jax.Array:
            by_gate = array.reshape(*array.shape[:-1], cell.gates, _even(hidden))
            return by_gate[..., :hidden].reshape(*array.shape[:-1], cell.gates * hidden)

        x = None
        if weights.kernel is None:
            d_x = unpadded(grads.inputs)
        else:
            x = self._without_padding(self._stored(data.x), data)  # Zero gradients do not cancel a NaN there.
            d_x = grads.x if plan.recurrence.projects else self._einsum("gabj,gij->gabi", grads.inputs, padded.kernel)
        d_recurrent, d_kernel = self._weight_gradients(
            weight_plan.Rows(previous, x, grads.inputs, grads.products), plan.weight_gradients
        )
        d_weights = Weights(d_kernel, d_recurrent[:, :hidden], grads.bias, grads.recurrent_bias)
        d_start = data.initial_carry and tuple(state[..., :hidden] for state in grads.initial_carry)
        return Sequences(self._stored(d_x), d_start, None, None), jax.tree.map(unpadded, d_weights)

    def _weight_gradients(self, rows: weight_plan.Rows, plan: weight_plan.WeightPlan | None) -> Sequence[Any]:
        """Of `recurrent_kernel` and of `kernel`. XLA sums those that the plan does not."""
        from pallas_ops._rnn.kernels.weight_gradients import weight_gradients

        if plan and plan.with_x:
            return weight_gradients(plan, rows)
        summed = functools.partial(self._einsum, "gabi,gabj->gij")
        d_kernel = None if rows.x is None else summed(rows.x, rows.d_inputs)
        if plan:
            return *weight_gradients(plan, rows._replace(x=None)), d_kernel
        d_recurrent = summed(rows.previous_h, rows.d_inputs if rows.d_products is None else rows.d_products)
        if joined := rows.d_inputs.shape[-1] - d_recurrent.shape[-1]:
            d_recurrent = jnp.concatenate([summed(rows.previous_h, rows.d_inputs)[..., :joined], d_recurrent], -1)
        return d_recurrent, d_kernel

    def _layer(self, data: Sequences, weights: Weights) -> Layer:
        (groups, batch, steps, _), hidden = data.x.shape, _even(weights.recurrent_kernel.shape[1])
        cell, reverse = self.recurrence.cell, self.recurrence.reverse
        features = 0 if weights.kernel is None else data.x.shape[-1]
        return Layer(cell, groups, batch, steps, hidden, data.x.dtype, self.time_major, reverse, features)

    def _stored(self, array: Any) -> Any:
        """Converts between `[group, batch, time, ...]` and the order in which the user's arrays lie in memory."""
        return jnp.swapaxes(array, 1, 2) if self.time_major else array

    def _without_padding(self, stored: jax.Array, data: Sequences) -> jax.Array:
        if data.lengths is None:
            return stored
        valid = jnp.arange(data.x.shape[2], dtype=jnp.int32)[None, None] < data.lengths[..., None]
        return jnp.where(self._stored(valid)[..., None], stored, 0)

    def _einsum(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(subscripts, a, b, precision=self.recurrence.precision)

    def _padded(self, weights: Weights) -> Weights:
        padded = jax.tree.map(lambda weight: _pad(weight, self.recurrence.cell.gates), weights._replace(reverse=None))
        return padded._replace(recurrent_kernel=_pad(padded.recurrent_kernel.mT).mT, reverse=weights.reverse)


def _interleaving(array: jax.Array, hidden: int) -> np.ndarray:
    """The order of a residual's features: a pair of units' values in vectors, and each vector's pairs together."""
    count = residual_vector(array.shape[-1] // hidden, array.dtype)
    return np.arange(array.shape[-1]).reshape(-1, count // 2, hidden // 2, 2).swapaxes(1, 2).ravel()


def _even(hidden: int) -> int:
    """A thread moves two neighbouring units at a time, so an odd layer gets one more unit, which stays zero."""
    return hidden + hidden % 2


def _pad(array: jax.Array, gates: int = 1) -> jax.Array:
    """Pads each of the `gates` parts of the last axis to an even size."""
    if (hidden := array.shape[-1] // gates) % 2 == 0:
        return array
    parts = array.reshape(*array.shape[:-1], gates, hidden)
    return jnp.pad(parts, [(0, 0)] * array.ndim + [(0, 1)]).reshape(*array.shape[:-1], gates * (hidden + 1))

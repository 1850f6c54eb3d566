"""A recurrent layer as the binding sees it: its reference, its plans and its kernels."""

import dataclasses
from typing import NamedTuple

import jax

from pallas_ops._core import binding
from pallas_ops._core.card import Card
from pallas_ops._core.precision import allows_tf32
from pallas_ops._core.trees import Arrays, PyTree
from pallas_ops._rnn import arrays, weight_plan
from pallas_ops._rnn import plan as planning
from pallas_ops._rnn.layer import Layer
from pallas_ops._rnn.padding import padded_units
from pallas_ops._rnn.reference import Recurrence
from pallas_ops._rnn.residuals import from_scan, to_scan
from pallas_ops._rnn.tiling import Plan

type Data = arrays.Sequences[jax.Array]
type Weights = arrays.Weights[jax.Array]
type Arguments = binding.Arguments[Data, Weights]


class BackwardPlans(NamedTuple):
    recurrence: Plan
    weight_gradients: weight_plan.WeightPlan | None  # None leaves them to XLA's products.


@dataclasses.dataclass(frozen=True)
class Rnn(binding.SavingOp[Data, Weights, Plan, BackwardPlans]):
    """Its results are each final state, and then the outputs. `residuals.py` says what it saves."""

    recurrence: Recurrence
    time_major: bool  # how the user's arrays lie in memory. Those here are batch-major either way.
    clears_padding: bool  # whether the residuals that the kernel leaves unwritten are set to zero

    def reference(self, data: Data, weights: Weights) -> Arrays:
        return self.recurrence.run(data, weights)

    def reference_saving(self, data: Data, weights: Weights) -> Arrays:
        cell = self.recurrence.cell
        results = self.recurrence.run(data, weights, saves=True)
        count = cell.states + 1  # the final states and the outputs
        return [*results[:count], *from_scan(cell, results[count:])]

    def linearized(self, data: Data, weights: Weights, residuals: Arrays, moved: Arguments) -> Arrays:
        saved = to_scan(residuals, hidden=len(weights.recurrent_kernel))
        return self.recurrence.linearized(data, weights, saved, moved.data, moved.weights)

    def axes(self, data: Data, weights: Weights) -> PyTree:
        features = binding.channels(-1, units=1)
        carry = None if data.initial_carry is None else (features,) * len(data.initial_carry)
        of_data = arrays.Sequences(features, carry, lengths=binding.WHOLE, resets=binding.WHOLE)
        return of_data, binding.WHOLE, features

    def limit(self, card: Card, data: Data, weights: Weights) -> str | None:
        precision = self.recurrence.precision
        if not allows_tf32(precision, data.x.dtype):
            return f"the kernels' float32 products have TF32's precision, which does not meet precision={precision}"
        return planning.limit(card, weights.recurrent_kernel.shape[1])

    def slower(self, card: Card, data: Data, weights: Weights) -> str | None:
        return planning.slower(card, self._layer(data, weights))

    def plan(self, planner: binding.Planner, data: Data, weights: Weights) -> Plan:
        return planner.take("forward", planning.make_plan(planner.card, self._layer(data, weights), backward=False))

    def plan_backward(self, planner: binding.Planner, data: Data, weights: Weights, wanted: Arguments) -> BackwardPlans:
        layer = self._layer(data, weights)
        recurrence = planner.take("backward", planning.make_plan(planner.card, layer, backward=True))
        sums = None
        if wanted.weights.recurrent_kernel is not None:
            sums = weight_plan.best(planner.card, layer, wants_kernel=wanted.weights.kernel is not None)
        return BackwardPlans(recurrence, planner.take("weight gradients", sums) if sums else None)

    def forward(self, plan: Plan, data: Data, weights: Weights) -> Arrays:
        from pallas_ops._rnn.kernels.passes import Pass

        return Pass(plan, data, weights, self.recurrence.precision).forward()

    def forward_saving(self, plan: Plan, data: Data, weights: Weights) -> Arrays:
        from pallas_ops._rnn.kernels.passes import Pass

        forward_pass = Pass(plan, data, weights, self.recurrence.precision)
        return forward_pass.forward(saves=True, clears_padding=self.clears_padding)

    def backward(
        self,
        plan: BackwardPlans,
        data: Data,
        weights: Weights,
        residuals: Arrays,
        cotangents: Arrays,
        wanted: Arguments,
    ) -> PyTree:
        from pallas_ops._rnn.kernels.passes import Pass

        backward_pass = Pass(plan.recurrence, data, weights, self.recurrence.precision)
        return backward_pass.backward(plan.weight_gradients, residuals, cotangents)

    def _layer(self, data: Data, weights: Weights) -> Layer:
        groups, batch, steps, features = data.x.shape
        return Layer(
            self.recurrence.cell,
            groups,
            batch,
            steps,
            hidden=padded_units(weights.recurrent_kernel.shape[1]),
            dtype=data.x.dtype,
            time_major=self.time_major,
            reverse=self.recurrence.reverse,
            features=0 if weights.kernel is None else features,
        )

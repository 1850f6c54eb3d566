"""The causal convolution as the binding sees it. It saves nothing: the backward kernel recomputes the activation."""

import dataclasses

import jax
import jax.numpy as jnp

from pallas_ops._causal import reference
from pallas_ops._causal.plan import Plan, Problem, choose, limit, slower
from pallas_ops._causal.reference import Sequences, Weights
from pallas_ops._core import binding
from pallas_ops._core.card import Card
from pallas_ops._core.trees import Arrays, PyTree

type Arguments = binding.Arguments[Sequences, Weights]


@dataclasses.dataclass(frozen=True)
class Causal(binding.DifferentiableOp[Sequences, Weights, Plan, Plan]):
    """The outputs come before the carry, because the binding leaves to XLA a call whose first result is empty."""

    silu: bool

    def reference(self, data: Sequences, weights: Weights) -> Arrays:
        return reference.convolve(data, weights, silu=self.silu)

    def axes(self, data: Sequences, weights: Weights) -> PyTree:
        last = binding.channels(-1, data.x.shape[-1])
        of_data = Sequences(last, last, segment_ids=binding.WHOLE, resets=binding.WHOLE, lengths=binding.WHOLE)
        return of_data, last, last

    def _problem(self, data: Sequences, weights: Weights) -> Problem:
        groups, batch, steps, channels = data.x.shape
        return Problem(
            groups,
            batch,
            steps,
            channels,
            taps=weights.kernel.shape[1],
            x_dtype=data.x.dtype,
            dtype=weights.kernel.dtype,
            silu=self.silu,
            has_segments=data.segment_ids is not None or data.resets is not None,
        )

    def limit(self, card: Card, data: Sequences, weights: Weights) -> str | None:
        return limit(self._problem(data, weights))

    def slower(self, card: Card, data: Sequences, weights: Weights) -> str | None:
        return slower(self._problem(data, weights))

    def plan(self, planner: binding.Planner, data: Sequences, weights: Weights) -> Plan:
        return planner.take("forward", choose(planner.card, self._problem(data, weights), backward=False))

    def forward(self, plan: Plan, data: Sequences, weights: Weights) -> Arrays:
        from pallas_ops._causal.kernels.forward import forward

        outputs, carry = forward(plan, data, weights)
        return [outputs, jnp.zeros_like(outputs[:, :, :0]) if carry is None else carry]

    def plan_backward(self, planner: binding.Planner, data: Sequences, weights: Weights, wanted: Arguments) -> Plan:
        return planner.take("backward", choose(planner.card, self._problem(data, weights), backward=True))

    def backward(
        self, plan: Plan, data: Sequences, weights: Weights, residuals: Arrays, cotangents: Arrays, wanted: Arguments
    ) -> tuple[Sequences, Weights]:
        from pallas_ops._causal.kernels.backward import backward

        d_outputs, d_carry = cotangents
        is_wanted = jax.tree.map(lambda x: x is not None, wanted, is_leaf=lambda x: x is None)
        return backward(plan, data, weights, d_outputs, d_carry if d_carry.size else None, is_wanted)

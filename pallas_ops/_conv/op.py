"""The convolution as the binding sees it. Each pass runs on its kernel or on XLA."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._conv import plan as planning
from pallas_ops._conv import reference
from pallas_ops._conv.family import TARGET, Operands
from pallas_ops._conv.geometry import Pass
from pallas_ops._conv.launch import launch, sum_partials
from pallas_ops._conv.plan import BackwardPlans, Plan
from pallas_ops._conv.reference import Settings, Weights
from pallas_ops._core import binding
from pallas_ops._core.card import Card
from pallas_ops._core.trees import Arrays, PyTree

type Arguments = binding.Arguments[jax.Array, Weights]  # with None for what has not moved, or is not wanted


@dataclasses.dataclass(frozen=True)
class Conv(binding.LinearOp[jax.Array, Weights, Plan, BackwardPlans]):
    settings: Settings
    is_relaid: bool = False  # whether XLA transposes the arrays to channels last on the way in and out

    def reference(self, data: jax.Array, weights: Weights) -> Arrays:
        return [reference.convolve(self.settings, data, *weights)]

    def axes(self, data: jax.Array, weights: Weights) -> PyTree:
        groups = reference.groups_of(data, weights.kernel, self.settings.channel_axis)
        of_data = binding.channels(self.settings.channel_axis, groups)
        return of_data, binding.channels(-1, groups), of_data

    def _pass(self, data: jax.Array, weights: Weights) -> Pass:
        return planning.forward_pass(self.settings, data.shape, weights.kernel.shape, data.dtype)

    def _backward_dtype(self, dtype: np.dtype) -> np.dtype:
        """A float32 cotangent may be rounded to bfloat16, but float16 lacks its range."""
        return np.dtype(np.float32) if self.settings.is_widened and dtype == np.float16 else dtype

    def limit(self, card: Card, data: jax.Array, weights: Weights) -> str | None:
        return planning.limit(self.settings, self._pass(data, weights))

    def slower(self, card: Card, data: jax.Array, weights: Weights) -> str | None:
        return planning.slower(card, self._pass(data, weights), is_relaid=self.is_relaid)

    def plan(self, planner: binding.Planner, data: jax.Array, weights: Weights) -> Plan:
        chosen = planning.choose(planner.card, self._pass(data, weights), TARGET)
        _weighed(planner, "output", chosen)
        return chosen

    def forward(self, plan: Plan, data: jax.Array, weights: Weights) -> Arrays:
        return launch(plan, Operands(data, weights.kernel, weights.bias))

    def tangent(self, plan: Plan, data: jax.Array, weights: Weights, moved: Arguments) -> Arrays:
        terms = []
        if moved.data is not None:
            terms.append(Operands(moved.data, weights.kernel))
        if moved.weights.kernel is not None:
            terms.append(Operands(data, moved.weights.kernel))
        if not terms:  # The bias alone has moved.
            terms.append(Operands(jnp.zeros_like(data), jnp.zeros_like(weights.kernel)))
        first, *rest = terms
        (total,) = launch(plan, first._replace(bias=moved.weights.bias))
        for term in rest:
            total += launch(plan, term)[0]
        return [total]

    def plan_backward(
        self, planner: binding.Planner, data: jax.Array, weights: Weights, wanted: Arguments
    ) -> BackwardPlans:
        """None stands for a gradient that is XLA's, or is not wanted."""
        conv = dataclasses.replace(self._pass(data, weights), dtype=self._backward_dtype(data.dtype), is_widened=False)
        plans = planning.backward(
            planner.card, conv, wants_input=wanted.data is not None, wants_kernel=wanted.weights.kernel is not None
        )
        return BackwardPlans(
            both_gradients=_weighed(planner, "gradients", plans.both_gradients),
            input_gradient=_weighed(planner, "input gradient", plans.input_gradient),
            kernel_gradient=_weighed(planner, "kernel gradient", plans.kernel_gradient),
        )

    def backward(
        self,
        plan: BackwardPlans,
        data: jax.Array,
        weights: Weights,
        residuals: Arrays,
        cotangents: Arrays,
        wanted: Arguments,
    ) -> PyTree:
        x, kernel, dy = (a.astype(self._backward_dtype(data.dtype)) for a in (data, weights.kernel, *cotangents))

        def on_xla() -> tuple[jax.Array, jax.Array]:
            """Both gradients. XLA drops the one that is not used."""
            return jax.vjp(self._on_xla, data, weights.kernel)[1](*cotangents)

        dx = dkernel = None
        if plan.both_gradients is not None:
            dx, partials = launch(plan.both_gradients, Operands(dy, kernel, cotangent=x))
            dkernel = sum_partials(partials, weights.kernel.dtype)
        if plan.input_gradient is not None:
            (dx,) = launch(plan.input_gradient, Operands(dy, kernel))
        elif dx is None and wanted.data is not None:
            dx = on_xla()[0]
        if plan.kernel_gradient is not None:
            is_transposed = planning.gradient_pass(self._pass(x, weights)).is_transposed
            operands = Operands(dy, cotangent=x) if is_transposed else Operands(x, cotangent=dy)
            (partials,) = launch(plan.kernel_gradient, operands)
            dkernel = sum_partials(partials, weights.kernel.dtype)
        elif dkernel is None and wanted.weights.kernel is not None:
            dkernel = on_xla()[1]
        dbias = None if wanted.weights.bias is None else jnp.sum(dy, (1, 2, 3), jnp.float32)
        return dx, Weights._make([dkernel, dbias])

    def _on_xla(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        convolve = functools.partial(reference.convolve, self.settings)
        return jax.vmap(convolve)(x, kernel) if len(x) > 1 else convolve(x[0], kernel[0])[None]


def _weighed(planner: binding.Planner, part: str, plan: Plan | None) -> Plan | None:
    """The plan of a part, unless it has none or XLA is expected to beat it."""
    return None if plan is None else planner.take_unless(plan.slower(planner.card), part, plan)

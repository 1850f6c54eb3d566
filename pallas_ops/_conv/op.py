"""The convolution as the binding sees it. Each pass runs on its kernel or on XLA."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._conv import plan as planning
from pallas_ops._conv import reference, relaid
from pallas_ops._conv.family import FULL_WIDTH, Plan
from pallas_ops._conv.geometry import Pass
from pallas_ops._conv.reference import Settings, Weights
from pallas_ops._core import binding
from pallas_ops._core.card import Card
from pallas_ops._core.trees import Arrays, PyTree

ONE_GROUP = "cuDNN is faster at convolutions with one group"

type Arguments = binding.Arguments[jax.Array | None, Weights]


class GradientPlans(NamedTuple):
    """None for a gradient that is XLA's, or is not wanted."""

    both_gradients: Plan | None = None
    input_gradient: Plan | None = None
    kernel_gradient: Plan | None = None


@dataclasses.dataclass(frozen=True)
class Conv(binding.LinearOp[jax.Array, Weights, Plan, GradientPlans]):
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
        conv = self._pass(data, weights)
        # XLA makes one grouped convolution of a dense layer's copies, and is slow at that if they are narrow.
        if conv.groups == 1 and (conv.copies == 1 or conv.width >= FULL_WIDTH):
            return ONE_GROUP
        is_plain = len(conv.axes) == 2 and not (conv.is_spread or conv.is_widened)
        if conv.is_depthwise and conv.groups > 1 and conv.taps == 1 and is_plain:
            return "a depthwise window of one tap is a product, which XLA fuses"
        return relaid.too_close(card, conv) if self.is_relaid else None

    def plan(self, planner: binding.Planner, data: jax.Array, weights: Weights) -> Plan:
        chosen = planning.choose(planner.card, self._pass(data, weights))
        _weighed(planner, "output", chosen)
        return chosen

    def forward(self, plan: Plan, data: jax.Array, weights: Weights) -> Arrays:
        return [plan.target(data, *weights)]

    def tangent(self, plan: Plan, data: jax.Array, weights: Weights, moved: Arguments) -> Arrays:
        pairs = []
        if moved.data is not None:
            pairs.append((moved.data, weights.kernel))
        if moved.weights.kernel is not None:
            pairs.append((data, moved.weights.kernel))
        first, *rest = pairs or [(jnp.zeros_like(data), jnp.zeros_like(weights.kernel))]  # The bias alone has moved.
        return [sum((plan.target(*pair, None) for pair in rest), plan.target(*first, moved.weights.bias))]

    def plan_backward(
        self, planner: binding.Planner, data: jax.Array, weights: Weights, wanted: Arguments
    ) -> GradientPlans:
        card = planner.card
        conv = dataclasses.replace(self._pass(data, weights), dtype=self._backward_dtype(data.dtype), is_widened=False)
        wants_x = wanted.data is not None
        wants_kernel = wanted.weights.kernel is not None
        if wants_x and wants_kernel and (fused := planning.fused_backward(card, conv)) and not fused.slower(card):
            return GradientPlans(both_gradients=planner.take("gradients", fused))
        of_x = of_kernel = None
        if wants_x:
            of_x = _weighed(planner, "input gradient", planning.choose(card, conv.transposed()))
        if wants_kernel:
            chosen = planning.choose(card, planning.gradient_pass(conv), is_gradient=True)
            of_kernel = _weighed(planner, "kernel gradient", chosen)
        return GradientPlans(input_gradient=of_x, kernel_gradient=of_kernel)

    def backward(
        self,
        plan: GradientPlans,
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
            dx, partials = plan.both_gradients.run(dy, weights=kernel, partner=x)
            dkernel = partials.sum(1)
        if plan.input_gradient is not None:
            dx = plan.input_gradient.target(dy, kernel, None)
        elif dx is None and wanted.data is not None:
            dx = on_xla()[0]
        if plan.kernel_gradient is not None:
            pair = (dy, x) if planning.gradient_pass(self._pass(x, weights)).is_transposed else (x, dy)
            dkernel = plan.kernel_gradient.partial_gradients(*pair).sum(1)
        elif dkernel is None and wanted.weights.kernel is not None:
            dkernel = on_xla()[1]
        dbias = None if wanted.weights.bias is None else jnp.sum(dy, (1, 2, 3), jnp.float32)
        return dx, weights._make([dkernel, dbias])

    def _on_xla(self, x: jax.Array, kernel: jax.Array) -> jax.Array:
        convolve = functools.partial(reference.convolve, self.settings)
        return jax.vmap(convolve)(x, kernel) if len(x) > 1 else convolve(x[0], kernel[0])[None]


def _weighed(planner: binding.Planner, part: str, plan: Plan) -> Plan | None:
    return planner.take_unless(plan.slower(planner.card), part, plan)

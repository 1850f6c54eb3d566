"""The convolution as the binding sees it. Each pass runs on its kernel or on XLA."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._conv import plan, reference, relaid
from pallas_ops._conv.family import FULL_WIDTH, Plan
from pallas_ops._conv.geometry import Pass
from pallas_ops._conv.reference import Settings
from pallas_ops._core import binding, checkpoint
from pallas_ops._core.card import Card

ONE_GROUP = "cuDNN is faster at convolutions with one group"


class Weights(NamedTuple):
    kernel: Any
    bias: Any


@dataclasses.dataclass(frozen=True)
class Conv(binding.Op):
    multilinear = True

    settings: Settings
    is_relaid: bool = False  # whether XLA transposes the arrays to channels last on the way in and out

    def reference(self, data: jax.Array, weights: Weights, *, save: bool = False) -> Sequence[jax.Array]:
        return [reference.convolve(self.settings, data, *weights)]

    def channels(self, data: Any, weights: Weights) -> Any:
        groups = reference.groups_of(data, weights.kernel, self.settings.channel_axis)
        of_data = binding.Channels(self.settings.channel_axis, groups)
        return of_data, binding.Channels(-1, groups), of_data

    def original(self, data: jax.Array, weights: Weights) -> checkpoint.Original:
        return reference.original(self.settings, data, weights.kernel)

    def _pass(self, data: Any, weights: Weights) -> Pass:
        return plan.forward_pass(self.settings, data.shape, weights.kernel.shape, data.dtype)

    def _backward_dtype(self, dtype: np.dtype) -> np.dtype:
        """A float32 cotangent may be rounded to bfloat16, but float16 lacks its range."""
        return np.dtype(np.float32) if self.settings.is_widened and dtype == np.float16 else dtype

    def limit(self, card: Card, data: Any, weights: Weights) -> str | None:
        return plan.limit(self.settings, self._pass(data, weights))

    def slower(self, card: Card, data: Any, weights: Weights) -> str | None:
        conv = self._pass(data, weights)
        if conv.groups == 1 and conv.width >= FULL_WIDTH:
            return ONE_GROUP
        if self.settings.is_shifted and conv.taps == 1:
            return "a depthwise window of one tap is a product, which XLA fuses"
        return relaid.too_close(card, conv) if self.is_relaid else None

    def slower_unmapped(self, data: Any, weights: Weights) -> str | None:
        """XLA makes one grouped convolution of a dense layer's copies, and is slow at it if they are narrow."""
        return ONE_GROUP if reference.groups_of(data, weights.kernel, self.settings.channel_axis) == 1 else None

    def plan(self, card: Card, data: Any, weights: Weights, wanted: Any) -> list[binding.Part]:
        """Backward, there is a part for each wanted gradient of `x` and the kernel, or one for both."""
        conv = self._pass(data, weights)

        def part(name: str, chosen: Plan) -> binding.Part:
            return binding.Part(name, chosen, chosen.slower(card))

        if wanted is None:
            return [part("output", plan.choose(card, conv))]
        wants_x, wants_kernel = wanted[0], wanted[1].kernel
        conv = dataclasses.replace(conv, dtype=self._backward_dtype(data.dtype), is_widened=False)
        if wants_x and wants_kernel and (fused := plan.fused_backward(card, conv)) and not fused.slower(card):
            return [part("gradients", fused)]
        parts = [part("input gradient", plan.choose(card, conv.transposed()))] if wants_x else []
        if wants_kernel:
            parts.append(part("kernel gradient", plan.choose(card, plan.gradient_pass(conv), is_gradient=True)))
        return parts

    def forward(self, plans: Any, data: jax.Array, weights: Weights, *, save: bool) -> list[jax.Array]:
        return [plans[0].target(data, *weights)]

    def tangent(self, plans: Any, data: jax.Array, weights: Weights, moved: Any) -> list[jax.Array]:
        dx, (dkernel, dbias) = moved
        pairs = [(dx, weights.kernel), (data, dkernel)]
        first, *rest = [pair for pair in pairs if pair[0] is not None and pair[1] is not None] or [
            jax.tree.map(jnp.zeros_like, (data, weights.kernel))
        ]
        return [sum((plans[0].target(*pair, None) for pair in rest), plans[0].target(*first, dbias))]

    def backward(self, plans: Any, data: Any, weights: Weights, residuals: Any, cotangents: Any, wanted: Any) -> Any:
        x, kernel, dy = (a.astype(self._backward_dtype(data.dtype)) for a in (data, weights.kernel, *cotangents))
        wants_x, wants = wanted

        def on_xla(argument: int) -> jax.Array:
            _, pull_back = jax.vjp(self._on_xla, data, weights.kernel)
            return pull_back(*cotangents)[argument]  # XLA drops the other gradient.

        dx = dkernel = None
        if len(plans) < wants_x + wants.kernel:
            dx, partials = plans[0].run(dy, weights=kernel, partner=x)
            dkernel = partials.sum(1)
        else:
            if wants_x:
                dx = plans[0].target(dy, kernel, None) if plans[0] else on_xla(0)
            if wants.kernel:
                pair = (dy, x) if plan.gradient_pass(self._pass(x, weights)).is_transposed else (x, dy)
                dkernel = plans[-1].partial_gradients(*pair).sum(1) if plans[-1] else on_xla(1)
        return dx, Weights(dkernel, jnp.sum(dy, (1, 2, 3), jnp.float32) if wants.bias else None)

    def _on_xla(self, *arrays: Any) -> jax.Array:
        convolve = functools.partial(reference.convolve, self.settings)
        if len(arrays[0]) > 1:
            return jax.vmap(convolve)(*arrays)
        return convolve(*jax.tree.map(lambda array: array[0], arrays))[None]

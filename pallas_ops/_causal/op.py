"""The causal convolution as the binding sees it. It saves nothing: the backward kernel recomputes the activation."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from pallas_ops._causal import plan, reference
from pallas_ops._causal.plan import Problem
from pallas_ops._causal.reference import Sequences, Weights
from pallas_ops._core import binding
from pallas_ops._core.card import Card


@dataclasses.dataclass(frozen=True)
class Causal(binding.Op):
    """The outputs come before the carry, because the binding leaves to XLA a call whose first result is empty."""

    silu: bool

    def reference(self, data: Sequences, weights: Weights, *, save: bool = False) -> Sequence[jax.Array]:
        return reference.convolve(data, weights, silu=self.silu)

    def channels(self, data: Sequences, weights: Weights) -> Any:
        last = binding.Channels(-1, data.x.shape[-1])
        return Sequences(last, last, binding.WHOLE, binding.WHOLE, binding.WHOLE), last, last

    def _problem(self, data: Sequences, weights: Weights) -> Problem:
        (groups, batch, steps, channels), taps = data.x.shape, weights.kernel.shape[1]
        dtypes = data.x.dtype, weights.kernel.dtype
        has_segments = data.segment_ids is not None or data.resets is not None
        return Problem(groups, batch, steps, channels, taps, *dtypes, self.silu, has_segments)

    def limit(self, card: Card, data: Sequences, weights: Weights) -> str | None:
        return plan.limit(self._problem(data, weights))

    def slower(self, card: Card, data: Sequences, weights: Weights) -> str | None:
        return plan.slower(self._problem(data, weights))

    def plan(self, card: Card, data: Sequences, weights: Weights, wanted: Any) -> list[binding.Part]:
        chosen = plan.choose(card, self._problem(data, weights), backward=bool(wanted))
        return [binding.Part("backward" if wanted else "forward", chosen)]

    def forward(self, plans: Any, data: Sequences, weights: Weights, *, save: bool) -> list[jax.Array]:
        from pallas_ops._causal.kernels.forward import forward

        outputs, carry = forward(plans[0], data, weights)
        return [outputs, jnp.zeros_like(outputs[:, :, :0]) if carry is None else carry]

    def backward(self, plans: Any, data: Any, weights: Weights, residuals: Any, cotangents: Any, wanted: Any) -> Any:
        from pallas_ops._causal.kernels.backward import backward

        d_outputs, d_carry = cotangents
        return backward(plans[0], data, weights, d_outputs, d_carry if d_carry.size else None, wanted)

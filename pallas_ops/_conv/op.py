"""Binds the convolution kernels to JAX's transforms, and runs each pass on its kernel or on XLA."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._conv import plan, reference
from pallas_ops._conv.direct_plan import DirectPlan
from pallas_ops._conv.geometry import Pass
from pallas_ops._conv.reference import Settings
from pallas_ops._conv.rolling_plan import RollingPlan
from pallas_ops._core import binding, checks, path


class Weights(NamedTuple):
    kernel: Any
    bias: Any


def use_kernels(
    name: str, implementation: path.Implementation, settings: Settings, x: Any, kernel: Any, operands: Sequence[Any]
) -> bool:
    """Whether any pass runs on a kernel. `x` and `kernel` need only have the channels-last shapes and a dtype."""
    path.check_implementation(implementation)
    if limit := checks.shape_limit(x.shape, kernel.shape):
        return path.use_kernels(name, implementation, operands, limit=limit)
    conv = plan.forward_pass(settings, (1, math.prod(x.shape[:-3]), *x.shape[-3:]), kernel.shape, x.dtype)
    if 0 in (*conv.source_shape, *kernel.shape, *conv.target_shape):
        path.logger.info("%s runs on XLA: its input, its kernel or its output is empty", name)
        return False
    limit = plan.limit(settings, conv)
    slower = None if limit or implementation else plan.slower(conv, settings.precision)
    return path.use_kernels(name, implementation, operands, limit=limit, slower=slower)


def apply(
    implementation: path.Implementation, settings: Settings, x: jax.Array, kernel: jax.Array, bias: jax.Array | None
) -> jax.Array:
    strict = implementation == "mosaic"
    return binding.apply(Conv(settings, strict), x, Weights(kernel, bias), batch_ndim=x.ndim - 3, strict=strict)[0]


@dataclasses.dataclass(frozen=True)
class Conv(binding.Op):
    name = "conv2d"

    settings: Settings
    strict: bool  # whether every pass must run on a kernel

    def reference(self, data: jax.Array, weights: Weights) -> Sequence[jax.Array]:
        return [reference.convolve(self.settings, data, *weights)]

    def forward(self, data: jax.Array, weights: Weights, *, save: bool) -> tuple[list[jax.Array], list[jax.Array]]:
        conv = plan.forward_pass(self.settings, data.shape, weights.kernel.shape, data.dtype)
        chosen = self._choose("output", conv)
        y = _target(chosen, data, *weights) if chosen else self._on_xla(data, *weights)
        return [y.reshape(conv.target_shape)], []

    def backward(self, data: jax.Array, weights: Weights, residuals: Any, cotangents: Any, wanted: Any) -> Any:
        x, kernel, (dy,), (wants_x, wants) = data, weights.kernel, cotangents, wanted
        conv = plan.forward_pass(self.settings, x.shape, kernel.shape, x.dtype)
        for_x = self._choose("input gradient", conv.transposed()) if wants_x else None
        for_kernel = self._choose("kernel gradient", conv, is_gradient=True) if wants.kernel else None

        def on_xla(argument: int) -> jax.Array:
            return jax.vjp(self._on_xla, x, kernel)[1](dy)[argument]  # XLA drops the other gradient.

        dx = dkernel = None
        if for_x and for_kernel and (fused := plan.fused_backward(conv)):
            dx, dkernel = _both_gradients(fused, x, kernel, dy)
        else:
            if wants_x:
                dx = _target(for_x, dy, kernel, None) if for_x else on_xla(0)
            if wants.kernel:
                dkernel = _partial_gradients(for_kernel, x, dy).sum(1) if for_kernel else on_xla(1)
        dx, dkernel = (None if d is None else d.reshape(like.shape) for d, like in ((dx, x), (dkernel, kernel)))
        return dx, Weights(dkernel, jnp.sum(dy, (1, 2, 3), jnp.float32) if wants.bias else None)

    def _choose(self, what: str, conv: Pass, *, is_gradient: bool = False) -> plan.Plan | None:
        """The plan for a pass, or None to leave it to XLA."""
        choice = plan.choose(conv, self.settings.precision, is_gradient=is_gradient)
        if choice.slower and not self.strict:
            path.logger.debug("conv2d leaves its %s to XLA: %s", what, choice.slower)
            return None
        return choice.plan

    def _on_xla(self, *arrays: Any) -> jax.Array:
        convolve = functools.partial(reference.convolve, self.settings)
        if len(arrays[0]) > 1:
            return jax.vmap(convolve)(*arrays)
        return convolve(*jax.tree.map(lambda array: array[0], arrays))[None]


def _target(chosen: plan.Plan, source: jax.Array, kernel: jax.Array, bias: jax.Array | None) -> jax.Array:
    from pallas_ops._conv import direct_convolve, grouped_convolve, rolling

    if isinstance(chosen, RollingPlan):
        return rolling.run(chosen, source, weights=kernel, bias=bias)[0]
    if isinstance(chosen, DirectPlan):
        return direct_convolve.run(chosen, source, kernel, bias)
    return grouped_convolve.run(chosen, source, kernel, bias)


def _both_gradients(chosen: RollingPlan, x: jax.Array, kernel: jax.Array, dy: jax.Array) -> tuple[jax.Array, jax.Array]:
    from pallas_ops._conv import rolling

    dx, partials = rolling.run(chosen, dy, weights=kernel, partner=x)
    return dx, partials.sum(1)


def _partial_gradients(chosen: plan.Plan, x: jax.Array, dy: jax.Array) -> jax.Array:
    from pallas_ops._conv import direct_correlate, grouped_correlate, rolling

    if isinstance(chosen, RollingPlan):
        return rolling.run(chosen, x, partner=dy)[1]
    if isinstance(chosen, DirectPlan):
        return direct_correlate.run(chosen, x, dy)
    return grouped_correlate.run(chosen, x, dy)

"""Conformer's convolution modules and ConvNeXt. The two sides differ in the hook of their depthwise `nnx.Conv`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

import pallas_ops
from benchmarks.suites._training import Training, cross_entropy, initialised, tinted_images, training

_PHONES, _CLASSES = 64, 1000


def depthwise(width: int, window: tuple[int, ...], ours: bool, **options: Any) -> nnx.Conv:
    hook = pallas_ops.conv_general_dilated if ours else jax.lax.conv_general_dilated
    return nnx.Conv(width, width, window, feature_group_count=width, conv_general_dilated=hook, **options)


def mean_loss(model: Any, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    return cross_entropy(model(batch[0]), batch[1]).mean()


class ConvolutionModule(nnx.Module):
    def __init__(self, width: int, ours: bool, **options: Any) -> None:
        self.norm = nnx.LayerNorm(width, **options)
        self.expand = nnx.Linear(width, 2 * width, **options)
        self.depthwise = depthwise(width, (31,), ours, use_bias=False, **options)  # The batch norm has the bias.
        self.batch_norm = nnx.BatchNorm(width, **options)
        self.project = nnx.Linear(width, width, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        gated = nnx.glu(self.expand(self.norm(x)))
        return x + self.project(nnx.swish(self.batch_norm(self.depthwise(gated))))


def conformer(*, ours: bool, dtype: str, batch: int, time: int, width: int, modules: int) -> Training:
    def make(rngs: nnx.Rngs) -> nnx.Module:
        stack = [ConvolutionModule(width, ours, dtype=dtype, rngs=rngs) for _ in range(modules)]
        return nnx.Sequential(*stack, nnx.Linear(width, _PHONES, dtype=dtype, rngs=rngs))

    rng = np.random.default_rng(1)
    frames = [rng.standard_normal((batch, time, width), np.float32) for _ in range(2)]
    # A frame's label is the largest of the first features of the frame before it.
    batches = [(x.astype(dtype), np.roll(x[..., :_PHONES].argmax(-1), 1, axis=1).astype(np.int32)) for x in frames]
    return training(initialised(make), mean_loss, batches, ours=ours, learning_rate=1e-3)


class ConvNeXtBlock(nnx.Module):
    def __init__(self, width: int, ours: bool, **options: Any) -> None:
        self.depthwise = depthwise(width, (7, 7), ours, **options)
        self.norm = nnx.LayerNorm(width, **options)
        self.expand = nnx.Linear(width, 4 * width, **options)
        self.project = nnx.Linear(4 * width, width, **options)
        self.layer_scale = nnx.Param(jax.numpy.zeros(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.project(nnx.gelu(self.expand(self.norm(self.depthwise(x)))))
        return x + y * self.layer_scale[None, None, None].astype(y.dtype)


def convnext(
    *, ours: bool, dtype: str, batch: int, size: int, widths: Sequence[int], depths: Sequence[int]
) -> Training:
    def make(rngs: nnx.Rngs) -> nnx.Module:
        options: dict[str, Any] = {"dtype": dtype, "rngs": rngs}
        layers: list[Any] = [nnx.Conv(3, widths[0], (4, 4), 4, **options), nnx.LayerNorm(widths[0], **options)]
        for previous, width, depth in zip((None, *widths), widths, depths, strict=False):
            if previous:
                layers += [nnx.LayerNorm(previous, **options), nnx.Conv(previous, width, (2, 2), 2, **options)]
            layers += [ConvNeXtBlock(width, ours, **options) for _ in range(depth)]
        head = [nnx.LayerNorm(widths[-1], **options), nnx.Linear(widths[-1], _CLASSES, **options)]
        return nnx.Sequential(*layers, lambda x: x.mean((1, 2)), *head)

    # The paper starts the layer scale at 1e-6, which would hide the blocks from so short a loss curve.
    model = initialised(make, layer_scale=0.1)
    return training(model, mean_loss, tinted_images(batch, size, dtype), ours=ours, learning_rate=2e-5)

"""Conformer's convolution modules, ConvNeXt and a MedNeXt-style U-Net. Ours changes the depthwise layers' hook."""

import functools
from collections.abc import Callable, Sequence
from typing import Unpack

import jax
import numpy as np
from flax import nnx

import pallas_ops
from benchmarks.models import Training
from benchmarks.models.training import Options, cross_entropy, initialised, tinted_images, training
from benchmarks.rows import OURS

_PHONES, _CLASSES, _TISSUES = 64, 1000, 4
_RESAMPLINGS: dict[str, dict[str, object]] = {
    "": {},
    "down": {"strides": 2},
    "up": {"input_dilation": 2, "padding": [(2, 1)] * 3},
}


def _depthwise(width: int, window: tuple[int, ...], side: str) -> Callable[..., nnx.Conv]:
    hook = pallas_ops.conv_general_dilated if side == OURS else jax.lax.conv_general_dilated
    return functools.partial(nnx.Conv, width, width, window, feature_group_count=width, conv_general_dilated=hook)


def _loss(model: nnx.Sequential, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    inputs, labels = batch
    return cross_entropy(model(inputs), labels).mean()


class ConvolutionModule(nnx.Module):
    def __init__(self, width: int, side: str, **options: Unpack[Options]) -> None:
        self.norm = nnx.LayerNorm(width, **options)
        self.expand = nnx.Linear(width, 2 * width, **options)
        self.depthwise = _depthwise(width, (31,), side)(use_bias=False, **options)  # The norm has the bias.
        self.batch_norm = nnx.BatchNorm(width, **options)
        self.project = nnx.Linear(width, width, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        gated = nnx.glu(self.expand(self.norm(x)))
        return x + self.project(nnx.swish(self.batch_norm(self.depthwise(gated))))


def conformer(side: str, dtype: str, *, batch: int, time: int, width: int, modules: int) -> Training:
    def make(rngs: nnx.Rngs) -> nnx.Sequential:
        stack = [ConvolutionModule(width, side, dtype=dtype, rngs=rngs) for _ in range(modules)]
        return nnx.Sequential(*stack, nnx.Linear(width, _PHONES, dtype=dtype, rngs=rngs))

    rng = np.random.default_rng(1)
    frames = [rng.standard_normal((batch, time, width), np.float32) for _ in range(2)]
    # A frame's label is the largest of the first features of the frame before it.
    batches = [(x.astype(dtype), np.roll(x[..., :_PHONES].argmax(-1), 1, axis=1).astype(np.int32)) for x in frames]
    return training(initialised(make), _loss, batches, ours=side == OURS, learning_rate=1e-3)


class ConvNeXtBlock(nnx.Module):
    def __init__(self, width: int, side: str, **options: Unpack[Options]) -> None:
        self.depthwise = _depthwise(width, (7, 7), side)(**options)
        self.norm = nnx.LayerNorm(width, **options)
        self.expand = nnx.Linear(width, 4 * width, **options)
        self.project = nnx.Linear(4 * width, width, **options)
        self.layer_scale = nnx.Param(jax.numpy.zeros(width))

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.project(nnx.gelu(self.expand(self.norm(self.depthwise(x)))))
        return x + y * self.layer_scale[None, None, None].astype(y.dtype)


def convnext(side: str, dtype: str, *, batch: int, size: int, widths: Sequence[int], depths: Sequence[int]) -> Training:
    def make(rngs: nnx.Rngs) -> nnx.Sequential:
        options = Options(dtype=dtype, rngs=rngs)
        stem = nnx.Conv(3, widths[0], (4, 4), 4, **options)
        layers: list[Callable[[jax.Array], jax.Array]] = [stem, nnx.LayerNorm(widths[0], **options)]
        for previous, width, depth in zip((None, *widths), widths, depths, strict=False):
            if previous:
                layers += [nnx.LayerNorm(previous, **options), nnx.Conv(previous, width, (2, 2), 2, **options)]
            layers += [ConvNeXtBlock(width, side, **options) for _ in range(depth)]
        head = [nnx.LayerNorm(widths[-1], **options), nnx.Linear(widths[-1], _CLASSES, **options)]
        return nnx.Sequential(*layers, lambda x: x.mean((1, 2)), *head)

    # The paper starts the layer scale at 1e-6, which would hide the blocks from so short a loss curve.
    model = initialised(make, layer_scale=0.1)
    return training(model, _loss, tinted_images(batch, size, dtype), ours=side == OURS, learning_rate=2e-5)


class MedNeXtBlock(nnx.Module):
    """A depthwise 3×3×3 layer, which may halve or double the volume, and an inverted bottleneck."""

    def __init__(self, width: int, out: int, side: str, resampling: str = "", **options: Unpack[Options]) -> None:
        self.is_residual = not resampling
        self.depthwise = _depthwise(width, (3, 3, 3), side)(**_RESAMPLINGS[resampling], **options)
        self.norm = nnx.LayerNorm(width, **options)
        self.expand = nnx.Linear(width, 2 * width, **options)
        self.project = nnx.Linear(2 * width, out, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.project(nnx.gelu(self.expand(self.norm(self.depthwise(x)))))
        return x + y if self.is_residual else y


class Level(nnx.Module):
    """A block on each side of the coarser levels, which a skip connection bridges."""

    def __init__(self, widths: Sequence[int], side: str, **options: Unpack[Options]) -> None:
        width, *coarser = widths
        self.before, self.after = (MedNeXtBlock(width, width, side, **options) for _ in range(2))
        self.is_coarsest = not coarser
        if coarser:
            down = MedNeXtBlock(width, coarser[0], side, "down", **options)
            up = MedNeXtBlock(coarser[0], width, side, "up", **options)
            self.coarser = nnx.Sequential(down, Level(coarser, side, **options), up)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.before(x)
        return self.after(x if self.is_coarsest else x + self.coarser(x))


def mednext(side: str, dtype: str, *, batch: int, size: int, widths: Sequence[int]) -> Training:
    def make(rngs: nnx.Rngs) -> nnx.Sequential:
        options = Options(dtype=dtype, rngs=rngs)
        stem = nnx.Linear(_TISSUES, widths[0], **options)
        head = nnx.Linear(widths[0], _TISSUES, **options)
        return nnx.Sequential(stem, Level(widths, side, **options), head)

    rng = np.random.default_rng(1)
    scans = [rng.standard_normal((batch, size, size, size, _TISSUES), np.float32) for _ in range(2)]
    # A voxel's label is its largest channel.
    batches = [(x.astype(dtype), x.argmax(-1).astype(np.int32)) for x in scans]
    return training(initialised(make), _loss, batches, ours=side == OURS, learning_rate=1e-3)

"""A MedNeXt-style U-Net for volumes. The two sides differ in the hook of their depthwise `nnx.Conv`."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from benchmarks.suites._convolutional_models import depthwise, mean_loss
from benchmarks.suites._training import Training, initialised, training

_TISSUES = 4


class Block(nnx.Module):
    """A depthwise 3×3×3 layer, which may halve or double the volume, and an inverted bottleneck."""

    def __init__(self, width: int, out: int, ours: bool, resampling: dict[str, Any], **options: Any) -> None:
        self.is_residual = not resampling
        self.depthwise = depthwise(width, (3, 3, 3), ours, **resampling, **options)
        self.norm = nnx.LayerNorm(width, **options)
        self.expand = nnx.Linear(width, 2 * width, **options)
        self.project = nnx.Linear(2 * width, out, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        y = self.project(nnx.gelu(self.expand(self.norm(self.depthwise(x)))))
        return x + y if self.is_residual else y


class Level(nnx.Module):
    """A block on each side of the coarser levels, which a skip connection bridges."""

    def __init__(self, widths: Sequence[int], ours: bool, **options: Any) -> None:
        width, *coarser = widths
        self.before, self.after = (Block(width, width, ours, {}, **options) for _ in range(2))
        self.is_coarsest = not coarser
        if coarser:
            down = Block(width, coarser[0], ours, {"strides": 2}, **options)
            up = Block(coarser[0], width, ours, {"input_dilation": 2, "padding": [(2, 1)] * 3}, **options)
            self.coarser = nnx.Sequential(down, Level(coarser, ours, **options), up)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.before(x)
        return self.after(x if self.is_coarsest else x + self.coarser(x))


def mednext(*, ours: bool, dtype: str, batch: int, size: int, widths: Sequence[int]) -> Training:
    def make(rngs: nnx.Rngs) -> nnx.Module:
        options: dict[str, Any] = {"dtype": dtype, "rngs": rngs}
        stem, head = nnx.Linear(_TISSUES, widths[0], **options), nnx.Linear(widths[0], _TISSUES, **options)
        return nnx.Sequential(stem, Level(widths, ours, **options), head)

    rng = np.random.default_rng(1)
    scans = [rng.standard_normal((batch, size, size, size, _TISSUES), np.float32) for _ in range(2)]
    batches = [
        (x.astype(dtype), x.argmax(-1).astype(np.int32)) for x in scans
    ]  # A voxel's label is its largest channel.
    return training(initialised(make), mean_loss, batches, ours=ours, learning_rate=1e-3)

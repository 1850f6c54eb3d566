"""A U-Net of Flax's own layers, with a max pooling between its levels. Ours differs in `accelerate` alone."""

from collections.abc import Sequence
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import pallas_ops
from benchmarks.models import Training
from benchmarks.models.training import Options, cross_entropy, initialised, training
from benchmarks.rows import OURS

_COLOURS = 3


def _block(features: int, width: int, **options: Unpack[Options]) -> nnx.Sequential:
    def layer(features: int) -> nnx.Sequential:
        convolution = nnx.Conv(features, width, (3, 3), use_bias=False, **options)
        return nnx.Sequential(convolution, nnx.BatchNorm(width, **options), nnx.relu)

    return nnx.Sequential(layer(features), layer(width))


class Level(nnx.Module):
    """A block on each side of the coarser levels, which a skip connection bridges."""

    def __init__(self, features: int, widths: Sequence[int], **options: Unpack[Options]) -> None:
        width, *coarser = widths
        self.before = _block(features, width, **options)
        self.is_coarsest = not coarser
        if coarser:
            self.coarser = Level(width, coarser, **options)
            self.up = nnx.ConvTranspose(coarser[0], width, (2, 2), (2, 2), **options)
            self.after = _block(2 * width, width, **options)

    def __call__(self, x: jax.Array) -> jax.Array:
        x = self.before(x)
        if self.is_coarsest:
            return x
        coarse = self.coarser(nnx.max_pool(x, (2, 2), (2, 2)))
        return self.after(jnp.concatenate([x, self.up(coarse)], -1))


def _loss(model: nnx.Sequential, batch: tuple[jax.Array, jax.Array]) -> jax.Array:
    images, labels = batch
    return cross_entropy(model(images), labels).mean()


def flax_unet(side: str, dtype: str, *, batch: int, size: int, widths: Sequence[int]) -> Training:
    def make(rngs: nnx.Rngs) -> nnx.Sequential:
        options = Options(dtype=dtype, rngs=rngs)
        return nnx.Sequential(Level(_COLOURS, widths, **options), nnx.Linear(widths[0], _COLOURS, **options))

    rng = np.random.default_rng(1)
    images = [rng.standard_normal((batch, size, size, _COLOURS), np.float32) for _ in range(2)]
    # A pixel's label is its largest channel.
    batches = [(x.astype(dtype), x.argmax(-1).astype(np.int32)) for x in images]
    loss = pallas_ops.accelerate(_loss) if side == OURS else _loss
    return training(initialised(make), loss, batches, ours=False, learning_rate=1e-3)

"""Adaptive average pooling, forward and backward, beside PyTorch and XLA's averaging matrices."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops
from benchmarks import timing
from benchmarks.case import workloads
from benchmarks.contest import DTYPES, Contest, Entry, Function
from benchmarks.rows import OURS, Row
from benchmarks.values import Inputs, Normal

FIRST = "first"  # the variant with channels first


def _averaging_matrix(n: int, m: int) -> np.ndarray:
    positions = np.arange(n)
    outputs = np.arange(m)[:, None]
    inside = (positions >= outputs * n // m) & (positions * m < (outputs + 1) * n)
    return inside / inside.sum(1, keepdims=True)


def _matrix_pool(x: jax.Array, size: tuple[int, int], channels_first: bool) -> jax.Array:
    """The usual way to pool adaptively in JAX."""
    axes = (2, 3) if channels_first else (1, 2)
    if size == (1, 1):
        return x.mean(axes, keepdims=True)
    matrices = [_averaging_matrix(x.shape[axis], m).astype(x.dtype) for axis, m in zip(axes, size, strict=True)]
    return jnp.einsum("bchw,ih,jw->bcij" if channels_first else "bhwc,ih,jw->bijc", x, *matrices)


@dataclasses.dataclass(frozen=True)
class Pool(Contest):
    x: Sequence[int]  # channels last
    out: Sequence[int]

    def _shapes(self, channels_first: bool) -> list[tuple[int, ...]]:
        """Of the input and of the output."""
        batch, *spatial, channels = self.x
        return [(batch, channels, *s) if channels_first else (batch, *s, channels) for s in (spatial, self.out)]

    def floor_us(self) -> float:
        """Each pass reads one array and writes the other."""
        return 2 * sum(map(math.prod, self._shapes(False))) * jnp.dtype(self.dtype).itemsize / timing.COPY_BYTES_PER_US

    def entries(self) -> list[Entry]:
        x_shape, y_shape = self._shapes(self.variant == FIRST)
        copies = timing.copies_for(self.floor_us() / 2)

        def forward(pool: Function, x: jax.Array) -> jax.Array:
            return pool(x, tuple(self.out), channels_first=self.variant == FIRST)

        def backward(pool: Function, cotangent: jax.Array) -> jax.Array:
            return jax.vjp(functools.partial(forward, pool), jnp.zeros(x_shape, self.dtype))[1](cotangent)[0]

        entries = []
        for part, run, shape in (("forward", forward, x_shape), ("backward", backward, y_shape)):
            peer = Entry("XLA", functools.partial(run, _matrix_pool), Inputs(Normal(shape, self.dtype)), copies, part)
            ours = functools.partial(run, pallas_ops.adaptive_avg_pool2d)
            entries += [Entry(OURS, ours, peer.inputs, copies, part, expected=[peer]), peer]
        return entries

    def measure_torch(self, row: Row) -> None:
        import torch

        layout = torch.contiguous_format if self.variant == FIRST else torch.channels_last

        def draw(shape: tuple[int, ...]) -> torch.Tensor:
            return timing.torch_normal(shape, self.dtype).contiguous(memory_format=layout)

        def forward(x: torch.Tensor, _cotangent: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.adaptive_avg_pool2d(x, (self.out[0], self.out[1]))

        def both(x: torch.Tensor, cotangent: torch.Tensor) -> Sequence[torch.Tensor]:
            x = x.detach().requires_grad_()
            return torch.autograd.grad(forward(x, cotangent), x, cotangent)

        # A graph has no dispatch to hide, so a few inputs, to keep each out of the L2 cache, are enough.
        sets = [list(map(draw, self._shapes(True))) for _ in range(min(4, timing.copies_for(2 * self.floor_us())))]
        first, total = (timing.torch_us([functools.partial(f, *args) for args in sets]) for f in (forward, both))
        row.record("PyTorch", forward=first, backward=total - first)


_CASES = [
    Pool(name, dtype, spec["x"], spec["out"], variant=variant, headline="`adaptive_avg_pool2d`")
    for variant in ("", FIRST)
    for group, dtypes in (("pool", DTYPES), ("pool_untuned", DTYPES[:1]))
    for name, spec in workloads(group).items()
    for dtype in dtypes
]
TABLES = {"pool": _CASES}

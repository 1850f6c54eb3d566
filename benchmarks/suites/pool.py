"""Pooling, forward and backward, beside PyTorch and the usual ways in XLA."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops
from benchmarks import timing
from benchmarks.case import workloads
from benchmarks.contest import DTYPES, Contest, Entry, Function, with_gradients
from benchmarks.rows import OURS, Row
from benchmarks.values import Inputs, Normal

FIRST = "first"  # the variant with channels first


def _averaging_matrix(n: int, m: int) -> np.ndarray:
    positions = np.arange(n)
    outputs = np.arange(m)[:, None]
    inside = (positions >= outputs * n // m) & (positions * m < (outputs + 1) * n)
    return inside / inside.sum(1, keepdims=True)


def _matrix_pool(x: jax.Array, size: Sequence[int], axes: Sequence[int]) -> jax.Array:
    """The usual way to average adaptively in JAX: a mean of disjoint windows, or else a matrix for each axis."""
    if all(x.shape[axis] % m == 0 for axis, m in zip(axes, size, strict=True)):
        split = [length for axis, m in zip(axes, size, strict=True) for length in (m, x.shape[axis] // m)]
        windows = x.reshape(*x.shape[: axes[0]], *split, *x.shape[axes[-1] + 1 :])
        return windows.mean([axes[0] + 2 * number + 1 for number in range(len(axes))])
    old, new = "dhw"[-len(axes) :], "ijk"[-len(axes) :]
    layout = "b{}c" if axes[0] == 1 else "bc{}"
    terms = [layout.format(old), *(output + position for output, position in zip(new, old, strict=True))]
    matrices = [_averaging_matrix(x.shape[axis], m).astype(x.dtype) for axis, m in zip(axes, size, strict=True)]
    return jnp.einsum(f"{','.join(terms)}->{layout.format(new)}", x, *matrices)


@dataclasses.dataclass(frozen=True)
class Pool(Contest):
    """Adaptive windows if there is an `out`, and else the same fixed window along each axis."""

    x: Sequence[int]  # channels last
    out: Sequence[int] = ()
    kind: Literal["avg", "max"] = "avg"
    window: int = 1
    stride: int = 1
    padding: int = 0

    @property
    def _rank(self) -> int:
        return len(self.x) - 2

    def _shapes(self, channels_first: bool) -> list[tuple[int, ...]]:
        """Of the input and of the output."""
        batch, *spatial, channels = self.x
        pooled = self.out or [(n + 2 * self.padding - self.window) // self.stride + 1 for n in spatial]
        return [(batch, channels, *s) if channels_first else (batch, *s, channels) for s in (spatial, pooled)]

    def floor_us(self) -> float:
        """Each pass reads one array and writes the other. The gradient of a maximum also reads the input."""
        inputs, outputs = map(math.prod, self._shapes(False))
        elements = (3 if self.kind == "max" else 2) * inputs + 2 * outputs
        return elements * jnp.dtype(self.dtype).itemsize / timing.COPY_BYTES_PER_US

    def _ours(self, x: jax.Array, implementation: Literal["xla"] | None = None) -> jax.Array:
        options = {"channels_first": self.variant == FIRST, "implementation": implementation}
        if self.out:
            return getattr(pallas_ops, f"adaptive_{self.kind}_pool{self._rank}d")(x, tuple(self.out), **options)
        arguments = ([own] * self._rank for own in (self.window, self.stride, (self.padding, self.padding)))
        return getattr(pallas_ops, f"{self.kind}_pool")(x, *arguments, **options)

    def _on_xla(self, x: jax.Array) -> jax.Array:
        axes = range(2, x.ndim) if self.variant == FIRST else range(1, x.ndim - 1)
        if self.out:  # JAX has no usual way to take an adaptive maximum.
            return _matrix_pool(x, self.out, axes) if self.kind == "avg" else self._ours(x, "xla")
        window = [self.window if axis in axes else 1 for axis in range(x.ndim)]
        strides = [self.stride if axis in axes else 1 for axis in range(x.ndim)]
        padding = [(self.padding, self.padding) if axis in axes else (0, 0) for axis in range(x.ndim)]
        if self.kind == "max":
            return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)
        return lax.reduce_window(x, 0.0, lax.add, window, strides, padding) / math.prod(window)

    def entries(self) -> list[Entry]:
        x, cotangent = (Normal(shape, self.dtype) for shape in self._shapes(self.variant == FIRST))
        if self.kind == "max":  # Its backward pass cannot run alone.
            peer = Entry(
                "XLA", with_gradients(self._on_xla), Inputs([x], cotangent), timing.copies_for(self.floor_us())
            )
            return [Entry(OURS, with_gradients(self._ours), peer.inputs, peer.copies, expected=[peer]), peer]

        def forward(pool: Function, array: jax.Array) -> jax.Array:
            return pool(array)

        def backward(pool: Function, array: jax.Array) -> jax.Array:
            return jax.vjp(pool, jnp.zeros(x.shape, self.dtype))[1](array)[0]

        entries = []
        copies = timing.copies_for(self.floor_us() / 2)
        for part, run, given in (("forward", forward, x), ("backward", backward, cotangent)):
            peer = Entry("XLA", functools.partial(run, self._on_xla), Inputs(given), copies, part)
            ours = functools.partial(run, self._ours)
            entries += [Entry(OURS, ours, peer.inputs, copies, part, expected=[peer]), peer]
        return entries

    def _torch_us(self, channels_first: bool) -> tuple[float, float]:
        """Of the forward pass, and of both."""
        import torch

        def draw(shape: tuple[int, ...]) -> torch.Tensor:
            drawn = timing.torch_normal(shape, self.dtype)
            return drawn if channels_first else drawn.movedim(-1, 1)

        def forward(x: torch.Tensor, _cotangent: torch.Tensor) -> torch.Tensor:
            name = f"{self.kind}_pool{self._rank}d"
            if self.out:
                return getattr(torch.nn.functional, f"adaptive_{name}")(x, tuple(self.out))
            return getattr(torch.nn.functional, name)(x, self.window, self.stride, self.padding)

        def both(x: torch.Tensor, cotangent: torch.Tensor) -> Sequence[torch.Tensor]:
            x = x.detach().requires_grad_()
            return torch.autograd.grad(forward(x, cotangent), x, cotangent)

        # A graph has no dispatch to hide, so a few inputs, to keep each out of the L2 cache, are enough.
        copies = min(4, timing.copies_for(2 * self.floor_us()))
        sets = [list(map(draw, self._shapes(channels_first))) for _ in range(copies)]
        first, total = (timing.torch_us([functools.partial(f, *args) for args in sets]) for f in (forward, both))
        return first, total

    def _torch_layouts(self) -> list[bool]:
        """For each layout in which PyTorch is timed, whether its channels come first."""
        return [self.variant == FIRST]

    def measure_torch(self, row: Row) -> None:
        first, total = min(map(self._torch_us, self._torch_layouts()), key=lambda times: times[1])
        if self.kind == "max":
            row.record("PyTorch", us=total)
        else:
            row.record("PyTorch", forward=first, backward=total - first)


class FamilyPool(Pool):
    """PyTorch lacks channels-last kernels for some of these, so it may take either layout against our usual one."""

    def _torch_layouts(self) -> list[bool]:
        return [True] if self.variant == FIRST else [False, True]


TABLES = {
    "pool": [
        Pool(name, dtype, **spec, variant=variant, headline="`adaptive_avg_pool2d`")
        for variant in ("", FIRST)
        for group, dtypes in (("pool", DTYPES), ("pool_untuned", DTYPES[:1]))
        for name, spec in workloads(group).items()
        for dtype in dtypes
    ],
    "windows": [
        FamilyPool(name, "bfloat16", **spec, variant=variant, headline="Max pooling and the other windows")
        for variant in ("", FIRST)
        for name, spec in workloads("windows").items()
    ],
}

"""The short causal convolution, forward and backward, beside a sum of shifted slices in JAX and in `torch.compile`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops
from benchmarks import timing
from benchmarks.case import workloads
from benchmarks.contest import DTYPES, Contest, Entry, Function, with_gradients
from benchmarks.rows import OURS, Row
from benchmarks.values import Inputs, Normal
from pallas_ops._core.trees import PyTree

if TYPE_CHECKING:
    import torch

ALL_OPTIONS, ONE_STEP = "all options", "one step"
_DECODING_ROWS = 64
_DOCUMENT_STEPS = 400  # on average


def shifted_sum[A: (jax.Array, "torch.Tensor")](
    xp: ModuleType, silu: Callable[[A], A] | None, x: A, kernel: A, *optional: A | None
) -> tuple[A, A]:
    """What models write today, for `xp` JAX's NumPy or PyTorch. Returns the outputs, and the last inputs."""
    bias, carry, ids, lengths = optional
    steps = x.shape[1]
    history = len(kernel) - 1
    inputs = xp.concatenate([xp.zeros_like(x[:, :history]) if carry is None else carry, x], 1)
    earlier = None if ids is None else xp.concatenate([ids[:, :1]] * history + [ids], 1)
    y = x * kernel[history][None, None]
    for tap in range(history):
        shifted = inputs[:, tap : tap + steps]
        if earlier is not None:
            shifted = xp.where((earlier[:, tap : tap + steps] == ids)[..., None], shifted, 0)
        y = y + shifted * kernel[tap][None, None]
    y = y if bias is None else y + bias[None, None]
    y = silu(y) if silu else y
    if lengths is not None:
        y = xp.where((xp.cumsum(xp.ones_like(ids), 1) <= lengths[:, None])[..., None], y, 0)
    return y, inputs[:, steps:]


@dataclasses.dataclass(frozen=True)
class Causal(Contest):
    x: Sequence[int]
    taps: int
    bias: bool
    silu: bool
    segments: bool

    def floor_us(self) -> float:
        arrays = 2 * self.taps if self.variant == ONE_STEP else 5
        return arrays * math.prod(self.x) * jnp.dtype(self.dtype).itemsize / timing.COPY_BYTES_PER_US

    def bound(self) -> float:
        """The peer rounds each term to its dtype, so this is a check of the windows. The tests check rounding."""
        return 1e-4 if self.dtype == "float32" else 4e-2

    def _arrays(self) -> list[Normal | None]:
        """`x`, the kernel, the bias, the initial carry and the cotangent."""
        batch, _, channels = self.x
        x = Normal(tuple(self.x), self.dtype)
        bias = Normal((channels,), self.dtype) if self.bias else None
        carry = Normal((batch, self.taps - 1, channels), self.dtype) if self.variant else None
        return [x, Normal((self.taps, channels), self.dtype), bias, carry, x]

    def _masks(self) -> list[np.ndarray | None]:
        """The segment ids and the lengths. Rows are nearly full, since the kernels do not read the padding."""
        batch, steps, _ = self.x
        rng = np.random.default_rng(0)
        ids = np.cumsum(rng.random((batch, steps)) * _DOCUMENT_STEPS < 1, 1, np.int32)
        lengths = steps - rng.integers(4, size=batch, dtype=np.int32)
        return [ids if self.segments else None, lengths if self.variant == ALL_OPTIONS else None]

    def entries(self) -> list[Entry]:
        def ours(*args: jax.Array) -> PyTree:
            x, kernel, bias, carry, ids, lengths = args
            layer = functools.partial(pallas_ops.causal_conv1d, activation="silu" if self.silu else None)
            return layer(x, kernel, bias, initial_carry=carry, segment_ids=ids, seq_lengths=lengths)[::-1]

        def passes(layer: Function, masks: PyTree, *arrays: PyTree) -> PyTree:
            *operands, cotangent = arrays
            if self.variant == ONE_STEP:
                return layer(*operands, *masks)
            return with_gradients(lambda *moving: layer(*moving, *masks)[0])(operands, cotangent)

        inputs = Inputs(self._masks(), *self._arrays())
        copies = timing.copies_for(self.floor_us())
        slices = functools.partial(shifted_sum, jnp, jax.nn.silu if self.silu else None)
        peer = Entry("shifted slices", functools.partial(passes, slices), inputs, copies)
        return [Entry(OURS, functools.partial(passes, ours), inputs, copies, expected=[peer]), peer]

    def measure_torch(self, row: Row) -> None:
        """Of the bfloat16 workloads alone, because each takes seconds to compile while the GPU waits."""
        if self.variant or self.dtype != "bfloat16":
            return
        import torch

        *arrays, cotangent = jax.tree.map(lambda like: timing.torch_normal(like.shape, like.dtype), self._arrays())
        masks = jax.tree.map(lambda mask: torch.from_numpy(mask).to(cotangent.device), self._masks())
        silu = torch.nn.functional.silu if self.silu else None
        layer = torch.compile(lambda *args: shifted_sum(torch, silu, *args)[0], dynamic=False)

        def both() -> Sequence[torch.Tensor]:
            moving = [None if array is None else array.detach().requires_grad_() for array in arrays]
            return torch.autograd.grad(layer(*moving, *masks), [m for m in moving if m is not None], cotangent)

        row.record("torch.compile", us=timing.torch_us([both]))


_PLAIN = [
    Causal(name, dtype, **spec, headline="`causal_conv1d`")
    for name, spec in workloads("causal").items()
    for dtype in DTYPES
]
_VARIANTS = [
    dataclasses.replace(_PLAIN[0], variant=ALL_OPTIONS, segments=True),
    dataclasses.replace(_PLAIN[0], variant=ONE_STEP, x=(_DECODING_ROWS, 1, _PLAIN[0].x[-1])),
]
TABLES = {"causal": _PLAIN + _VARIANTS}

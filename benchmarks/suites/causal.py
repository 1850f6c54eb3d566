"""The short causal convolution, forward and backward, beside a sum of shifted slices in JAX and in `torch.compile`."""

import dataclasses
import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import tables, timing
from benchmarks.case import Case, Row, compile_check, speedup_over, workloads
from pallas_ops import causal_conv1d

DTYPES = ("bfloat16", "float32")
ALL_OPTIONS, ONE_STEP = "all options", "one step"
_DECODING_ROWS = 64
_DOCUMENT_STEPS = 400  # on average


def shifted_sum(
    xp: Any, silu: Any, x: Any, kernel: Any, bias: Any, carry: Any, ids: Any, lengths: Any
) -> tuple[Any, Any]:
    """What models write today, for `xp` JAX's NumPy or PyTorch. Returns the outputs, and the last inputs."""
    steps, history = x.shape[1], len(kernel) - 1
    inputs = xp.concatenate([xp.zeros_like(x[:, :history]) if carry is None else carry, x], 1)
    earlier = None if ids is None else xp.concatenate([*[ids[:, :1]] * history, ids], 1)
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
class CausalCase(Case):
    shape: tuple[int, ...]
    taps: int
    bias: bool
    silu: bool
    segments: bool
    option: str = ""

    @property
    def variant(self) -> str:
        return self.option

    @property
    def floor_us(self) -> float:
        arrays = 2 * self.taps if self.option == ONE_STEP else 5
        return arrays * math.prod(self.shape) * jnp.dtype(self.dtype).itemsize / timing.COPY_BYTES_PER_US

    def shapes(self) -> list[Any]:
        """Of `x`, the kernel, the bias, the initial carry and the cotangent."""
        batch, _, channels = self.shape
        bias, carry = (channels,) if self.bias else None, (batch, self.taps - 1, channels) if self.option else None
        return [self.shape, (self.taps, channels), bias, carry, self.shape]

    def masks(self) -> list[Any]:
        """The segment ids and the lengths. Rows are nearly full, since the kernels do not read the padding."""
        (batch, steps, _), rng = self.shape, np.random.default_rng(0)
        ids = np.cumsum(rng.random((batch, steps)) * _DOCUMENT_STEPS < 1, 1, np.int32)
        lengths = steps - rng.integers(4, size=batch, dtype=np.int32)
        return [ids if self.segments else None, lengths if self.option == ALL_OPTIONS else None]

    def prepare(self) -> Callable[[], Row]:
        def ours(x: Any, kernel: Any, bias: Any, carry: Any, ids: Any, lengths: Any) -> Any:
            options = {"initial_carry": carry, "segment_ids": ids, "seq_lengths": lengths}
            return causal_conv1d(x, kernel, bias, activation="silu" if self.silu else None, **options)[::-1]

        def passes(layer: Callable[..., Any], masks: Any, *arrays: Any) -> Any:
            if self.option == ONE_STEP:
                return layer(*arrays[:-1], *masks)
            y, pull_back = jax.vjp(lambda *moving: layer(*moving, *masks)[0], *arrays[:-1])
            return y, pull_back(arrays[-1])

        # Starting the backend and importing Pallas are paid once in a process, and are no workload's compile time.
        jax.devices()
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
        types, masks = [shape and jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes()], self.masks()
        layers: dict[str, Any] = {
            "ours": ours,
            "slices": functools.partial(shifted_sum, jnp, self.silu and jax.nn.silu),
        }
        copies, timed = timing.copies_for(self.floor_us), [who for who in layers if who in self.contenders]
        programs = {
            who: timing.Program.compile(
                functools.partial(passes, layer), [masks, *types], copies if who in timed else 1, tuned=who in timed
            )
            for who, layer in layers.items()
        }
        make, results = timing.random_maker(types), programs["ours"].result_types()[0]
        # The peer rounds each term to its dtype, so this is a check of the windows. The tests check rounding.
        check = compile_check(results, results, 1e-4 if self.dtype == "float32" else 4e-2)

        def measure() -> Row:
            sets = [(jax.device_put(masks), *make(seed)) for seed in range(copies)]
            row = {
                "compile_s": programs["ours"].compile_seconds,
                "error": check(*(p(sets)[0] for p in programs.values())),
            }
            return row | {who: programs[who].time_us(sets) for who in timed}

        return measure

    def measure_torch(self) -> Row:
        """Of the bfloat16 workloads alone, because each takes seconds to compile while the GPU waits."""
        if self.option or self.dtype != "bfloat16":
            return {}
        import torch

        *arrays, cotangent = (s and torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in self.shapes())
        masks = [None if mask is None else torch.from_numpy(mask).cuda() for mask in self.masks()]
        silu = torch.nn.functional.silu if self.silu else None
        layer = torch.compile(lambda *args: shifted_sum(torch, silu, *args)[0], dynamic=False)

        def both() -> Any:
            moving = [None if array is None else array.detach().requires_grad_() for array in arrays]
            return torch.autograd.grad(layer(*moving, *masks), [m for m in moving if m is not None], cotangent)

        return {"torch": timing.torch_us([both])}

    def summarise(self, row: Row) -> Row:
        peer = min(row.get(who, math.inf) for who in ("slices", "torch"))
        return {"floor": self.floor_us, **speedup_over(peer, row["ours"])}


def cases() -> list[Case]:
    plain = [
        CausalCase(name, dtype, tuple(spec["x"]), spec["taps"], spec["bias"], spec["silu"], spec["segments"])
        for name, spec in workloads("causal").items()
        for dtype in DTYPES
    ]
    first = plain[0]
    return [
        *plain,
        dataclasses.replace(first, option=ALL_OPTIONS, segments=True),
        dataclasses.replace(first, option=ONE_STEP, shape=(_DECODING_ROWS, 1, first.shape[-1])),
    ]


def report(rows: list[Row]) -> str:
    columns = {
        "Workload": lambda row: ", ".join(row[key] for key in ("workload", "variant") if key in row),
        "Dtype": "dtype",
        "pallas_ops, µs": "ours",
        "Shifted sum, µs": "slices",
        "torch.compile, µs": "torch",
        "H100 floor, µs": "floor",
        "Compile, s": "compile_s",
        "Speed-up": tables.speedup,
    }
    return tables.table(rows, columns)

"""Adaptive average pooling, forward and backward, beside PyTorch and XLA's averaging matrices."""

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
from pallas_ops import adaptive_avg_pool2d

DTYPES = ("bfloat16", "float32")
PASSES = ("forward", "backward")
NEARBY = {  # shapes that no plan was tuned for
    "psp-3": {"x": [16, 60, 60, 1024], "out": [3, 3]},
    "vgg-odd": {"x": [200, 15, 11, 520], "out": [6, 7]},
    "rgb-wide": {"x": [48, 427, 641, 3], "out": [299, 299]},
}
FIRST = "/first"  # ends the name of a workload's channels-first twin


def averaging_matrix(n: int, m: int) -> np.ndarray:
    positions, outputs = np.arange(n), np.arange(m)[:, None]
    inside = (positions >= outputs * n // m) & (positions * m < (outputs + 1) * n)
    return inside / inside.sum(1, keepdims=True)


def matrix_pool(x: jax.Array, size: tuple[int, int], channels_first: bool) -> jax.Array:
    """The usual way to pool adaptively in JAX."""
    axes = (2, 3) if channels_first else (1, 2)
    if size == (1, 1):
        return x.mean(axes, keepdims=True)
    matrices = [averaging_matrix(x.shape[axis], m).astype(x.dtype) for axis, m in zip(axes, size, strict=True)]
    return jnp.einsum("bchw,ih,jw->bcij" if channels_first else "bhwc,ih,jw->bijc", x, *matrices)


@dataclasses.dataclass(frozen=True)
class PoolCase(Case):
    shape: tuple[int, ...]  # channels last
    size: tuple[int, int]
    channels_first: bool

    def shapes(self, channels_first: bool) -> list[tuple[int, ...]]:
        """Of the input and of the output."""
        batch, *spatial, channels = self.shape
        return [(batch, channels, *s) if channels_first else (batch, *s, channels) for s in (spatial, self.size)]

    @property
    def floor_us(self) -> float:
        """Of one pass, at the copy rate."""
        return sum(map(math.prod, self.shapes(False))) * jnp.dtype(self.dtype).itemsize / timing.COPY_BYTES_PER_US

    def prepare(self) -> Callable[[], Row]:
        x, y = (jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes(self.channels_first))
        copies = timing.copies_for(self.floor_us)

        def compile_passes(pool: Callable[..., jax.Array], timed: bool) -> list[timing.Program]:
            def forward(x: jax.Array) -> jax.Array:
                return pool(x, self.size, channels_first=self.channels_first)

            def backward(cotangent: jax.Array) -> jax.Array:
                return jax.vjp(forward, jnp.zeros(x.shape, x.dtype))[1](cotangent)[0]

            passes = (forward, x), (backward, y)
            return [timing.Program.compile(f, [arg], copies if timed else 1, tuned=timed) for f, arg in passes]

        # Starting the backend and importing Pallas are paid once in a process, and are no workload's compile time.
        jax.devices()
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
        pools: dict[str, Any] = {"ours": adaptive_avg_pool2d, "xla": matrix_pool}
        programs = {who: compile_passes(pool, who in self.contenders) for who, pool in pools.items()}
        timed = [who for who in programs if who in self.contenders]
        make = timing.random_maker([x, y])
        # The peer's float32 products are TF32, so this is a check of the windows. The tests check rounding.
        checks = [compile_check(result, result, 2e-3 if self.dtype == "float32" else 2e-2) for result in (y, x)]

        def measure() -> Row:
            row: Row = {"compile_s": sum(program.compile_seconds for program in programs["ours"]), "error": 0.0}
            arrays = [make(seed) for seed in range(copies)]
            for number, name in enumerate(PASSES):
                sets = [[pair[number]] for pair in arrays]
                results = [passes[number](sets)[0] for passes in programs.values()]
                row["error"] = max(row["error"], checks[number](*results))
                row.update({f"{who}_{name}": programs[who][number].time_us(sets) for who in timed})
            return row

        return measure

    def measure_torch(self) -> Row:
        import torch

        layout = torch.contiguous_format if self.channels_first else torch.channels_last

        def draw(shape: tuple[int, ...]) -> Any:
            return torch.randn(shape, device="cuda", dtype=getattr(torch, self.dtype)).contiguous(memory_format=layout)

        def forward(x: Any, _cotangent: Any) -> Any:
            return torch.nn.functional.adaptive_avg_pool2d(x, self.size)

        def both(x: Any, cotangent: Any) -> Any:
            x = x.detach().requires_grad_()
            return torch.autograd.grad(forward(x, cotangent), x, cotangent)

        # A graph has no dispatch to hide, so a few inputs, to keep each out of the L2 cache, are enough.
        sets = [list(map(draw, self.shapes(True))) for _ in range(min(4, timing.copies_for(4 * self.floor_us)))]
        first, total = (timing.torch_us([functools.partial(f, *args) for args in sets]) for f in (forward, both))
        return {"torch_forward": first, "torch_backward": total - first}

    def summarise(self, row: Row) -> Row:
        ours = sum(row[f"ours_{name}"] for name in PASSES)
        peer = sum(min(row.get(f"{who}_{name}", math.inf) for who in ("xla", "torch")) for name in PASSES)
        return {"ours": ours, "floor": 2 * self.floor_us, **speedup_over(peer, ours)}


def cases() -> list[Case]:
    return [
        PoolCase(name + FIRST * first, dtype, tuple(spec["x"]), (spec["out"][0], spec["out"][1]), first)
        for first in (False, True)
        for name, spec in (workloads("pool") | NEARBY).items()
        for dtype in (DTYPES[:1] if name in NEARBY else DTYPES)
    ]


def report(rows: list[Row]) -> str:
    times = {(row["workload"], row["dtype"]): row["ours"] for row in rows}

    def passes(who: str) -> Callable[[Row], str | None]:
        keys = [f"{who}_{name}" for name in PASSES]
        return lambda row: " + ".join(f"{row[key]:,.0f}" for key in keys) if keys[0] in row else None

    def against_last(row: Row) -> str | None:
        last = times.get((row["workload"].removesuffix(FIRST), row["dtype"]))
        return f"{row['ours'] / last:.2f}×" if last else None

    columns = {
        "Workload": "workload",
        "Dtype": "dtype",
        "pallas_ops, µs": passes("ours"),
        "XLA, µs": passes("xla"),
        "PyTorch, µs": passes("torch"),
        "H100 floor, µs": "floor",
        "Compile, s": "compile_s",
        "Speed-up": tables.speedup,
    }
    sections = [
        ("Channels last, forward + backward", False, {}),
        ("Channels first, forward + backward", True, {"Time over channels last": against_last}),
    ]
    return "\n\n".join(
        f"{title}:\n\n{tables.table(own, columns | extra)}"
        for title, first, extra in sections
        if (own := [row for row in rows if row["workload"].endswith(FIRST) == first])
    )

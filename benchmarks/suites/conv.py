"""Grouped and depthwise convolution, pass by pass, beside XLA, PyTorch and a sum of shifted slices."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from benchmarks import tables, timing
from benchmarks.case import AfterWarmUp, Case, Row, compile_check, speedup_over, workloads
from benchmarks.suites._conv import BOUNDS, DTYPES, SLICES, Layer

PASSES = ("forward", "dx", "dkernel")
PROGRAMS = {name: (name,) for name in PASSES} | {"backward": PASSES[1:]}  # the passes that each computes
CHANNELS_FIRST = ("convnext-14", "mobilenet-s1", "resnext-w16")  # one of each kind, also run in NCHW and OIHW
SLOW_US = 800  # A call this long hides its own dispatch, and sixteen copies of it would take seconds to time.


@dataclasses.dataclass(frozen=True)
class ConvCase(Case):
    layer: Layer

    def prepare(self) -> Callable[[], Row]:
        layer, types = self.layer, self.layer.types(self.dtype)
        copies = timing.copies_for(layer.floor_us(self.dtype))

        def program(implementation: Any, name: str, copies: int = copies, tuned: bool = True) -> timing.Program:
            return timing.Program.compile(layer.passes(implementation, *PROGRAMS[name]), types, copies, tuned=tuned)

        ours = {name: program(None, name) for name in PROGRAMS}
        singles = {name: program("xla", name, 1, self.times_xla) for name in PASSES}
        xla = {name: program("xla", name) for name in PASSES if self.times_xla}
        slices = {
            name: program(SLICES, name) for name in PROGRAMS if layer.has_slices_peer and SLICES in self.contenders
        }
        results = {name: own.result_types()[0] for name, own in ours.items()}
        checks = {name: compile_check(result, result, BOUNDS[self.dtype]) for name, result in results.items()}
        make = timing.random_maker(types)

        def warm_up() -> None:
            for own in (*ours.values(), *(xla or singles).values()):
                own.warm_up(make(0))

        def measure() -> Row:
            sets = [make(seed) for seed in range(copies)]
            want = {name: single(sets)[0][name] for name, single in singles.items()}

            def error(name: str, own: timing.Program) -> float:
                return checks[name](own(sets)[0], {key: want[key] for key in PROGRAMS[name]})

            step = ours["forward"], ours["backward"]
            scratch = max(own.compiled.memory_analysis().temp_size_in_bytes for own in step)
            row: Row = {
                "error": max(error(name, own) for name, own in ours.items()),
                "compile_s": sum(own.compile_seconds for own in step),
                "scratch_over_input": scratch / (math.prod(layer.x) * jnp.dtype(self.dtype).itemsize),
            }
            row.update({f"ours_{name}": own.time_us(sets) for name, own in ours.items()})
            for name, several in xla.items():
                once = singles[name].time_us(sets)
                row[f"xla_{name}"] = once if once > SLOW_US else several.time_us(sets)
            for name, own in slices.items():
                error(name, own)
                row[f"slices_{name}"] = own.time_us(sets)
            return row

        return AfterWarmUp(warm_up, measure)

    @property
    def torch_layouts(self) -> tuple[str, ...]:
        return () if self.layer.channels_first else ("last",)

    def measure_torch(self) -> Row:
        """Each pass in the layout that is the faster over all three, and each layout's total."""
        times = {layout: self._torch_passes(layout) for layout in self.torch_layouts}
        totals = {f"torch_{layout}": sum(own.values()) for layout, own in times.items()}
        return min(times.values(), key=lambda own: sum(own.values()), default={}) | totals

    def _torch_passes(self, layout: str) -> Row:
        import torch

        layer, is_transposed = self.layer, self.layer.up > 1
        x_shape, (out, width, *window), _ = layer.shapes(True)
        if len(window) == 1:  # PyTorch has channels last only for images and volumes.
            x_shape, window = (*x_shape[:2], 1, x_shape[2]), [1, *window]
        shapes = (
            x_shape,
            (width * layer.groups, out // layer.groups, *window) if is_transposed else (out, width, *window),
        )
        # PyTorch pads both sides alike. The work is the same, but that an even window gives one output fewer.
        padding = [max(0, layer.dilation * (taps - layer.up) // 2) for taps in window]
        strides = [layer.stride * layer.up if size > 1 else 1 for size in x_shape[2:]]
        settings = strides, padding, [layer.dilation] * len(window), is_transposed, [0] * len(window), layer.groups
        last = torch.channels_last if len(window) == 2 else torch.channels_last_3d

        def draw(shape: tuple[int, ...]) -> Any:
            array = torch.randn(shape, device="cuda", dtype=getattr(torch, self.dtype))
            return array.contiguous(memory_format=last) if layout == "last" else array

        def run(name: str, x: Any, kernel: Any, cotangent: Any) -> Any:
            if name == "forward":
                return torch.ops.aten.convolution(x, kernel, None, *settings)
            wanted = [name == "dx", name == "dkernel", False]
            return torch.ops.aten.convolution_backward(cotangent, x, kernel, None, *settings, wanted)

        # A graph has no dispatch to hide, so a few inputs, to keep each out of the L2 cache, are enough.
        count = min(4, timing.copies_for(8 * layer.floor_us(self.dtype)))
        inputs = [list(map(draw, shapes)) for _ in range(count)]
        sets = [(x, kernel, draw(run("forward", x, kernel, None).shape)) for x, kernel in inputs]

        def time_us(name: str) -> float:
            calls = [functools.partial(run, name, *arrays) for arrays in sets]
            return once if (once := timing.torch_us(calls[:1])) > SLOW_US else timing.torch_us(calls)

        return {f"torch_{name}": time_us(name) for name in PASSES}

    def summarise(self, row: Row) -> Row:
        def best(name: str) -> float:
            return min(row.get(f"{who}_{name}", math.inf) for who in ("xla", "torch", "slices"))

        ours = row["ours_forward"] + row["ours_backward"]
        peer = best("forward") + min(best("dx") + best("dkernel"), best("backward"))
        return {"ours": ours, "floor": 3 * self.layer.floor_us(self.dtype), **speedup_over(peer, ours)}


def cases() -> list[Case]:
    layers = {name: Layer.of(spec) for name, spec in workloads("conv2d").items()}
    layers |= {f"{name}/nchw": dataclasses.replace(layers[name], channels_first=True) for name in CHANNELS_FIRST}
    return [ConvCase(name, dtype, layer) for name, layer in layers.items() for dtype in DTYPES]


def columns() -> dict[str, Any]:
    def times(who: str, names: tuple[str, ...] = PASSES) -> Callable[[Row], str | None]:
        keys = [f"{who}_{name}" for name in names]
        return lambda row: " + ".join(f"{row[key]:,.0f}" for key in keys) if keys[0] in row else None

    return {
        "Workload": "workload",
        "Dtype": "dtype",
        "pallas_ops, forward + backward": times("ours", ("forward", "backward")),
        "pallas_ops, each pass alone": times("ours"),
        "XLA": times("xla"),
        "PyTorch": times("torch"),
        "Slices, forward + backward": times("slices", ("forward", "backward")),
        "Slices, each pass alone": times("slices"),
        "Floor": "floor",
        "Scratch / input": lambda row: f"{row['scratch_over_input']:.2f}",
        "Compile, s": "compile_s",
        "Speed-up": tables.speedup,
    }


def report(rows: list[Row]) -> str:
    return (
        "Times are µs for the output + the input gradient + the kernel gradient. The speed-up is of the first column, "
        "where one kernel may compute both gradients, over the fastest peer at each pass, or over the slices' own "
        "program for both gradients where that is faster still. The floor is for three separate passes on an H100. "
        "`/nchw` rows are channels first, beside XLA in the same layout.\n\n" + tables.table(rows, columns())
    )

"""Grouped and depthwise convolution, beside XLA, PyTorch and a sum of shifted slices."""

import dataclasses
import functools
import json
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax.numpy as jnp

from benchmarks import compiling, timing
from benchmarks.case import workloads
from benchmarks.contest import DTYPES, Contest, Entry, Program
from benchmarks.rows import OURS, Row
from benchmarks.suites._convolution import SLICES, XLA, Layer
from benchmarks.values import Inputs, Normal

PASSES = ("forward", "dx", "dkernel")
_PARTS = {name: (name,) for name in PASSES} | {"backward": ("dkernel", "dx")}  # the passes that each computes
_CHANNELS_FIRST = ("convnext-14", "mobilenet-s1", "resnext-w16")  # one of each kind, also run in NCHW and OIHW


@dataclasses.dataclass(frozen=True)
class LayerContest(Contest):
    layer: Layer
    warmed = (OURS, XLA)

    def floor_us(self) -> float:
        return len(PASSES) * self.layer.floor_us(self.dtype)

    def inputs(self) -> Inputs:
        return Inputs(*(Normal(shape, self.dtype) for shape in self.layer.shapes(self.layer.channels_first)))


@dataclasses.dataclass(frozen=True)
class Whole(LayerContest):
    """The output and both gradients, in one program. Many layers take less time than the host does to call them."""

    without_host = True

    def entries(self) -> list[Entry]:
        inputs = self.inputs()
        copies = timing.copies_for(self.floor_us())
        xla = Entry(XLA, self.layer.passes(XLA, *PASSES), inputs, copies)
        checked = (OURS, SLICES) if self.layer.has_slices_peer else (OURS,)
        return [*(Entry(who, self.layer.passes(who, *PASSES), inputs, copies, expected=[xla]) for who in checked), xla]


@dataclasses.dataclass(frozen=True)
class PassByPass(LayerContest):
    torch_layouts: tuple[str, ...]  # of channels: "last" or "first"

    def entries(self) -> list[Entry]:
        inputs = self.inputs()
        copies = timing.copies_for(self.layer.floor_us(self.dtype))
        xla = {
            name: Entry(XLA, self.layer.passes(XLA, name), inputs, copies, name, may_be_slow=True) for name in PASSES
        }
        checked = [
            Entry(who, self.layer.passes(who, *names), inputs, copies, part, expected=[xla[name] for name in names])
            for who in ((OURS, SLICES) if self.layer.has_slices_peer else (OURS,))
            for part, names in _PARTS.items()
        ]
        return [*checked, *xla.values()]

    def weigh(self, entry: Entry, program: Program) -> dict[str, float]:
        if entry.contender != OURS:
            return {}
        input_bytes = math.prod(self.layer.x) * jnp.dtype(self.dtype).itemsize
        return {"scratch_over_input": compiling.memory_bytes(program.compiled, "temp") / input_bytes}

    def measure_torch(self, row: Row) -> None:
        """Each layout's total, and each pass in the layout whose total is least."""
        times = {layout: self._torch_passes(layout) for layout in self.torch_layouts}
        row.record("PyTorch", **{f"channels_{layout}_us": sum(own.values()) for layout, own in times.items()})
        row.record("PyTorch", **min(times.values(), key=lambda own: sum(own.values()), default={}))

    def _torch_passes(self, layout: str) -> dict[str, float]:
        import torch

        layer = self.layer
        is_transposed = layer.up > 1
        x_shape, (out, width, *window), _ = layer.shapes(channels_first=True)
        if len(window) == 1:  # PyTorch has channels last only for images and volumes.
            x_shape = (*x_shape[:2], 1, x_shape[2])
            window = [1, *window]
        channels = (width * layer.groups, out // layer.groups) if is_transposed else (out, width)
        # PyTorch pads both sides alike. The work is the same, but that an even window gives one output fewer.
        padding = [max(0, layer.dilation * (taps - layer.up) // 2) for taps in window]
        strides = [layer.stride * layer.up if size > 1 else 1 for size in x_shape[2:]]
        settings = strides, padding, [layer.dilation] * len(window), is_transposed, [0] * len(window), layer.groups
        last = torch.channels_last if len(window) == 2 else torch.channels_last_3d

        def draw(shape: Sequence[int]) -> torch.Tensor:
            array = timing.torch_normal(shape, self.dtype)
            return array.contiguous(memory_format=last) if layout == "last" else array

        def run(name: str, x: torch.Tensor, kernel: torch.Tensor, cotangent: torch.Tensor | None) -> torch.Tensor:
            if name == "forward":
                return torch.ops.aten.convolution(x, kernel, None, *settings)
            wanted = [name == "dx", name == "dkernel", False]
            return torch.ops.aten.convolution_backward(cotangent, x, kernel, None, *settings, wanted)

        # A graph has no dispatch to hide, so a few inputs, to keep each out of the L2 cache, are enough.
        count = min(4, timing.copies_for(8 * layer.floor_us(self.dtype)))
        inputs = [(draw(x_shape), draw((*channels, *window))) for _ in range(count)]
        sets = [(x, kernel, draw(run("forward", x, kernel, None).shape)) for x, kernel in inputs]

        def time_us(name: str) -> float:
            calls = [functools.partial(run, name, *arrays) for arrays in sets]
            once = timing.torch_us(calls[:1])
            return once if once > timing.SLOW_US else timing.torch_us(calls)

        return {name: time_us(name) for name in PASSES}


def _images() -> Iterator[LayerContest]:
    layers = {name: Layer(**spec) for name, spec in workloads("conv2d").items()}
    layers |= {f"{name}/nchw": dataclasses.replace(layers[name], channels_first=True) for name in _CHANNELS_FIRST}
    for stem, layer in layers.items():
        name, _, variant = stem.partition("/")
        torch_layouts = () if layer.channels_first else ("last",)
        headline = "`conv2d`, depthwise and grouped" if layer.groups > 1 else ""
        for dtype in DTYPES:
            yield PassByPass(name, dtype, layer, torch_layouts, variant=variant, headline=headline)


def _others() -> Iterator[LayerContest]:
    for name, spec in workloads("conv").items():
        layer = Layer(**spec)
        torch_layouts = ("first",) if layer.channels_first else ("last", "first")
        for dtype in DTYPES:
            yield PassByPass(name, dtype, layer, torch_layouts, headline="3-D, transposed, long and NCHW layers")


def _timm(batch: int, dtype: str, families: int | None = None) -> Iterator[LayerContest]:
    models = json.loads((Path(__file__).parent.parent / "timm_layers.json").read_text())["families"]
    for family in list(models)[:families]:
        for side, channels, out, height, width, stride, groups in models[family]["layers"]:
            widening = "" if out == channels else f"-o{out}"
            window = height if height == width else f"{height}x{width}"
            name = f"{family}/{side}x{side}x{channels}{widening}-k{window}-s{stride}"
            layer = Layer((batch, side, side, channels), out, (height, width), stride, groups)
            yield Whole(name, dtype, layer, variant=f"b{batch}", headline="timm's grouped layers")


TABLES = {
    "conv": list(_images()),
    "conv_wide": list(_others()),
    "timm": list(_timm(64, "bfloat16")),
    "timm_small": [*_timm(2, "bfloat16", families=4), *_timm(8, "float32", families=4)],
}

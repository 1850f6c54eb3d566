"""Every distinct grouped layer of four image models at 224×224, forward and backward, beside XLA and slices."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from benchmarks import tables, timing
from benchmarks.case import AfterWarmUp, Case, Row, compile_check, speedup_over
from benchmarks.suites._conv import BOUNDS, SLICES, Layer

# The input's side, its channels, the window's side and the stride. EfficientNet's first three are MobileNet's.
DEPTHWISE = {
    "convnext-t": [(56, 96, 7, 1), (28, 192, 7, 1), (14, 384, 7, 1), (7, 768, 7, 1)],
    "mobilenet-v2": [
        *[(112, 32, 3, 1), (112, 96, 3, 2), (56, 144, 3, 1), (56, 144, 3, 2), (28, 192, 3, 1)],
        *[(28, 192, 3, 2), (14, 384, 3, 1), (14, 576, 3, 1), (14, 576, 3, 2), (7, 960, 3, 1)],
    ],
    "efficientnet-b0": [
        *[(56, 144, 5, 2), (28, 240, 5, 1), (28, 240, 3, 2), (14, 480, 3, 1), (14, 480, 5, 1)],
        *[(14, 672, 5, 1), (14, 672, 5, 2), (7, 1152, 5, 1), (7, 1152, 3, 1)],
    ],
}
RESNEXT = [(56, 128, 1), (56, 256, 2), (28, 256, 1), (28, 512, 2), (14, 512, 1), (14, 1024, 2), (7, 1024, 1)]
RESNEXT_GROUPS = 32
RUNS = ((64, "bfloat16"), (2, "bfloat16"), (8, "float32"))  # a batch size and a dtype


@dataclasses.dataclass(frozen=True)
class SweepCase(Case):
    layer: Layer

    @property
    def variant(self) -> str:
        return f"b{self.layer.x[0]}"

    def prepare(self) -> Callable[[], Row]:
        types, copies = self.layer.types(self.dtype), timing.copies_for(3 * self.layer.floor_us(self.dtype))

        def program(implementation: Any, copies: int = copies, tuned: bool = True) -> timing.Program:
            passes = self.layer.passes(implementation, "forward", "dx", "dkernel")
            return timing.Program.compile(passes, types, copies, tuned=tuned)

        ours, xla = program(None), program("xla") if self.times_xla else program("xla", 1, tuned=False)
        slices = program(SLICES) if self.layer.has_slices_peer and SLICES in self.contenders else None
        check = compile_check(ours.result_types()[0], xla.result_types()[0], BOUNDS[self.dtype])
        make = timing.random_maker(types)

        def warm_up() -> None:
            for own in (ours, xla):
                own.warm_up(make(0))

        def measure() -> Row:
            sets = [make(seed) for seed in range(copies)]
            want = xla(sets)[0]
            row = {"error": check(ours(sets)[0], want), "ours": ours.time_us(sets)}
            if self.times_xla:
                row["xla"] = xla.time_us(sets)
            if slices:
                check(slices(sets)[0], want)
                row["slices"] = slices.time_us(sets)
            return row

        return AfterWarmUp(warm_up, measure)

    def summarise(self, row: Row) -> Row:
        return {"batch": self.layer.x[0], **speedup_over(min(_peers(row), default=math.inf), row["ours"])}


def _peers(row: Row) -> list[float]:
    return [row[key] for key in ("xla", "slices") if key in row]


def cases() -> list[Case]:
    specs = [(model, *spec, spec[1]) for model, own in DEPTHWISE.items() for spec in own]
    specs += [("resnext-50", side, channels, 3, stride, RESNEXT_GROUPS) for side, channels, stride in RESNEXT]
    return [
        SweepCase(
            f"{model}/{side}x{side}x{channels}-k{window}-s{stride}",
            dtype,
            Layer((batch, side, side, channels), channels, (window, window), stride, groups),
        )
        for model, side, channels, window, stride, groups in specs
        for batch, dtype in RUNS
    ]


def _label(row: Row) -> str:
    return f"{row['dtype']}, batch {row['batch']}"


def report(rows: list[Row]) -> str:
    layers: dict[str, Row] = {}
    for row in rows:
        cell = " / ".join(f"{us:,.0f}" for us in (row["ours"], *_peers(row))) + f": {tables.speedup(row)}"
        layers.setdefault(row["workload"], {"Layer": row["workload"]})[_label(row)] = cell
    columns = {heading: heading for heading in ("Layer", *map(_label, rows))}
    heading = "µs for the output and both gradients, as pallas_ops / XLA / the slices where timed, and the speed-up."
    return f"{heading}\n\n{tables.table(list(layers.values()), columns)}"


def chart(rows: list[Row], figure: Any) -> None:
    figure.set_size_inches(8, 4)
    axes = figure.subplots()
    for label in dict.fromkeys(map(_label, rows)):
        own = [row for row in rows if _label(row) == label]
        axes.scatter([min(_peers(row)) for row in own], [row["speedup"] for row in own], s=14, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlabel="the best peer's time for a layer, µs", ylabel="speed-up")
    figure.legend(loc="outside upper center", ncols=len(RUNS), frameon=False)

"""Every distinct grouped layer of timm's models in `timm_layers.json`, forward and backward, beside XLA and slices."""

import dataclasses
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import tables, timing
from benchmarks.case import AfterWarmUp, Case, Row, compile_check, speedup_over
from benchmarks.suites._conv import BOUNDS, SLICES, Layer

RUNS = ((64, "bfloat16"), (2, "bfloat16"), (8, "float32"))  # a batch size and a dtype
IN_EVERY_RUN = 4  # families. The rest take the first run alone.
_SLOWEST = 10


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


def _name(layer: Layer) -> str:
    (_, side, _, channels), (height, width) = layer.x, layer.kernel
    window = f"{height}" if height == width else f"{height}x{width}"
    return f"{side}x{side}x{channels}{f'-o{layer.out}' * (layer.out != channels)}-k{window}-s{layer.stride}"


def cases() -> list[SweepCase]:
    families = json.loads((Path(__file__).parent.parent / "timm_layers.json").read_text())["families"]
    found = []
    for number, (family, model) in enumerate(families.items()):
        for side, channels, out, *window, stride, groups in model["layers"]:
            for batch, dtype in RUNS if number < IN_EVERY_RUN else RUNS[:1]:
                layer = Layer((batch, side, side, channels), out, tuple(window), stride, groups)
                found.append(SweepCase(f"{family}/{_name(layer)}", dtype, layer))
    return found


def _label(row: Row) -> str:
    return f"{row['dtype']}, batch {row['batch']}"


def report(rows: list[Row]) -> str:
    floors = {(case.workload, case.variant): 3 * case.layer.floor_us(case.dtype) for case in cases()}

    def over_floor(row: Row) -> float:
        return row["ours"] / floors.get((row["workload"], row["variant"]), math.nan)

    def spread(value: Callable[[Row], float]) -> Callable[[Row], str]:
        return lambda group: " / ".join(f"{x:.2f}×" for x in np.quantile([*map(value, group["rows"])], (0, 0.5, 1)))

    groups: dict[tuple[str, str], Row] = {}
    for row in sorted(rows, key=lambda row: -row["batch"]):
        family = row["workload"].partition("/")[0]
        for key in ((_label(row), "all"), *[(_label(row), family)] * (row["batch"] == RUNS[0][0])):
            groups.setdefault(key, {"run": key[0], "family": key[1], "rows": []})["rows"].append(row)
    summary = {
        "Run": "run",
        "Family": "family",
        "Layers": lambda group: len(group["rows"]),
        "Speed-up: least / median / most": spread(lambda row: row["speedup"]),
        "Time over the floor: the same": spread(over_floor),
    }
    slowest = {
        "Layer": "workload",
        "Run": _label,
        "pallas_ops": "ours",
        "XLA": "xla",
        "Slices": "slices",
        "Speed-up": tables.speedup,
    }
    return (
        f"{tables.table(list(groups.values()), summary)}\n\n"
        "The layers that gain least, in µs for the output and both gradients:\n\n"
        f"{tables.table(sorted(rows, key=lambda row: row['speedup'])[:_SLOWEST], slowest)}"
    )


def chart(rows: list[Row], figure: Any) -> None:
    figure.set_size_inches(8, 4)
    axes = figure.subplots()
    for label in dict.fromkeys(map(_label, rows)):
        own = [row for row in rows if _label(row) == label]
        axes.scatter([min(_peers(row)) for row in own], [row["speedup"] for row in own], s=14, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", yscale="log", xlabel="the best peer's time for a layer, µs", ylabel="speed-up")
    figure.legend(loc="outside upper center", ncols=len(RUNS), frameon=False)

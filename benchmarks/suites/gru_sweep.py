"""The GRU's default path beside the unrolled scan, over batch sizes and widths."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks import tables, timing
from benchmarks.case import Case, Row, compile_check, speedup_over
from benchmarks.suites import _gru

BATCHES = (1, 32, 512, 4096)
WIDTHS = (8, 96, 257, 320, 384, 640, 1000, 1024)


@dataclasses.dataclass(frozen=True)
class Point(Case):
    batch: int
    hidden: int
    cell: str = "gru"

    def prepare(self) -> Callable[[], Row]:
        # Enough steps that one call outlasts its dispatch, and few enough that the largest fits in memory.
        steps = max(32, 1024 // max(1, self.batch * self.hidden // 2**15))
        shape = {"batch": self.batch, "time": steps, "input": self.hidden, "hidden": self.hidden}
        types, scales = _gru.argument_types(shape, self.dtype, cell=self.cell)
        make = timing.random_maker(types, scales)
        ours = timing.Program.compile(_gru.with_gradients(_gru.ours), types)
        scan = timing.Program.compile(_gru.with_gradients(_gru.scan, unroll=8), types) if self.times_xla else None
        exact = timing.Program.compile(_gru.with_gradients(_gru.exact), types, tuned=False)
        check = compile_check(ours.result_types(), exact.result_types(), _gru.BOUNDS[self.dtype])
        path = "kernels" if "mosaic_gpu" in ours.compiled.as_text() else "XLA"

        def measure() -> Row:
            sets = [make(0)]
            error = check(ours(sets), exact(sets))
            row = {**shape, "path": path, "error": error, "ours_us": ours.time_us(sets)}
            return row | ({"scan_us": scan.time_us(sets)} if scan else {})

        return measure

    def summarise(self, row: Row) -> Row:
        return speedup_over(row.get("scan_us", math.inf), row["ours_us"])


def cases() -> list[Case]:
    return [Point(f"b{batch}-h{hidden}", "bfloat16", batch, hidden) for hidden in WIDTHS for batch in BATCHES]


def report(rows: list[Row]) -> str:
    lines = {row["hidden"]: {"H": row["hidden"]} for row in rows}
    for row in rows:
        lines[row["hidden"]][f"B={row['batch']}"] = tables.speedup(row) + " (XLA)" * (row["path"] == "XLA")
    return tables.table(list(lines.values()), {key: key for key in ["H", *(f"B={batch}" for batch in BATCHES)]})


def chart(rows: list[Row], figure: Any) -> None:
    widths = sorted({row["hidden"] for row in rows})
    grid = np.full((len(BATCHES), len(widths)), np.nan)
    figure.set_size_inches(8, 3.2)
    axes = figure.subplots()
    for row in rows:
        y, x = BATCHES.index(row["batch"]), widths.index(row["hidden"])
        grid[y, x] = row["speedup"]
        axes.text(x, y, f"{row['speedup']:.1f}×", ha="center", va="center")
    axes.pcolormesh(range(len(widths)), range(len(BATCHES)), np.log2(grid), cmap="RdYlGn", vmin=-6, vmax=6)
    axes.set_xticks(range(len(widths)), widths)
    axes.set_yticks(range(len(BATCHES)), BATCHES)
    axes.set(xlabel="hidden units", ylabel="batch", title="Speed-up over the unrolled scan")

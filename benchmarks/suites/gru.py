"""A whole GRU layer, forward and backward, beside `lax.scan` and cuDNN."""

import dataclasses
import math
import statistics
from collections.abc import Callable

from benchmarks import tables, timing
from benchmarks.case import Case, Row, compile_check, speedup_over, workloads
from benchmarks.suites import _gru

_UNROLLS = {"gru": {"scan_us": 1, "unrolled_us": 8}, "lstm": {"unrolled_us": 8}}


@dataclasses.dataclass(frozen=True)
class Layer(Case):
    cell: str = "gru"

    def prepare(self) -> Callable[[], Row]:
        shape = workloads("gru")[self.workload]
        types, scales = _gru.argument_types(shape, self.dtype, cell=self.cell)
        make, copies = timing.random_maker(types, scales), _gru.copies(shape)
        single = timing.Program.compile(_gru.with_gradients(_gru.ours), types)
        ours = single if copies == 1 else timing.Program.compile(_gru.with_gradients(_gru.ours), types, copies)
        unrolls = _UNROLLS[self.cell] if self.times_xla else {}
        scans = {
            key: timing.Program.compile(_gru.with_gradients(_gru.scan, unroll=n), types) for key, n in unrolls.items()
        }
        exact = timing.Program.compile(_gru.with_gradients(_gru.exact), types, tuned=False)
        check = compile_check(single.result_types(), exact.result_types(), _gru.BOUNDS[self.dtype])

        def measure() -> Row:
            sets = [make(seed) for seed in range(copies)]
            return {
                "error": check(single(sets), exact(sets)),
                "ours_us": ours.time_us(sets),
                **{key: scan.time_us(sets) for key, scan in scans.items()},
                "ours_bytes": single.peak_bytes(),
                "workspace_bytes": single.workspace_bytes(),
                **({"scan_bytes": min(scan.peak_bytes() for scan in scans.values())} if scans else {}),
            }

        return measure

    def measure_torch(self) -> Row:
        shape = workloads("gru")[self.workload]
        dtypes = ["float32"] if self.dtype == "float32" else ["bfloat16", "float16"]
        return {"cudnn_us": min(_gru.cudnn_us(shape, dtype, self.cell) for dtype in dtypes)}

    def summarise(self, row: Row) -> Row:
        best = min(row.get(key, math.inf) for key in ("scan_us", "unrolled_us", "cudnn_us"))
        return speedup_over(best, row["ours_us"])


def cases() -> list[Case]:
    return [Layer(name, dtype) for name in workloads("gru") for dtype in _gru.BOUNDS]


def report(rows: list[Row]) -> str:
    columns = {
        "Workload": "workload",
        "B×T×I×H": lambda row: "×".join(map(str, workloads("gru")[row["workload"]].values())),
        "Dtype": "dtype",
        "Ours, µs": "ours_us",
        "Scan": "scan_us",
        "Scan, unroll 8": "unrolled_us",
        "cuDNN": "cudnn_us",
        "Speed-up": tables.speedup,
        "Peak MB": lambda row: row["ours_bytes"] / 1e6,
        "Of it, cuBLAS's": lambda row: row["workspace_bytes"] / 1e6,
        "Scan's peak MB": lambda row: row["scan_bytes"] / 1e6,
    }
    if not any("scan_us" in row for row in rows):
        del columns["Scan"]
    mean = statistics.geometric_mean([row["speedup"] for row in rows] or [float("nan")])
    return f"{tables.table(rows, columns)}\n\nThe geometric mean of the speed-ups is {mean:.1f}×."

"""The time to compile a recurrent layer with its gradients, XLA's autotuning of the matrix products included."""

import dataclasses
import importlib
from collections.abc import Callable

import jax

from benchmarks import compiling, tables
from benchmarks.case import Case, Row, workloads
from benchmarks.suites import _gru

ALONE = True  # Other processes would slow the compiler, and other cases would fill its caches.
chart = None


@dataclasses.dataclass(frozen=True)
class Compilation(Case):
    cell: str = "gru"

    @property
    def variant(self) -> str:
        return self.cell * (self.cell != "gru")

    def prepare(self) -> Callable[[], Row]:
        jax.devices()
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
        types, _ = _gru.argument_types(workloads("gru")[self.workload], self.dtype, cell=self.cell)
        return lambda: compiling.timed(jax.jit(_gru.with_gradients(_gru.ours)), *types)[1]


def cases() -> list[Case]:
    """Widths from each range that has its own plan, in float32, which has the longer kernels."""
    names = {"gru": ("rl-h128", "odd-h200", "speech-h512", "max-h1024"), "lstm": ("rl-h128", "max-h1024")}
    return [Compilation(name, "float32", cell) for cell in names for name in names[cell]]


def report(rows: list[Row]) -> str:
    columns = {"Cell": lambda row: row.get("variant", "gru").upper()}
    return tables.table(rows, columns | {"Workload": "workload", "Dtype": "dtype", "Compile, s": "compile_s"})

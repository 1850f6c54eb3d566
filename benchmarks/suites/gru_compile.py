"""The time to compile a GRU layer with its gradients, XLA's autotuning of the matrix products included."""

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
    def prepare(self) -> Callable[[], Row]:
        jax.devices()
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
        types, _ = _gru.argument_types(workloads("gru")[self.workload], self.dtype)
        return lambda: compiling.timed(jax.jit(_gru.with_gradients(_gru.ours)), *types)[1]


def cases() -> list[Case]:
    """Widths from each range that has its own plan, in float32, which has the longer kernels."""
    return [Compilation(name, "float32") for name in ("rl-h128", "odd-h200", "speech-h512", "max-h1024")]


def report(rows: list[Row]) -> str:
    return tables.table(rows, {"Workload": "workload", "Dtype": "dtype", "Compile, s": "compile_s"})

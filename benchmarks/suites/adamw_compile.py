"""The time to compile one AdamW step with donated buffers, beside optax's."""

import dataclasses
import importlib
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import compiling, tables
from benchmarks.case import Case, Row
from benchmarks.suites import adamw

ALONE = True  # Other processes would slow the compiler.
chart = None


def _compile_seconds(step: Callable[..., Any], init: Callable[..., Any], params: Any) -> float:
    state = jax.eval_shape(init, params)
    return compiling.timed(jax.jit(step, donate_argnums=(1, 2)), params, state, params)[1]["compile_s"]


@dataclasses.dataclass(frozen=True)
class Compilation(Case):
    mode: str

    @property
    def variant(self) -> str:
        return self.mode

    def prepare(self) -> Callable[[], Row]:
        importlib.import_module("jax.experimental.pallas.mosaic_gpu")
        jax.jit(lambda x: x + 1)(0.0)  # so that neither time includes XLA's start-up
        params, (tx, peer) = adamw.param_types(self.workload), adamw.MODES[self.mode].optimizers()
        return lambda: {
            "compile_s": _compile_seconds(tx.step, tx.init, params),
            **({"optax_compile_s": _compile_seconds(adamw.unfused(peer), peer.init, params)} if self.times_xla else {}),
        }


def cases() -> list[Case]:
    """Every workload, and the one with the most bytes with each option that lengthens the program."""
    plain = [Compilation(workload, "float32", "step") for workload in adamw.MODES["step"].workloads]
    return [*plain, *(Compilation("1b", "float32", mode) for mode in ("clipped", "bfloat16 moments"))]


def report(rows: list[Row]) -> str:
    def extra(row: Row) -> str:
        difference = row["compile_s"] - row["optax_compile_s"]
        return tables.bold_if(difference > 0, difference)

    columns = {"Workload": "workload", "Mode": "variant", "pallas_ops, s": "compile_s", "optax, s": "optax_compile_s"}
    return tables.table(rows, {**columns, "Difference, s": extra})

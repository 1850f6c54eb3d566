"""Runs one case on both paths."""

import time
from concurrent.futures import Executor
from typing import Any, NamedTuple

import jax
import numpy as np

import pallas_ops
from pallas_ops._check.cases import Case

_ELEMENT_BOUNDS = 5
_SECONDS = 0.05  # for each timing


class Result(NamedTuple):
    name: str
    dtype: str
    status: str  # "ok", "mismatch", "error" or "skipped"
    note: str = ""
    error: float | None = None
    kernels_us: float | None = None
    xla_us: float | None = None


def compile_both(case: Case, pool: Executor) -> Any:
    """A future of the kernels' program and XLA's."""

    def on(implementation: Any) -> Any:
        with pallas_ops.options(implementation=implementation):
            return jax.jit(case.function).lower(*case.types).compile()

    return pool.submit(lambda: (on("mosaic"), on("xla")))


def _error(got: Any, want: Any) -> float:
    """The relative error, or a fifth of the worst element's if that is more. Infinite if it is NaN."""
    got, want = np.asarray(got, np.float64), np.asarray(want, np.float64)
    difference = np.abs(got - want)
    error = max(
        np.linalg.norm(difference) / np.linalg.norm(want), difference.max() / np.abs(want).max() / _ELEMENT_BOUNDS
    )
    return float(np.nan_to_num(error, nan=np.inf))


def _microseconds(program: Any, args: Any) -> float:
    def mean_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = program(*args)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    calls = min(50, 1 + int(_SECONDS / mean_of(1)))
    return min(mean_of(calls) for _ in range(3)) * 1e6


def compare(case: Case, programs: Any) -> Result:
    """`programs` is from `compile_both`."""
    try:
        args, programs = jax.device_put(case.arrays()), programs.result()
        error = max(map(_error, *(jax.tree.leaves(program(*args)) for program in programs)))
        times = [_microseconds(program, args) for program in programs]
    except NotImplementedError as limit:
        return Result(case.name, case.dtype, "skipped", str(limit).partition(": ")[2].rstrip("."))
    except Exception as failure:
        return Result(case.name, case.dtype, "error", f"{type(failure).__name__}: {failure}".splitlines()[0])
    return Result(case.name, case.dtype, "ok" if error <= 2 * case.bound else "mismatch", "", error, *times)

"""Runs one case on both paths."""

import math
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.stages import Compiled

import pallas_ops
from pallas_ops._check.cases import Case
from pallas_ops._core.options import Implementation

_ELEMENT_BOUNDS = 5  # One element may be off by this many bounds of its array's largest.
_SECONDS = 0.05  # for each timing
_MOST_CALLS = 50  # for each timing
_TIMINGS = 3


class Result(NamedTuple):
    name: str
    dtype: str
    status: Literal["ok", "mismatch", "error", "skipped"]
    note: str = ""
    error: float | None = None
    kernels_us: float | None = None
    xla_us: float | None = None


class Programs(NamedTuple):
    kernels: Compiled
    xla: Compiled


def compile_both(case: Case) -> Programs:
    def on(implementation: Implementation) -> Compiled:
        with pallas_ops.options(implementation=implementation):
            return jax.jit(case.function).lower(*case.types).compile()

    return Programs(kernels=on("mosaic"), xla=on("xla"))


def _error(got: jax.Array, want: jax.Array) -> float:
    """The relative error, or a fifth of the worst element's if that is more. Infinite if it is NaN."""
    wanted = np.asarray(want, np.float64)
    difference = np.abs(np.asarray(got, np.float64) - wanted)
    overall = np.linalg.norm(difference) / np.linalg.norm(wanted)
    worst = difference.max() / np.abs(wanted).max()
    error = float(max(overall, worst / _ELEMENT_BOUNDS))
    return math.inf if math.isnan(error) else error


def _microseconds(program: Compiled, args: Sequence[jax.Array]) -> float:
    def mean_of(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = program(*args)
        jax.block_until_ready(result)
        return (time.perf_counter() - start) / calls

    calls = min(_MOST_CALLS, 1 + int(_SECONDS / mean_of(1)))
    return min(mean_of(calls) for _ in range(_TIMINGS)) * 1e6


def compare(case: Case, compiling: Future[Programs]) -> Result:
    """A failure to compile is a result too, so the programs come as a future."""
    try:
        programs = compiling.result()
        args = jax.device_put(case.arrays())
        got = jax.tree.leaves(programs.kernels(*args))
        want = jax.tree.leaves(programs.xla(*args))
        error = max(map(_error, got, want))
        kernels_us = _microseconds(programs.kernels, args)
        xla_us = _microseconds(programs.xla, args)
    except NotImplementedError as limit:
        _, _, reason = str(limit).partition(": ")
        return Result(case.name, case.dtype, "skipped", reason.rstrip("."))
    except Exception as failure:
        return Result(case.name, case.dtype, "error", f"{type(failure).__name__}: {failure}".splitlines()[0])
    matches = error <= 2 * case.bound  # Each path may be off by the bound.
    return Result(case.name, case.dtype, "ok" if matches else "mismatch", "", error, kernels_us, xla_us)

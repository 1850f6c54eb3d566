"""Compiles programs that are timed, that are only checked against, and whose compile time is the measurement."""

import time
from typing import Any


def tuned(lowered: Any, options: dict[str, Any] | None = None) -> Any:
    """XLA times the same algorithms as by default, but does not compare their results. The cases check values."""
    return lowered.compile({"xla_gpu_autotune_level": 3} | (options or {}))


def untuned(lowered: Any) -> Any:
    """Compiles a program that is never timed, which leaves the GPU alone."""
    return lowered.compile({"xla_gpu_autotune_level": 0})


def timed(jitted: Any, *args: Any) -> tuple[Any, dict[str, float]]:
    """Compiles as a user does, for a suite that runs `ALONE`. Of `compile_s`, `lower_s` is tracing and lowering."""
    start = time.perf_counter()
    lowered = jitted.lower(*args)
    lower_s = time.perf_counter() - start
    return lowered.compile(), {"compile_s": time.perf_counter() - start, "lower_s": lower_s}

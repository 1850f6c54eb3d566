"""Compiles programs that are timed, that are only checked against, and whose compile time is the measurement."""

import importlib
import time
from collections.abc import Mapping

from jax.stages import Compiled, Lowered, Wrapped

from pallas_ops._core.trees import PyTree


def tuned(lowered: Lowered, options: Mapping[str, int] | None = None) -> Compiled:
    """XLA times the same algorithms as by default, but does not compare their results. The cases check values.

    It also keeps to one thread. With more, it prepares one convolution while it times another, and can stall the
    fastest algorithm's only run for half a second. It then picks one that is up to 30 times as slow.
    """
    return lowered.compile({"xla_gpu_autotune_level": 3, "xla_gpu_force_compilation_parallelism": 1, **(options or {})})


def untuned(lowered: Lowered) -> Compiled:
    """Compiles a program that is never timed, which leaves the GPU alone."""
    return lowered.compile({"xla_gpu_autotune_level": 0})


def timed(jitted: Wrapped, *args: PyTree) -> tuple[Compiled, dict[str, float]]:
    """Compiles as a user does, for a case that runs `alone`. Of `compile_s`, `lower_s` is tracing and lowering."""
    start = time.perf_counter()
    lowered = jitted.lower(*args)
    lower_s = time.perf_counter() - start
    return lowered.compile(), {"compile_s": time.perf_counter() - start, "lower_s": lower_s}


def import_pallas() -> None:
    """A process pays for this once, so it is no op's compile time."""
    importlib.import_module("jax.experimental.pallas.mosaic_gpu")


def memory_bytes(compiled: Compiled, *kinds: str) -> int:
    """The total of some of "argument", "output", "alias" and "temp", which is scratch memory."""
    analysis = compiled.memory_analysis()
    return sum(getattr(analysis, f"{kind}_size_in_bytes") for kind in kinds)

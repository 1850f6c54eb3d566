"""Compiles in many processes at once, while XLA autotunes with the GPU to itself.

XLA picks its algorithms by timing them in the middle of a compile, and does so for plain fusions as well as for
convolutions and matrix products. So such a compile holds a lock. Tracing, lowering and building our kernels do not.
"""

import contextlib
import fcntl
import re
import time
from collections.abc import Iterator
from typing import Any

_UNTUNED = {"xla_gpu_autotune_level": 0}
_TUNABLE = re.compile(r' fusion\(|custom_call_target="(?!mosaic_gpu)')


@contextlib.contextmanager
def gpu_lock(*, shared: bool = False) -> Iterator[float]:
    """Gives the seconds that it waited. A lock on a file holds between threads too, and ends if its process dies."""
    start = time.perf_counter()
    with open(__file__) as file:
        fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        yield time.perf_counter() - start


def untuned(lowered: Any) -> Any:
    """Compiles a program that is never timed, which leaves the GPU alone."""
    return lowered.compile(_UNTUNED)


def tuned(lowered: Any, options: dict[str, Any] | None = None) -> tuple[Any, float]:
    """Compiles a program to be timed. Also returns the seconds spent waiting for the GPU."""
    if "mosaic_gpu" in lowered.as_text():
        # This builds the kernels, which the process then keeps. Often there is nothing else.
        draft = lowered.compile(_UNTUNED | (options or {}))
        if not _TUNABLE.search(draft.as_text()):
            return draft, 0.0
    with gpu_lock() as waited:
        return lowered.compile(options), waited


def timed(jitted: Any, *args: Any) -> tuple[Any, dict[str, float]]:
    """Compiles as a user does, for a suite that runs `ALONE`. Of `compile_s`, `lower_s` is tracing and lowering."""
    start = time.perf_counter()
    lowered = jitted.lower(*args)
    lower_s = time.perf_counter() - start
    return lowered.compile(), {"compile_s": time.perf_counter() - start, "lower_s": lower_s}

"""How JAX and PyTorch programs are timed. All times are in microseconds."""

import collections
import itertools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax
import numpy as np

from benchmarks.turns import Turns

if TYPE_CHECKING:
    import torch

COPY_BYTES_PER_US = 3.023e6  # a device copy on an H100, counting reads and writes
SLOW_US = 800  # A call this long hides its own dispatch, and sixteen copies of it would take seconds to time.
_SAMPLES = 5
_ROUNDS = 3
_SAMPLE_SECONDS = 0.006  # at least, and up to twice this
_CALL_US = 800  # A jitted call must last several times its dispatch, which can cost over 100 µs.
_MAX_COPIES = 16
_LONG_SECONDS = 0.02  # Dispatch and the wait are about 1% of a call this long.


def repeats_adding(duration: float, seconds: Callable[[int], float]) -> int:
    """How many more repeats add at least `duration` to `seconds(1)`, which may be mostly a fixed cost."""
    once = min(seconds(1) for _ in range(2))
    extra = 1
    while any(seconds(1 + extra) - once < duration for _ in range(2)):  # Twice, so that one stall cannot end it.
        extra *= 2
    return extra


def slope_us(seconds: Callable[[int], float], extra: int, samples: int) -> float:
    """What each of `extra` more repeats adds to `seconds(1)`. A sample in which they add nothing is taken again."""
    slopes: list[float] = []
    while len(slopes) < samples:
        if (added := seconds(1 + extra) - seconds(1)) > 0:  # If not, the host stalled during the short run.
            slopes.append(added / extra)
    return statistics.median(slopes) * 1e6


def median_us[T](enqueue: Callable[[], T], wait: Callable[[T], object]) -> float:
    """The time a call adds to a queue of back-to-back calls: a long queue less a queue of one."""

    def queue_of(length: int) -> float:
        start = time.perf_counter()
        for _ in range(length):
            result = enqueue()
        wait(result)
        return time.perf_counter() - start

    extra = repeats_adding(_SAMPLE_SECONDS, queue_of)
    return slope_us(queue_of, extra, _SAMPLES if extra > 1 else 3)


def few_repeats_us[T](enqueue: Callable[[], T], wait: Callable[[T], object]) -> float:
    """`median_us`, but a long call runs only three times, and the fastest counts."""

    def seconds() -> float:
        start = time.perf_counter()
        wait(enqueue())
        return time.perf_counter() - start

    least = min(seconds() for _ in range(3))
    return least * 1e6 if least > _LONG_SECONDS else median_us(enqueue, wait)


def kernels_us[T](calls: Sequence[Callable[[], T]]) -> float:
    """The median sum of the times for which a call's kernels run, by the GPU's own clock.

    The calls must run one program, each on other inputs. Their results are kept, so that each also writes other memory.
    """
    from jax._src.lib import mosaic_gpu  # It comes with the CUDA plugin.

    cupti = mosaic_gpu._mosaic_gpu_ext
    jax.block_until_ready(calls[-1]())
    cupti._cupti_init()
    try:
        for _ in range(_ROUNDS):
            jax.block_until_ready([call() for call in calls])
    finally:
        launches = cupti._cupti_get_timings(True)  # True detaches CUPTI, so that it slows no later launch.
    milliseconds = np.reshape([duration for _, duration in launches], (_ROUNDS * len(calls), -1))
    return 1000 * float(np.median(milliseconds.sum(axis=1)))


def without_host_us[T](calls: Sequence[Callable[[], T]]) -> float:
    """The lesser of `kernels_us` and `median_us`, each of which can only be too long.

    The first counts twice the kernels that run side by side, as cuDNN's do for a layer's groups. The second counts the
    host, wherever that is slower than the GPU.
    """
    upcoming = itertools.cycle(calls)
    results: collections.deque[T] = collections.deque(maxlen=len(calls))

    def enqueue() -> T:
        results.append(next(upcoming)())
        return results[-1]

    return min(kernels_us(calls), median_us(enqueue, jax.block_until_ready))


def copies_for(expected_us: float) -> int:
    """How many sets of inputs one jitted call should take. Several also keep a small one out of the L2 cache."""
    return min(_MAX_COPIES, math.ceil(_CALL_US / expected_us))


def torch_normal(shape: Sequence[int], dtype: str) -> "torch.Tensor":
    import torch

    return torch.randn(shape, device="cuda", dtype=getattr(torch, dtype))


def torch_us(calls: Sequence[Callable[[], object]]) -> float:
    """The mean time of `calls`, replayed as one CUDA graph so that Python's cost is left out."""
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    stream = torch.cuda.Stream()
    graph = torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for call in (*calls, calls[0]):
            call()
        torch.cuda.synchronize()
        if Turns.are_taken:  # This run was for autotuning.
            return math.nan
        graph.capture_begin()
        for call in calls:
            call()
        graph.capture_end()
    return median_us(graph.replay, lambda _: torch.cuda.synchronize()) / len(calls)


def torch_eager_us(call: Callable[[], object]) -> float:
    """For a call that copies from the host, which a CUDA graph cannot capture."""
    import torch

    call()
    torch.cuda.synchronize()
    if Turns.are_taken:  # This run was for autotuning.
        return math.nan
    return median_us(call, lambda _: torch.cuda.synchronize())

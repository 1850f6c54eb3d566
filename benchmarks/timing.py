"""How JAX and PyTorch programs are timed. All times are medians, in microseconds."""

import dataclasses
import functools
import math
import re
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import compiling
from benchmarks.turns import Turns

COPY_BYTES_PER_US = 3.023e6  # a device copy on an H100, counting reads and writes
_SAMPLES = 5
_SAMPLE_SECONDS = 0.006  # at least, and up to twice this
_CALL_US = 800  # A jitted call must last several times its dispatch, which can cost over 100 µs.
_MAX_COPIES = 16
_NOISE_SIZE = 4_194_301  # a prime, so that repeats of the noise line up with no axis


def repeats_adding(duration: float, seconds: Callable[[int], float]) -> int:
    """How many more repeats add at least `duration` to `seconds(1)`, which may be mostly a fixed cost."""
    once, extra = min(seconds(1) for _ in range(2)), 1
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


def median_us(enqueue: Callable[[], Any], wait: Callable[[Any], Any]) -> float:
    """The time a call adds to a queue of back-to-back calls: a long queue less a queue of one."""

    def queue_of(length: int) -> float:
        start = time.perf_counter()
        for _ in range(length):
            result = enqueue()
        wait(result)
        return time.perf_counter() - start

    extra = repeats_adding(_SAMPLE_SECONDS, queue_of)
    return slope_us(queue_of, extra, _SAMPLES if extra > 1 else 3)


def copies_for(expected_us: float) -> int:
    """How many sets of inputs one jitted call should take. Several also keep a small one out of the L2 cache."""
    return min(_MAX_COPIES, math.ceil(_CALL_US / expected_us))


@functools.cache
def _noise() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(_NOISE_SIZE, np.float32)


@functools.cache
def _device_noise() -> jax.Array:
    return jax.device_put(_noise())


def random_maker(types: Any, scales: Any = None) -> Callable[[int], Any]:
    """Compiles a function from a seed to normal arrays of the given types, each times its entry in `scales`."""
    leaves, tree = jax.tree.flatten(types)
    factors = [1.0] * len(leaves) if scales is None else jax.tree.leaves(scales)

    def draw(noise: jax.Array, start: jax.Array, scale: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
        index = (jax.lax.iota(np.uint32, like.size) + start) % _NOISE_SIZE
        return (noise[index] * scale).reshape(like.shape).astype(like.dtype)

    jitted = jax.jit(draw, static_argnums=3)
    programs = {
        like: compiling.untuned(jitted.lower(_noise(), np.uint32(0), np.float32(1), like)) for like in set(leaves)
    }

    def make(seed: int) -> Any:
        starts = np.random.default_rng(seed).integers(_NOISE_SIZE, size=len(leaves), dtype=np.uint32)
        draws = zip(leaves, starts, factors, strict=True)
        arrays = [programs[like](_device_noise(), start, np.float32(f)) for like, start, f in draws]
        return jax.tree.unflatten(tree, arrays)

    return make


@dataclasses.dataclass(frozen=True)
class Program:
    """A function compiled to run on `copies` sets of arguments in one call."""

    compiled: Any
    copies: int
    compile_seconds: float

    @classmethod
    def compile(
        cls, function: Callable[..., Any], types: Sequence[Any], copies: int = 1, *, tuned: bool = True
    ) -> "Program":
        """`tuned=False` skips XLA's autotuning, for a program that is only checked against and never timed."""
        start = time.perf_counter() - Turns.waited
        once = jax.jit(function)
        lowered = jax.jit(lambda sets: [once(*args) for args in sets]).lower([tuple(types)] * copies)
        compiled = compiling.tuned(lowered) if tuned else compiling.untuned(lowered)
        return cls(compiled, copies, time.perf_counter() - Turns.waited - start)

    def __call__(self, sets: Sequence[Sequence[Any]]) -> list[Any]:
        return self.compiled([tuple(args) for args in sets[: self.copies]])

    def warm_up(self, args: Sequence[Any]) -> None:
        jax.block_until_ready(self([args] * self.copies))

    def time_us(self, sets: Sequence[Sequence[Any]]) -> float:
        return median_us(lambda: self(sets), jax.block_until_ready) / self.copies

    def result_types(self) -> list[Any]:
        return jax.tree.map(lambda y: jax.ShapeDtypeStruct(y.shape, y.dtype), self.compiled.out_info)

    def workspace_bytes(self) -> int:
        """The part of the scratch memory that XLA reserves for cuBLAS or cuDNN, which does not grow with the data."""
        return max(map(int, re.findall(r"s8\[(\d+)\]\S*\) custom-call", self.compiled.as_text())), default=0)

    def peak_bytes(self) -> int:
        """Results and scratch memory."""
        analysis = self.compiled.memory_analysis()
        return analysis.temp_size_in_bytes + analysis.output_size_in_bytes


def torch_us(calls: Sequence[Callable[[], Any]]) -> float:
    """The mean time of `calls`, replayed as one CUDA graph so that Python's cost is left out."""
    import torch

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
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

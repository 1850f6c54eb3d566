"""Cuts the sequences into strips of steps and vectors of channels, one for each thread."""

import dataclasses
import math

import numpy as np

from pallas_ops._core.card import WARPGROUP, Card
from pallas_ops._core.integers import ceil_div
from pallas_ops._core.precision import longest_sum

MOST_TAPS = 8  # A thread keeps the taps, their gradients and two windows in registers.
_MOST_POSITIONS = 2_000_000_000  # along an axis, since they are int32
_VECTOR = 4  # channels. Twice as many would leave too few threads room for their registers.
_FORWARD_STRIP = 24  # Short strips run close together in time, so they find their halo in the L2 cache.
_LEAST_BACKWARD_STRIP = 4  # times the taps. It reads a halo at each end, and writes a partial sum for each tap.
_OTHER_REGISTERS = 40  # addresses, bounds and values in passing
_SILU_REGISTERS = 16
_SECTOR_BYTES = 32  # the least that a load fetches
_FEW_STEPS = 2**14  # in all rows. So few take about as long as a launch, however they are read.


@dataclasses.dataclass(frozen=True)
class Problem:
    """`x` is `[groups, batch, steps, channels]`. Each group has its own weights."""

    groups: int
    batch: int
    steps: int
    channels: int
    taps: int
    x_dtype: np.dtype
    dtype: np.dtype  # of the weights and the outputs
    silu: bool
    has_segments: bool  # whether ids or resets mark them


@dataclasses.dataclass(frozen=True)
class Plan:
    problem: Problem
    backward: bool
    vector: int  # a thread's channels
    chunk: int  # the steps in one iteration of its loop, whose loads are in flight together
    strip: int  # its steps in a row
    rows: int = 1  # of the batch, that it does one after another

    @property
    def strips(self) -> int:
        return ceil_div(self.problem.steps, self.strip)

    @property
    def row_blocks(self) -> int:
        return ceil_div(self.problem.batch, self.rows)

    @property
    def parts(self) -> int:
        """The threads that share a channel. In the backward pass each has a part of the weights' gradients."""
        return self.row_blocks * self.strips

    @property
    def registers(self) -> int:
        """ptxas's count, to within about 30."""
        problem = self.problem
        streams = [problem.x_dtype, problem.dtype] if self.backward else [problem.x_dtype]
        words_of_a_step = sum(ceil_div(self.vector * dtype.itemsize, 4) for dtype in streams)
        if problem.has_segments:
            words_of_a_step += 1
        loads = 2 * self.chunk * words_of_a_step  # this chunk's and the next one's
        # The taps and the window, and in the backward pass the gradients of both.
        held = 2 * problem.taps * self.vector * len(streams)
        return _OTHER_REGISTERS + (_SILU_REGISTERS if problem.silu else 0) + held + loads


def limit(problem: Problem) -> str | None:
    """Why the kernels cannot take the problem, if they cannot."""
    if problem.taps > MOST_TAPS:
        return f"the kernels take up to {MOST_TAPS} taps, not {problem.taps}"
    if max(problem.groups, problem.batch, problem.steps, problem.channels) > _MOST_POSITIONS:
        return f"the kernels take up to {_MOST_POSITIONS:,} rows, steps or channels"
    return None


def slower(problem: Problem) -> str | None:
    """Why XLA is faster, if it is."""
    if problem.steps == 1:
        return "a single step has no window to share, and XLA can fuse it with its neighbours"
    is_narrow = problem.channels * problem.x_dtype.itemsize < _SECTOR_BYTES
    if is_narrow and problem.groups * problem.batch * problem.steps > _FEW_STEPS:
        return f"the channels of a step fill less than the {_SECTOR_BYTES} bytes that each load fetches"
    return None


def choose(card: Card, problem: Problem, *, backward: bool) -> Plan:
    vector = math.gcd(problem.channels, _VECTOR)
    is_heavy = problem.silu or (backward and (problem.has_segments or problem.taps > 4 or problem.dtype.itemsize == 4))
    chunk = min(4 if is_heavy else 8, problem.steps)  # Eight steps of a heavy loop would cost it a resident block.
    plan = Plan(problem, backward, vector, chunk, strip=problem.steps)
    resident_threads = card.resident_blocks(WARPGROUP, plan.registers) * card.multiprocessors * WARPGROUP
    threads_per_channel = max(1, resident_threads // (problem.groups * problem.channels // vector))
    if backward:
        return _in_few_parts(plan, threads_per_channel)
    chunks_that_fill_the_card = ceil_div(problem.batch * problem.steps, threads_per_channel * chunk)
    chunks = min(ceil_div(_FORWARD_STRIP, chunk), chunks_that_fill_the_card)
    return dataclasses.replace(plan, strip=chunks * chunk)


def _in_few_parts(plan: Plan, threads_per_channel: int) -> Plan:
    """As few partial gradients as fill the card, unless a thread's sums would be too long to stay accurate."""
    problem = plan.problem
    longest = longest_sum(exact=problem.dtype.itemsize == 4)
    shortest = _LEAST_BACKWARD_STRIP * problem.taps
    waves = ceil_div(problem.batch * problem.steps, threads_per_channel * longest)
    parts = waves * threads_per_channel
    strips = min(parts // problem.batch, problem.steps // shortest)
    strips = max(strips, ceil_div(problem.steps, longest))
    strip = ceil_div(problem.steps, strips)
    rows = min(ceil_div(problem.batch * strips, parts), longest // strip)
    return dataclasses.replace(plan, strip=strip, rows=rows)

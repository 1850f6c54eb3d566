"""The one way to compile, check and time a set of contenders. A suite only lists them."""

import abc
import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax

from benchmarks import compiling, timing, values
from benchmarks.case import Case, Prepared
from benchmarks.rows import OURS, Row
from benchmarks.turns import Turns
from pallas_ops._core.trees import PyTree

DTYPES = ("bfloat16", "float32")
type Function = Callable[..., PyTree]


def with_gradients(function: Function) -> Function:
    """A function of `(arguments, cotangents)` that gives the results of `function` and every gradient."""

    def run(arguments: Sequence[PyTree], cotangents: PyTree) -> PyTree:
        results, pull_back = jax.vjp(function, *arguments)
        return results, pull_back(jax.tree.map(lambda c, y: c.astype(y.dtype), cotangents, results))

    return run


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """One contender's function, for the whole work or for a part of it."""

    contender: str
    function: Function
    inputs: values.Inputs
    copies: int = 1  # how many sets of inputs one timed call takes
    part: str = "us"  # one of the names in `rows.WAYS`
    expected: Sequence["Entry"] = ()  # Its results must match theirs, one after another. They need not be timed.
    may_be_slow: bool = False  # One copy is timed first, and its time stands if that is slow.


class Program:
    """An entry's function, compiled to run on `copies` sets of arguments in one call."""

    def __init__(self, entry: Entry, copies: int, *, tuned: bool = True) -> None:
        start = time.perf_counter() - Turns.waited
        once = jax.jit(entry.function)
        lowered = jax.jit(lambda sets: [once(*args) for args in sets]).lower([entry.inputs.types] * copies)
        self.compiled = compiling.tuned(lowered) if tuned else compiling.untuned(lowered)
        self.compile_s = time.perf_counter() - Turns.waited - start
        self.copies = copies
        self.result_types = [jax.ShapeDtypeStruct(y.shape, y.dtype) for y in jax.tree.leaves(self.compiled.out_info[0])]

    def first_results(self, sets: list[PyTree]) -> list[jax.Array]:
        return jax.tree.leaves(self.compiled(sets[: self.copies])[0])

    def time_us(self, sets: list[PyTree], few_repeats: bool = False) -> float:
        own = sets[: self.copies]
        timer = timing.few_repeats_us if few_repeats else timing.median_us
        return timer(lambda: self.compiled(own), jax.block_until_ready) / self.copies

    def without_host_us(self, sets: list[PyTree]) -> float:
        return timing.without_host_us([functools.partial(self.compiled, [own]) for own in sets])


@dataclasses.dataclass(frozen=True)
class Contest(Case):
    """A case whose contenders are JAX functions."""

    rounds: ClassVar[int] = 1  # Contenders that are close take several turns each, and the median counts.
    warmed: ClassVar[tuple[str, ...]] = ()  # the contenders that can take seconds over their first run
    few_repeats: ClassVar[bool] = False  # of a call that takes long
    without_host: ClassVar[bool] = False  # A time leaves out the host's, and each copy has its own call.

    @abc.abstractmethod
    def entries(self) -> list[Entry]:
        """What is timed. If a contender has several entries for one part, the fastest counts."""

    def bound(self) -> float:
        """On the relative error of each result. XLA's float32 products are TF32."""
        if self.has_spikes():
            return 5e-2
        return 2e-3 if self.dtype == "float32" else 2e-2

    def has_spikes(self) -> bool:
        """Rounding flips a few of millions of spikes, so no single element can be checked."""
        return False

    def weigh(self, entry: Entry, program: Program) -> dict[str, float]:
        """Any figures of the program's memory. The largest over a contender's parts is recorded."""
        return {}

    def prepare(self) -> Prepared:
        compiling.import_pallas()
        timed = [entry for entry in self.entries() if self.with_peers or entry.contender == OURS]
        heat = _Heat(self, timed)
        return Prepared(heat.measure, heat.warm_up)


class _Heat:
    """A contest's compiled programs."""

    def __init__(self, contest: Contest, timed: list[Entry]) -> None:
        self.contest = contest
        self.timed = timed
        self.programs = {entry: Program(entry, 1 if contest.without_host else entry.copies) for entry in timed}
        self.singles = {entry: Program(entry, 1) for entry in timed if entry.may_be_slow}
        for entry in timed:
            for reference in entry.expected:
                if reference not in self.programs:
                    self.programs[reference] = Program(reference, 1, tuned=False)
        self.comparers = {entry: self._comparer(entry) for entry in timed if entry.expected}
        self.row = self._compiled_row()

    def _comparer(self, entry: Entry) -> jax.stages.Compiled:
        want = [like for reference in entry.expected for like in self.programs[reference].result_types]
        return values.comparer(tuple(self.programs[entry].result_types), tuple(want))

    def _compiled_row(self) -> Row:
        """What is known before anything runs."""
        row = self.contest.row()
        # Training runs the program for both gradients, and not those for each alone.
        training = [entry for entry in self.timed if entry.part not in ("dx", "dkernel")]
        ours = [self.programs[entry] for entry in training if entry.contender == OURS]
        on_kernels = any("mosaic_gpu" in (program.compiled.as_text() or "") for program in ours)
        row.record(OURS, compile_s=sum(program.compile_s for program in ours), on_kernels=on_kernels)
        for entry in training:
            for name, value in self.contest.weigh(entry, self.programs[entry]).items():
                largest = row.figures.setdefault(name, {})
                largest[entry.contender] = max(value, largest.get(entry.contender, 0))
        return row

    def warm_up(self) -> None:
        for entry, program in self.programs.items():
            if entry.contender in self.contest.warmed:
                jax.block_until_ready(program.first_results([entry.inputs.make(0)] * program.copies))

    def _error(self, entry: Entry, sets: list[PyTree]) -> float:
        references = [self.singles.get(reference, self.programs[reference]) for reference in entry.expected]
        want = [array for program in references for array in program.first_results(sets)]
        deviations = self.comparers[entry](tuple(self.programs[entry].first_results(sets)), tuple(want))
        bound = self.contest.bound()
        return max(values.checked_error([own], bound, norm_only=self.contest.has_spikes()) for own in deviations)

    def _time_us(self, entry: Entry, sets: list[PyTree]) -> float:
        if self.contest.without_host:
            return self.programs[entry].without_host_us(sets[: entry.copies])
        if entry.may_be_slow and (once := self.singles[entry].time_us(sets)) > timing.SLOW_US:
            return once
        return self.programs[entry].time_us(sets, self.contest.few_repeats)

    def measure(self) -> Row:
        copies = max(entry.copies for entry in self.timed)
        all_inputs = {entry.inputs for entry in self.timed}
        sets = {inputs: [inputs.make(seed) for seed in range(copies)] for inputs in all_inputs}
        errors = {entry: self._error(entry, sets[entry.inputs]) for entry in self.comparers}
        self.row.record(OURS, error=max(errors[entry] for entry in errors if entry.contender == OURS))
        times: dict[Entry, list[float]] = {entry: [] for entry in self.timed}
        for entry in self.timed * self.contest.rounds:
            times[entry].append(self._time_us(entry, sets[entry.inputs]))
        for entry, samples in times.items():
            least = self.row.figures.setdefault(entry.part, {})
            least[entry.contender] = min(statistics.median(samples), least.get(entry.contender, math.inf))
        return self.row

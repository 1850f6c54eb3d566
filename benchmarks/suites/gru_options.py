"""What the GRU's options cost, many seeds under `vmap`, and single steps. Each row is ours against one baseline."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import tables, timing
from benchmarks.case import Case, Row, compile_check, speedup_over, workloads
from benchmarks.suites import _gru

_SEEDS = 16
_ROUNDS = 7  # The two sides are a few percent apart, as is one timing from the next, so they take turns.
_PLAIN = "the plain, time-major layer"
chart = None  # The rows have different baselines.


def _masked(*args: jax.Array, **options: Any) -> Any:
    """Lengths that are all nearly T, so that no work is saved, a reset in every 50 steps, and `reverse`."""
    rng, (time, batch, _) = np.random.default_rng(0), args[0].shape
    masks = rng.integers(time - 2, time + 1, batch, np.int32), rng.random((time, batch)) < 0.02
    lengths, resets = jax.lax.optimization_barrier(tuple(map(jnp.asarray, masks)))  # not for XLA to fold
    return _gru.ours(*args, seq_lengths=lengths, resets=resets, reverse=True, **options)


@dataclasses.dataclass(frozen=True)
class Comparison(Case):
    option: str
    baseline: str

    def programs(self) -> tuple[Any, Any, Callable[..., Any], Callable[..., Any], int]:
        """Our argument types, the baseline's, our function of an `implementation`, the baseline's, and the copies."""
        shape, plain = workloads("gru")[self.workload.split()[-1]], _gru.with_gradients(_gru.ours)
        if self.option == "seeds":
            types, scales = _gru.argument_types(shape | {"batch": 32}, self.dtype)
            stacked = jax.tree.map(lambda t: jax.ShapeDtypeStruct((_SEEDS, *t.shape), t.dtype), types), scales
            scan = jax.vmap(_gru.with_gradients(_gru.scan, unroll=8))
            return stacked, stacked, lambda **options: jax.vmap(_gru.with_gradients(_gru.ours, **options)), scan, 3
        if self.option == "one step":
            step = _gru.argument_types(shape | {"time": 1}, self.dtype)
            return step, step, _forward, lambda args, _: _gru.scan(*args), 16
        usual = _gru.argument_types(shape, self.dtype)
        if self.option == "masks":
            return usual, usual, functools.partial(_gru.with_gradients, _masked), plain, _gru.copies(shape)
        batch_major = functools.partial(_gru.with_gradients, _gru.ours, time_major=False)
        return _gru.argument_types(shape, self.dtype, time_major=False), usual, batch_major, plain, _gru.copies(shape)

    def prepare(self) -> Callable[[], Row]:
        own, other, layer, baseline_layer, copies = self.programs()
        makers = [timing.random_maker(*types) for types in (own, other)]
        ours = timing.Program.compile(layer(), own[0], copies)
        baseline = timing.Program.compile(baseline_layer, other[0], copies) if self.times_xla else None
        reference = timing.Program.compile(layer(implementation="xla"), own[0], tuned=False)
        check = compile_check(ours.result_types()[0], reference.result_types()[0], _gru.BOUNDS[self.dtype])

        def measure() -> Row:
            sets, baseline_sets = ([make(seed) for seed in range(copies)] for make in makers)
            error = check(ours(sets)[0], reference(sets)[0])
            if baseline is None:
                return {"error": error, "ours_us": ours.time_us(sets)}
            ours_us, baseline_us = np.median(
                [(ours.time_us(sets), baseline.time_us(baseline_sets)) for _ in range(_ROUNDS)], axis=0
            )
            return {"error": error, "ours_us": float(ours_us), "baseline_us": float(baseline_us)}

        return measure

    def summarise(self, row: Row) -> Row:
        return {"baseline": self.baseline, **speedup_over(row.get("baseline_us", math.inf), row["ours_us"])}


def _forward(**options: Any) -> Callable[..., Any]:
    return lambda args, _: _gru.ours(*args, **options)


def cases() -> list[Case]:
    return [
        *(Comparison(f"masks, {name}", "bfloat16", "masks", _PLAIN) for name in ("rl-h128", "series-h256")),
        Comparison("batch-major, rl-h128", "bfloat16", "batch-major", _PLAIN),
        Comparison(f"{_SEEDS} seeds of batch 32, rl-h128", "float32", "seeds", "the vmapped scan, unroll 8"),
        Comparison("one forward step, rl-h128", "float32", "one step", "the scan"),
    ]


def report(rows: list[Row]) -> str:
    columns = {"Case": "workload", "Dtype": "dtype", "Ours, µs": "ours_us", "Baseline, µs": "baseline_us"}
    return tables.table(rows, columns | {"Baseline": "baseline", "Speed-up": tables.speedup})

"""AdamW beside optax and PyTorch's fused optimizer. A time is the slope of a loop of steps on the device."""

import dataclasses
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import pallas_ops
from benchmarks import compiling, tables, timing
from benchmarks.case import Case, Row, checked_error, deviations, speedup_over, workloads

_LEARNING_RATE, _WEIGHT_DECAY, _MAX_NORM = 1e-3, 1e-2, 1.0
_PARAM_SCALE = 0.02  # small enough for a wrong step to show in the parameters
_SAMPLES = 5
_SAMPLE_SECONDS = 0.1  # long beside the jitter of dispatching thousands of arrays


@dataclasses.dataclass(frozen=True)
class Mode:
    title: str
    options: dict[str, Any]  # for `pallas_ops.adamw`
    workloads: tuple[str, ...] = tuple(workloads("adamw"))
    fused: bool = True
    bytes_per_parameter: int = 28
    bound: float = 1e-4  # on the difference from optax, whose float32 bias correction is itself off by 1e-5
    with_torch: bool = False
    compiler_options: dict[str, Any] | None = None  # for both programs

    def optimizers(self) -> tuple[Any, Any]:
        """Ours, and optax's that it is compared with."""
        peer = optax.adamw(_LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
        if "max_grad_norm" in self.options:
            peer = optax.chain(optax.clip_by_global_norm(_MAX_NORM), peer)
        return pallas_ops.adamw(_LEARNING_RATE, weight_decay=_WEIGHT_DECAY, **self.options), peer


MODES = {
    "step": Mode("`tx.step`", {}, with_torch=True),
    "graph": Mode(
        "The same with `--xla_gpu_graph_min_graph_size=1`, so that even a lone step is replayed as a CUDA graph",
        {},
        ("policy",),
        with_torch=True,
        compiler_options={"xla_gpu_graph_min_graph_size": 1},
    ),
    "clipped": Mode(
        "`tx.step` with `max_grad_norm`, against optax with `clip_by_global_norm`",
        {"max_grad_norm": _MAX_NORM},
        bytes_per_parameter=32,
    ),
    "bfloat16 moments": Mode(
        "`tx.step` with both moments in bfloat16 and `stochastic_rounding`, against float32 optax",
        {"mu_dtype": "bfloat16", "nu_dtype": "bfloat16", "stochastic_rounding": True},
        ("gpt2", "1b"),
        bytes_per_parameter=20,
        bound=2e-2,
    ),
    "update": Mode("`tx.update` and `optax.apply_updates`", {}, fused=False),
    "update kernel": Mode(
        'The same with `implementation="mosaic"`, which is why that is not the default',
        {"implementation": "mosaic"},
        ("policy", "gpt2"),
        fused=False,
        bytes_per_parameter=40,
    ),
}


def shapes_of(workload: str) -> list[tuple[int, ...]]:
    return [tuple(shape) for count, shape in workloads("adamw")[workload] for _ in range(count)]


def param_types(workload: str) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes_of(workload)]


def unfused(tx: Any) -> Callable[..., Any]:
    def step(grads: Any, state: Any, params: Any) -> Any:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step


class Loop:
    """Optimizer steps on the device, with donated buffers.

    XLA waits for the host once in each turn of a loop whose length it does not know. So each such turn is a fixed
    run of steps, and one program still gives the two lengths that a slope needs.
    """

    def __init__(self, step: Callable[..., Any], init: Callable[..., Any], params: list[jax.ShapeDtypeStruct]):
        self.steps = min(50, math.ceil(8000 * timing.COPY_BYTES_PER_US / (28 * sum(p.size for p in params))))

        def run(turns: jax.Array, grads: Any, carry: Any) -> Any:
            def one_step(_: Any, carry: Any) -> Any:
                # The barriers keep XLA from hoisting work on the gradients. One for all leaves compiles far slower.
                fresh, params = zip(*map(lax.optimization_barrier, zip(grads, carry[0], strict=True)), strict=True)
                return step(list(fresh), carry[1], list(params))

            return lax.fori_loop(0, turns, lambda _, carry: lax.fori_loop(0, self.steps, one_step, carry), carry)

        types = (params, (params, jax.eval_shape(init, params)))
        self._lowered = jax.jit(run, donate_argnums=2).lower(np.int32(1), *types)
        scales = ([_PARAM_SCALE] * len(params), jax.tree.map(lambda _: 0.0, types[1][1]))
        self._make = timing.random_maker(types[1], scales)

    def compile(self, options: dict[str, Any] | None, tuned: bool) -> None:
        compiled = compiling.tuned(self._lowered, options) if tuned else compiling.untuned(self._lowered)
        self.compiled, self.scratch_bytes = compiled, compiled.memory_analysis().temp_size_in_bytes

    def first_turn(self, grads: Any) -> Any:
        """The parameters and state after one run of steps from a fixed start."""
        return self.compiled(np.int32(1), grads, self._make(0))

    def time_us(self, grads: Any, carry: Any) -> float:
        def seconds(turns: int) -> float:
            nonlocal carry
            start = time.perf_counter()
            carry = self.compiled(np.int32(turns), grads, carry)
            carry[0][0].block_until_ready()
            return time.perf_counter() - start

        jax.block_until_ready(carry)
        extra = timing.repeats_adding(_SAMPLE_SECONDS, seconds)
        return timing.slope_us(seconds, extra, _SAMPLES) / self.steps


def _trees(carry: Any) -> list[list[Any]]:
    params, state = carry
    return [params, optax.tree.get(state, "mu"), optax.tree.get(state, "nu")]


def _compile_check(types: Any, bound: float) -> Callable[[Any, Any], float]:
    """For the largest `checked_error` of the parameters, `mu` and `nu`. A program for each type compiles fastest."""
    kinds = {(x.shape, x.dtype): x for x in jax.tree.leaves(_trees(types))}
    programs = {
        kind: compiling.untuned(jax.jit(deviations).lower(x, x.update(dtype=jnp.float32))) for kind, x in kinds.items()
    }

    def check(got: Any, want: Any) -> float:
        trees = jax.tree.map(lambda a, b: programs[a.shape, a.dtype](a, b), _trees(got), _trees(want))
        return max(checked_error(leaves, bound) for leaves in trees)

    return check


@dataclasses.dataclass(frozen=True)
class AdamWCase(Case):
    mode: str

    @property
    def variant(self) -> str:
        return self.mode

    def prepare(self) -> Callable[[], Row]:
        mode = MODES[self.mode]
        params, (tx, peer_tx) = param_types(self.workload), mode.optimizers()
        make_grads = timing.random_maker(params)
        ours = Loop(tx.step if mode.fused else unfused(tx), tx.init, params)
        peer = Loop(unfused(peer_tx), peer_tx.init, params)
        with ThreadPoolExecutor() as pool:  # XLA takes most of a minute over a loop with 600 leaves.
            list(
                pool.map(lambda loop: loop.compile(mode.compiler_options, loop is ours or self.times_xla), (ours, peer))
            )
        check = _compile_check((params, jax.eval_shape(tx.init, params)), mode.bound)

        def measure() -> Row:
            grads = make_grads(1)
            got, want = ours.first_turn(grads), peer.first_turn(grads)
            error = check(got, want)
            return {
                "leaves": len(params),
                "parameters": sum(p.size for p in params),
                "error": error,
                "us": ours.time_us(grads, got),
                **({"optax_us": peer.time_us(grads, want)} if self.times_xla else {}),
                "scratch_bytes": ours.scratch_bytes,
            }

        return measure

    def measure_torch(self) -> Row:
        if not MODES[self.mode].with_torch:
            return {}
        import torch

        params = [torch.randn(shape, device="cuda").mul_(_PARAM_SCALE) for shape in shapes_of(self.workload)]
        for param in params:
            param.requires_grad_().grad = torch.randn_like(param)
        optimizer = torch.optim.AdamW(params, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True, capturable=True)
        steps = min(8, timing.copies_for(28 * sum(p.numel() for p in params) / timing.COPY_BYTES_PER_US))
        return {"torch_us": timing.torch_us([optimizer.step] * steps)}

    def summarise(self, row: Row) -> Row:
        mode = MODES[self.mode]
        return {
            **speedup_over(min(row.get(key, math.inf) for key in ("optax_us", "torch_us")), row["us"]),
            "gb_per_second": mode.bytes_per_parameter * row["parameters"] / row["us"] / 1e3,
        }


def cases() -> list[Case]:
    """Those with the most leaves come first, because they take longest to compile."""
    every = [AdamWCase(workload, "float32", name) for name, mode in MODES.items() for workload in mode.workloads]
    return sorted(every, key=lambda case: -len(shapes_of(case.workload)))


def _in_order(rows: list[Row], mode: str) -> list[Row]:
    return [
        row for workload in workloads("adamw") for row in rows if (row["variant"], row["workload"]) == (mode, workload)
    ]


def report(rows: list[Row]) -> str:
    sections = []
    for name, mode in MODES.items():
        columns = {
            "Workload": "workload",
            "Leaves": "leaves",
            "pallas_ops, µs": "us",
            "optax, µs": "optax_us",
            **({"PyTorch fused, µs": "torch_us"} if mode.with_torch else {}),
            "Speed-up": tables.speedup,
            "GB/s": "gb_per_second",
            "Scratch, KiB": lambda row: row["scratch_bytes"] / 1024,
        }
        if own := _in_order(rows, name):
            sections.append(f"{mode.title}:\n\n{tables.table(own, columns)}")
    return "\n\n".join(sections)


def chart(rows: list[Row], figure: Any) -> None:
    from benchmarks.report import speedup_bars

    fused = [name for name, mode in MODES.items() if mode.fused and not mode.compiler_options]
    speedup_bars([{**row, "dtype": name} for name in fused for row in _in_order(rows, name)], figure)

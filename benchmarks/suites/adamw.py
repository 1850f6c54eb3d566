"""AdamW beside optax and PyTorch's fused optimizer. A time is the slope of a loop of steps on the device."""

import dataclasses
import functools
import math
import operator
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import optax
from jax import lax

import pallas_ops
from benchmarks import compiling, timing, values
from benchmarks.case import Case, Prepared, workloads
from benchmarks.contest import Function
from benchmarks.rows import OURS, Row
from benchmarks.values import Inputs, Normal
from pallas_ops._core.trees import PyTree

SHAPES = {
    name: [tuple(shape) for count, shape in groups for _ in range(count)] for name, groups in workloads("adamw").items()
}
_LEARNING_RATE, _WEIGHT_DECAY, _MAX_NORM = 1e-3, 1e-2, 1.0
_PARAM_SCALE = 0.02  # small enough for a wrong step to show in the parameters
_STEP_BYTES = 28  # for each parameter
_SAMPLES = 5
_SAMPLE_SECONDS = 0.1  # long beside the jitter of dispatching thousands of arrays
_adamw = functools.partial(pallas_ops.adamw, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY)


@dataclasses.dataclass(frozen=True)
class Optimizer:
    init: Callable[[PyTree], PyTree]
    step: Function  # (grads, state, params) -> (params, state)


def _unfused(tx: optax.GradientTransformation) -> Optimizer:
    def step(grads: PyTree, state: PyTree, params: PyTree) -> PyTree:
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return Optimizer(tx.init, step)


@dataclasses.dataclass(frozen=True)
class Mode:
    make: Function = _adamw
    workloads: tuple[str, ...] = tuple(SHAPES)
    fused: bool = True
    clipped: bool = False
    bytes_per_parameter: int = _STEP_BYTES
    bound: float = 1e-4  # on the difference from optax, whose float32 bias correction is itself off by 1e-5
    with_torch: bool = False
    compiler_options: Mapping[str, int] | None = None  # for both programs

    def optimizers(self) -> dict[str, Optimizer]:
        ours = self.make(max_grad_norm=_MAX_NORM if self.clipped else None)
        peer = optax.adamw(_LEARNING_RATE, weight_decay=_WEIGHT_DECAY)
        if self.clipped:
            peer = optax.chain(optax.clip_by_global_norm(_MAX_NORM), peer)
        return {OURS: Optimizer(ours.init, ours.step) if self.fused else _unfused(ours), "optax": _unfused(peer)}


_rounded = functools.partial(_adamw, mu_dtype="bfloat16", nu_dtype="bfloat16", stochastic_rounding=True)
_forced = functools.partial(_adamw, implementation="mosaic")
MODES = {
    "step": Mode(with_torch=True),
    "graph": Mode(workloads=("policy",), with_torch=True, compiler_options={"xla_gpu_graph_min_graph_size": 1}),
    "clipped": Mode(clipped=True, bytes_per_parameter=32),
    "bfloat16 moments": Mode(_rounded, ("gpt2", "1b"), bytes_per_parameter=20, bound=2e-2),
    "update": Mode(fused=False),
    "update kernel": Mode(_forced, ("policy", "gpt2"), fused=False, bytes_per_parameter=40),
}


class Loop:
    """Optimizer steps on the device, with donated buffers.

    XLA waits for the host once in each turn of a loop whose length it does not know. So each such turn is a fixed
    run of steps, and one program still gives the two lengths that a slope needs.
    """

    def __init__(self, optimizer: Optimizer, params: list[jax.ShapeDtypeStruct]) -> None:
        self.steps = min(50, math.ceil(8000 * timing.COPY_BYTES_PER_US / (_STEP_BYTES * sum(p.size for p in params))))

        def run(turns: jax.Array, grads: PyTree, carry: PyTree) -> PyTree:
            def one_step(_: jax.Array, carry: PyTree) -> PyTree:
                # The barriers keep XLA from hoisting work on the gradients. One for all leaves compiles far slower.
                fresh, params = zip(*map(lax.optimization_barrier, zip(grads, carry[0], strict=True)), strict=True)
                return optimizer.step(list(fresh), carry[1], list(params))

            return lax.fori_loop(0, turns, lambda _, carry: lax.fori_loop(0, self.steps, one_step, carry), carry)

        zeros = jax.tree.map(lambda x: Normal(x.shape, x.dtype, scale=0), jax.eval_shape(optimizer.init, params))
        self.start = Inputs([Normal(p.shape, p.dtype, _PARAM_SCALE) for p in params], zeros)
        self._lowered = jax.jit(run, donate_argnums=2).lower(np.int32(1), params, self.start.types)

    def compile(self, options: Mapping[str, int] | None, tuned: bool) -> None:
        self.compiled = compiling.tuned(self._lowered, options) if tuned else compiling.untuned(self._lowered)

    def first_turn(self, grads: PyTree) -> PyTree:
        """The parameters and state after one run of steps from a fixed start."""
        return self.compiled(np.int32(1), grads, self.start.make(0))

    def time_us(self, grads: PyTree, carry: PyTree) -> float:
        def seconds(turns: int) -> float:
            nonlocal carry
            start = time.perf_counter()
            carry = self.compiled(np.int32(turns), grads, carry)
            carry[0][0].block_until_ready()
            return time.perf_counter() - start

        jax.block_until_ready(carry)
        extra = timing.repeats_adding(_SAMPLE_SECONDS, seconds)
        return timing.slope_us(seconds, extra, _SAMPLES) / self.steps


def _checked_trees(carry: PyTree) -> list[PyTree]:
    params, state = carry
    return [params, optax.tree.get(state, "mu"), optax.tree.get(state, "nu")]


@dataclasses.dataclass(frozen=True)
class Steps(Case):
    """The variant is one of `MODES`."""

    def describe(self) -> str:
        return f"{len(SHAPES[self.workload])} leaves, {self._parameters():,} parameters"

    def _parameters(self) -> int:
        return sum(map(math.prod, SHAPES[self.workload]))

    def prepare(self) -> Prepared:
        mode = MODES[self.variant]
        gradients = Inputs(*(Normal(shape, self.dtype) for shape in SHAPES[self.workload]))
        ours, peer = (Loop(optimizer, list(gradients.types)) for optimizer in mode.optimizers().values())
        with ThreadPoolExecutor() as pool:  # XLA takes most of a minute over a loop with 600 leaves.
            background = pool.submit(peer.compile, mode.compiler_options, tuned=self.with_peers)
            ours.compile(mode.compiler_options, tuned=True)
            background.result()
        # A program for each type of leaf compiles far faster than one for all the leaves.
        comparers = jax.tree.map(values.comparer, _checked_trees(ours.start.types), _checked_trees(peer.start.types))

        def measure() -> Row:
            grads = list(gradients.make(1))
            got = ours.first_turn(grads)
            want = peer.first_turn(grads)
            deviations = jax.tree.map(operator.call, comparers, _checked_trees(got), _checked_trees(want))
            row = self.row()
            row.record(OURS, error=max(values.checked_error(tree, mode.bound) for tree in deviations))
            row.record(OURS, us=ours.time_us(grads, got), scratch_bytes=compiling.memory_bytes(ours.compiled, "temp"))
            row.record(OURS, gb_per_second=mode.bytes_per_parameter * self._parameters() / row.our_time / 1e3)
            if self.with_peers:
                row.record("optax", us=peer.time_us(grads, want))
            return row

        return Prepared(measure)

    def measure_torch(self, row: Row) -> None:
        if not MODES[self.variant].with_torch:
            return
        import torch

        params = [timing.torch_normal(shape, self.dtype).mul_(_PARAM_SCALE) for shape in SHAPES[self.workload]]
        for param in params:
            param.requires_grad_().grad = torch.randn_like(param)
        optimizer = torch.optim.AdamW(params, _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True, capturable=True)
        steps = min(8, timing.copies_for(_STEP_BYTES * self._parameters() / timing.COPY_BYTES_PER_US))
        row.record("PyTorch", us=timing.torch_us([optimizer.step] * steps))


@dataclasses.dataclass(frozen=True)
class Compilation(Case):
    """The time to compile one step with donated buffers."""

    mode: str

    def prepare(self) -> Prepared:
        compiling.import_pallas()
        jax.jit(lambda x: x + 1)(0.0)  # so that neither time includes XLA's start-up
        params = [jax.ShapeDtypeStruct(shape, self.dtype) for shape in SHAPES[self.workload]]

        def measure() -> Row:
            row = self.row()
            for contender, optimizer in MODES[self.mode].optimizers().items():
                if self.with_peers or contender == OURS:
                    step = jax.jit(optimizer.step, donate_argnums=(1, 2))
                    _, seconds = compiling.timed(step, params, jax.eval_shape(optimizer.init, params), params)
                    row.record(contender, **seconds)
            return row

        return Prepared(measure)


_STEPS = [
    Steps(workload, "float32", variant=name, headline="`adamw`, as `tx.step`" if name == "step" else "")
    for name, mode in MODES.items()
    for workload in mode.workloads
]
# Every workload, and the one with the most bytes with each option that lengthens the program.
_COMPILATIONS = [
    Compilation(workload, "float32", name, variant=f"{name} compile", alone=True)
    for name, own in (("step", list(SHAPES)), ("clipped", ["1b"]), ("bfloat16 moments", ["1b"]))
    for workload in own
]
TABLES = {"adamw_steps": _STEPS, "adamw_compile": _COMPILATIONS}

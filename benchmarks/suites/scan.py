"""A user's own recurrence, forward and backward with every gradient, beside `lax.scan` and `lax.associative_scan`."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax

import pallas_ops
from benchmarks import compiling, timing
from benchmarks.case import Case, workloads
from benchmarks.contest import DTYPES, Contest, Entry, Function, Program, with_gradients
from benchmarks.rows import OURS, Row
from benchmarks.suites import _recurrent, _steps, recurrent
from benchmarks.suites._steps import Recurrence, Sizes
from benchmarks.values import Inputs, Normal
from pallas_ops._core.trees import PyTree

SCAN, CHECKPOINTED, ASSOCIATIVE = "lax.scan", "checkpointed lax.scan", "lax.associative_scan"
_UNROLLS = (8, 16)
_EXPONENTIALS_PER_US = 3.7e6  # on an H100
_OUR_STEP_US, _ROW_STEP_US, _PEER_STEP_US = 0.05, 0.5, 4.0  # roughly, the latency of a step, forward and backward


def _checkpointed_scan(step: Function, start: PyTree, xs: PyTree, unroll: int) -> PyTree:
    return lax.scan(jax.checkpoint(step, prevent_cse=False), start, xs, unroll=unroll)


@dataclasses.dataclass(frozen=True)
class Loop(Contest):
    """`pallas_ops.scan` beside one unrolled `lax.scan`. Batch-major data has no peer, only its time-major twin."""

    build: Callable[[Sizes], Recurrence]
    sizes: Sizes
    is_associative: bool = False  # Then ours is `pallas_ops.associative_scan`, and lax's is its only peer.
    few_repeats = True

    def describe(self) -> str:
        return f"{self.sizes.time}×{self.sizes.batch}×{self.sizes.channels}"

    def floor_us(self) -> float:
        """Both passes read the inputs, one writes their gradients, and the outputs are written and then read."""

        def size(arrays: PyTree) -> int:
            return sum(math.prod(x.shape) * jnp.dtype(x.dtype).itemsize for x in jax.tree.leaves(arrays))

        outputs = self.sizes.sequence()
        traffic = 3 * size(self.build(self.sizes).xs) + 2 * size(outputs)
        exponentials = 2 * math.prod(outputs.shape) * self.sizes.states  # Mamba's, which take longer
        return max(traffic / timing.COPY_BYTES_PER_US, exponentials / _EXPONENTIALS_PER_US)

    def has_spikes(self) -> bool:
        return self.build(self.sizes).has_spikes

    def _scanned(self, scan: Function) -> Function:
        recurrence = self.build(self.sizes)

        def outputs(parameters: PyTree, xs: PyTree) -> jax.Array:
            start = jax.tree.map(jnp.zeros_like, recurrence.carry)
            return scan(partial(recurrence.step, parameters), start, xs)[1]

        return outputs

    def _exact(self, parameters: PyTree, xs: PyTree) -> jax.Array:
        def time_major(x: jax.Array) -> jax.Array:
            return x.astype(jnp.promote_types(x.dtype, jnp.float32)).swapaxes(0, self.sizes.axis)

        unroll = 1 if self.sizes.time <= 4096 else _UNROLLS[0]  # quicker to compile, or quicker to run
        with jax.default_matmul_precision("highest"):
            outputs = self._scanned(partial(lax.scan, unroll=unroll))(parameters, jax.tree.map(time_major, xs))
        return outputs.swapaxes(0, self.sizes.axis)

    def peers(self) -> list[tuple[str, Function]]:
        """Each is a function of the parameters and the inputs. Of those that share a name, the fastest counts."""
        return [(SCAN, self._scanned(partial(lax.scan, unroll=_UNROLLS[0])))]

    def entries(self) -> list[Entry]:
        recurrence = self.build(self.sizes)
        inputs = Inputs((recurrence.parameters, recurrence.xs), self.sizes.sequence())

        def entry(name: str, function: Function, step_us: float, expected: Sequence[Entry] = ()) -> Entry:
            copies = timing.copies_for(max(self.floor_us(), self.sizes.time * step_us))
            return Entry(name, with_gradients(function), inputs, copies, expected=expected)

        ours: Function = self._scanned(partial(pallas_ops.scan, axis=self.sizes.axis))
        if self.is_associative and recurrence.associative:
            ours = partial(recurrence.associative, partial(pallas_ops.associative_scan, axis=self.sizes.axis))
        peers = [] if self.sizes.axis else [entry(name, function, _PEER_STEP_US) for name, function in self.peers()]
        exact = Entry("exact", with_gradients(self._exact), inputs)
        if self.dtype == "float32" and peers and peers[0].contender == SCAN:
            exact = peers[0]  # It is the same program, and has to be compiled anyway.
        return [entry(OURS, ours, _OUR_STEP_US, [exact]), *peers]


class TypicalLoop(Loop):
    """Beside the best that JAX offers, and with the scratch memory of ours and of the plain `lax.scan`."""

    def peers(self) -> list[tuple[str, Function]]:
        associative = self.build(self.sizes).associative
        peers: list[tuple[str, Function]] = []
        if not self.is_associative:
            peers += [(SCAN, self._scanned(partial(lax.scan, unroll=n))) for n in _UNROLLS]
            peers += [(CHECKPOINTED, self._scanned(partial(_checkpointed_scan, unroll=n))) for n in _UNROLLS]
        if associative:
            peers.append((ASSOCIATIVE, partial(associative, lax.associative_scan)))
        return peers

    def weigh(self, entry: Entry, program: Program) -> dict[str, float]:
        if entry.contender not in (OURS, SCAN):
            return {}
        single = program if program.copies == 1 else Program(entry, 1)
        return {"scratch_bytes": compiling.memory_bytes(single.compiled, "temp")}


@dataclasses.dataclass(frozen=True)
class WrittenOut(Contest):
    """A GRU or an LSTM as a step of `pallas_ops.scan`, beside the op that is built in. The variant is the cell."""

    sizes: _recurrent.Sizes
    rounds = 3

    def describe(self) -> str:
        return str(self.sizes)

    def entries(self) -> list[Entry]:
        inputs = Inputs(*self.sizes.arguments(self.variant, self.dtype))
        built_in = Entry("the built-in op", with_gradients(_recurrent.ours), inputs, self.sizes.copies())

        def layer(x: jax.Array, kernel: jax.Array, matrix: jax.Array, bias: jax.Array, *rest: PyTree) -> PyTree:
            """XLA would sum the gradient of a 16-bit bias in 16 bits, before the loop, and miss the bound."""
            return _recurrent.scan(x, kernel, matrix, bias.astype(jnp.float32), *rest, loop=pallas_ops.scan)

        return [Entry(OURS, with_gradients(layer), inputs, built_in.copies, expected=[built_in]), built_in]


@dataclasses.dataclass(frozen=True)
class Ctc(Contest):
    """`optax.ctc_loss` and the gradient of its logits, with no padding."""

    time: int
    batch: int
    channels: int  # the classes, of which the first is the blank
    labels: int
    few_repeats = True

    def describe(self) -> str:
        return f"{self.time}×{self.batch}×{self.channels}×{self.labels}"

    def bound(self) -> float:
        """Gradients come from differences of log-probabilities in the thousands, and optax's products are TF32."""
        return 2e-2

    def _labels(self) -> np.ndarray:
        return np.random.default_rng(0).integers(1, self.channels, (self.batch, self.labels), np.int32)

    def entries(self) -> list[Entry]:
        def passes(loss: Function, logits: jax.Array, cotangent: jax.Array, *rest: jax.Array) -> PyTree:
            return with_gradients(lambda logits: loss(logits, *rest))([logits], cotangent)

        inputs = Inputs(
            Normal((self.batch, self.time, self.channels), self.dtype),
            Normal((self.batch,), self.dtype),
            np.zeros((self.batch, self.time), np.float32),
            self._labels(),
            np.zeros((self.batch, self.labels), np.float32),
        )
        peer = Entry(SCAN, partial(passes, optax.ctc_loss), inputs)
        copies = timing.copies_for(self.time * _ROW_STEP_US)
        return [
            Entry(OURS, partial(passes, pallas_ops.accelerate(optax.ctc_loss)), inputs, copies, expected=[peer]),
            peer,
        ]

    def measure_torch(self, row: Row) -> None:
        import torch

        logits = timing.torch_normal((self.time, self.batch, self.channels), self.dtype).requires_grad_()
        cotangent = timing.torch_normal((self.batch,), self.dtype)
        labels = torch.from_numpy(self._labels()).to(logits.device, torch.int64)
        steps = torch.full((self.batch,), self.time)
        counts = torch.full((self.batch,), self.labels)

        def both() -> Sequence[torch.Tensor]:
            losses = torch.nn.functional.ctc_loss(logits.log_softmax(-1), labels, steps, counts, reduction="none")
            return torch.autograd.grad(losses, logits, cotangent)

        row.record("PyTorch", us=timing.torch_eager_us(both))


def _typical(name: str, build: Callable[[Sizes], Recurrence], headline: str, is_associative: bool = False) -> Loop:
    sizes = Sizes(**workloads("scan")[name])
    return TypicalLoop(name, sizes.dtype, build, sizes, is_associative, headline=headline)


def _batch_major(twin: Loop) -> Case:
    sizes = dataclasses.replace(twin.sizes, axis=1)
    return Loop(twin.workload, twin.dtype, twin.build, sizes, twin.is_associative, variant="batch-major")


def _point(lanes: int, time: int) -> Case:
    sizes = Sizes(time, 1, lanes, "float32")
    return Loop(f"l{lanes}-t{time}", sizes.dtype, _steps.mingru, sizes, headline="`scan`, 1 to 1,000,000 lanes")


def _associative_point(lanes: int, time: int) -> Case:
    sizes = Sizes(time, 1, lanes, "float32")
    return TypicalLoop(f"l{lanes}-t{time}", sizes.dtype, _steps.mingru, sizes, True, variant="associative")


def _crf(variant: str, **changes: int) -> Case:
    sizes = Sizes(**workloads("scan")["crf"] | changes)
    return Loop("crf", sizes.dtype, _steps.crf, sizes, variant=variant)


_CTC = Ctc("ctc", **workloads("scan")["ctc"])
_LANES = [
    _typical("mingru", _steps.mingru, "`scan`, lane by lane"),
    _typical("rglru", _steps.rglru, "`scan`, lane by lane"),
    _typical("lif", _steps.lif, "`scan`, lane by lane"),
    _typical("lif-small", _steps.lif, "`scan`, lane by lane"),
    _typical("mamba", _steps.mamba, "`scan`, lane by lane"),
    _typical("biquad", _steps.biquad, "`scan`, lane by lane"),
    _typical("lru", _steps.lru, "`associative_scan`", is_associative=True),
    _typical("long", _steps.mingru, "`associative_scan`", is_associative=True),
]
_SWEEP = {  # the lengths for each number of lanes
    1: (2, 1_000, 100_000),
    100: (10, 1_000, 100_000),
    1_000: (30, 10_000),
    10_000: (2, 100, 10_000),
    1_000_000: (2, 10, 100),
}
_IN_FLOAT32 = ("long-h64", "rl-h128", "max-h1024")  # of the GRU's workloads, which all run in bfloat16
TABLES = {
    "scan_lanes": [*_LANES, *(_batch_major(case) for case in _LANES if case.sizes.batch > 1)],
    "scan_sweep": [
        *(_point(lanes, time) for lanes, times in _SWEEP.items() for time in times),
        *(_associative_point(*point) for point in [(1, 1_000), (1, 10_000_000), (8, 1_000_000), (100, 2_000)]),
    ],
    "scan_cells": [
        _typical("elman", _steps.elman, "`scan`, with a matrix product"),
        _typical("spiking-cell", _steps.spiking_cell, "`scan`, with a matrix product"),
    ],
    "scan_built_in": [
        WrittenOut(name, dtype, sizes, variant=cell)
        for cell in ("gru", "lstm")
        for name, sizes in recurrent.SIZES.items()
        for dtype in (DTYPES if name in _IN_FLOAT32 else DTYPES[:1])
    ],
    "scan_rows": [
        dataclasses.replace(_CTC, headline="`optax.ctc_loss` under `accelerate`"),
        dataclasses.replace(_CTC, variant="row of 8", labels=7),
        dataclasses.replace(_CTC, variant="row of 2048", labels=2047, time=2560, batch=8, channels=32),
        dataclasses.replace(_CTC, variant="batch of 1", batch=1),
        _typical("crf", _steps.crf, "`scan`, on a CRF"),
        _crf("row of 8", channels=8),
        _crf("row of 64", channels=64),
        _crf("batch of 1", batch=1),
    ],
}

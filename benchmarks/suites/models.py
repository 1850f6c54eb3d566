"""Whole training steps: the same model, weights and data, as their library runs them and with pallas_ops."""

import dataclasses
import importlib
import itertools
import math
import statistics
import time
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.stages import Compiled

import pallas_ops
from benchmarks import compiling, timing
from benchmarks.case import Case, Prepared, workloads
from benchmarks.models import HOISTED, Training
from benchmarks.rows import EDITED, OURS, Row

_CURVE_STEPS = 20
_FEW_STEPS = 6
_START_UPS = 7  # of each side. One takes a fraction of a second, and varies by a quarter.


@dataclasses.dataclass(frozen=True)
class Model(Case):
    """If `alone`, each side compiles in a process of its own, and so gains nothing from another's autotuning.

    If not, it is measured as quickly as can be: it compiles beside other cases, and trains for only a few steps.
    """

    module: str  # in `benchmarks.models`. It needs Flax, so only workers import it. Its builder has the row's name.
    sizes: Mapping[str, int | list[int]]
    baselines: tuple[str, ...]
    side: str = OURS

    def describe(self) -> str:
        return ", ".join(f"{name} {size}" for name, size in self.sizes.items())

    def sides(self) -> Sequence["Model"]:
        baselines = self.baselines if self.with_peers else ()
        return [dataclasses.replace(self, side=side) for side in (*baselines, OURS)]

    def prepare(self) -> Prepared:
        builder = getattr(importlib.import_module(f"benchmarks.models.{self.module}"), self.workload.replace("-", "_"))
        training = builder(self.side, self.dtype, **self.sizes)
        jitted = jax.jit(training.step, donate_argnums=0)

        def compile_and_measure() -> Row:
            jax.jit(lambda x: x + 1)(0.0)  # so that the time does not include XLA's start-up
            return self._measure(training, *compiling.timed(jitted, training.state, training.batches[0]))

        if self.alone:
            return Prepared(compile_and_measure)
        start = time.perf_counter()
        lowered = jitted.lower(training.state, training.batches[0])
        seconds = {"lower_s": time.perf_counter() - start}
        step = compiling.tuned(lowered)
        return Prepared(lambda: self._measure(training, step, seconds))

    def _measure(self, training: Training, step: Compiled, seconds: Mapping[str, float]) -> Row:
        state, batches = jax.block_until_ready(jax.device_put((training.state, training.batches)))
        stream = itertools.cycle(batches)
        losses = []

        def advance() -> jax.Array:
            nonlocal state
            state, loss = step(state, next(stream))
            losses.append(loss)
            return loss

        timer = timing.median_us if self.alone else timing.few_repeats_us
        steps = _CURVE_STEPS if self.alone else _FEW_STEPS
        step_us = timer(advance, jax.block_until_ready)
        while len(losses) < steps:
            advance()
        curve = [float(loss) for loss in losses[:steps]]
        before = curve[(steps - 1) % len(batches)]  # on the last step's batch
        if not (all(map(math.isfinite, curve)) and curve[-1] < before):
            raise AssertionError(f"{self.side} does not train: its losses are {curve}")
        peak = compiling.memory_bytes(step, "argument", "output", "temp") - compiling.memory_bytes(step, "alias")
        row = self.row()
        row.record(self.side, us=step_us, peak_bytes=peak, **seconds)
        row.losses[self.side] = curve
        return row


@dataclasses.dataclass(frozen=True)
class Startup(Case):
    """Traces and lowers depthwise layers with their gradients, as every process must before its first step."""

    batch: int
    layers: Sequence[Sequence[int]]  # the side, the channels, the window and the stride of each
    side: str = OURS
    process: int = 0

    def describe(self) -> str:
        return f"{len(self.layers)} layers, batch {self.batch}"

    def sides(self) -> Sequence["Startup"]:
        sides = ("XLA", OURS) if self.with_peers else (OURS,)
        return [dataclasses.replace(self, side=side, process=n) for n in range(_START_UPS) for side in sides]

    def _loss(self, inputs: Sequence[jax.Array], kernels: Sequence[jax.Array]) -> jax.Array:
        convolve = pallas_ops.conv_general_dilated if self.side == OURS else lax.conv_general_dilated
        layout = "NHWC", "HWIO", "NHWC"
        total = jnp.zeros(())
        for x, kernel, (_, channels, _, stride) in zip(inputs, kernels, self.layers, strict=True):
            y = convolve(x, kernel, (stride, stride), "SAME", dimension_numbers=layout, feature_group_count=channels)
            total += jnp.sum(jnp.square(y), dtype=jnp.float32)
        return total

    def prepare(self) -> Prepared:
        inputs = [jax.ShapeDtypeStruct((self.batch, side, side, width), self.dtype) for side, width, *_ in self.layers]
        kernels = [jax.ShapeDtypeStruct((taps, taps, 1, width), self.dtype) for _, width, taps, _ in self.layers]
        compiling.import_pallas()

        def measure() -> Row:
            start = time.process_time()
            jax.jit(jax.value_and_grad(self._loss, argnums=(0, 1))).lower(inputs, kernels)
            row = self.row()
            row.record(self.side, **{f"process {self.process}": time.process_time() - start})
            return row

        return Prepared(measure)

    def summarise(self, row: Row) -> None:
        processes = list(row.figures.values())
        for side in processes[0]:
            row.record(side, lower_s=statistics.median(seconds[side] for seconds in processes))


def _model(name: str, title: str, module: str, *baselines: str, alone: bool = True) -> Model:
    workload, dtype = name.split("/")
    sizes = workloads("models")[name]
    return Model(workload, dtype, module, sizes, baselines, headline=f"Training {title}", alone=alone)


TABLES = {
    "startup": [Startup("depthwise", "bfloat16", alone=True, **workloads("startup"))],
    "recurrent_models": [
        _model("tagger/float32", "a GRU tagger", "recurrent", "nnx.RNN", HOISTED),
        _model("speech/float32", "an LSTM speech model", "recurrent", "nnx.RNN", HOISTED),
        _model("ppo/float32", "recurrent PPO", "recurrent", "a scanned cell", HOISTED),
    ],
    "convolutional_models": [
        _model("conformer/bfloat16", "Conformer's convolutions", "convolutional", "nnx.Conv"),
        _model("convnext/float32", "ConvNeXt-T", "convolutional", "nnx.Conv"),
        _model("convnext/bfloat16", "ConvNeXt-T", "convolutional", "nnx.Conv"),
        _model("mednext/bfloat16", "a 3-D U-Net", "convolutional", "nnx.Conv"),
    ],
    "unmodified_models": [
        _model("keras-mobilenet/bfloat16", "Keras's MobileNet", "unmodified", "the unmodified model", EDITED),
        _model("equinox-convmixer/float32", "an Equinox ConvMixer", "unmodified", "the unmodified model", EDITED),
    ],
    "pooling_models": [
        _model("flax-unet/bfloat16", "a U-Net under `accelerate`", "unet", "the unmodified model", alone=False),
    ],
    "language_models": [
        _model("mamba/bfloat16", "Mamba-1", "language", "lax.associative_scan", alone=False),
        _model("griffin/bfloat16", "Griffin", "language", "lax.scan", "lax.associative_scan", alone=False),
    ],
    "scanned_models": [
        _model("spiking/float32", "a spiking network", "spiking", "the unmodified model", alone=False),
        _model("flax-ppo/float32", "PPO under `accelerate`", "recurrent", "the unmodified model", EDITED, alone=False),
        _model("ctc-speech/bfloat16", "LSTMs with CTC", "speech", "the unmodified model", alone=False),
    ],
}

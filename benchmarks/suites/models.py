"""Whole training steps: the same model, weights and data, as their library runs them and with pallas_ops."""

import dataclasses
import importlib
import itertools
import math
import time
from collections.abc import Mapping, Sequence

import jax
from jax.stages import Compiled

from benchmarks import compiling, timing
from benchmarks.case import Case, Prepared, workloads
from benchmarks.models import HOISTED, Training
from benchmarks.rows import EDITED, OURS, Row

_CURVE_STEPS, _FEW_STEPS = 20, 6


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


def _model(name: str, title: str, module: str, *baselines: str, alone: bool = True) -> Model:
    workload, dtype = name.split("/")
    sizes = workloads("models")[name]
    return Model(workload, dtype, module, sizes, baselines, headline=f"Training {title}", alone=alone)


TABLES = {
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

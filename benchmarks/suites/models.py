"""Whole training steps: the same model, weights and data, as their library runs them and with pallas_ops.

Each side of a model is a case of its own, so that it compiles in its own process and gains nothing from the other's
autotuning. `comparisons` puts the sides together.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import compiling, tables, timing
from benchmarks.case import Case, Row

ALONE = True  # for the compile times
OURS, EDITED = "pallas_ops", "edited by hand"  # The second uses our kernels too, and is what `accelerate` aims at.
CURVE_STEPS = 20


@dataclasses.dataclass(frozen=True)
class Model:
    title: str
    sizes: dict[str, Any]
    baselines: dict[str, dict[str, Any]]  # the builder's options for each


_HOISTED = {"hoisted scan, unroll 8": {"hoisted": True}}
_UNMODIFIED: dict[str, dict[str, Any]] = {"unmodified": {}, EDITED: {"edited": True}}
_CONVNEXT_T = {"size": 224, "widths": (96, 192, 384, 768), "depths": (3, 3, 9, 3)}
MODELS = {
    ("tagger", "float32"): Model(
        "2-layer bidirectional GRU tagger, H=256, B=64, ragged T ≤ 512",
        {"batch": 64, "time": 512, "hidden": 256},
        {"nnx.RNN": {}, **_HOISTED},
    ),
    ("speech", "float32"): Model(
        "2-layer bidirectional LSTM speech model, H=256, B=32, ragged T ≤ 500",
        {"batch": 32, "time": 500, "hidden": 256},
        {"nnx.RNN": {}, **_HOISTED},
    ),
    ("ppo", "float32"): Model(
        "Recurrent PPO update, H=128, T=128, 16 seeds × 4 minibatches of 16",
        {"seeds": 16, "batch": 16, "time": 128, "hidden": 128},
        {"scanned cell": {}, **_HOISTED},
    ),
    ("conformer", "bfloat16"): Model(
        "6 Conformer convolution modules, k=31, width 512, B=64, T=500",
        {"batch": 64, "time": 500, "width": 512, "modules": 6},
        {"nnx.Conv": {}},
    ),
    ("convnext", "float32"): Model("ConvNeXt-T, B=64", {"batch": 64, **_CONVNEXT_T}, {"nnx.Conv": {}}),
    ("convnext", "bfloat16"): Model("ConvNeXt-T, B=128", {"batch": 128, **_CONVNEXT_T}, {"nnx.Conv": {}}),
    ("mednext", "bfloat16"): Model(
        "MedNeXt-style 3-D U-Net, k=3, widths 32 to 128, 64³, B=2",
        {"batch": 2, "size": 64, "widths": (32, 64, 128)},
        {"nnx.Conv": {}},
    ),
    ("keras-mobilenet", "bfloat16"): Model(
        "Keras's MobileNet under `accelerate`, B=128", {"batch": 128, "size": 224}, _UNMODIFIED
    ),
    ("equinox-convmixer", "float32"): Model(
        "Equinox ConvMixer-256/8 under `accelerate`, k=9, 32×32, B=64",
        {"batch": 64, "size": 32, "width": 256, "depth": 8},
        _UNMODIFIED,
    ),
}


@dataclasses.dataclass(frozen=True)
class Side(Case):
    side: str

    @property
    def is_wanted(self) -> bool:
        return self.side == OURS or self.times_xla

    def build(self, **sizes: Any) -> Any:
        """The `Training`, at the model's sizes but for those given."""
        # They need Flax.
        from benchmarks.suites import _convolutional_models, _recurrent_models, _unmodified_models, _volume_models

        model = MODELS[self.workload, self.dtype]
        builders = (
            vars(_convolutional_models) | vars(_recurrent_models) | vars(_unmodified_models) | vars(_volume_models)
        )
        builder = builders[self.workload.replace("-", "_")]
        options = model.sizes | model.baselines.get(self.side, {}) | sizes
        return builder(ours=self.side == OURS, dtype=self.dtype, **options)

    def prepare(self, **sizes: Any) -> Callable[[], Row]:
        training = self.build(**sizes)

        def measure() -> Row:
            jax.jit(lambda x: x + 1)(0.0)  # so that the time does not include XLA's start-up
            jitted = jax.jit(training.step, donate_argnums=0)
            step, seconds = compiling.timed(jitted, training.state, training.batches[0])
            memory = step.memory_analysis()
            held = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
            state, batches = jax.block_until_ready(jax.device_put((training.state, training.batches)))
            stream, losses = itertools.cycle(batches), []

            def advance() -> jax.Array:
                nonlocal state
                state, loss = step(state, next(stream))
                losses.append(loss)
                return loss

            step_us = timing.median_us(advance, jax.block_until_ready)
            while len(losses) < CURVE_STEPS:
                advance()
            curve = [float(loss) for loss in losses[:CURVE_STEPS]]
            before = curve[(CURVE_STEPS - 1) % len(batches)]  # on the last step's batch
            if not (all(map(math.isfinite, curve)) and curve[-1] < before):
                raise AssertionError(f"{self.side} does not train: its losses are {curve}")
            peak = held + memory.temp_size_in_bytes
            return {"side": self.side, "step_us": step_us, "peak_bytes": peak, **seconds, "losses": curve}

        return measure


def cases() -> list[Case]:
    return [Side(*key, side) for key, model in MODELS.items() for side in (*model.baselines, OURS)]


def comparisons(rows: list[Row]) -> list[Row]:
    """Each baseline's row, with `ours`, the `speedup`, and the `gap` between the loss curves."""
    ours = {(row["workload"], row["dtype"]): row for row in rows if row["side"] == OURS}
    compared = []
    for row in rows:
        key = row["workload"], row["dtype"]
        if row["side"] != OURS and key in ours:
            gap = max(abs(a - b) for a, b in zip(row["losses"], ours[key]["losses"], strict=True))
            derived = {
                "title": MODELS[key].title,
                "ours": ours[key],
                "speedup": row["step_us"] / ours[key]["step_us"],
                "gap": gap / (max(row["losses"]) - min(row["losses"])),
            }
            compared.append(row | derived)
    return compared


def report(rows: list[Row]) -> str:
    def both(key: str, unit: float, digits: int) -> Callable[[Row], str]:
        return lambda row: " → ".join(f"{side[key] / unit:.{digits}f}" for side in (row, row["ours"]) if key in side)

    columns = {
        "Model": "title",
        "Dtype": "dtype",
        "Baseline": "side",
        "Step, ms": both("step_us", 1e3, 2),
        "Speed-up": tables.speedup,
        "Peak memory, GB": both("peak_bytes", 1e9, 2),
        "Compile, s": both("compile_s", 1, 1),
        "Of it, tracing and lowering": both("lower_s", 1, 1),
        "Loss gap": lambda row: f"{row['gap']:.2%}",
    }
    return (
        f"{tables.table(comparisons(rows), columns)}\n\n"
        "Each pair is the baseline, then pallas_ops. Both start from the same weights and see the same synthetic "
        "batches. The Flax baselines use `optax.adamw`. Under `accelerate` the optimizer is the baseline's. "
        "Peak memory is the compiled step's arguments, results and scratch. "
        f"The loss gap is the largest difference between the curves over {CURVE_STEPS} steps, as a share of the "
        "baseline curve's range."
    )


def chart(rows: list[Row], figure: Any) -> None:
    """A line for each model: its step times, and beside them its loss curves."""
    keys = list(dict.fromkeys((row["workload"], row["dtype"]) for row in rows))
    figure.set_size_inches(9, 1.7 * len(keys))
    for key, (times, curves) in zip(keys, figure.subplots(len(keys), 2, squeeze=False), strict=True):
        own = [row for row in rows if (row["workload"], row["dtype"]) == key]
        speedups = {row["side"]: f", {row['speedup']:.2f}× ours" for row in comparisons(own)}
        for row in own:
            colour, style = ("tab:orange", "--") if row["side"] == OURS else ("tab:blue", "-")
            bars = times.barh(row["side"], row["step_us"] / 1e3, color=colour)
            times.bar_label(bars, [f"{row['step_us'] / 1e3:.1f}{speedups.get(row['side'], '')}"], padding=2, fontsize=8)
            curves.plot(range(1, len(row["losses"]) + 1), row["losses"], style, color=colour)
        times.set(title=f"{', '.join(key)}: ms a step", xmargin=0.5)
        times.invert_yaxis()
        curves.set(title="loss by step", xticks=range(0, CURVE_STEPS + 1, 5))

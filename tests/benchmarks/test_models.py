"""The whole-model benchmark, shrunken: all sides of each model train alike."""

import dataclasses
import os

import jax
import pytest

from benchmarks import tables
from benchmarks.models import recurrent
from benchmarks.suites import models

MODELS = {case.row().name: case for cases in models.TABLES.values() for case in cases}
SMALL = {
    "tagger/float32": {"batch": 3, "time": 9, "hidden": 8},
    "speech/float32": {"batch": 3, "time": 9, "hidden": 4},
    "ppo/float32": {"seeds": 2, "batch": 3, "time": 9, "hidden": 8},
    "conformer/bfloat16": {"batch": 2, "time": 12, "width": 8, "modules": 1},
    "convnext/float32": {"batch": 2, "size": 16, "widths": (4, 8), "depths": (1, 0)},
    "mednext/bfloat16": {"batch": 1, "size": 4, "widths": (4,)},
    "equinox-convmixer/float32": {"batch": 2, "size": 6, "width": 4, "depth": 1},
    "flax-unet/bfloat16": {"batch": 2, "size": 4, "widths": (4, 4)},
    "spiking/float32": {"batch": 4, "time": 30, "inputs": 20, "hidden": 16},
    "flax-ppo/float32": {"seeds": 2, "minibatches": 2, "batch": 3, "time": 9, "hidden": 8},
    "ctc-speech/bfloat16": {"batch": 2, "time": 8, "hidden": 16, "layers": 2},
}


def measured(name, sizes, **changes):
    case = dataclasses.replace(MODELS[name], sizes=sizes, **changes)
    row = case.row()
    for side in case.sides():
        row.add(side.prepare().measure())
    case.summarise(row)
    assert len(row.losses) == 1 + len(case.baselines)
    assert f"{row.speedup:.2f}×" in tables.of_rows([row])
    return row


@pytest.mark.parametrize("name", SMALL)
@pytest.mark.slow
def test_all_sides_have_the_same_loss_curve(name, monkeypatch):
    monkeypatch.setattr(recurrent, "_UNROLL", 1)
    assert measured(name, SMALL[name]).loss_gap() < (1e-3 if name.endswith("float32") else 2e-2)


@pytest.mark.parametrize("name", ["mamba/bfloat16", "griffin/bfloat16"])
@pytest.mark.slow
def test_a_language_models_loops_agree_in_float32(name):
    """In so few steps a tiny model's loss moves too little for bfloat16 to tell."""
    with jax.default_matmul_precision("highest"):
        row = measured(name, {"batch": 2, "time": 6, "width": 16, "layers": 2}, dtype="float32")
    assert row.loss_gap() < 1e-3


def test_start_up_is_the_median_of_its_processes(monkeypatch):
    monkeypatch.setattr(models, "_START_UPS", 3)
    case = dataclasses.replace(MODELS["depthwise/bfloat16"], batch=2, layers=[[8, 4, 3, 2]])
    row = case.row()
    for side in case.sides():
        row.add(side.prepare().measure())
    case.summarise(row)
    assert set(row.figures["lower_s"]) == {"XLA", "pallas_ops"} and row.our_time > 0
    for contender in ("XLA", "pallas_ops"):
        seconds = sorted(row.figures[f"process {number}"][contender] for number in range(3))
        assert row.figures["lower_s"][contender] == seconds[1] > 0


def test_the_keras_model_trains_alike(monkeypatch):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")

    def tiny(shape, **_):
        layers = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)
        return keras.Sequential([keras.Input(shape), keras.layers.DepthwiseConv2D(3, use_bias=False), *layers])

    monkeypatch.setattr(keras.applications, "MobileNet", tiny)
    with jax.numpy_rank_promotion("allow"):
        row = measured("keras-mobilenet/bfloat16", {"batch": 8, "size": 4})
    assert row.loss_gap() < 0.1 and keras.config.dtype_policy().name == "float32"

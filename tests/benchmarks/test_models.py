"""The whole-model benchmark, shrunken: all sides of each model train alike."""

import functools
import os

import jax
import pytest
from matplotlib.figure import Figure

from benchmarks.suites import _recurrent_models, models

SMALL = {
    ("tagger", "float32"): {"batch": 3, "time": 9, "hidden": 8},
    ("speech", "float32"): {"batch": 3, "time": 9, "hidden": 4},
    ("equinox-convmixer", "float32"): {"batch": 2, "size": 6, "width": 4, "depth": 1},
    ("ppo", "float32"): {"seeds": 2, "batch": 3, "time": 9, "hidden": 8},
    ("conformer", "bfloat16"): {"batch": 2, "time": 12, "width": 8, "modules": 1},
    ("convnext", "float32"): {"batch": 2, "size": 16, "widths": (4, 8), "depths": (1, 0)},
    ("mednext", "bfloat16"): {"batch": 1, "size": 4, "widths": (4,)},
}


@functools.cache
def measured(key):
    sides = (*models.MODELS[key].baselines, models.OURS)
    return [{"workload": key[0], "dtype": key[1], **models.Side(*key, side).prepare(**SMALL[key])()} for side in sides]


@pytest.mark.parametrize("key", SMALL, ids="-".join)
@pytest.mark.slow
def test_all_sides_have_the_same_loss_curve(key, monkeypatch):
    monkeypatch.setattr(_recurrent_models, "_UNROLL", 1)
    rows = models.comparisons(measured(key))
    assert [len(row["losses"]) for row in rows] == [models.CURVE_STEPS] * len(models.MODELS[key].baselines)
    assert max(row["gap"] for row in rows) < (1e-3 if key[1] == "float32" else 2e-2)


def test_the_keras_model_trains_alike(monkeypatch):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    keras, key = pytest.importorskip("keras"), ("keras-mobilenet", "bfloat16")

    def tiny(shape, **_):
        layers = keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(10)
        return keras.Sequential([keras.Input(shape), keras.layers.DepthwiseConv2D(3, use_bias=False), *layers])

    monkeypatch.setattr(keras.applications, "MobileNet", tiny)
    monkeypatch.setitem(SMALL, key, {"batch": 8, "size": 4})
    with jax.numpy_rank_promotion("allow"):
        unmodified, edited = models.comparisons(measured(key))
    assert max(unmodified["gap"], edited["gap"]) < 0.1 and keras.config.dtype_policy().name == "float32"


def test_the_report_and_chart_show_both_sides():
    rows, figure = measured(("tagger", "float32")), Figure()
    assert f"{rows[0]['step_us'] / 1e3:.2f} → {rows[-1]['step_us'] / 1e3:.2f}" in models.report(rows)
    models.chart(rows, figure)
    assert [list(line.get_ydata()) for line in figure.axes[1].lines] == [row["losses"] for row in rows]

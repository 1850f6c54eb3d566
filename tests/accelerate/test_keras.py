"""The manual's Keras recipe: the same results and state as without it, and the kernels in every mode."""

import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import pallas_ops
from tests.support import interpreter
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import normal

os.environ.setdefault("KERAS_BACKEND", "jax")
keras = pytest.importorskip("keras")

ROOT = Path(__file__).parents[2]
X = normal((4, 6, 8))


def documented(model):
    (line,) = re.findall(r"```py\n(model\.call = .*)\n", (ROOT / "docs" / "accelerate.md").read_text())
    exec(line, {"model": model, "pallas_ops": pallas_ops})


def around_stateless_call(model):
    model.stateless_call = pallas_ops.accelerate(model.stateless_call)


def layers():
    keras.utils.set_random_seed(0)
    start = keras.initializers.Constant(X[:3, 0, :, None])
    conv = keras.layers.DepthwiseConv1D(
        3, padding="same", use_bias=False, depthwise_initializer=start, activity_regularizer="l2"
    )
    return [conv, keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]


def alone(recipe):
    model = keras.Sequential([keras.Input(X.shape[1:]), *layers()])
    recipe(model)
    return model


def inside_another(recipe):
    inputs = keras.Input(X.shape[1:])
    return keras.Model(inputs, 2 * alone(recipe)(inputs))


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.dropout = layers()

    def build(self, shape):
        for layer in self.layers:
            layer.build(shape)

    def call(self, x, training=False):
        return self.dropout(self.norm(self.conv(x), training=training), training=training)


def unbuilt_inside_another(recipe):
    recipe(inner := Subclassed())
    return keras.Sequential([keras.Input(X.shape[1:]), inner])


def outcome(model, jit_compile):
    """Each mode's result with the whole state after it, and whether each ran a kernel."""
    model.compile(optimizer=keras.optimizers.SGD(momentum=0.5), loss="mse", jit_compile=jit_compile)
    modes = [
        lambda: model.fit(X, X**2, epochs=2, verbose=0, shuffle=False).history["loss"],
        lambda: model.evaluate(X, X**2, verbose=0),
        lambda: model.predict(X, verbose=0),
    ]
    results, ran_kernels = [], []
    for mode in modes:
        interpreter.launches.clear()
        with interpreter.as_gpu():
            result = np.array(mode())
        results.append((result, [np.array(variable) for variable in (*model.variables, *model.optimizer.variables)]))
        ran_kernels.append(bool(interpreter.launches))
    return results, ran_kernels


@pytest.mark.parametrize(
    ("build", "recipes", "jit_compile"),
    [
        (inside_another, [documented], True),
        pytest.param(alone, [documented, around_stateless_call], True, marks=pytest.mark.slow),
        pytest.param(alone, [documented, around_stateless_call], False, marks=pytest.mark.slow),
        pytest.param(unbuilt_inside_another, [documented], False, marks=pytest.mark.slow),
    ],
)
def test_fit_evaluate_and_predict(build, recipes, jit_compile):
    with jax.numpy_rank_promotion("allow"):
        want, _ = outcome(build(lambda model: None), jit_compile)
        for recipe in recipes:
            got, ran_kernels = outcome(build(recipe), jit_compile)
            assert ran_kernels == [True] * 3
            assert_close(got, want, BOUNDS["float32"])


def test_a_wrapped_model_saves_as_any_other(tmp_path):
    with jax.numpy_rank_promotion("allow"):
        model = inside_another(documented)
        model.save(tmp_path / "model.keras")
        assert_close(keras.saving.load_model(tmp_path / "model.keras")(X), model(X), BOUNDS["float32"])


@pytest.mark.slow
def test_with_nnx_enabled():
    """Keras reads that setting when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "fit_evaluate_and_predict"]
    environment = os.environ | {"KERAS_NNX_ENABLED": "true"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout

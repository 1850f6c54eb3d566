"""Arguments, dtypes, errors and the choice of path."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import causal_conv1d, explain
from tests.causal.oracle import Layer
from tests.support import offline
from tests.support.accuracy import assert_close, assert_same_bits
from tests.support.data import normal

X = normal((2, 5, 6))
KERNEL = normal((4, 6), seed=1)


@pytest.mark.parametrize("implementation", [None, "mosaic", "xla"])
@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": X[0, 0]}, ValueError, r"x must have shape \[..., T, C\]"),
        ({"x": X.astype(int)}, TypeError, "x must have a real floating-point"),
        ({"kernel": KERNEL[:0]}, ValueError, "K >= 1"),
        ({"kernel": KERNEL[0, 0]}, ValueError, "kernel must have shape"),
        ({"kernel": KERNEL.T[:, None]}, ValueError, "PyTorch"),
        ({"bias": KERNEL}, ValueError, r"bias must have shape \(6,\)"),
        ({"activation": jax.nn.silu}, ValueError, 'activation must be None or "silu"'),
        ({"initial_carry": X}, ValueError, r"initial_carry must have shape \(2, 3, 6\)"),
        ({"segment_ids": X[..., 0]}, TypeError, "segment_ids must have an integer dtype"),
        ({"segment_ids": [0] * 5}, ValueError, r"segment_ids must have shape \(2, 5\)"),
        ({"resets": [0] * 5}, ValueError, r"resets must have shape \(2, 5\)"),
        ({"resets": "first"}, TypeError, "resets must be an array"),
        ({"resets": X[..., 0], "segment_ids": np.zeros((2, 5), int)}, ValueError, "one of them, not both"),
        ({"seq_lengths": 3}, ValueError, r"seq_lengths must have shape \(2,\)"),
    ],
)
def test_bad_input(changes, error, message, implementation):
    with pytest.raises(error, match=message):
        causal_conv1d(**{"x": X, "kernel": KERNEL} | changes, implementation=implementation)


def test_flaxs_kernel_and_no_batch_axis():
    want = jax.tree.map(lambda array: array[1], causal_conv1d(X, KERNEL))
    assert_close(causal_conv1d(X[1], KERNEL[:, None], implementation="mosaic"), want, 1e-6)


@pytest.mark.parametrize("kind", [np.array, list])
def test_ids_that_differ_beyond_32_bits(kind):
    def run(ids):
        return causal_conv1d(X[0], KERNEL, segment_ids=ids)

    ids = [0, 0, 1, 1, 0]
    assert_same_bits(run(kind([n << 32 for n in ids])), run(np.int8(ids)))


def test_any_value_but_zero_resets():
    want = causal_conv1d(X[0], KERNEL, segment_ids=[0, 0, 1, 2, 2])
    for resets in ([0, 0, 1 << 32, -1, 0], np.float32([0, 0, 0.5, 2, 0]), np.array([0, 0, 1, 1, 0], bool)):
        assert_same_bits(causal_conv1d(X[0], KERNEL, resets=resets), want)


@pytest.mark.parametrize("taps", [1, 4])
def test_the_carry_keeps_its_dtype(taps):
    def dtypes(x, kernel, carry):
        carry = carry and jnp.zeros((2, taps - 1, 6), carry)
        run = functools.partial(causal_conv1d, initial_carry=carry, implementation="mosaic")
        return [t.dtype.name for t in jax.eval_shape(run, X.astype(x), KERNEL[:taps].astype(kernel))]

    assert dtypes("bfloat16", "float32", None) == ["float32", "float32"]
    assert dtypes("bfloat16", "float32", "bfloat16") == ["bfloat16", "float32"]
    assert dtypes("float16", "float16", "float32") == ["float32", "float16"]


def test_float64_and_long_windows_take_xla():
    with jax.enable_x64():
        layer = Layer((2, 12, 3), 2, "float64")
        assert layer.passes(layer.arrays(), None)[0][1].dtype == np.float64
    Layer((2, 12, 3), 9, segment=0).check(implementation=None)
    with pytest.raises(NotImplementedError, match="up to 8 taps, not 9"):
        causal_conv1d(X, normal((9, 6)), implementation="mosaic")


@pytest.mark.parametrize(("shape", "path"), [((8, 2, 512), "mosaic"), ((8, 1, 512), "xla"), ((64, 4096, 3), "xla")])
def test_the_default_path(shape, path):
    layer = Layer(shape)
    with offline.as_on_h100():
        assert {row.path for row in explain(lambda arrays: layer.passes(arrays, None))(layer.types())} == {path}


def test_nothing_is_saved_but_the_arguments():
    run = functools.partial(causal_conv1d, activation="silu", implementation="mosaic")
    saved = jax.tree.leaves(jax.eval_shape(lambda *args: jax.vjp(run, *args)[1], X, KERNEL))
    assert sum(t.size for t in saved) == X.size + KERNEL.size

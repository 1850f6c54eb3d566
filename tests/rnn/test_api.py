"""Bad input, and the choice of path."""

import logging
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from tests.rnn import oracle
from tests.support import interpreter, offline
from tests.support.accuracy import BOUNDS, assert_close

ARGS = oracle.problem(5, 4, 6)[0]


@pytest.mark.parametrize("implementation", [None, "mosaic", "xla"])
@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"initial_carry": np.ones((2, 6), "f")}, ValueError, ["initial_carry", "(5, 6)", "(2, 6)", "(5, 4, 7)"]),
        ({"initial_carry": np.ones(6, "f")}, ValueError, ["initial_carry", "(6,)"]),
        ({"recurrent_kernel": np.ones((18, 6), "f")}, ValueError, ["(18, 6)", "(6, 18)", "gru_from_torch"]),
        ({"recurrent_kernel": np.ones((0, 0), "f")}, ValueError, ["H >= 1"]),
        ({"kernel": np.ones((18, 7), "f")}, ValueError, ["kernel", "(18, 7)", "(7, 18)", "gru_from_torch"]),
        ({"kernel": None}, TypeError, ["kernel"]),
        ({"bias": np.ones(6, "f")}, ValueError, ["bias", "(18,)", "(6,)"]),
        ({"x": np.ones(7, "f")}, ValueError, ["time axis"]),
        ({"x": np.ones((5, 4, 7), int)}, TypeError, ["x", "int32"]),
        ({"x": "text"}, TypeError, ["x must be an array"]),
        ({"recurrent_bias": np.ones(18, int)}, TypeError, ["recurrent_bias"]),
        ({"seq_lengths": np.ones(5, "f")}, TypeError, ["seq_lengths", "float32"]),
        ({"seq_lengths": 3}, ValueError, ["seq_lengths", "(5,)", "()"]),
        ({"resets": np.ones((4, 5))}, ValueError, ["resets", "(5, 4)", "(4, 5)"]),
        ({"precision": "best"}, ValueError, ["precision", "best"]),
        ({"reverse": "yes"}, TypeError, ["reverse"]),
    ],
)
def test_bad_input(implementation, change, error, words):
    with pytest.raises(error) as raised:
        pallas_ops.gru(**ARGS | change, implementation=implementation)
    assert [word for word in words if word not in str(raised.value)] == []


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"initial_carry": np.ones((5, 6), "f")}, r"the pair \(c, h\), but got an array of shape \(5, 6\)"),
        ({"initial_carry": (np.ones((5, 6), "f"),) * 3}, "but got a tuple of length 3"),
        ({"initial_carry": (np.ones((5, 6), "f"), np.ones((5, 3), "f"))}, r"initial_carry.*\(5, 3\)"),
        ({"recurrent_kernel": ARGS["recurrent_kernel"]}, r"\[H, 4H\].*That is a GRU's"),
        ({"recurrent_kernel": np.ones((24, 6), "f")}, "lstm_from_torch"),
    ],
)
def test_bad_input_to_an_lstm(change, words):
    with pytest.raises(ValueError, match=words):
        pallas_ops.lstm(**oracle.problem(5, 4, 6, cell="lstm")[0] | change)


def test_bad_input_gates():
    with pytest.raises(ValueError, match=re.escape("input_gates must have shape (5, 4, 18)")):
        pallas_ops.gru_scan(ARGS["x"], ARGS["recurrent_kernel"])


def test_unknown_implementation():
    with pytest.raises(ValueError, match="triton"):
        pallas_ops.gru(**ARGS, implementation="triton")


@pytest.mark.parametrize("lengths", [np.full(5, 2**32 + 1), np.full(5, 2**31, np.uint32), jnp.full(5, 99, jnp.int8)])
def test_lengths_of_any_integer_type_are_clamped(lengths):
    assert_close(pallas_ops.gru(**ARGS, seq_lengths=lengths), pallas_ops.gru(**ARGS), 1e-6)


def scan_types(batch, steps, hidden, dtype="float32"):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in ((batch, steps, 3 * hidden), (hidden, 3 * hidden))]


def chosen(caplog, types, **options):
    """The one message that lowering a call for an H100 logs."""
    with offline.as_on_h100(), caplog.at_level(logging.INFO, "pallas_ops"):
        caplog.clear()
        lowered = offline.lower(lambda *args: pallas_ops.gru_scan(*args, **options), *types)
    (message,) = caplog.messages
    assert ("runs on Mosaic" in message) == (offline.kernel_count(lowered) > 0)
    return message.replace(" (forward)", "")


@pytest.mark.parametrize(
    ("types", "options", "limit"),
    [
        (scan_types(2, 50, 1025), {}, "at most 1024 hidden units"),
        (scan_types(2, 50, 8), {"precision": "highest"}, "TF32"),
        (scan_types(2, 50, 8, "float64"), {}, "not float64"),
    ],
)
def test_limits(caplog, types, options, limit):
    with jax.enable_x64():
        assert limit in chosen(caplog, types, **options)
        with pytest.raises(NotImplementedError, match=limit):
            chosen(caplog, types, **options, implementation="mosaic")


def test_the_default_precision_counts_for_float32_alone(caplog):
    with jax.default_matmul_precision("highest"):
        assert "runs on XLA" in chosen(caplog, scan_types(2, 50, 8))
        assert "runs on Mosaic" in chosen(caplog, scan_types(2, 50, 8, "bfloat16"))


@pytest.mark.parametrize(
    ("shape", "path"),
    [
        ((32, 128, 128), "Mosaic"),
        ((32, 128, 1024), "Mosaic"),
        ((32, 1, 128), "XLA"),
        ((4096, 32, 1024), "Mosaic"),
        ((512, 32, 1024, "bfloat16"), "Mosaic"),
        ((4096, 32, 1024, "bfloat16"), "XLA"),
        ((4096, 32, 912, "float16"), "XLA"),
        ((4096, 32, 640, "bfloat16"), "Mosaic"),
        ((4096, 32, 448, "bfloat16"), "Mosaic"),
    ],
)
def test_the_default_takes_the_faster_path(caplog, shape, path):
    assert f"runs on {path}" in chosen(caplog, scan_types(*shape))


def test_a_wide_lstm_leaves_the_kernels_at_a_large_batch():
    for batch, path in ((512, "mosaic"), (4096, "xla")):
        types = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((batch, 32, 4096), (1024, 4096))]
        with offline.as_on_h100():
            assert [row.path for row in pallas_ops.explain(pallas_ops.lstm_scan)(*types)] == [path]


def test_the_default_counts_the_batch_that_vmap_adds():
    with offline.as_on_h100():
        for batch, kernels in ((8, 1), (4096, 0)):
            lowered = offline.lower(jax.vmap(pallas_ops.gru_scan, (0, None)), *scan_types(batch, 32, 1024, "bfloat16"))
            assert offline.kernel_count(lowered) == kernels


def test_the_default_without_a_gpu_is_xla(caplog):
    with caplog.at_level(logging.INFO, "pallas_ops"):
        jax.jvp(lambda x: pallas_ops.gru(**ARGS | {"x": x}), [ARGS["x"]], [ARGS["x"]])
    assert "need an NVIDIA GPU" in caplog.text


def test_arrays_on_the_cpu_of_a_gpu_machine():
    args, masks, cotangents = case = oracle.problem(3, 17, 5, lengths=True)
    with offline.as_on_h100():
        results, pull_back = jax.vjp(lambda args: oracle.layer(args, masks), args)
        assert_close((results, *pull_back(cotangents)), oracle.expected(*case), BOUNDS["float32"])


def test_forcing_the_kernel_on_a_cpu_names_the_cause():
    with interpreter.uninstalled(), pytest.raises(NotImplementedError, match=r"need an NVIDIA GPU.*cpu"):
        pallas_ops.gru(**ARGS, implementation="mosaic")

"""A shrunken case of each kind, measured on this device."""

import dataclasses
import functools

import jax
import numpy as np
import pytest

from benchmarks import compiling, results, tables, timing
from benchmarks.contest import Contest, Entry
from benchmarks.rows import OURS
from benchmarks.suites import adamw, convolution, recurrent
from benchmarks.suites._convolution import SLICES, XLA, Layer
from benchmarks.suites._recurrent import Sizes
from benchmarks.values import Inputs
from tests.support.accuracy import assert_close

CASES = {(table.name, case.row().stem): case for table in results.tables() for case in table.cases}
SIZES = {"sizes": Sizes(2, 9, 3, 4)}
LAYER = Layer((2, 5, 5, 4), 4, (1, 2), 2, 4)
UP = Layer((1, 2, 3, 2, 2), 2, (2, 1, 2), 1, 2, up=2)
# A table, one of its rows, the changes that shrink it, and the peers in JAX.
SMALL = [
    ("gru", "rl-h128/gru", SIZES, {"lax.scan", "unrolled lax.scan"}),
    ("lstm", "rl-h128/lstm", SIZES, {"unrolled lax.scan"}),
    ("gru_sweep", "b1-h8/gru", SIZES, {"unrolled lax.scan"}),
    ("gru_options", "rl-h128/masks", SIZES, {"the plain layer"}),
    ("gru_options", "rl-h128/batch-major", SIZES, {"the plain layer"}),
    ("gru_options", "rl-h128/16 seeds", SIZES, {"unrolled lax.scan"}),
    ("gru_options", "rl-h128/one forward step", {"sizes": Sizes(2, 1, 3, 4)}, {"lax.scan"}),
    ("bidirectional", "bidirectional/gru", SIZES, {"one direction"}),
    ("bidirectional", "bidirectional/lstm", SIZES, {"Flax"}),
    ("conv", "mobilenet-s2", {"layer": LAYER}, {XLA, SLICES}),
    ("conv_wide", "up-k4", {"layer": UP}, {XLA}),
    ("timm", "pit-s/14x14x288-o576-k3-s2/b64", {"layer": LAYER}, {XLA, SLICES}),
    ("causal", "mamba2/all options", {"x": (2, 9, 4)}, {SLICES}),
    ("causal", "mamba2/one step", {"x": (2, 1, 4)}, {SLICES}),
    ("pool", "vgg/first", {"x": (2, 5, 6, 3), "out": (2, 4)}, {XLA}),
    ("adamw_steps", "policy/clipped", {}, {"optax"}),
    ("windows", "resnet-stem", {"x": (2, 5, 6, 3)}, {XLA}),
    ("windows", "mixer-3x3/first", {"x": (2, 5, 6, 3)}, {XLA}),
    ("windows", "video", {"x": (2, 4, 6, 3, 2), "out": (2, 2, 3)}, {XLA}),
    ("windows", "frames", {"x": (2, 11, 3), "out": (4,)}, {XLA}),
]
IDS = [stem for _, stem, _, _ in SMALL]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setitem(adamw.SHAPES, "policy", [(3, 4), (3, 4), ()])
    monkeypatch.setattr(recurrent.Option, "rounds", 2)
    monkeypatch.setattr(recurrent, "_UNROLL", 2)
    monkeypatch.setattr(timing, "copies_for", lambda _: 2)
    if jax.default_backend() != "gpu":  # Only a GPU reports its kernels' times.
        monkeypatch.setattr(timing, "kernels_us", lambda calls: len([call() for call in calls]))


def measured(case):
    prepared = case.prepare()
    prepared.warm_up()
    row = prepared.measure()
    case.summarise(row)
    return row


def timed(row):
    return {contender for values in row.figures.values() for contender in values if row.times(contender)}


@pytest.mark.parametrize(("table", "stem", "changes", "peers"), SMALL, ids=IDS)
@pytest.mark.slow
def test_a_case_is_checked_timed_and_shown(table, stem, changes, peers):
    row = measured(dataclasses.replace(CASES[table, stem], dtype="float32", **changes))
    assert row.ours("error") < (2e-3 if jax.default_backend() == "gpu" else 1e-4)
    assert timed(row) - {"jax.experimental.rnn"} == {OURS, *peers}
    assert f"{row.speedup:.2f}×" in tables.of_rows([row])


@pytest.mark.parametrize(("number", "programs"), [(9, 4), (14, 2), (15, 1)], ids=["conv", "pool", "adamw"])
@pytest.mark.slow
def test_ours_alone_is_still_checked_and_no_peer_is_tuned(number, programs, monkeypatch):
    table, stem, changes, _ = SMALL[number]
    tuned = []
    monkeypatch.setattr(compiling, "tuned", lambda lowered, *_: tuned.append(lowered) or lowered.compile())
    row = measured(dataclasses.replace(CASES[table, stem], with_peers=False, **changes))
    assert row.ours("error") < 1e-4 and timed(row) == {OURS} and row.speedup is None and len(tuned) == programs


@pytest.mark.parametrize(
    ("table", "stem", "changes", "contenders"),
    [
        ("recurrent_compile", "rl-h128/lstm compile", SIZES, {OURS}),
        ("adamw_compile", "policy/step compile", {}, {OURS, "optax"}),
    ],
)
def test_a_compile_time_is_measured(table, stem, changes, contenders):
    row = measured(dataclasses.replace(CASES[table, stem], **changes))
    assert set(row.figures["compile_s"]) == contenders and row.our_time > row.ours("lower_s") > 0


@pytest.mark.parametrize(
    ("table", "stem", "changes", "peer"),
    [
        ("gru", "rl-h128/gru", SIZES, "cuDNN"),
        ("lstm", "rl-h128/lstm", {**SIZES, "dtype": "bfloat16"}, "cuDNN"),
        ("conv_wide", "up-k4", {"layer": UP}, "PyTorch"),
        ("conv_wide", "quartznet-k75", {"layer": Layer((2, 9, 4), 4, (3,), 1, 4)}, "PyTorch"),
        ("causal", "griffin", {"x": (2, 9, 4), "dtype": "bfloat16"}, "torch.compile"),
        ("pool", "vgg", {"x": (2, 5, 6, 3), "out": (2, 4)}, "PyTorch"),
        ("windows", "audio-1d", {"x": (2, 9, 3)}, "PyTorch"),
        ("windows", "volume", {"x": (2, 4, 5, 3, 2), "out": (2, 2, 3), "dtype": "float32"}, "PyTorch"),
        ("adamw_steps", "policy/step", {}, "PyTorch"),
        ("scan_rows", "ctc", {"time": 9, "batch": 2, "channels": 5, "labels": 3}, "PyTorch"),
    ],
)
@pytest.mark.slow
def test_pytorchs_programs_run(table, stem, changes, peer, monkeypatch):
    """On the CPU, which has no CUDA graph to capture them in."""
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(timing, "torch_normal", lambda shape, dtype: torch.randn(shape, dtype=getattr(torch, dtype)))
    monkeypatch.setattr(timing, "torch_us", lambda calls: len([call() for call in calls]))
    monkeypatch.setattr(timing, "torch_eager_us", lambda call: len(call()))
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager", fullgraph=True))
    case = dataclasses.replace(CASES[table, stem], **changes)
    case.measure_torch(row := case.row())
    assert timed(row) == {peer}


@pytest.mark.parametrize(
    "layer", [Layer((2, 6, 7, 4), 4, (3, 3), 2, 4, channels_first=True), Layer((2, 1, 30, 4), 4, (1, 4), 1, 4, 3)]
)
def test_the_slices_are_the_convolution(layer):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape, np.float32) for shape in layer.shapes(layer.channels_first)]
    assert_close(*(jax.jit(layer.passes(who, *convolution.PASSES))(*arrays) for who in (SLICES, XLA)), 1e-5)


def test_wrong_values_are_not_timed():
    def error(count, value):
        class Changed(Contest):
            def entries(self):
                inputs = Inputs(np.ones(10_000, np.float32))
                right = Entry("peer", lambda x: (x, x), inputs)
                return [Entry(OURS, lambda x: (x, x.at[:count].set(value)), inputs, expected=[right])]

        return measured(Changed("any", "float32")).ours("error")

    assert error(1, 1.008) == pytest.approx(8e-5, rel=1e-3)
    for count, value, message in ((10_000, 1.003, "relative error"), (1, np.nan, "nan"), (1, 1.011, "an element")):
        with pytest.raises(AssertionError, match=f"wrong values.*{message}"):
            error(count, value)

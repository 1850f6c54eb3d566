"""One shrunken case of each suite, measured on this device, and the command line."""

import dataclasses
import types

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

from benchmarks import case, compiling, report, results, summary, timing
from benchmarks.suites import adamw, adamw_compile, conv, gru, gru_compile, gru_options
from benchmarks.suites._conv import SLICES, Layer
from tests.support.accuracy import assert_close

SMALL = {
    "gru": {"rl-h128": {"batch": 2, "time": 9, "input": 3, "hidden": 4}},
    "adamw": {"policy": [[2, [3, 4]], [1, []]]},
}
LAYER = Layer((2, 5, 5, 4), 4, (1, 2), 2, 4)
CASES = [
    ("gru", {"workload": "rl-h128"}),
    ("lstm", {"workload": "rl-h128"}),
    ("bidirectional", {"cell": "lstm", "shape": (2, 5, 3), "hidden": 4}),
    *(("gru_options", {"workload": "rl-h128", "option": o}) for o in ("masks", "batch-major", "seeds", "one step")),
    ("gru_sweep", {"batch": 1, "hidden": 8}),
    ("conv", {"layer": LAYER}),
    ("conv_wide", {"layer": Layer((1, 2, 3, 2, 2), 2, (2, 1, 2), 1, 2, up=2)}),
    ("conv_sweep", {"layer": dataclasses.replace(LAYER, channels_first=True)}),
    ("causal", {"shape": (2, 9, 4), "segments": True, "option": "all options"}),
    ("pool", {"shape": (2, 5, 6, 3), "size": (2, 4)}),
    ("adamw", {"workload": "policy", "mode": "clipped"}),
]


def measured(name, changes, monkeypatch):
    small = dataclasses.replace(results.suite(name).cases()[0], dtype="float32", **changes)
    for module in (adamw, gru, gru_options):
        monkeypatch.setattr(module, "workloads", SMALL.get)
    monkeypatch.setattr(gru_options, "_SEEDS", 2)
    monkeypatch.setattr(gru_options, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "copies_for", lambda _: 1)
    measure = small.prepare()
    if isinstance(measure, case.AfterWarmUp):
        measure.warm_up()
    row = small.label | measure()
    return row | small.summarise(row)


@pytest.mark.parametrize(("name", "changes"), CASES, ids=[f"{name} {c.get('option', '')}" for name, c in CASES])
@pytest.mark.slow
def test_a_case_is_checked_timed_and_reported(name, changes, monkeypatch):
    row = measured(name, changes, monkeypatch)
    assert row["error"] < 1e-4 and any(key.startswith("slices") for key in row) == (
        name in ("conv", "conv_sweep", "causal")
    )
    assert f"{row['speedup']:.2f}×" in results.suite(name).report([row])


@pytest.mark.parametrize(("name", "changes"), dict(CASES).items(), ids=dict(CASES))
@pytest.mark.slow
def test_ours_alone_is_still_checked_and_no_peer_is_tuned(name, changes, monkeypatch):
    tuned = []
    monkeypatch.setattr(compiling, "tuned", lambda lowered, *_: tuned.append(lowered) or lowered.compile())
    row = measured(name, changes | {"contenders": ("ours",)}, monkeypatch)
    assert (
        row["error"] < 1e-4
        and "speedup" not in row
        and len(tuned) == {"conv": 4, "conv_wide": 4, "pool": 2}.get(name, 1)
    )
    assert not any(key.startswith(("xla", "slices", "scan", "unrolled", "optax", "baseline_")) for key in row)
    assert case.name_of(row) in report.beside_recorded(name, [row])


@pytest.mark.parametrize(
    "layer", [Layer((2, 6, 7, 4), 4, (3, 3), 2, 4, channels_first=True), Layer((2, 1, 30, 4), 4, (1, 4), 1, 4, 3)]
)
def test_the_slices_are_the_convolution(layer):
    arrays = [np.random.default_rng(0).standard_normal(t.shape, np.float32) for t in layer.types("float32")]
    assert_close(*(jax.jit(layer.passes(way, *conv.PASSES))(*arrays) for way in (SLICES, "xla")), 1e-5)


@pytest.mark.parametrize(
    ("slices", "peer"),
    [({}, 30), ({"forward": 4, "dx": 7, "dkernel": 50, "backward": 18}, 21), ({"dx": 7, "backward": 12}, 22)],
)
def test_the_best_convolution_peer_is_the_best_mix(slices, peer):
    row = {"ours_forward": 1, "ours_backward": 1} | {f"xla_{name}": 10 for name in conv.PASSES}
    row |= {f"slices_{name}": us for name, us in slices.items()}
    assert conv.cases()[0].summarise(row)["speedup"] == peer / 2


def test_a_compile_time_is_reported(monkeypatch):
    monkeypatch.setattr(gru_compile, "workloads", SMALL.get)
    small = gru_compile.cases()[0]
    row = {"workload": small.workload, "dtype": small.dtype, **small.prepare()()}
    assert row["compile_s"] > 0
    assert "| 9.0 |" in gru_compile.report([row | {"compile_s": 9.0}])


def test_adamws_compile_time_is_marked_when_above_optaxs(monkeypatch):
    monkeypatch.setattr(adamw, "workloads", SMALL.get)
    row = {"workload": "policy", **adamw_compile.cases()[0].prepare()()}
    assert row["compile_s"] > 0 and row["optax_compile_s"] > 0
    assert "| 4.0 | 4.5 | -0.5 |" in adamw_compile.report([row | {"compile_s": 4.0, "optax_compile_s": 4.5}])
    assert "| 4.0 | 1.5 | **2.5** |" in adamw_compile.report([row | {"compile_s": 4.0, "optax_compile_s": 1.5}])


def test_stalls_do_not_make_a_time_negative():
    stalls = iter([0, 1, 0, 1, 0, 1])
    assert timing.slope_us(lambda repeats: 1e-3 * repeats + next(stalls, 0), 4, 3) == pytest.approx(1000)


@pytest.mark.parametrize("stalled_call", range(12))
def test_a_costly_dispatch_or_a_stall_does_not_shorten_a_sample(stalled_call):
    stalls = iter([0] * stalled_call + [1])
    assert timing.repeats_adding(0.1, lambda repeats: 0.05 + 1e-3 * repeats + next(stalls, 0)) == 128


def test_a_costly_wait_does_not_shorten_the_queue(monkeypatch):
    queued, lengths, clock = [], [], [0.0]

    def wait(_):
        lengths.append(len(queued))
        clock[0] += 0.05 + 1e-4 * len(queued)
        queued.clear()

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    assert timing.median_us(lambda: queued.append(None), wait) == pytest.approx(100)
    assert max(lengths) == 65


def test_wrong_values_are_not_timed():
    want = {"x": np.ones(10_000, np.float32)}
    check = case.compile_check(want, want, 1e-3)

    def changed(count, value):
        return {"x": np.where(np.arange(10_000) < count, value, want["x"])}

    assert check(changed(1, 1.004), want) == pytest.approx(4e-5, rel=1e-3)
    for count, value, message in ((10_000, 1.002, "relative error"), (1, np.nan, "nan"), (1, 1.006, "an element")):
        with pytest.raises(AssertionError, match=f"wrong values.*{message}"):
            check(changed(count, value), want)


@pytest.mark.parametrize("name", results.load(results.FOLDER))
def test_the_recorded_results_belong_to_the_suite(name):
    rows = results.load(results.FOLDER)[name]
    assert set(map(case.name_of, rows)) <= set(results.row_names(name))
    assert all({"card", "jax", "date", "method"} <= row["run"].keys() and "failure" not in row for row in rows)
    if chart := report.chart_of(name):
        chart(rows, figure := Figure())
        assert figure.axes[0].has_data()


def test_the_pages_show_the_recorded_results():
    for path, text in report.pages().items():
        assert text == path.read_text(), "run `python -m benchmarks --report`"


def test_the_summary_shows_the_slowest_large_batch_and_each_models_best_baseline():
    recorded = results.load(results.FOLDER)
    next(row for row in recorded["gru_sweep"] if row["batch"] == 4096)["speedup"] = 0.3
    *_, baseline, ours = (row for row in recorded["models"] if row["workload"] == "tagger")
    baseline["step_us"] = 0.2 * ours["step_us"]
    lines = summary.table(recorded).splitlines()
    assert any("`gru`" in line and "| 0.3× to " in line for line in lines) and "| 0.2× to " in lines[-1]
    summary.chart(recorded, figure := Figure())
    assert figure.axes[0].has_data()

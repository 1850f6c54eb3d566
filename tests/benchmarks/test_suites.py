"""One shrunken case of each suite, measured on this device, and the command line."""

import dataclasses
import json
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure

from benchmarks import __main__ as cli
from benchmarks import case, report, results, timing
from benchmarks.suites import adamw, adamw_compile, gru, gru_compile, gru_options
from benchmarks.suites._conv import Layer

SMALL = {
    "gru": {"rl-h128": {"batch": 2, "time": 9, "input": 3, "hidden": 4}},
    "adamw": {"policy": [[2, [3, 4]], [1, []]]},
}
LAYER = Layer((2, 5, 5, 4), 4, (3, 3), 2, 2)
CASES = [
    ("gru", {"workload": "rl-h128"}),
    *(("gru_options", {"workload": "rl-h128", "option": o}) for o in ("masks", "batch-major", "seeds", "one step")),
    ("gru_sweep", {"batch": 1, "hidden": 8}),
    ("conv", {"layer": LAYER}),
    ("conv_sweep", {"layer": dataclasses.replace(LAYER, channels_first=True)}),
    ("pool", {"shape": (2, 5, 6, 3), "size": (2, 4)}),
    ("adamw", {"workload": "policy", "mode": "clipped"}),
]


@pytest.mark.parametrize(("name", "changes"), CASES, ids=[f"{name} {c.get('option', '')}" for name, c in CASES])
def test_a_case_is_checked_timed_saved_and_reported(name, changes, monkeypatch, tmp_path):
    suite = results.suite(name)
    small = dataclasses.replace(suite.cases()[0], dtype="float32", **changes)
    for module in (adamw, gru, gru_options):
        monkeypatch.setattr(module, "workloads", SMALL.get)
    monkeypatch.setattr(gru_options, "_SEEDS", 2)
    monkeypatch.setattr(timing, "copies_for", lambda _: 1)
    row = {"workload": small.workload, "dtype": small.dtype, **small.prepare()()}
    row |= small.summarise(row)
    assert row["error"] < 1e-4

    (saved,) = json.loads(results.save(tmp_path, name, {"card": "none"}, [row]).read_text())["rows"]
    assert f"{saved['speedup']:.2f}×" in suite.report([saved])


def test_a_compile_time_is_reported(monkeypatch):
    monkeypatch.setattr(gru_compile, "workloads", SMALL.get)
    small = gru_compile.cases()[0]
    row = {"workload": small.workload, "dtype": small.dtype, **small.prepare()()}
    assert row["compile_s"] > 0
    assert "| 9.0 |" in gru_compile.report([row | {"compile_s": 9.0}])


def test_adamws_compile_time_is_marked_when_above_optaxs(monkeypatch):
    monkeypatch.setattr(adamw, "workloads", SMALL.get)
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # Later tests would compile everything again.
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


@pytest.mark.parametrize("name", results.suite_names())
def test_the_recorded_results_cover_the_suite(name):
    record, suite = results.recorded()[name], results.suite(name)
    assert {"card", "jax", "date"} <= record.keys() and not any("failure" in row for row in record["rows"])
    assert [(row["workload"], row["dtype"]) for row in record["rows"]] == [(c.workload, c.dtype) for c in suite.cases()]
    if chart := report.chart_of(name):
        chart(record["rows"], figure := Figure())
        assert figure.axes[0].has_data()


def test_the_speed_page_shows_the_recorded_results():
    assert report.page() == report.PAGE.read_text(), "run `python -m benchmarks --report`"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "pool"], "needs an NVIDIA GPU"),
        (["--op", "pool", "--workload", "rl-h128"], "has the workload rl-h128"),
    ],
)
def test_the_command_says_why_it_cannot_run(arguments, message):
    if cli.has_gpu():
        pytest.skip("this machine has a GPU")
    done = subprocess.run([sys.executable, "-m", "benchmarks", *arguments], capture_output=True, text=True, check=False)
    assert done.returncode and message in done.stderr and "Traceback" not in done.stderr

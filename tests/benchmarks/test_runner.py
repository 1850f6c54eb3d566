"""The runner keeps the GPU for one user at a time, and keeps every row that it measured."""

import dataclasses
import os
import queue
import signal
import time

import jax

import pallas_ops
from benchmarks import runner
from benchmarks.case import AfterWarmUp, Case


@dataclasses.dataclass(frozen=True)
class Scripted(Case):
    def prepare(self):
        return self.measure

    def measure(self):
        if self.workload == "raises":
            raise ValueError("wrong values")
        if self.workload == "interrupts":
            time.sleep(0.5)  # for the earlier rows to arrive
            os.kill(os.getppid(), signal.SIGINT)
            time.sleep(60)
        return {"us": 2.0}

    def summarise(self, row):
        return {"speedup": 6 / row["us"]}


@dataclasses.dataclass(frozen=True)
class Logged(Case):
    def prepare(self):
        spans = {}

        def work(stage):
            start = time.time()
            time.sleep(0.2)
            spans[stage] = start, time.time()
            return spans | {"process": os.getpid()}

        work("compile")
        return AfterWarmUp(lambda: work("warm up"), lambda: work("measure"))


def test_each_case_is_measured_alone_and_can_have_its_own_process(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    rows, _ = runner.run([Logged(name, "float32") for name in "ab"], jobs=1, with_torch=True, alone=True)
    compiles, warm_ups, measures = (sorted(row[stage] for row in rows) for stage in ("compile", "warm up", "measure"))
    times = [compiles[1][1], warm_ups[0][0], max(end for _, end in warm_ups), *measures[0], *measures[1]]
    assert times == sorted(times) and rows[0]["process"] != rows[1]["process"]


def test_a_worker_compiles_and_measures_inside_the_cards_options(monkeypatch):
    current, events = jax.make_user_context(None), queue.SimpleQueue()

    class Planned(Case):
        def prepare(self):
            compiled = current.value
            return lambda: {"cards": (compiled, current.value)}

    monkeypatch.setattr(pallas_ops, "options", lambda card: current(card), raising=False)
    runner._planned_worker("A100", [Planned("any", "float32")], iter([0]), lambda: None, events)
    assert events.get() is None and events.get()[1] == {"cards": ("A100", "A100")} and current.value is None


def test_a_failure_or_an_interrupt_loses_no_other_row(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        cases = [Scripted(name, "float32") for name in ("raises", "works", "interrupts", "never runs")]
        rows, setup = runner.run(cases, jobs=1, with_torch=False)
    finally:
        signal.signal(signal.SIGINT, before)
    assert "wrong values" in rows[0]["failure"] and rows[1]["speedup"] == 3 and setup["card"] == "cpu"
    assert [row["failure"] for row in rows[2:]] == [runner.INTERRUPTED] * 2

"""The runner keeps every row that it measured."""

import dataclasses
import os
import signal
import time

from benchmarks import runner
from benchmarks.case import Case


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

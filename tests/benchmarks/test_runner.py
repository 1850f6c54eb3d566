"""The runner keeps the GPU for one user at a time, and hands over each row as soon as it is complete."""

import dataclasses
import os
import signal
import time

import pytest

from benchmarks import runner
from benchmarks.case import Case, Prepared
from benchmarks.rows import OURS
from pallas_ops._core import options


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")


@dataclasses.dataclass(frozen=True)
class TwoSided(Case):
    """The workload says what our side does. The peer's side works."""

    side: str = OURS

    def sides(self):
        return [dataclasses.replace(self, side=side) for side in ("peer", OURS)]

    def prepare(self):
        if (self.workload, self.side) == ("does not compile", OURS):
            raise ValueError("no plan")
        return Prepared(self.measure)

    def measure(self):
        if (self.workload, self.side) == ("raises", OURS):
            raise ValueError("wrong values")
        if self.workload == "hangs":
            time.sleep(60)
        row = self.row()
        row.record(self.side, us=2.0 if self.side == OURS else 6.0)
        return row


class Logged(Case):
    def prepare(self):
        row = self.row()

        def work(stage):
            assert options.current.value.card == "A100"
            start = time.time()
            time.sleep(0.2)
            row.record(stage, start=start, end=time.time(), process=os.getpid())
            return row

        work("compile")
        return Prepared(lambda: work("measure"), lambda: work("warm up"))


@pytest.mark.slow
def test_each_case_is_measured_alone_with_the_cards_plans_and_can_have_its_own_process():
    cases = [Logged(name, "float32", alone=True) for name in "ab"]
    rows = runner.run(cases, lambda *_: None, jobs=1, with_torch=True, card="A100")
    compiles, warm_ups, measures = (
        sorted((row.figures["start"][stage], row.figures["end"][stage]) for row in rows)
        for stage in ("compile", "warm up", "measure")
    )
    times = [compiles[1][1], warm_ups[0][0], max(end for _, end in warm_ups), *measures[0], *measures[1]]
    assert times == sorted(times) and rows[0].figures["process"] != rows[1].figures["process"]


@pytest.mark.slow
def test_a_row_is_kept_at_once_if_all_its_sides_pass_and_an_interrupt_loses_none():
    kept = []

    def keep(number, row):
        kept.append((number, row.speedup, row.fastest_peers, row.run["card"]))
        os.kill(os.getpid(), signal.SIGINT)  # The next case is still running.

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        cases = [TwoSided(name, "float32") for name in ("does not compile", "raises", "works", "hangs", "never runs")]
        rows = runner.run(cases, keep, jobs=1, with_torch=False, card=None)
    finally:
        signal.signal(signal.SIGINT, before)
    assert kept == [(2, 3, ["peer"], "cpu")]
    assert "no plan" in rows[0].failure and "wrong values" in rows[1].failure
    assert [row.failure for row in rows[2:]] == ["", runner.INTERRUPTED, runner.INTERRUPTED]

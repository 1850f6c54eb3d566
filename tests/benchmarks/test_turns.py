"""Who holds the GPU while many processes compile. Two `Turns` in one process shut each other out too."""

import threading
import time

import jax
import jax.numpy as jnp

from benchmarks import compiling, timing, turns


def test_a_turn_lasts_through_a_wait_and_launches_are_reported_again_after_it():
    reports = []
    first, second = turns.Turns(lambda *report: reports.append(report)), turns.Turns(lambda *_: None)
    first.before(7, turns.LAUNCH)
    first.before(8, turns.WAIT)
    assert reports == [(7, False)]
    start = time.perf_counter()
    threading.Timer(2 * turns.LAUNCH, first.after_wait).start()
    second.before(9, turns.OTHER)
    assert time.perf_counter() - start >= 2 * turns.LAUNCH and reports == [(7, False), (7, True)]


def test_a_launch_that_nothing_waits_for_ends_its_turn():
    reports = []
    turns.Turns(lambda *report: reports.append(report)).before(7, turns.LAUNCH)
    with turns.starting():
        assert reports == [(7, False), (7, True)]


def test_waiting_for_a_turn_is_no_compile_time(monkeypatch):
    clock = time.perf_counter

    def wait_and_compile(lowered):
        monkeypatch.setattr(turns.Turns, "waited", turns.Turns.waited + 1000)
        monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000)
        return lowered.compile()

    monkeypatch.setattr(compiling, "tuned", wait_and_compile)
    assert 0 < timing.Program.compile(jnp.negative, [jax.ShapeDtypeStruct((2,), "float32")]).compile_seconds < 500

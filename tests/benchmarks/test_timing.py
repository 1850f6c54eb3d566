"""Times, and who holds the GPU while many processes compile. Two `Turns` in one process shut each other out too."""

import threading
import time
import types

import jax.numpy as jnp
import pytest

from benchmarks import compiling, timing, turns
from benchmarks.contest import Entry, Program
from benchmarks.values import Inputs, Normal


def test_a_turn_lasts_through_a_wait_and_launches_are_reported_again_after_it():
    reports = []
    first, second = turns.Turns(lambda *report: reports.append(report)), turns.Turns(lambda *_: None)
    first.before(7, turns.LAUNCH)
    assert not reports
    first.after_launch(7)
    first.before(8, turns.WAIT)
    assert reports == [(7, False)]
    start = time.perf_counter()
    threading.Timer(2 * turns.LAUNCH, first.after_wait).start()
    second.before(9, turns.OTHER)
    assert time.perf_counter() - start >= 2 * turns.LAUNCH and reports == [(7, False), (7, True)]


def test_a_launch_that_nothing_waits_for_ends_its_turn():
    reports = []
    own = turns.Turns(lambda *report: reports.append(report))
    own.before(7, turns.LAUNCH)
    own.after_launch(7)
    with turns.starting():
        assert reports == [(7, False), (7, True)]
    own.after_launch(7)  # One that outlasts its turn must not hide the next.
    assert len(reports) == 2


@pytest.mark.gpu
def test_every_launch_of_a_thread_waits_for_its_turn(monkeypatch):
    kinds = []
    before = turns.Turns.before
    monkeypatch.setattr(turns.Turns, "before", lambda own, call, kind: kinds.append(kind) or before(own, call, kind))
    x = jnp.negative(jnp.ones(8)).block_until_ready()
    with turns.taking_turns():
        for _ in range(3):
            kinds.clear()
            jnp.negative(x).block_until_ready()
            assert turns.LAUNCH in kinds
            with turns.starting():  # This waits for the turn to end.
                pass


def test_waiting_for_a_turn_is_no_compile_time(monkeypatch):
    clock = time.perf_counter

    def wait_and_compile(lowered):
        monkeypatch.setattr(turns.Turns, "waited", turns.Turns.waited + 1000)
        monkeypatch.setattr(time, "perf_counter", lambda: clock() + 1000)
        return lowered.compile()

    monkeypatch.setattr(compiling, "tuned", wait_and_compile)
    assert 0 < Program(Entry("any", jnp.negative, Inputs(Normal((2,), "float32"))), 1).compile_s < 500


def test_a_long_call_runs_three_times_and_the_fastest_counts(monkeypatch):
    durations = [0.9, 0.5, 0.6]
    clock = [0.0]

    def wait(_):
        clock[0] += durations.pop()

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    assert timing.few_repeats_us(lambda: None, wait) == pytest.approx(5e5) and not durations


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


@pytest.mark.parametrize(("summed", "queued"), [(250, 170), (8, 25)], ids=["kernels side by side", "a slow host"])
def test_neither_overlapping_kernels_nor_the_host_count(monkeypatch, summed, queued):
    called = []

    def queue(enqueue, _wait):
        assert [enqueue() for _ in range(3)] == called == ["first", "second", "first"]
        return queued

    monkeypatch.setattr(timing, "kernels_us", lambda _: summed)
    monkeypatch.setattr(timing, "median_us", queue)
    calls = [lambda name=name: called.append(name) or name for name in ("first", "second")]
    assert timing.without_host_us(calls) == min(summed, queued)

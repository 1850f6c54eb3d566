"""The scan suite, shrunken."""

import dataclasses

import jax
import pytest

from benchmarks import tables, timing
from benchmarks.rows import OURS
from benchmarks.suites import _recurrent, scan
from tests.support.accuracy import assert_close

CASES = {case.row().stem: case for cases in scan.TABLES.values() for case in cases}
SCANS = {scan.SCAN, scan.CHECKPOINTED}


def shrunken(stem):
    case = CASES[stem]
    sizes = dataclasses.replace(case.sizes, time=9, batch=2, channels=4, states=min(3, case.sizes.states))
    return dataclasses.replace(case, sizes=sizes)


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(scan, "_UNROLLS", (1, 2))
    monkeypatch.setattr(timing, "copies_for", lambda _: 1)


def check_row(case, peers):
    row = case.prepare().measure()
    case.summarise(row)
    assert set(row.figures["us"]) == {OURS, *peers} and (row.speedup is None) == (not peers)
    assert row.ours("error") < (1e-4 if (case.dtype, jax.default_backend()) == ("float32", "cpu") else case.bound())
    assert row.stem in tables.of_rows([row])


@pytest.mark.parametrize(
    ("stem", "peers"),
    [
        ("rglru", {*SCANS, scan.ASSOCIATIVE}),
        ("lif", SCANS),
        ("biquad", SCANS),
        ("lru", {scan.ASSOCIATIVE}),
        ("mamba/batch-major", set()),
        ("lru/batch-major", set()),
        ("l100-t10", {scan.SCAN}),
        ("elman", SCANS),
        ("spiking-cell", SCANS),
        ("crf/row of 8", {scan.SCAN}),
    ],
)
@pytest.mark.slow
def test_a_loop_is_checked_timed_and_shown(stem, peers):
    check_row(shrunken(stem), peers)


@pytest.mark.parametrize("stem", ["mingru", "rglru", "mamba"])
@pytest.mark.slow
def test_the_associative_peer_is_the_same_recurrence(stem):
    case = shrunken(stem)
    case = dataclasses.replace(case, dtype="float32", sizes=dataclasses.replace(case.sizes, dtype="float32"))
    entries = {entry.contender: entry for entry in case.entries()}
    arguments = entries[OURS].inputs.make(0)
    assert_close(*(jax.jit(entries[who].function)(*arguments) for who in (scan.ASSOCIATIVE, scan.SCAN)), 1e-5)


@pytest.mark.slow
def test_a_cell_written_as_a_step_matches_the_built_in_op():
    case = dataclasses.replace(CASES["rl-h128/lstm"], sizes=_recurrent.Sizes(2, 9, 3, 4))
    check_row(case, {"the built-in op"})


@pytest.mark.slow
def test_ctc_is_checked_and_timed():
    check_row(dataclasses.replace(CASES["ctc"], time=9, batch=2, channels=5, labels=3), {scan.SCAN})

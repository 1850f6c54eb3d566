"""The command line, with a runner that gives back the recorded rows."""

import contextlib
import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pallas_ops
from benchmarks import __main__ as cli
from benchmarks import report, results, runner
from benchmarks.case import CONTENDERS, name_of

RECORDED = results.load(results.FOLDER)
CASES = {name: results.suite(name).cases() for name in RECORDED}


def _suite_of(case):
    return next(name for name, cases in CASES.items() if case in cases)


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs the command on a copy of the results. Its `cases` are those measured, and the side `failing` fails."""

    def replay(cases, *, with_torch, card, **_):
        run.cases += cases
        run.with_torch, run.card = with_torch, card
        rows = []
        for case in cases:
            own = RECORDED[_suite_of(dataclasses.replace(case, contenders=CONTENDERS))]
            row = next((row for row in reversed(own) if name_of(row) == name_of(case.label)), own[-1])
            row = row | case.label | {"error": 0.5}
            side = getattr(case, "side", None)
            rows.append(
                case.label | {"failure": "broken"} if side == run.failing else row | ({"side": side} if side else {})
            )
        return rows, {"card": "another card", "jax": "1"} | ({"torch": "2"} if with_torch else {})

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *map(str, arguments)])
        try:
            return cli.main()
        except SystemExit as stop:
            return stop.code

    run.cases, run.failing = [], "no side"
    monkeypatch.setattr(results, "FOLDER", shutil.copytree(results.FOLDER, tmp_path / "results"))
    monkeypatch.setattr(report, "write_docs", lambda: None)
    monkeypatch.setattr(runner, "run", replay)
    monkeypatch.setattr(cli, "has_gpu", lambda: True)
    monkeypatch.setattr(cli.importlib.util, "find_spec", lambda name: True)
    return run


@pytest.mark.parametrize(
    ("suite", "patterns", "names"),
    [
        ("conv", ["convnext-14", "dense/float32"], ["convnext-14/bfloat16", "convnext-14/float32", "dense/float32"]),
        ("conv_sweep", ["convnext-t/7x7x768*/b64"], ["convnext-t/7x7x768-k7-s1/b64/bfloat16"]),
        ("gru_sweep", ["b4096-h10*"], ["b4096-h1000/bfloat16", "b4096-h1024/bfloat16"]),
        ("adamw", ["gpt2/update"], ["gpt2/update/float32"]),
    ],
)
def test_a_narrowed_run_measures_the_named_rows_and_records_nothing(command, suite, patterns, names):
    assert command("--op", suite, "--workload", *patterns) == 0
    assert [name_of(case.label) for case in command.cases] == names
    assert results.load(results.FOLDER) == RECORDED


def test_merged_rows_replace_their_own_and_the_page_names_them(command, tmp_path):
    first, second, *others = RECORDED["conv_sweep"]
    (results.FOLDER / "conv_sweep.json").unlink()
    results.save(results.FOLDER, "conv_sweep", [second | {"stale": 1}, *others])
    assert f"- Not measured yet: `{name_of(first)}`" in report.pages()[report.PAGE]
    assert f"- Not measured yet: {1 + len(others)} rows" in report.sources("conv_sweep", [second])

    for row in (second, first):
        command("--op", "conv_sweep", "--workload", name_of(row), "--output", tmp_path / "out")
    assert command("--merge", tmp_path / "out") == 0
    merged = results.load(results.FOLDER)["conv_sweep"]
    assert merged[2:] == others and list(map(name_of, merged[:2])) == [name_of(first), name_of(second)]
    assert all(row["error"] == 0.5 and "stale" not in row for row in merged[:2])
    lines = [line for line in report.pages()[report.PAGE].splitlines() if line.startswith("- another card")]
    assert sum(line.count("`") for line in lines) == 4 and f"`{name_of(second)}`" in lines[-1]


def test_a_models_sides_are_saved_together_or_not_at_all(command, tmp_path):
    command.failing = "nnx.RNN"
    assert command("--op", "models", "--workload", "tagger", "ppo", "--output", tmp_path / "out") == 1
    assert {row["workload"] for row in results.load(tmp_path / "out")["models"]} == {"ppo"}
    assert command("--op", "models") == 1
    assert results.load(results.FOLDER) == RECORDED


def test_a_whole_suite_is_recorded(command):
    assert command("--op", "gru_sweep") == 0
    assert {row["run"]["card"] for row in results.load(results.FOLDER)["gru_sweep"]} == {"another card"}


def test_rows_without_their_pytorch_peer_are_not_merged(command, tmp_path):
    command("--op", "gru_options", "pool", "--no-torch", "--output", tmp_path / "out")
    assert "without its PyTorch peer" in command("--merge", tmp_path / "out")
    assert results.load(results.FOLDER) == RECORDED


@pytest.mark.parametrize("suite", RECORDED)
def test_ours_alone_is_shown_beside_the_recorded_times(command, suite, capsys, monkeypatch):
    measured = [case for case in results.suite(suite).cases() if name_of(case.label) in map(name_of, RECORDED[suite])]
    monkeypatch.setattr(results.suite(suite), "cases", lambda: measured)
    assert command("--op", suite, "--contenders", "ours") == 0
    assert not command.with_torch and {case.contenders for case in command.cases} == {("ours",)}
    assert capsys.readouterr().out.count("| 1.00 |") == len(command.cases) == len(set(map(name_of, RECORDED[suite])))
    assert results.load(results.FOLDER) == RECORDED


@pytest.mark.parametrize(
    ("flags", "message"), [(["--card", "A100"], "with --card A100"), (["--contenders", "xla"], "without slices")]
)
def test_another_cards_plans_or_fewer_contenders_are_never_recorded(command, flags, message, monkeypatch, tmp_path):
    monkeypatch.setattr(pallas_ops, "options", lambda card: contextlib.nullcontext(), raising=False)
    assert (
        command("--op", "gru_sweep", *flags) == command("--op", "gru_sweep", *flags, "--output", tmp_path / "out") == 0
    )
    assert command.card == ("A100" if "--card" in flags else None)
    assert message in command("--merge", tmp_path / "out")
    assert results.load(results.FOLDER) == RECORDED


def test_an_unknown_card_is_refused_before_any_work(command, monkeypatch, capsys):
    def options(card):
        raise ValueError(f"no card {card}")

    monkeypatch.setattr(pallas_ops, "options", options, raising=False)
    assert command("--card", "Z1") == 2 and "no card Z1" in capsys.readouterr().err and not command.cases


def test_choosing_cases_imports_no_other_framework():
    script = (
        "import sys; from benchmarks.__main__ import results; list(map(results.row_names, results.suite_names())); "
        "assert not {'torch', 'flax', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(cli.__file__).parent.parent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "pool"], "needs an NVIDIA GPU"),
        (["--op", "pool", "--workload", "rl-h128"], "has the workload rl-h128"),
        (["--dtype", "int8"], "has the dtype int8"),
        (["--merge", "nowhere"], "holds no results"),
        (["--output", "results"], "then --merge it"),
    ],
)
def test_the_command_says_why_it_cannot_run(command, arguments, message, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(cli, "has_gpu", lambda: False)
    monkeypatch.chdir(tmp_path)
    assert message in f"{command(*arguments)} {capsys.readouterr().err}"

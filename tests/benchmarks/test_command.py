"""The command line, with a runner that gives back the recorded rows."""

import dataclasses
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import __main__ as cli
from benchmarks import report, results, runner

SUITES = {table.suite for table in results.tables()}
RECORDED = {suite: results.load(results.FOLDER, suite) for suite in SUITES}


def saved(folder):
    return {suite: rows for suite in SUITES if (rows := results.load(folder, suite))}


@pytest.fixture
def command(monkeypatch, tmp_path):
    """Runs the command in an empty folder, on a copy of the results. It is killed after `rows_left` rows."""

    def replay(cases, keep, **options):
        run.cases += cases
        run.options = options
        rows = []
        for number, case in enumerate(cases):
            if number == run.rows_left:
                raise SystemExit("killed")
            (suite,) = {table.suite for table in results.tables() if type(case) in map(type, table.cases)}
            row = RECORDED[suite][case.row().name]
            rows.append(dataclasses.replace(row, run=row.run | {"card": "another card"}))
            keep(number, rows[-1])
        return rows

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments])
        try:
            return cli.main()
        except SystemExit as stop:
            return stop.code

    run.cases = []
    run.rows_left = None
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(results, "FOLDER", shutil.copytree(results.FOLDER, tmp_path / "results"))
    monkeypatch.setattr(report, "write_docs", lambda: None)
    monkeypatch.setattr(runner, "run", replay)
    monkeypatch.setattr(cli.shutil, "which", lambda name: True)
    monkeypatch.setattr(cli.importlib.util, "find_spec", lambda name: True)
    return run


@pytest.mark.parametrize(
    ("op", "patterns", "names"),
    [
        ("conv_wide", ["up-k4", "x3d-k3/float32"], ["x3d-k3/float32", "up-k4/bfloat16", "up-k4/float32"]),
        ("convolution", ["convnext-t/7x7x768*/b64"], ["convnext-t/7x7x768-k7-s1/b64/bfloat16"]),
        ("gru_sweep", ["b4096-h10*"], ["b4096-h1000/gru/bfloat16", "b4096-h1024/gru/bfloat16"]),
        ("recurrent", ["lm-h768/float32"], ["lm-h768/gru/float32", "lm-h768/lstm/float32"]),
        ("adamw", ["policy/step*"], ["policy/step/float32", "policy/step compile/float32"]),
    ],
)
def test_a_narrowed_run_saves_the_named_rows_and_shows_them_beside_the_recorded(command, op, patterns, names, capsys):
    assert command("--op", op, "--workload", *patterns) == 0
    assert [list(rows) for rows in saved(Path("build/benchmarks")).values()] == [names]
    assert capsys.readouterr().out.count("| 1.00× |") == len(names)
    assert saved(results.FOLDER) == saved(Path(results.__file__).with_name("results"))


def test_a_run_that_is_killed_keeps_its_rows_and_they_replace_their_own(command):
    command.rows_left = 2
    assert command("--op", "pool", "--output", "out") == "killed"
    assert command("--merge", "out") == 0
    merged = list(results.load(results.FOLDER, "pool").values())
    assert [row.run["card"] for row in merged[:2]] == ["another card"] * 2
    assert merged[2:] == list(RECORDED["pool"].values())[2:]


@pytest.mark.parametrize("flag", ["--no-torch", "--card A100", "--contenders ours"])
def test_another_cards_plans_or_fewer_contenders_are_never_recorded(command, flag):
    assert command("--op", "gru_options", "causal", *flag.split(), "--output", "out") == 0
    assert command.options["card"] == ("A100" if "--card" in flag else None)
    assert command.options["with_torch"] == ("--card" in flag)
    assert {case.with_peers for case in command.cases} == {"--contenders" not in flag}
    assert f"measured with {flag}" in command("--merge", "out")
    assert saved(results.FOLDER) == saved(Path(results.__file__).with_name("results"))


def test_rows_that_have_no_pytorch_peer_are_recorded_without_it(command):
    assert command("--op", "gru_sweep", "--no-torch", "--output", "out") == command("--merge", "out") == 0


@pytest.mark.slow
def test_choosing_cases_imports_no_other_framework():
    script = (
        "import sys; from benchmarks.__main__ import results; results.tables(); "
        "assert not {'torch', 'flax', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(cli.__file__).parent.parent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "pool"], "needs an NVIDIA GPU"),
        (["--op", "pool", "--workload", "rl-h128"], "has the workload rl-h128"),
        (["--card", "Z1"], "invalid choice: 'Z1'"),
        (["--merge", "nowhere"], "holds no results"),
        (["--output", "results"], "then --merge it"),
    ],
)
def test_the_command_says_why_it_cannot_run(command, arguments, message, monkeypatch, capsys):
    monkeypatch.setattr(cli.shutil, "which", lambda name: None)
    assert message in f"{command(*arguments)} {capsys.readouterr().err}"

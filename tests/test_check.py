"""`python -m pallas_ops.check`."""

import json
import os
import subprocess
import sys

import pytest

from pallas_ops._check import cases, cli
from pallas_ops._core import devices
from tests.support.interpreter.instructions import INSTRUCTIONS

SMALL = [
    cases.recurrent("gru", 2, 4, 8, "bfloat16"),
    cases.recurrent("gru", 1, 1, 1100, "float32"),
    cases.conv("depthwise", (2, 4, 4, 4), (3, 3, 1, 4), "float32"),
    cases.causal((2, 9, 4), 3, "float32"),
    cases.pool((2, 5, 5, 8), 3, "float32"),
    cases.adamw(2, 10),
]


@pytest.fixture
def interpreted(monkeypatch):
    if not devices.obstacle(cli.jax.local_devices()[0]):
        pytest.skip("needs the interpreter")
    monkeypatch.setattr(cli, "devices", type("Devices", (), {"obstacle": lambda _: None, "card_of": lambda _: None}))
    monkeypatch.setattr(cases, "CASES", SMALL)


def test_a_report_to_share(interpreted, capsys):
    assert cli.main(["--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert [row["status"] for row in report["results"]] == ["ok", "skipped", "ok", "ok", "ok", "ok"]
    assert "at most 1024 hidden units" in report["results"][1]["note"] and report["results"][0]["xla_us"] > 0


@pytest.mark.parametrize("wrong", [1.2, float("nan")])
def test_a_mismatch_fails(interpreted, wrong, monkeypatch, capsys):
    monkeypatch.setattr(cases, "CASES", SMALL[:1])
    monkeypatch.setitem(INSTRUCTIONS, "exp2", lambda block, x: [wrong * 2**x])
    assert cli.main([]) == 1
    assert "mismatch" in capsys.readouterr().out


def test_with_no_gpu_it_says_why():
    command = [sys.executable, "-m", "pallas_ops.check"]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, capture_output=True, text=True, env=env)
    assert done.returncode == 2 and "device cpu" in done.stdout and "need an NVIDIA GPU" in done.stderr

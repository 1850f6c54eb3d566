"""Every op, on every path, however a mesh is named, gives what one device gives. An abort fails only its own case."""

import os
import subprocess
import sys
from pathlib import Path

import pytest


def failures(first, stop):
    found = []
    while first < stop:
        command = [sys.executable, "-m", "tests.core.random_meshes", str(first), str(stop)]
        env = os.environ | {"JAX_PLATFORMS": "cpu"}
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2], env=env)
        lines = done.stdout.splitlines()
        assert lines, done.stderr
        found += [
            f"{case}\n{verdict}" for case, verdict in zip(lines[::2], lines[1::2], strict=False) if "FAILED" in verdict
        ]
        if done.returncode:
            found.append(f"{lines[-1]}\nABORTED {done.stderr[-400:]}")
        first = int(lines[-1].split()[0]) + 1
    return found


@pytest.mark.parametrize(("first", "stop"), [(0, 6), pytest.param(6, 60, marks=pytest.mark.slow)])
def test_random_meshes(first, stop):
    assert not (found := failures(first, stop)), "\n".join(found)

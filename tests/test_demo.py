"""`python -m pallas_ops.demo`."""

import contextlib
import io
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops._demo import cli, corpus, model
from pallas_ops._demo.training import Trainer
from tests.support import offline


def losses(output):
    return [float(loss) for loss in re.findall(r"^ +\d+ +(\d\.\d{3})", output, re.MULTILINE)]


def test_it_learns_and_reports(capsys):
    assert cli.main(["--steps", "30", "--hidden", "16"]) == 0
    output = capsys.readouterr().out
    assert losses(output)[0] > 7.5 and losses(output)[-1] < 5.5
    assert "gru runs on" in output and len(output.partition("Sample:")[2]) > 100


def test_the_shortest_file_of_any_bytes_trains_and_prints_cleanly(tmp_path, capsys):
    (path := tmp_path / "noise.bin").write_bytes(np.random.default_rng(0).bytes(corpus.MIN_BYTES))
    assert cli.main([str(path), "--steps", "1", "--hidden", "1"]) == 0
    output = capsys.readouterr().out
    assert len(losses(output)) == 2 and all(c.isprintable() or c in "\n\t" for c in output)


def test_each_path_is_printed_once_though_the_root_logger_has_a_handler(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()])
    assert cli.main(["--steps", "1", "--hidden", "3"]) == 0  # A width that `jit` has already seen is not logged again.
    assert "".join(capsys.readouterr()).count("adamw.step (update) runs on") == 1


@pytest.mark.parametrize(
    ("contents", "message"),
    [(None, "No such file"), (b"", "is empty"), (b"x" * (corpus.MIN_BYTES - 1), "at least"), ("folder", "directory")],
    ids=["missing", "empty", "short", "folder"],
)
def test_an_unusable_file_gets_one_line(contents, message, tmp_path, capsys):
    path = tmp_path / "data.txt"
    if contents is not None:
        path.mkdir() if contents == "folder" else path.write_bytes(contents)
    assert cli.main([str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and str(path) in line


def test_a_file_past_the_limit_is_refused(tmp_path, capsys):
    with (path := tmp_path / "sparse.bin").open("wb") as file:
        file.truncate(corpus.MAX_BYTES + 1)
    assert cli.main([str(path)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "at most 1,073,741,824 bytes" in line


def test_an_endless_file_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(corpus, "MAX_BYTES", 3 * 2**20)
    assert cli.main(["/dev/zero"]) == 1
    assert "too long" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("option", "value"),
    [("--steps", "0"), ("--steps", str(2**31)), ("--steps", "9" * 5000), ("--hidden", "200000"), ("--hidden", "1.5")],
    ids=lambda text: text[:10],
)
def test_a_bad_option_gets_one_line(option, value, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main([option, value])
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{option}: expected a whole number from 1 to" in line


@pytest.mark.parametrize("zeros", [np.zeros, jnp.zeros], ids=["host", "device"])
def test_running_out_of_memory_gets_one_line(zeros, monkeypatch, capsys):
    monkeypatch.setattr(model, "init", lambda *_: zeros(2**50, np.uint8))
    assert cli.main([]) == 1
    assert capsys.readouterr().err == "error: out of memory with --hidden 192; try a smaller width or file\n"


@pytest.mark.parametrize(("name", "encoding"), [("é", "ascii"), ("\udcff", "utf-8"), ("\n", "utf-8")], ids=ascii)
def test_a_name_that_the_terminal_cannot_show(name, encoding, tmp_path, monkeypatch):
    def no_memory(*_):
        raise MemoryError

    monkeypatch.setattr(model, "init", no_memory)  # Only the first line matters.
    terminal = io.TextIOWrapper(io.BytesIO(), encoding, write_through=True)
    path = tmp_path / f"a{name}.txt"
    with contextlib.redirect_stdout(terminal), contextlib.redirect_stderr(terminal):
        cli.main([str(path)])
        path.write_bytes(bytes(corpus.MIN_BYTES))
        cli.main([str(path)])
    missing, training, _ = terminal.buffer.getvalue().splitlines()
    assert b"a?.txt: No such file" in missing and b"a?.txt (" in training


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_a_full_disk_gets_one_line(capsys):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert cli.main([]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "No space left" in line


@contextlib.contextmanager
def running_demo(steps):
    """The real program, once it has printed its first line and is about to compile."""
    with subprocess.Popen(
        [sys.executable, "-m", "pallas_ops.demo", "--hidden", "1", "--steps", str(steps)],
        cwd=Path(__file__).parent.parent,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
    ) as process:
        try:
            assert process.stdout.readline().startswith(b"Training on")
            yield process
        finally:
            process.kill()


def test_ctrl_c_ends_it_silently(request):
    # A background job ignores Ctrl-C, and its children would inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with running_demo(steps=10**9) as process:
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == -signal.SIGINT and b"Traceback" not in process.stderr.read()


def test_a_closed_pipe_ends_it_silently():
    with running_demo(steps=1) as process:
        process.stdout.close()
        assert process.wait(60) == -signal.SIGPIPE and b"Traceback" not in process.stderr.read()


@pytest.mark.gpu
def test_the_kernels_train_as_xla_does():
    ours, xla = (Trainer(corpus.load(None), hidden=96, steps=100, implementation=path) for path in ("mosaic", "xla"))
    assert offline.kernel_count(ours.step) >= 6 and offline.kernel_count(xla.step) == 0
    got, want = (list(trainer.train("").held_out.values()) for trainer in (ours, xla))
    assert want[-1] < 3
    np.testing.assert_allclose(got, want, rtol=5e-3)

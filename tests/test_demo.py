"""`python -m pallas_ops.demo`."""

import logging
import re

import numpy as np
import pytest

from pallas_ops._demo import cli, corpus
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
    assert cli.main(["--steps", "1", "--hidden", "1"]) == 0
    assert "".join(capsys.readouterr()).count("adamw's step runs on") == 1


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


def test_a_bad_option_is_named(capsys):
    with pytest.raises(SystemExit):
        cli.main(["--steps", "0"])
    assert "--steps: expected a whole number of at least 1" in capsys.readouterr().err


@pytest.mark.gpu
def test_the_kernels_train_as_xla_does():
    ours, xla = (Trainer(corpus.load(None), hidden=96, steps=100, implementation=path) for path in ("mosaic", "xla"))
    assert offline.kernel_count(ours.step) >= 6 and offline.kernel_count(xla.step) == 0
    got, want = (list(trainer.train("").held_out.values()) for trainer in (ours, xla))
    assert want[-1] < 3
    np.testing.assert_allclose(got, want, rtol=5e-3)

"""The demo's command line and its report."""

import argparse
import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

from pallas_ops._demo import corpus, model
from pallas_ops._demo.training import Trainer

_PROMPT_BYTES, _SAMPLE_BYTES = 40, 400


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, but got {text!r}")
    return int(text)


@contextlib.contextmanager
def _printing_paths() -> Iterator[None]:
    """Prints what the package logs: the path that each op takes, and why."""
    logger, handler = logging.getLogger("pallas_ops"), logging.StreamHandler(sys.stdout)
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # optax can give the root logger a handler, which would print each line again.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def _printable(data: bytes) -> str:
    """A model of bytes can emit broken UTF-8, control codes, and letters that the terminal's encoding lacks."""
    text = "".join(c if c.isprintable() or c in "\n\t" else "?" for c in data.decode(errors="replace") if c != "\r")
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "replace").decode(encoding)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m pallas_ops.demo", description="Trains a byte-level GRU language model on a file."
    )
    parser.add_argument("file", nargs="?", type=Path, help="any file (default: Python's help topics)")
    parser.add_argument("--steps", type=_positive, default=400, help="training steps (default: %(default)s)")
    parser.add_argument("--hidden", type=_positive, default=192, help="the GRU's width (default: %(default)s)")
    args = parser.parse_args(argv)
    try:
        data = corpus.load(args.file)
    except corpus.CorpusError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1

    device, sizes = jax.devices()[0], f"{len(data.train):,} bytes, {len(data.held_out):,} held out"
    print(f"Training on {data.name} ({sizes}), on {device.device_kind}.")
    settings = {"hidden": args.hidden, "steps": args.steps}
    with _printing_paths():
        trainer = Trainer(data, **settings, implementation=None)
    runs = {"default": trainer.train("training")}
    if device.platform == "gpu":
        runs["XLA"] = Trainer(data, **settings, implementation="xla").train("again on XLA")

    print("\nHeld-out loss, bits per byte\n" + "".join(f"{name:>9}" for name in ("step", *runs)))
    for step in runs["default"].held_out:
        print(f"{step:>9}" + "".join(f"{run.held_out[step]:>9.3f}" for run in runs.values()))
    times = {name: run.step_seconds * 1e3 for name, run in runs.items()}
    print(f"\nA step takes {times['default']:.2f} ms.")
    if "XLA" in runs:
        print(f"On XLA it takes {times['XLA']:.2f} ms, {times['XLA'] / times['default']:.1f} times as long.")

    prompt = data.held_out[:_PROMPT_BYTES]
    sample = model.sample(runs["default"].params, prompt, jax.random.key(0), _SAMPLE_BYTES)
    print(f"\nSample:\n{_printable(prompt.tobytes() + np.asarray(sample).tobytes())}")
    return 0

"""The demo's command line and its report."""

import argparse
import contextlib
import functools
import logging
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn, TextIO

import jax
import numpy as np
from tqdm import tqdm

from pallas_ops._demo import corpus, model
from pallas_ops._demo.training import Run, Trainer

_PROMPT_BYTES = 40
_SAMPLE_BYTES = 400
_MAX_STEPS = 10**9  # The optimizer counts in int32.
_MAX_HIDDEN = 8192  # 200 million weights, which take over 3 GB with their gradients and moments


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _complain(message)
        self.exit(2)


def _count(text: str, most: int) -> int:
    digits = text.lstrip("0")
    if not digits.isdecimal() or len(digits) > len(str(most)) or not 1 <= int(digits) <= most:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 to {most:,}, but got {text!r}")
    return int(digits)


@contextlib.contextmanager
def _printing_paths() -> Iterator[None]:
    """Prints what the package logs: the path that each op takes, and why."""
    logger = logging.getLogger("pallas_ops")
    handler = logging.StreamHandler(sys.stdout)
    level = logger.level
    propagate = logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False  # optax can give the root logger a handler, which would print each line again.
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def _printable(text: str, stream: TextIO, keep: str = "") -> str:
    """File names and samples can hold broken UTF-8, control codes, and letters that the terminal's encoding lacks."""
    encoding = getattr(stream, "encoding", None) or "utf-8"
    visible = "".join(c if c.isprintable() or c in keep else "?" for c in text)
    return visible.encode(encoding, "replace").decode(encoding)


def _complain(message: str) -> None:
    print(f"error: {_printable(message, sys.stderr)}", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="python -m pallas_ops.demo", description="Trains a byte-level GRU language model on a file.")
    sizes = f"{corpus.MIN_BYTES:,} to {corpus.MAX_BYTES:,} bytes"
    parser.add_argument("file", nargs="?", type=Path, help=f"any file of {sizes} (default: Python's help topics)")
    for option, meaning, default, most in (
        ("--steps", "training steps", 400, _MAX_STEPS),
        ("--hidden", "the GRU's width", 192, _MAX_HIDDEN),
    ):
        described = f"{meaning}, up to {most:,} (default: {default})"
        parser.add_argument(option, type=functools.partial(_count, most=most), default=default, help=described)
    args = parser.parse_args(argv)
    tqdm.set_lock(threading.RLock())  # Its own is a semaphore, which Python reports as leaked after Ctrl-C.
    try:
        _run(corpus.load(args.file), args.hidden, args.steps)
    except corpus.CorpusError as error:
        _complain(str(error))
    except OSError as error:  # such as a full disk behind stdout
        _complain(str(error))
        with contextlib.suppress(OSError):
            sys.stdout.close()  # Otherwise Python flushes it on the way out, and fails again.
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if not isinstance(error, MemoryError) and not re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error)):
            raise
        _complain(f"out of memory with --hidden {args.hidden}; try a smaller width or file")
    else:
        return 0
    return 1


def _run(data: corpus.Corpus, hidden: int, steps: int) -> None:
    device = jax.devices()[0]
    sizes = f"{len(data.train):,} bytes, {len(data.held_out):,} held out"
    print(_printable(f"Training on {data.name} ({sizes}), on {device.device_kind}.", sys.stdout), flush=True)
    with _printing_paths():
        trainer = Trainer(data, hidden=hidden, steps=steps, implementation=None)
    runs = {"default": trainer.train("training")}
    if device.platform == "gpu":
        runs["XLA"] = Trainer(data, hidden=hidden, steps=steps, implementation="xla").train("again on XLA")
    _print_comparison(runs)
    _print_sample(runs["default"].params, data.held_out[:_PROMPT_BYTES])


def _print_comparison(runs: dict[str, Run]) -> None:
    print("\nHeld-out loss, bits per byte\n" + "".join(f"{name:>9}" for name in ("step", *runs)))
    for step in runs["default"].held_out:
        print(f"{step:>9}" + "".join(f"{run.held_out[step]:>9.3f}" for run in runs.values()))
    times = {name: run.step_seconds * 1e3 for name, run in runs.items()}
    print(f"\nA step takes {times['default']:.2f} ms.")
    if "XLA" in runs:
        print(f"On XLA it takes {times['XLA']:.2f} ms, {times['XLA'] / times['default']:.1f} times as long.")


def _print_sample(params: model.Params, prompt: np.ndarray) -> None:
    sample = model.sample(params, prompt, jax.random.key(0), _SAMPLE_BYTES)
    text = (prompt.tobytes() + np.asarray(sample).tobytes()).decode(errors="replace").replace("\r", "")
    print("\nSample:\n" + _printable(text, sys.stdout, keep="\n\t"), flush=True)

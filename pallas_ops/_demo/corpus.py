"""The bytes to train on."""

import dataclasses
import io
from pathlib import Path

import numpy as np

WINDOW = 128  # bytes that one sequence predicts
_HELD_OUT_SHARE = 10  # one part in this many
MIN_BYTES = _HELD_OUT_SHARE * (WINDOW + 1)
MAX_BYTES = 2**30
_CHUNK_BYTES = 2**20


class CorpusError(Exception):
    """A message for the user."""


@dataclasses.dataclass(frozen=True)
class Corpus:
    name: str
    train: np.ndarray
    held_out: np.ndarray


def load(path: Path | None) -> Corpus:
    """Reads any file as bytes, or by default Python's own help text. The last tenth is held out."""
    if path is None:
        from pydoc_data.topics import topics

        name = "Python's help topics"
        data = "\n".join(dict.fromkeys(topics.values())).encode()
    else:
        name = str(path)
        try:
            data = _read(path)
        except OSError as error:
            raise CorpusError(f"cannot read {path}: {error.strerror}") from error
    if len(data) < MIN_BYTES:
        size = f"has only {len(data):,} bytes" if data else "is empty"
        raise CorpusError(f"{name} {size}; training needs at least {MIN_BYTES:,} bytes")
    tokens = np.frombuffer(data, np.uint8)
    split = len(tokens) - len(tokens) // _HELD_OUT_SHARE
    return Corpus(name, train=tokens[:split], held_out=tokens[split:])


def _read(path: Path) -> bytes:
    """A pipe or a device tells no size and may never end, so the limit also holds while reading."""
    data = io.BytesIO()
    size = path.stat().st_size
    with path.open("rb") as file:
        while size <= MAX_BYTES and data.write(file.read(_CHUNK_BYTES)):
            size = data.tell()
    if size > MAX_BYTES:
        raise CorpusError(f"{path} is too long; training takes at most {MAX_BYTES:,} bytes")
    return data.getvalue()


def windows(tokens: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """`[count, WINDOW + 1]` runs of bytes from random places."""
    starts = rng.integers(len(tokens) - WINDOW, size=(count, 1))
    return tokens[starts + np.arange(WINDOW + 1)]

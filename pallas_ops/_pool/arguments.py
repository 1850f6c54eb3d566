"""The checks on the public functions' arguments."""

from typing import NamedTuple

import jax
import numpy as np
from jax import lax

from pallas_ops._core import checks
from pallas_ops._core.trees import Shape
from pallas_ops._pool.windows import Sliding

_AXIS_NAMES = {1: ["L"], 2: ["H", "W"], 3: ["D", "H", "W"]}
_SIZE_FORMS = {1: "a sequence of one int", 2: "a pair of ints", 3: "a triple of ints"}
_PADDINGS = ("VALID", "SAME", "SAME_LOWER")


class Layout(NamedTuple):
    """The shape of `x` in three parts. Channels that come first are in `batch`."""

    batch: Shape
    pooled: Shape
    channels: Shape
    text: str  # as the docs write it


def layout(x: jax.Array, rank: int, channels_first: bool) -> Layout:
    channels_first = checks.flag("channels_first", channels_first, ValueError)
    names = _AXIS_NAMES.get(rank, [f"{rank} pooled axes"])
    text = f"[{', '.join(['...', 'C', *names] if channels_first else ['...', *names, 'C'])}]"
    if x.ndim <= rank:
        raise ValueError(f"x must be {text}, with at least {rank + 1} axes, but has shape {x.shape}.")
    end = x.ndim if channels_first else x.ndim - 1
    return Layout(x.shape[: end - rank], x.shape[end - rank : end], x.shape[end:], text)


def _as_list(value: object) -> list | None:
    """The items of a sequence that is known at trace time, or None for anything else."""
    if isinstance(value, np.ndarray) and value.ndim:
        return list(value.tolist())
    return list(value) if isinstance(value, tuple | list) else None


def output_sizes(output_size: object, given: Layout) -> list[int]:
    if 0 in given.pooled:
        shape = given.batch + given.pooled + given.channels
        raise ValueError(f"x must be {given.text} with no empty axis to pool, but has shape {shape}.")
    rank = len(given.pooled)
    lone = output_size[()] if isinstance(output_size, np.ndarray) else output_size
    sizes = [lone] * rank if checks.is_integer(lone) else _as_list(output_size)
    if sizes is None or len(sizes) != rank or not all(size is None or checks.is_integer(size) for size in sizes):
        raise ValueError(
            f"output_size must be an int or {_SIZE_FORMS[rank]} or None, known at trace time, but got {output_size!r}."
        )
    if any(checks.is_integer(size) and size < 1 for size in sizes):
        raise ValueError(f"output_size must be at least 1 along each axis, but got {output_size!r}.")
    return [int(size) if checks.is_integer(size) else own for size, own in zip(sizes, given.pooled, strict=True)]


def _integers(value: object) -> list[int] | None:
    """The items of a sequence of ints, which may be symbolic, or None for anything else."""
    items = _as_list(value)
    if items is None or not all(checks.is_integer(item) or jax.export.is_symbolic_dim(item) for item in items):
        return None
    return [int(item) if checks.is_integer(item) else item for item in items]


def lengths(name: str, value: object) -> list[int]:
    found = _integers(value)
    if found is None or not all(length >= 1 for length in found):
        raise ValueError(
            f"{name} must be a sequence with a positive int for each pooled axis, known at trace time, such as (2, 2), "
            f"but got {value!r}."
        )
    return found


def sliding_windows(sizes: list[int], strides: object, padding: object, given: Layout) -> list[Sliding]:
    steps = [1] * len(sizes) if strides is None or _as_list(strides) == [] else lengths("strides", strides)
    if len(steps) != len(sizes):
        raise ValueError(f"strides must be as long as window_shape, {tuple(sizes)}, but got {strides!r}.")
    if isinstance(padding, str) and padding.upper() in _PADDINGS:
        padding = lax.padtype_to_pads(given.pooled, sizes, steps, padding)
    items = _as_list(padding)
    pairs = [pair for pair in map(_integers, items or []) if pair is not None and len(pair) == 2]
    if items is None or not len(pairs) == len(items) == len(sizes):
        raise ValueError(
            f'padding must be "VALID", "SAME", "SAME_LOWER" or a pair of ints (low, high) for each of the {len(sizes)} '
            f"pooled axes, but got {padding!r}."
        )
    return [Sliding(size, stride, *pair) for size, stride, pair in zip(sizes, steps, pairs, strict=True)]

"""What an op's `draw` returns."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Arrays(NamedTuple):
    data: Any
    weights: Any
    constants: Any  # which have no gradient
    cotangents: Any  # None if the op is not differentiated


@dataclasses.dataclass(frozen=True)
class Case:
    text: str
    function: Callable  # (data, weights, constants) -> results
    arrays: Callable[[int], Arrays]  # from a seed
    expected: Callable  # (*arrays) -> results, (the gradients of data, of weights), in float64
    bound: Callable  # of a result's dtype
    branches: dict[str, bool] = dataclasses.field(default_factory=dict)  # that no plan shows
    may_magnify: bool = False  # A user's step may magnify rounding, so 4 times the error of "xla" passes too.


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def size(rng, most, least=1):
    """Each order of magnitude is as likely as the next."""
    return int(np.exp(rng.uniform(np.log(least), np.log(max(least, most) + 1))))

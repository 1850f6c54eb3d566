"""The arguments of a cell's loop, by name."""

from typing import NamedTuple


class Sequences[Leaf](NamedTuple):
    init: list[Leaf]  # [..., H] for each state
    streams: list[Leaf]  # [..., T, values * H], or [..., T, 1] for one that the units share


class Weights[Leaf](NamedTuple):
    matrix: Leaf  # [H, gates * H]
    parameters: Leaf | None  # [parameters * H] in float32

"""Whole models. A builder takes the side to build, a dtype and the model's sizes, and gives a `Training`."""

import dataclasses
from collections.abc import Callable

import jax

from pallas_ops._core.trees import PyTree

HOISTED = "unrolled lax.scan"  # the side that has Flax's weights in the recurrent suite's scan


@dataclasses.dataclass(frozen=True)
class Training:
    step: Callable[[PyTree, PyTree], tuple[PyTree, jax.Array]]  # (state, batch) -> (state, loss)
    state: PyTree  # the model's and the optimizer's arrays
    batches: list[PyTree]  # gone through in a cycle

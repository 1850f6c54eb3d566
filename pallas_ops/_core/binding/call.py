"""The description of one kernel call.

Operands start with *loop axes*: one for each `vmap`, outermost first, and then the caller's own batch axes. A loop
axis is either a *batch* axis, along which weights are shared, or a *group* axis, along which each index has its own.
Data has every loop axis, and other operands have the group axes alone.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax

from pallas_ops._core.card import Card
from pallas_ops._core.meshes import Label, Labels, Split
from pallas_ops._core.request import Request

Arrays = Sequence[jax.Array]
Types = Sequence[jax.ShapeDtypeStruct]


class Slot(NamedTuple):
    """An operand or a result, without its loop axes."""

    shape: tuple[Any, ...]
    dtype: Any
    labels: Labels
    batched: bool  # whether it is data. A result that is not is a sum over the batch.

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


class Part(NamedTuple):
    """Work that takes one path as a whole, such as a convolution's input gradient."""

    name: str
    plan: Any  # with `needs`, if it asks anything of the card
    slower: str | None = None  # why XLA is expected to be faster, if it is


class Job(abc.ABC):
    """What a call computes. Subclasses are frozen dataclasses whose `repr` has everything that decides the kernels.

    `limit`, `slower`, `plan` and `run` see one device's shard, with data shaped `[group, batch, ...]` and the rest
    `[group, ...]`.
    """

    @property
    @abc.abstractmethod
    def operands(self) -> tuple[Slot, ...]: ...

    @property
    @abc.abstractmethod
    def results(self) -> tuple[Slot, ...]: ...

    @abc.abstractmethod
    def reference(self, call: "Call", *operands: jax.Array) -> Arrays:
        """The results in plain JAX, on the loop axes as they are."""

    def on_xla(self, call: "Call", *operands: jax.Array) -> Arrays:
        """The same at lowering, where no derivative of it can be taken any more."""
        return self.reference(call, *operands)

    def limit(self, card: Card, operands: Types) -> str | None:
        """Why the kernels cannot take these shapes, if they cannot."""
        return None

    def slower(self, card: Card, operands: Types) -> str | None:
        """Why XLA is faster at the whole job, if it is."""
        return None

    @property
    def slower_unmapped(self) -> str | None:
        """Why XLA is faster unless a `vmap` maps both data and weights, if it is."""
        return None

    @abc.abstractmethod
    def plan(self, card: Card, operands: Types, results: Types) -> Sequence[Part]:
        """A part with no plan has no kernel, even under "mosaic"."""

    @abc.abstractmethod
    def run(self, plans: Sequence[Any], split: Split, *operands: jax.Array) -> Arrays:
        """Launches the kernels. A part that is left to XLA has None for a plan."""

    def jvp(self, call: "Call", operands: Arrays, tangents: dict[int, jax.Array]) -> tuple[Arrays, Arrays] | None:
        """The results and their tangents, or None to take the reference's."""
        return None

    def transpose(self, call: "Call", cotangents: Arrays, operands: Arrays, linear: tuple[int, ...]) -> Arrays | None:
        """The cotangents of the `linear` operands, which are given as zeros, or None to take the reference's."""
        return None


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    job: Job
    is_group: tuple[bool, ...]  # for each loop axis
    request: Request

    def __repr__(self) -> str:
        return self.request.op

    def doing(self, job: Job) -> "Call":
        return dataclasses.replace(self, job=job)

    def loop_axes(self, slot: Slot) -> list[int]:
        """The loop axes that an array starts with."""
        return [axis for axis, is_group in enumerate(self.is_group) if is_group or slot.batched]

    def labels(self, slot: Slot) -> Labels:
        return *(Label(axis) for axis in self.loop_axes(slot)), *slot.labels

    @functools.cached_property
    def slots(self) -> tuple[Slot, ...]:
        return *self.job.operands, *self.job.results

    def result_shapes(self, operands: Sequence[Any]) -> list[tuple[Any, ...]]:
        sizes = {
            axis: size
            for slot, x in zip(self.job.operands, operands, strict=True)
            for axis, size in zip(self.loop_axes(slot), x.shape, strict=False)
        }
        return [(*(sizes[axis] for axis in self.loop_axes(slot)), *slot.shape) for slot in self.job.results]

    def over_loops(self, function: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        """Maps `function`, which takes one example of each operand, over the loop axes."""
        for is_group in reversed(self.is_group):
            function = jax.vmap(function, [0 if is_group or slot.batched else None for slot in self.job.operands])
        return list(function(*operands))

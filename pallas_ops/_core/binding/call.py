"""The description of one kernel call.

Operands start with *loop axes*: one for each `vmap`, outermost first, and then the caller's own batch axes. A loop
axis is either a *batch* axis, along which weights are shared, or a *group* axis, along which each index has its own.
Data has every loop axis, and other operands have the group axes alone.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from pallas_ops._core.binding.op import Arguments, Axes, Op, SavingOp
from pallas_ops._core.binding.planner import Planner
from pallas_ops._core.meshes import Label, Labels
from pallas_ops._core.request import Request
from pallas_ops._core.trees import Arrays, ArrayType, PyTree, Shape

type Launch = Callable[..., Arrays]  # from a job's operands to its results, on one device


class Slot(NamedTuple):
    """An operand or a result, without its loop axes."""

    shape: Shape
    dtype: np.dtype
    labels: Labels
    is_data: bool  # whether it has the batch axes

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


@dataclasses.dataclass(frozen=True)
class Signature[Kind: Op]:
    """An op, with the types of one example."""

    op: Kind
    tree: jax.tree_util.PyTreeDef  # of (data, weights)
    arguments: tuple[Slot, ...]
    outputs: tuple[Slot, ...]

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(op: Op, tree: jax.tree_util.PyTreeDef, example: tuple[jax.ShapeDtypeStruct, ...]) -> "Signature[Op]":
        data, weights = tree.unflatten(example)
        outputs = list(op.output_types(data, weights))
        has_data = bool(jax.tree.leaves(data))  # With none, there is no batch for the outputs to have.
        types = data, weights, outputs
        # `axes` and `is_data` are given for whole subtrees, and each leaf gets a copy.
        slots = jax.tree.map(
            lambda t, axes, is_data: Slot(t.shape, t.dtype, axes.labels(t.ndim), is_data),
            types,
            jax.tree.broadcast(op.axes(data, weights), types, is_leaf=lambda node: isinstance(node, Axes)),
            jax.tree.broadcast((True, False, has_data), types),
        )
        flat = jax.tree.leaves(slots, is_leaf=lambda node: isinstance(node, Slot))
        return Signature(op, tree, tuple(flat[: len(example)]), tuple(flat[len(example) :]))

    @functools.cached_property
    def residuals(self) -> tuple[Slot, ...]:
        if not isinstance(self.op, SavingOp):
            return ()
        types = self.op.residual_types(*self.unflatten([slot.type for slot in self.arguments]))
        axes = [self.op.residual_axes(number, t.ndim) for number, t in enumerate(types)]
        return tuple(Slot(t.shape, t.dtype, own.labels(t.ndim), True) for t, own in zip(types, axes, strict=True))

    def unflatten(self, leaves: Sequence[jax.Array | ArrayType | None]) -> Arguments[PyTree, PyTree]:
        return Arguments(*self.tree.unflatten(leaves))

    def some(self, leaves: Mapping[int, jax.Array | ArrayType]) -> Arguments[PyTree, PyTree]:
        """The arguments with these numbers, and None for the others."""
        return self.unflatten([leaves.get(number) for number in range(len(self.arguments))])


@dataclasses.dataclass(frozen=True)
class Job[Kind: Op](abc.ABC):
    """What a call computes: an op, or one of its derivatives."""

    signature: Signature[Kind]
    idle: frozenset[int] = dataclasses.field(default=frozenset(), kw_only=True)  # as `Planner` has it

    @property
    @abc.abstractmethod
    def operands(self) -> tuple[Slot, ...]: ...

    @property
    @abc.abstractmethod
    def results(self) -> tuple[Slot, ...]: ...

    @property
    def is_committed(self) -> bool:
        """Whether it is too late to find that XLA is faster, because XLA would then run the forward pass twice."""
        return bool(self.signature.residuals)

    @property
    def sums_shards(self) -> bool:
        """Whether each result is a sum over every label that it lacks, as a gradient is."""
        return False

    def without_need_of(self, results: Iterable[int]) -> "Job[Kind]":
        """After learning that nothing reads these results, or that their cotangents are zero."""
        return dataclasses.replace(self, idle=self.idle.union(results))

    def mapping(self, is_mapped: Sequence[bool]) -> "Job[Kind]":
        """The job before its first batch axis is added. It may choose to give that to the mapped operands alone."""
        return self

    @abc.abstractmethod
    def reference(self, call: "Call", *operands: jax.Array) -> Arrays:
        """The results in plain JAX, on the loop axes as they are."""

    def on_xla(self, call: "Call", *operands: jax.Array) -> Arrays:
        """The same at lowering, where no derivative of it can be taken any more."""
        return self.reference(call, *operands)

    @abc.abstractmethod
    def plan(self, planner: Planner, arguments: Sequence[jax.ShapeDtypeStruct]) -> Launch:
        """From the types of the op's arguments on one device, with their loop axes merged."""

    def jvp(self, call: "Call", operands: Arrays, tangents: dict[int, jax.Array]) -> tuple[Arrays, Arrays] | None:
        """The results and the tangents of the first few, or None to take the reference's."""
        return None

    def transpose(self, call: "Call", cotangents: Arrays, operands: Arrays, linear: tuple[int, ...]) -> Arrays | None:
        """The cotangents of the `linear` operands, which are given as zeros, or None to take the reference's."""
        return None


@dataclasses.dataclass(frozen=True, repr=False)
class Call:
    """The primitive's one parameter. It prints as the op's name, which keeps a jaxpr readable."""

    job: Job
    is_group: tuple[bool, ...]  # for each loop axis
    request: Request

    def __repr__(self) -> str:
        return self.request.op

    def doing(self, job: Job) -> "Call":
        return dataclasses.replace(self, job=job)

    def loop_axes(self, slot: Slot) -> list[int]:
        """The loop axes that an array starts with."""
        return [axis for axis, is_group in enumerate(self.is_group) if is_group or slot.is_data]

    def labels(self, slot: Slot) -> Labels:
        """Of all the array's axes. A loop axis has its number for a label."""
        return *(Label(axis) for axis in self.loop_axes(slot)), *slot.labels

    @functools.cached_property
    def slots(self) -> tuple[Slot, ...]:
        return *self.job.operands, *self.job.results

    def over_loops(self, function: Callable[..., Arrays], *operands: jax.Array) -> Arrays:
        """Maps `function`, which takes one example of each operand, over the loop axes."""
        for is_group in reversed(self.is_group):
            function = jax.vmap(function, [0 if is_group or slot.is_data else None for slot in self.job.operands])
        return list(function(*operands))

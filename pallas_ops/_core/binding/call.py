"""The description of one kernel call, and how its loop axes reach a kernel or a reference.

Operands start with *loop axes*: one for each `vmap`, outermost first, and then the caller's own batch axes. A loop
axis is either a *batch* axis, along which weights are shared, or a *group* axis, along which each index has its own.
Data has every loop axis, and other operands have the group axes alone.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

Arrays = Sequence[jax.Array]


@dataclasses.dataclass(frozen=True)
class Role:
    """How an operand or a result follows the loop axes and the mesh."""

    batched: bool = False  # has the batch axes; a result without them is a sum over the batch
    leaf: int | None = None  # arrays with the same number are elementwise partners, and any axis may be sharded


DATA = Role(batched=True)
WEIGHT = Role()


@dataclasses.dataclass(frozen=True)
class Result:
    role: Role
    shape: tuple[int, ...]  # after the loop axes
    dtype: Any


@dataclasses.dataclass(frozen=True)
class Call:
    """Everything static about a kernel call.

    Attributes:
      name: The op, for messages.
      kernel: `(*operands) -> results`, with data shaped `[group, batch, ...]` and the rest `[group, ...]`.
      reference: `(call, *operands) -> results` in plain JAX, on the loop axes as they are.
      roles: One for each operand.
      results: One for each result.
      is_group: For each loop axis, whether it is a group axis.
      strict: Whether to raise, where the kernel cannot run, instead of running the reference.
      jvp: `(call, operands, tangents by position) -> (results, tangents)`. By default the reference's.
      slower: `(groups, batch) -> the reason` that the reference is faster at that size, if it is.
    """

    name: str
    kernel: Callable[..., Arrays]
    reference: Callable[..., Arrays]
    roles: tuple[Role, ...]
    results: tuple[Result, ...]
    is_group: tuple[bool, ...]
    strict: bool
    jvp: Callable[..., tuple[Arrays, Arrays]] | None = None
    slower: Callable[[int, int], str | None] | None = None

    def __repr__(self) -> str:
        return self.name

    def loop_axes(self, role: Role) -> list[int]:
        """The loop axes that an array with this role starts with."""
        return [axis for axis, is_group in enumerate(self.is_group) if is_group or role.batched]

    def loop_sizes(self, shapes: Sequence[Sequence[int]]) -> dict[int, int]:
        """The size of each loop axis, given the operands' shapes."""
        return {
            axis: shape[position]
            for role, shape in zip(self.roles, shapes, strict=True)
            for position, axis in enumerate(self.loop_axes(role))
        }

    def merged_sizes(self, shapes: Sequence[Sequence[int]]) -> tuple[int, int]:
        """The number of groups and the batch size that the kernel sees."""
        sizes = self.loop_sizes(shapes)
        groups = math.prod(size for axis, size in sizes.items() if self.is_group[axis])
        return groups, math.prod(size for axis, size in sizes.items() if not self.is_group[axis])


def map_over_loops(function: Callable[..., Arrays], call: Call, *operands: jax.Array) -> Arrays:
    """Maps `function`, which takes one example of the call's first operands, over the loop axes."""
    for is_group in reversed(call.is_group):
        function = jax.vmap(function, [0 if is_group or role.batched else None for role in call.roles[: len(operands)]])
    return list(function(*operands))


def run_merged(call: Call, *operands: jax.Array) -> Arrays:
    """Runs the kernel with the loop axes merged into one group axis and one batch axis."""
    shapes = [x.shape for x in operands]
    sizes, (groups, batch) = call.loop_sizes(shapes), call.merged_sizes(shapes)

    def groups_first(role: Role) -> list[int]:
        axes = call.loop_axes(role)
        return sorted(range(len(axes)), key=lambda position: not call.is_group[axes[position]])

    def merge(role: Role, x: jax.Array) -> jax.Array:
        order = groups_first(role)
        loops = (groups, batch) if role.batched else (groups,)
        return jnp.moveaxis(x, order, range(len(order))).reshape(*loops, *x.shape[len(order) :])

    def split(result: Result, y: jax.Array) -> jax.Array:
        order, axes = groups_first(result.role), call.loop_axes(result.role)
        rest = y.shape[y.ndim - len(result.shape) :]  # this shard's, so it may be less than `result.shape`
        y = y.reshape((*(sizes[axes[position]] for position in order), *rest))
        return jnp.moveaxis(y, range(len(order)), order)

    results = call.kernel(*map(merge, call.roles, operands))
    return [split(result, y) for result, y in zip(call.results, results, strict=True)]

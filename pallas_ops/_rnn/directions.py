"""Runs one direction of a layer, or both in shared launches."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from pallas_ops._core import binding, checks
from pallas_ops._core.options import Implementation
from pallas_ops._core.precision import resolve_precision
from pallas_ops._core.request import Request
from pallas_ops._core.trees import Arrays
from pallas_ops._rnn import arguments
from pallas_ops._rnn.arrays import Sequences, Weights
from pallas_ops._rnn.cell import Cell
from pallas_ops._rnn.op import Rnn
from pallas_ops._rnn.reference import Recurrence


class Direction(NamedTuple):
    """A direction's arguments, as the user gave them."""

    data: arguments.UserSequences
    weights: Weights[ArrayLike]
    reverse: bool


class Results(NamedTuple):
    carries: list[tuple[jax.Array, ...]]  # each direction's final states
    outputs: jax.Array  # of all directions, side by side


class _Call(NamedTuple):
    """A direction, checked and batch-major."""

    op: Rnn
    data: Sequences[jax.Array]
    weights: Weights[jax.Array]

    @property
    def operands(self) -> tuple[Sequences[jax.Array], Weights[jax.Array]]:
        return self.data, self.weights

    @property
    def batch_ndim(self) -> int:
        return self.data.x.ndim - 2


def run_directions(
    cell: Cell,
    directions: Sequence[Direction],
    time_major: bool,
    precision: lax.PrecisionLike,
    implementation: Implementation,
) -> Results:
    """The directions must have the same `x`."""
    time_major = checks.flag("time_major", time_major)
    resolved = resolve_precision(precision)
    checked = [arguments.checked(cell, direction.data, direction.weights, time_major) for direction in directions]
    # JAX's checks would trip over whatever lies in the residuals that the kernel leaves unwritten.
    clears_padding = jax.debug_nans.value or jax.debug_infs.value
    calls = []
    for direction, own in zip(directions, checked, strict=True):
        recurrence = Recurrence(cell.saving_in(own.data.x.dtype), direction.reverse, resolved)
        calls.append(_Call(Rnn(recurrence, time_major, clears_padding), own.data, own.weights))

    name = f"{cell.name}_scan" if calls[0].weights.kernel is None else cell.name
    request = _shared_request(name, implementation, calls)
    results = _one_by_one(name, implementation, calls) if request is None else _together(request, calls)

    carries = [
        tuple(state.astype(dtype) for state, dtype in zip(carry, own.carry_dtypes, strict=True))
        for carry, own in zip(results.carries, checked, strict=True)
    ]
    return Results(carries, jnp.moveaxis(results.outputs, -2, 0) if time_major else results.outputs)


def _shared_request(name: str, implementation: Implementation, calls: Sequence[_Call]) -> Request | None:
    """One request for several calls, if they have the same types and take the kernels."""
    first, *others = calls
    types = jax.tree.map(jax.typeof, first.operands)
    if not others or any(jax.tree.map(jax.typeof, call.operands) != types for call in others):
        return None
    request = Request.of(name, implementation, jax.tree.leaves([call.operands for call in calls]))
    takes_xla = binding.screen(request, first.op, *first.operands, batch_ndim=first.batch_ndim).reason
    return None if takes_xla else request


def _one_by_one(name: str, implementation: Implementation, calls: Sequence[_Call]) -> Results:
    carries = []
    outputs = []
    for call in calls:
        request = Request.of(name, implementation, jax.tree.leaves(call.operands))
        *carry, own_outputs = binding.run(request, call.op, *call.operands, batch_ndim=call.batch_ndim)
        carries.append(tuple(carry))
        outputs.append(own_outputs)
    return Results(carries, jnp.concatenate(outputs, -1))


def _together(request: Request, calls: Sequence[_Call]) -> Results:
    """Maps over the directions, which makes each a group of one launch. `reverse` becomes one of the weights."""
    first = calls[0]
    op = dataclasses.replace(first.op, recurrence=dataclasses.replace(first.op.recurrence, reverse=False))

    def stacked[Tree](trees: Sequence[Tree]) -> Tree:
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *trees)

    # All of the data but `x`, which is not copied for each direction.
    own_data = stacked([(call.data.initial_carry, call.data.lengths, call.data.resets) for call in calls])
    weights = stacked([call.weights for call in calls])
    weights = weights._replace(reverse=jnp.array([call.op.recurrence.reverse for call in calls], jnp.int32))

    def one(
        weights: Weights[jax.Array],
        initial_carry: tuple[jax.Array, ...] | None,
        lengths: jax.Array | None,
        resets: jax.Array | None,
    ) -> Arrays:
        data = Sequences(first.data.x, initial_carry, lengths, resets)
        return binding.run(request, op, data, weights, batch_ndim=first.batch_ndim)

    *states, outputs = jax.vmap(one)(weights, *own_data)
    carries = list(zip(*map(jnp.unstack, states), strict=True))
    # XLA transposes at twice the rate at which it stacks, which the gradient of a concatenation would need.
    return Results(carries, lax.collapse(jnp.moveaxis(outputs, 0, -2), -2))

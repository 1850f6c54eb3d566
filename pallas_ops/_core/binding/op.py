"""What an op gives the binding, and how its public function calls that."""

import abc
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import jax

from pallas_ops._core import checkpoint, checks, meshes, scopes
from pallas_ops._core.binding import dispatch
from pallas_ops._core.binding.call import Arrays, Call, Part, Slot
from pallas_ops._core.binding.derivatives import Forward
from pallas_ops._core.binding.primitive import bind
from pallas_ops._core.binding.shard import Shard, resharded
from pallas_ops._core.card import Card
from pallas_ops._core.options import Implementation
from pallas_ops._core.request import Request


class Channels(NamedTuple):
    """An axis of an array along which the op works on `units` pieces apart, so that devices may share them out.

    With one piece it is an axis that XLA has to gather as well, so that splitting it is no reason against the kernels.
    """

    axis: int | None
    units: Any = None


WHOLE = Channels(None)


class Op(abc.ABC):
    """A differentiable op. Subclasses are frozen dataclasses that hold every static setting.

    `data` and `weights` are pytrees, such as named tuples with None for absent arguments. `reference` and `channels`
    see one example. The rest see one device's data, outputs, residuals and cotangents shaped `[group, batch, ...]`
    and its weights shaped `[group, ...]`. Those that launch kernels import them when called.
    """

    multilinear: ClassVar[bool] = False  # If so, it has `tangent`, saves nothing, and can be transposed.
    keeps_arguments: ClassVar[bool] = True  # If not, `plan` gets their types, and `backward` gets None for each.

    @abc.abstractmethod
    def reference(self, data: Any, weights: Any, *, save: bool = False) -> Arrays:
        """The outputs in plain JAX and, if `save`, after them the residuals that `forward` saves."""

    def channels(self, data: Any, weights: Any) -> Any:
        """A prefix of `(data, weights, outputs)` with `Channels` for leaves. Residuals are whole."""
        return WHOLE

    def original(self, data: Any, weights: Any) -> checkpoint.Original | None:
        """The one equation of lax's that the whole call stands for, if any, to ask `jax.checkpoint`'s policy about."""
        return None

    def limit(self, card: Card, data: Any, weights: Any) -> str | None:
        """Why the kernels cannot take these types, if they cannot."""
        return None

    def slower(self, card: Card, data: Any, weights: Any) -> str | None:
        """Why XLA is faster at the whole op, if it is."""
        return None

    def slower_unmapped(self, data: Any, weights: Any) -> str | None:
        """The same for one example, unless a `vmap` maps both data and weights. That is known only at lowering."""
        return None

    @abc.abstractmethod
    def plan(self, card: Card, data: Any, weights: Any, wanted: Any) -> Sequence[Part]:
        """The parts of `forward` if `wanted` is None, else of `backward`. Their plans are those methods' `plans`."""

    @abc.abstractmethod
    def forward(self, plans: Sequence[Any], data: Any, weights: Any, *, save: bool) -> Arrays:
        """What `reference` gives."""

    @abc.abstractmethod
    def backward(self, plans: Any, data: Any, weights: Any, residuals: Arrays, cotangents: Arrays, wanted: Any) -> Any:
        """The gradients, as a pair of pytrees like `(data, weights)`; `wanted` is such a pair of bools.

        A weight's gradient is summed over the batch. A gradient that is not wanted may be None.
        """

    def tangent(self, plans: Sequence[Any], data: Any, weights: Any, moved: Any) -> Arrays:
        """The outputs' tangents, on the plans of `forward`. `moved` is like `(data, weights)`, with None for zeros."""
        raise NotImplementedError

    def linearized(self, data: Any, weights: Any, residuals: Arrays, moved: Any) -> Arrays:
        """The same in plain JAX for one example, if the op has residuals. It is transposed for XLA's backward pass."""
        raise NotImplementedError


def _slots(types: Sequence[Any], channels: Sequence[Channels], batched: Sequence[bool]) -> tuple[Slot, ...]:
    def slot(t: Any, own: Channels, is_data: bool) -> Slot:
        place = None if own.axis is None else own.axis % t.ndim
        labels = tuple(meshes.Label("channels", own.units) if axis == place else None for axis in range(t.ndim))
        return Slot(t.shape, t.dtype, labels, is_data)

    return tuple(map(slot, types, channels, batched))


@functools.lru_cache(maxsize=1024)
def _forward(op: Op, tree: Any, example: tuple[jax.ShapeDtypeStruct, ...]) -> Forward:
    data, weights = tree.unflatten(example)
    outputs = jax.eval_shape(op.reference, data, weights)
    spread = jax.tree.map(
        lambda own, subtree: [own] * len(jax.tree.leaves(subtree)),
        op.channels(data, weights),
        (data, weights, list(outputs)),
        is_leaf=lambda node: isinstance(node, Channels),
    )
    channels = jax.tree.leaves(spread, is_leaf=lambda node: isinstance(node, Channels))
    batched = [number < len(jax.tree.leaves(data)) for number in range(len(example))] + [True] * len(outputs)
    slots = _slots([*example, *outputs], channels, batched)
    return Forward(op, tree, slots[: len(example)], slots[len(example) :])


def _call(request: Request, op: Op, data: Any, weights: Any, batch_ndim: int) -> tuple[Call, list[Any]]:
    leaves, tree = jax.tree.flatten((data, weights))
    skipped = [batch_ndim] * len(jax.tree.leaves(data)) + [0] * len(jax.tree.leaves(weights))
    example = tuple(jax.ShapeDtypeStruct(x.shape[n:], x.dtype) for x, n in zip(leaves, skipped, strict=True))
    return Call(_forward(op, tree, example), (False,) * batch_ndim, request), leaves


def screen(request: Request, op: Op, data: Any, weights: Any, *, batch_ndim: int) -> Request:
    """Whether the call takes XLA at the shapes that it has now. `data` and `weights` may be JAX's types."""
    types = [x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in jax.tree.leaves((data, weights))]
    request = request.limited(checks.dtype_limit(types[0].dtype) or checks.shape_limit(*(t.shape for t in types)))
    if request.reason:
        return request
    return dispatch.screen(Shard.of(_call(request, op, data, weights, batch_ndim)[0], types))


@functools.partial(jax.jit, static_argnames=("request", "op", "batch_ndim"))
def apply(request: Request, op: Op, data: Any, weights: Any, *, batch_ndim: int) -> Arrays:
    """Runs `op` after `screen` has found no reason against its kernels."""
    call, operands = _call(request, op, data, weights, batch_ndim)
    results = bind(call, *meshes.vary_alike(operands))
    original = op.original(data, weights)
    return [checkpoint.saved_like(original, y) for y in results] if original else results


@functools.partial(jax.jit, static_argnames=("op", "batch_ndim"))
def apply_reference(op: Op, data: Any, weights: Any, *, batch_ndim: int) -> Arrays:
    """Runs a reference that takes batch axes itself, with the operands sharded as they would be for the kernels."""
    call, operands = _call(None, op, data, weights, batch_ndim)  # type: ignore[arg-type]
    with meshes.entered(operands), scopes.on_xla():
        alike = resharded(call, meshes.vary_alike(operands))
        return op.reference(*jax.tree.unflatten(jax.tree.structure((data, weights)), alike))


def run(name: str, implementation: Implementation, op: Op, data: Any, weights: Any, *, batch_ndim: int) -> Arrays:
    """Runs `op` on its path. Every array in `data` starts with the same `batch_ndim` batch axes."""
    operands = jax.tree.leaves((data, weights))
    request = screen(Request.of(name, implementation, operands), op, data, weights, batch_ndim=batch_ndim)
    if request.reason:
        return request.on_xla(operands, apply_reference(op, data, weights, batch_ndim=batch_ndim))
    return apply(request, op, data, weights, batch_ndim=batch_ndim)

"""Lowers work that runs shard by shard under Auto mesh axes, where only XLA knows how arrays are split.

The work becomes a `custom_partitioning`. XLA calls back once it has chosen the shardings, and only then is the work
traced and lowered, for one shard.
"""

import functools
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, CompoundFactor, SdyShardingRule, custom_partitioning
from jax.extend.mlir import ir
from jax.interpreters import mlir
from jax.sharding import Mesh

from pallas_ops._core import compat, meshes
from pallas_ops._core.meshes import Labels
from pallas_ops._core.trees import Arrays, ArrayType

type Types = Sequence[jax.ShapeDtypeStruct]

PARTLY_MANUAL = "XLA cannot partition a kernel over the Auto axes that a shard_map leaves; make those Manual too"


class OnShards(NamedTuple):
    """What a callback answers. XLA moves the arrays to these specs, and runs `function` on each device."""

    function: Callable[..., Arrays]
    operands: Sequence[jax.P]
    results: Sequence[jax.P]


type Callback = Callable[[Mesh, Types, Types], OnShards]  # from the operands and results, as XLA would shard them


def undecided_devices(ctx: mlir.LoweringRuleContext) -> int:
    """Among how many devices XLA is free to share out an operation."""
    mesh = meshes.mesh_of(types_of(ctx.avals_in))
    context = ctx.module_context.axis_context
    if isinstance(context, mlir.SPMDAxisContext):  # inside a `shard_map`
        return meshes.size_of(context.mesh, {*context.mesh.axis_names} - {*context.manual_axes, *mesh.explicit_axes})
    # `jit(in_shardings=...)` spreads a program over devices without leaving a mesh in its types.
    return context.num_devices // meshes.size_of(mesh, mesh.explicit_axes)


def obstacle(ctx: mlir.LoweringRuleContext) -> str | None:
    """Why XLA cannot call back for this program, if it cannot."""
    if isinstance(ctx.module_context.axis_context, mlir.SPMDAxisContext):
        return PARTLY_MANUAL
    if ctx.module_context.lowering_parameters.for_export:
        return "a kernel cannot be exported under Auto mesh axes"
    if not compat.uses_shardy():
        return "under Auto mesh axes the kernels need the Shardy partitioner, and jax_use_shardy_partitioner is off"
    return None


def types_of(avals: Sequence[jax.core.AbstractValue]) -> list[jax.core.ShapedArray]:
    """A lowering rule's types, which are all arrays' here."""
    return [aval for aval in avals if isinstance(aval, jax.core.ShapedArray)]


def lower(
    ctx: mlir.LoweringRuleContext,
    operands: Sequence[ir.Value],
    labels: Sequence[Labels],
    callback: Callback,
    *,
    facts: object,
    splits_unlabelled: bool,
) -> Sequence[ir.Value]:
    """Lowers the work that `callback` will describe.

    Args:
      ctx: The lowering rule's.
      operands: The lowering rule's.
      labels: Of each operand, and then of each result. XLA spreads shardings between axes with one label.
      callback: Called as XLA compiles.
      facts: Its `repr` holds all that decides the callback's answer, apart from the types.
      splits_unlabelled: Whether XLA may propose to split an axis that has no label.
    """
    # custom_partitioning wants devices, but only counts them.
    assert isinstance(ctx.module_context.axis_context, mlir.ShardingContext)
    count = ctx.module_context.axis_context.num_devices
    devices = (jax.local_devices()[0],) * count

    def partition(_mesh: Mesh, operands: Types, results: Types) -> tuple[object, ...]:
        mesh, types = _decoded(devices, [*operands, *results])
        answer = callback(mesh, types[: len(operands)], types[len(operands) :])

        def on_shard(*arrays: jax.Array) -> Arrays:
            # Under a caller's mesh with Explicit axes, psum aborts the GPU compiler.
            with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
                return list(answer.function(*arrays))

        sharding = functools.partial(jax.NamedSharding, mesh)
        return mesh, on_shard, list(map(sharding, answer.results)), tuple(map(sharding, answer.operands))

    result_types = types_of(ctx.avals_out)
    rule = _sharding_rule(labels, [*types_of(ctx.avals_in), *result_types], len(operands), splits_unlabelled)
    # The whole function only gives the results' types: XLA always replaces it by what `partition` returns.
    function = custom_partitioning(lambda *_: [lax.full(t.shape, 0, t.dtype) for t in result_types])
    function.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    module = ctx.module_context.replace(axis_context=mlir.ShardingContext(count, devices))
    results = mlir.lower_fun(function)(ctx.replace(module_context=module), *operands)
    _name_by_digest(ctx, results[0].owner, (facts, count, ctx.avals_in, ctx.module_context.platforms))
    return results


def _factorings(count: int) -> Iterator[tuple[int, ...]]:
    """Each way to write `count` as a product of primes, in any order."""
    if count == 1:
        yield ()
    for prime in range(2, count + 1):
        if count % prime == 0 and all(prime % smaller for smaller in range(2, math.isqrt(prime) + 1)):
            yield from ((prime, *rest) for rest in _factorings(count // prime))


def _decoded(devices: Sequence[jax.Device], types: Types) -> tuple[Mesh, Types]:
    """A mesh on which XLA's shardings of `types` can be named, and the types with those names.

    The user's mesh may be unknown, and after a reshape XLA may use part of an axis. So each axis here is a prime.
    """
    for sizes in _factorings(len(devices)):
        mesh = Mesh(np.array(devices).reshape(sizes), [f"part{number}" for number in range(len(sizes))])
        shardings = [compat.named_sharding(t, mesh) for t in types]
        if None not in shardings:
            return mesh, [t.update(sharding=sharding) for t, sharding in zip(types, shardings, strict=True)]
    # The arrays lie on the devices in orders that no one mesh describes. XLA can still gather them.
    return mesh, [t.update(sharding=jax.NamedSharding(mesh, jax.P())) for t in types]


def _sharding_rule(
    labels: Sequence[Labels], types: Sequence[ArrayType], operands: int, splits_unlabelled: bool
) -> SdyShardingRule:
    """Tells XLA which axes go together, as *factors* that they share. The first `operands` arrays are the operands."""
    names: dict[object, str] = {}  # of all the factors
    sizes: dict[str, int] = {}  # of the factors that are part of an axis
    whole_axes: set[str] = set()  # the factors that are some array's whole axis, whose size a rule may not state
    unsplit: list[str] = []  # the factors of the axes with no label

    def name(*key: object) -> str:
        return names.setdefault(key, f"f{len(names)}")

    def factor(array: int, axis: int) -> str | CompoundFactor:
        label = labels[array][axis]
        size = types[array].shape[axis]
        if label is None:
            unsplit.append(name(array, axis))
            return name(array, axis)
        if label.units in (None, 1, size):
            whole_axes.add(name(label, size))
            return name(label, size)
        # The axis holds several elements for each unit, and other arrays may hold another number.
        parts = name(label, label.units), name(label, size, "within")
        sizes.update(zip(parts, (label.units, size // label.units), strict=True))
        return CompoundFactor(*parts)

    mappings = [ArrayMapping(*(factor(array, axis) for axis in range(t.ndim))) for array, t in enumerate(types)]
    return SdyShardingRule(
        tuple(mappings[:operands]),
        tuple(mappings[operands:]),
        reduction_factors=(),
        permutation_factors=(),
        need_replication_factors=() if splits_unlabelled else tuple(unsplit),
        **{name: size for name, size in sizes.items() if name not in whole_axes},
    )


@functools.cache
def _source_digest() -> str:
    """Of the whole package, so that no cached program outlives an edit to a kernel."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def _name_by_digest(ctx: mlir.LoweringRuleContext, operation: ir.Operation, facts: object) -> None:
    """The work is not in the module, so the compilation cache needs a digest of everything that decides it."""
    digest = hashlib.sha256(repr((facts, _source_digest())).encode()).hexdigest()
    attributes = operation.attributes
    attributes["mhlo.frontend_attributes"] = ir.DictAttr.get({"pallas_ops": ir.StringAttr.get(digest)})
    # JAX names a callback by its address, which never repeats.
    callbacks = compat.partition_callbacks
    callback = callbacks[ir.StringAttr(attributes["backend_config"]).value.encode()]
    ctx.module_context.add_keepalive(callbacks.setdefault(digest.encode(), callback))
    attributes["backend_config"] = ir.StringAttr.get(digest)

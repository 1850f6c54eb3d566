"""How an op's public function calls the binding."""

import functools

import jax
import jax.numpy as jnp

from pallas_ops._core import checks, meshes, scopes
from pallas_ops._core.binding import dispatch
from pallas_ops._core.binding.call import Call, Signature
from pallas_ops._core.binding.jobs import Forward
from pallas_ops._core.binding.op import Op
from pallas_ops._core.binding.primitive import bind
from pallas_ops._core.binding.shard import Shard, resharded
from pallas_ops._core.request import Request
from pallas_ops._core.trees import Arrays, PyTree


def run[Data, Weights, Plan](
    request: Request, op: Op[Data, Weights, Plan], data: Data, weights: Weights, *, batch_ndim: int = 0, part: str = ""
) -> Arrays:
    """Runs `op` on its path. Every array in `data` starts with the same `batch_ndim` batch axes.

    A call that runs several ops gives each a `part`, which `explain` shows where that one takes XLA.
    """
    request = screen(request, op, data, weights, batch_ndim=batch_ndim)
    if request.reason:
        results = _on_xla(request, op, data, weights, batch_ndim)
        return request.on_xla(jax.tree.leaves((data, weights)), results, part)
    return _on_kernels(request, op, data, weights, batch_ndim)


def screen(request: Request, op: Op, data: PyTree, weights: PyTree, *, batch_ndim: int = 0) -> Request:
    """`request`, with the reason why `run` would take XLA if there is one, for a caller that then has a better way.

    The leaves of `data` and `weights` may be JAX's types.
    """
    types = [x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in jax.tree.leaves((data, weights))]
    for dtype in dict.fromkeys(t.dtype for t in types):
        if jnp.issubdtype(dtype, jnp.inexact) and not op.runs_users_code:
            request = request.limited(checks.dtype_limit(dtype))
    request = request.limited(checks.shape_limit(*(t.shape for t in types)))
    if request.reason:
        return request
    call = _call(request, op, data, weights, batch_ndim)
    return dispatch.screen(Shard.of(call, types), dispatch.Known.SO_FAR)


def _call(request: Request, op: Op, data: PyTree, weights: PyTree, batch_ndim: int) -> Call:
    example = [jax.ShapeDtypeStruct(x.shape[batch_ndim:], x.dtype) for x in jax.tree.leaves(data)]
    example += [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in jax.tree.leaves(weights)]
    signature = Signature.of(op, jax.tree.structure((data, weights)), tuple(example))
    return Call(Forward(signature), (False,) * batch_ndim, request)


@functools.partial(jax.jit, static_argnames=("request", "op", "batch_ndim"))
def _on_kernels(request: Request, op: Op, data: PyTree, weights: PyTree, batch_ndim: int) -> Arrays:
    call = _call(request, op, data, weights, batch_ndim)
    return bind(call, *meshes.vary_alike(jax.tree.leaves((data, weights))))


@functools.partial(jax.jit, static_argnames=("request", "op", "batch_ndim"))
def _on_xla(request: Request, op: Op, data: PyTree, weights: PyTree, batch_ndim: int) -> Arrays:
    """The reference, with the operands sharded as they would be for the kernels. Calls that are alike share it."""
    call = _call(request, op, data, weights, batch_ndim)
    operands = jax.tree.leaves((data, weights))
    with meshes.entered(operands), scopes.on_xla():
        return op.reference(*call.job.signature.unflatten(resharded(call, meshes.vary_alike(operands))))

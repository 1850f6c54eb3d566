"""Ties an op's forward and backward kernels together with `jax.custom_vjp`."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from pallas_ops._core.binding.call import DATA, WEIGHT, Arrays, Call, Result, map_over_loops
from pallas_ops._core.binding.partition import resharded, vary_alike
from pallas_ops._core.binding.primitive import bind, jvp_of
from pallas_ops._core.meshes import entered


class Op(abc.ABC):
    """A differentiable op. Subclasses are frozen dataclasses that hold every static setting.

    `data` and `weights` are pytrees, such as named tuples with None for absent arguments. `reference`, `residuals`
    and `slower` see one example. `forward` and `backward` see data, outputs, residuals and cotangents shaped
    `[group, batch, ...]` and weights shaped `[group, ...]`, and import their kernels when called.
    """

    name: ClassVar[str]
    linear: ClassVar[bool] = False  # If so, nothing is kept for `backward`, whose data and weights are zeros.

    @abc.abstractmethod
    def reference(self, data: Any, weights: Any) -> Arrays:
        """The outputs, in plain JAX."""

    @abc.abstractmethod
    def forward(self, data: Any, weights: Any, *, save: bool) -> tuple[Arrays, Arrays]:
        """The outputs, and the residuals if `save`."""

    @abc.abstractmethod
    def backward(self, data: Any, weights: Any, residuals: Arrays, cotangents: Arrays, wanted: Any) -> Any:
        """The gradients, as a pair of pytrees like `(data, weights)`; `wanted` is such a pair of bools.

        A weight's gradient is summed over the batch. A gradient that is not wanted may be None.
        """

    def residuals(self, data: Any, weights: Any) -> Sequence[jax.ShapeDtypeStruct]:
        """The types of what `forward` saves."""
        return []

    def slower(self, data: Any, weights: Any, groups: int, batch: int) -> str | None:
        """Why XLA is faster once `vmap` has brought the call to this size, if it is."""
        return None


@dataclasses.dataclass(frozen=True)
class _Binding:
    """An op with the structure of its arguments. Its methods take flat operands, as the primitive does."""

    op: Op
    tree: Any  # of (data, weights)
    example: tuple[jax.ShapeDtypeStruct, ...]  # each argument without its loop axes

    @functools.cached_property
    def saved(self) -> tuple[Result, ...]:
        return tuple(Result(DATA, r.shape, r.dtype) for r in self.op.residuals(*self.tree.unflatten(self.example)))

    def one_example(self, *args: jax.Array) -> Arrays:
        return self.op.reference(*self.tree.unflatten(args))

    def reference(self, call: Call, *args: jax.Array) -> Arrays:
        return map_over_loops(self.one_example, call, *args)

    def kernel(self, *args: jax.Array, save: bool = False) -> Arrays:
        outputs, residuals = self.op.forward(*self.tree.unflatten(args), save=save)
        return [*outputs, *residuals]

    def slower(self, groups: int, batch: int) -> str | None:
        data, weights = self.tree.unflatten(self.example)
        return self.op.slower(data, weights, groups, batch)

    def jvp(self, call: Call, args: Arrays, tangents: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
        """Enters the `custom_vjp` only now, after any inner `vmap`, so that `grad(vmap(f))` is one backward call."""
        wanted = tuple(sorted(tangents))

        def forward(call: Call, *args: jax.Array) -> tuple[Arrays, Any]:
            results = bind(self.saving_call(call), *args)
            count = len(call.results)
            return results[:count], (() if self.op.linear else args, results[count:])

        def backward(call: Call, kept: Any, cotangents: Arrays) -> tuple[jax.Array | None, ...]:
            grads = bind(self.backward_call(call, wanted), *kept[0], *kept[1], *cotangents)
            return tuple(map(dict(zip(wanted, grads, strict=True)).get, range(len(self.example))))

        function = jax.custom_vjp(bind, nondiff_argnums=(0,))
        function.defvjp(forward, backward)
        return jvp_of(function, call, args, tangents)

    def saving_call(self, call: Call) -> Call:
        return dataclasses.replace(
            call,
            kernel=functools.partial(self.kernel, save=True),
            reference=self.saving_reference,
            results=call.results + self.saved,
            jvp=self.saving_jvp,
            slower=None,
        )

    def saving_reference(self, call: Call, *args: jax.Array) -> Arrays:
        """Where the forward kernel cannot run, neither can the backward one, so the residuals are never read."""

        def one_example(*args: jax.Array) -> Arrays:
            return [*self.one_example(*args), *(jnp.zeros(r.shape, r.dtype) for r in self.saved)]

        return map_over_loops(one_example, call, *args)

    def saving_jvp(self, call: Call, args: Arrays, tangents: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
        """For second derivatives. Residuals need no tangents: the backward call's reference recomputes them."""
        results = bind(call, *args)
        _, moved = jvp_of(self.reference, call, args, tangents)
        still: list[Any] = [ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results[len(moved) :]]
        return results, [*moved, *still]

    def backward_call(self, forward: Call, wanted: tuple[int, ...]) -> Call:
        """The call from the arguments (unless the op is linear), residuals and cotangents to the wanted gradients."""
        kept_roles = () if self.op.linear else forward.roles
        kept, outputs = len(kept_roles), len(forward.results)

        def arguments(operands: Arrays, loops: int) -> Arrays:
            if not self.op.linear:
                return operands[:kept]
            return [_zeros_beside(operands[-1], loops, x) for x in self.example]

        def kernel(*operands: jax.Array) -> Arrays:
            data, weights = self.tree.unflatten(arguments(operands, 2))
            flags = self.tree.unflatten([i in wanted for i in range(len(self.example))])
            grads = self.op.backward(data, weights, operands[kept:-outputs], operands[-outputs:], flags)
            pairs = zip(*(jax.tree.leaves(t, is_leaf=lambda x: x is None) for t in (flags, grads)), strict=True)
            flat = [grad for flag, grad in pairs if flag is not None]  # An absent argument has no flag.
            return [flat[i].astype(self.example[i].dtype) for i in wanted]

        def reference(call: Call, *operands: jax.Array) -> Arrays:
            args = arguments(operands, len(call.is_group))
            primal = dataclasses.replace(forward, is_group=call.is_group)

            def run(moving: Arrays) -> Arrays:
                new = dict(zip(wanted, moving, strict=True))
                return self.reference(primal, *(new.get(i, x) for i, x in enumerate(args)))

            return jax.vjp(run, [args[i] for i in wanted])[1](list(operands[-outputs:]))[0]

        results = tuple(Result(forward.roles[i], self.example[i].shape, self.example[i].dtype) for i in wanted)
        roles = kept_roles + (DATA,) * (len(self.saved) + outputs)
        return Call(self.op.name, kernel, reference, roles, results, forward.is_group, forward.strict)


def _zeros_beside(array: jax.Array, loops: int, example: jax.ShapeDtypeStruct) -> jax.Array:
    """Zeros for an example at each index of the loop axes of `array`, sharded and varying as those are."""
    corner = array[(slice(None),) * loops + (0,) * (array.ndim - loops)]
    zeros = jnp.expand_dims(jnp.zeros_like(corner, example.dtype), range(loops, loops + example.ndim))
    return jnp.broadcast_to(zeros, (*corner.shape, *example.shape))


def _primal_call(op: Op, data: Any, weights: Any, batch_ndim: int, strict: bool) -> tuple[Call, Arrays]:
    leaves, tree = jax.tree.flatten((data, weights))
    roles = (DATA,) * len(jax.tree.leaves(data)) + (WEIGHT,) * len(jax.tree.leaves(weights))
    example = tuple(
        jax.ShapeDtypeStruct(x.shape[batch_ndim * role.batched :], x.dtype)
        for role, x in zip(roles, leaves, strict=True)
    )
    bound = _Binding(op, tree, example)
    results = tuple(Result(DATA, y.shape, y.dtype) for y in jax.eval_shape(bound.one_example, *example))
    is_group = (False,) * batch_ndim
    call = Call(op.name, bound.kernel, bound.reference, roles, results, is_group, strict, bound.jvp, bound.slower)
    return call, vary_alike(leaves)


@functools.partial(jax.jit, static_argnames=("op", "batch_ndim", "strict"))
def apply(op: Op, data: Any, weights: Any, *, batch_ndim: int, strict: bool) -> Arrays:
    """Runs `op` on its kernels. Every array in `data` starts with the same `batch_ndim` batch axes.

    With `strict`, a device or mesh that the kernels cannot serve is an error. Without, it gets the reference.
    """
    call, operands = _primal_call(op, data, weights, batch_ndim, strict)
    return bind(call, *operands)


@functools.partial(jax.jit, static_argnames=("op", "batch_ndim"))
def apply_reference(op: Op, data: Any, weights: Any, *, batch_ndim: int) -> Arrays:
    """Runs a reference that takes batch axes itself, with the operands sharded as they would be for the kernels."""
    call, operands = _primal_call(op, data, weights, batch_ndim, strict=False)
    with entered(operands):
        return op.reference(*jax.tree.unflatten(jax.tree.structure((data, weights)), resharded(call, operands)))

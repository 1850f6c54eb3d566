"""The jobs of a differentiable op.

Differentiating `Forward` gives a forward job that saves its residuals, and a `Tangent`, which is linear in the
arguments' tangents. Forward mode runs that. Reverse mode transposes it, which is the pull-back of a `jax.custom_vjp`:
`Backward`. All of it happens after any inner `vmap`, so `grad(vmap(f))` is one backward call.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
from jax.interpreters import ad

from pallas_ops._core.binding.call import Arrays, Call, Job, Part, Slot, Types
from pallas_ops._core.binding.primitive import bind, result_types, varying_only, zeros
from pallas_ops._core.card import Card
from pallas_ops._core.meshes import Label, Split

if TYPE_CHECKING:
    from pallas_ops._core.binding.op import Op


@dataclasses.dataclass(frozen=True)
class Forward(Job):
    op: "Op"
    tree: Any  # of (data, weights)
    arguments: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    save: bool = False

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.arguments

    @functools.cached_property
    def residuals(self) -> tuple[Slot, ...]:
        if self.op.multilinear:
            return ()
        example = self.tree.unflatten([slot.type for slot in self.arguments])
        saved = jax.eval_shape(functools.partial(self.op.reference, save=True), *example)[len(self.outputs) :]
        # Each axis has its own label, or XLA would split all residuals as it does one, and then gather the rest.
        labels = [tuple(Label(("saved", number, i), 1) for i in range(t.ndim)) for number, t in enumerate(saved)]
        return tuple(Slot(t.shape, t.dtype, own, True) for t, own in zip(saved, labels, strict=True))

    @property
    def kept(self) -> tuple[Slot, ...]:
        """What derivatives need of the forward pass."""
        return self.arguments * self.op.keeps_arguments + self.residuals

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.outputs + self.residuals if self.save else self.outputs

    def reference(self, call: Call, *operands: jax.Array) -> Arrays:
        """It saves true residuals, because the backward call may take the kernels though this one did not."""
        return call.over_loops(lambda *args: self.op.reference(*self.tree.unflatten(args), save=self.save), *operands)

    def limit(self, card: Card, operands: Types) -> str | None:
        return self.op.limit(card, *self.tree.unflatten(operands))

    def slower(self, card: Card, operands: Types) -> str | None:
        """Not once the call is differentiated: XLA would then run the forward pass again for the backward one."""
        return None if self.save else self.op.slower(card, *self.tree.unflatten(operands))

    @property
    def slower_unmapped(self) -> str | None:
        return self.op.slower_unmapped(*self.tree.unflatten([slot.type for slot in self.arguments]))

    def plan(self, card: Card, operands: Types, results: Types) -> Sequence[Part]:
        return self.op.plan(card, *self.tree.unflatten(operands), wanted=None)  # type: ignore[misc]

    def run(self, plans: Sequence[Any], split: Split, *operands: jax.Array) -> Arrays:
        return self.op.forward(plans, *self.tree.unflatten(operands), save=self.save)

    def jvp(self, call: Call, operands: Arrays, tangents: dict[int, jax.Array]) -> tuple[Arrays, Arrays]:
        """Residuals get no tangents: the references of the other jobs do not read them."""
        plain = dataclasses.replace(self, save=False)
        results = bind(call.doing(dataclasses.replace(self, save=bool(self.residuals))), *operands)
        kept = [*operands] * self.op.keeps_arguments + [*results[len(self.outputs) :]]
        moved = bind(call.doing(Tangent(plain, tuple(tangents))), *kept, *tangents.values())
        results = results[: len(self.results)]
        still: list[Any] = [ad.Zero(jax.typeof(r).to_tangent_aval()) for r in results[len(moved) :]]
        return results, [*moved, *still]

    def transpose(self, call: Call, cotangents: Arrays, operands: Arrays, linear: tuple[int, ...]) -> Arrays | None:
        if not self.op.multilinear:
            return None
        return bind(call.doing(Backward(self, linear)), *[*operands] * self.op.keeps_arguments, *cotangents)


@dataclasses.dataclass(frozen=True)
class _Derivative(Job):
    forward: Forward
    moving: tuple[int, ...]  # the arguments that have a tangent, or want a gradient

    @property
    def moving_slots(self) -> tuple[Slot, ...]:
        return tuple(self.forward.arguments[number] for number in self.moving)

    @property
    def slower_unmapped(self) -> str | None:
        return self.forward.slower_unmapped

    def arguments[T](self, operands: Sequence[T], otherwise: Sequence[T]) -> Sequence[T]:
        """The forward call's, or stand-ins if they were not kept."""
        return operands[: len(self.forward.arguments)] if self.forward.op.keeps_arguments else otherwise

    def primal(self, call: Call, arguments: Arrays) -> tuple[Any, list[jax.Array]]:
        """The forward reference as a function of the moving arguments, and those."""
        function = functools.partial(self.forward.reference, call.doing(self.forward))
        return varying_only(function, arguments, self.moving), [arguments[number] for number in self.moving]

    def by_argument(self, values: Sequence[Any], otherwise: Any) -> Any:
        found = dict(zip(self.moving, values, strict=True))
        return self.forward.tree.unflatten([found.get(n, otherwise) for n in range(len(self.forward.arguments))])


@dataclasses.dataclass(frozen=True)
class Tangent(_Derivative):
    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.forward.kept + self.moving_slots

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.forward.outputs

    def reference(self, call: Call, *operands: jax.Array) -> Arrays:
        tangents = list(operands[len(self.forward.kept) :])
        function, primals = self.primal(call, self.arguments(operands, tangents))
        return jax.jvp(function, [primals], [tangents])[1]

    def on_xla(self, call: Call, *operands: jax.Array) -> Arrays:
        """From the residuals, so that the forward pass does not run twice."""
        forward, start, count = self.forward, len(self.forward.arguments), len(self.forward.kept)

        def one_example(*arrays: jax.Array) -> Arrays:
            moved = self.by_argument(arrays[count:], None)
            data, weights = forward.tree.unflatten(arrays[:start])
            return forward.op.linearized(data, weights, arrays[start:count], moved)

        return call.over_loops(one_example, *operands) if forward.residuals else self.reference(call, *operands)

    def plan(self, card: Card, operands: Types, results: Types) -> Sequence[Part]:
        if not self.forward.op.multilinear:
            return [Part("forward mode", None, "it has no kernel")]
        return self.forward.plan(card, self.arguments(operands, operands), results)

    def run(self, plans: Sequence[Any], split: Split, *operands: jax.Array) -> Arrays:
        data, weights = self.forward.tree.unflatten(self.arguments(operands, operands))
        return self.forward.op.tangent(plans, data, weights, self.by_argument(operands[len(self.forward.kept) :], None))

    def transpose(self, call: Call, cotangents: Arrays, operands: Arrays, linear: tuple[int, ...]) -> Arrays | None:
        count = len(self.forward.kept)
        if min(linear) < count:
            return None
        _, pull_back = jax.vjp(functools.partial(_push_forward, call, operands[:count]), operands[count:])
        (grads,) = pull_back(list(cotangents))
        return [grads[number - count] for number in linear]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _push_forward(call: Call, kept: Arrays, tangents: Arrays) -> Arrays:
    return bind(call, *kept, *tangents)


def _pull_back(call: Any, kept: Arrays, cotangents: Arrays) -> tuple[None, Arrays]:
    return None, bind(call.doing(Backward(call.job.forward, call.job.moving)), *kept, *cotangents)


_push_forward.defvjp(lambda call, kept, tangents: (bind(call, *kept, *tangents), kept), _pull_back)


@dataclasses.dataclass(frozen=True)
class Backward(_Derivative):
    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.forward.kept + self.forward.outputs

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.moving_slots

    @property
    def wanted(self) -> Any:
        return self.by_argument([True] * len(self.moving), False)

    def reference(self, call: Call, *operands: jax.Array) -> Arrays:
        types = [] if self.forward.op.keeps_arguments else result_types(*map(jax.typeof, operands), call=call)
        function, primals = self.primal(call, self.arguments(operands, list(map(zeros, types))))
        return jax.vjp(function, primals)[1](list(operands[len(self.forward.kept) :]))[0]

    def on_xla(self, call: Call, *operands: jax.Array) -> Arrays:
        if not self.forward.residuals:
            return self.reference(call, *operands)
        tangent, count = call.doing(Tangent(self.forward, self.moving)), len(self.forward.kept)
        linear = functools.partial(tangent.job.on_xla, tangent, *operands[:count])
        return jax.linear_transpose(linear, *(operands[number] for number in self.moving))(list(operands[count:]))

    def plan(self, card: Card, operands: Types, results: Types) -> Sequence[Part]:
        data, weights = self.forward.tree.unflatten(self.arguments(operands, results))
        return self.forward.op.plan(card, data, weights, self.wanted)

    def run(self, plans: Sequence[Any], split: Split, *operands: jax.Array) -> Arrays:
        forward, count = self.forward, len(self.forward.kept)
        data, weights = forward.tree.unflatten(self.arguments(operands, [None] * len(forward.arguments)))
        residuals = operands[count - len(forward.residuals) : count]
        grads = forward.op.backward(plans, data, weights, residuals, operands[count:], self.wanted)
        return jax.tree.leaves(
            jax.tree.map(lambda flag, grad: grad if flag else None, self.wanted, grads, is_leaf=_is_none)
        )


def _is_none(node: Any) -> bool:
    return node is None

"""The jobs of an op: itself, and its derivatives.

Differentiating `Forward` gives a forward job that saves its residuals, and a `Tangent`, which is linear in the
arguments' tangents. Forward mode runs that. Reverse mode transposes it, which is the pull-back of a `jax.custom_vjp`:
`Backward`. All of it happens after any inner `vmap`, so `grad(vmap(f))` is one backward call.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

import jax

from pallas_ops._core.binding.call import Call, Job, Launch, Signature, Slot
from pallas_ops._core.binding.op import Arguments, DifferentiableOp, LinearOp, Op, SavingOp
from pallas_ops._core.binding.planner import Planner
from pallas_ops._core.binding.primitive import bind, of_some, result_types, zeros
from pallas_ops._core.trees import Arrays, PyTree

type Types = Sequence[jax.ShapeDtypeStruct]


def _keeps_arguments(signature: Signature) -> bool:
    """A linear function of one argument has the same derivative everywhere."""
    return len(signature.arguments) > 1 or not isinstance(signature.op, LinearOp)


@dataclasses.dataclass(frozen=True)
class Forward(Job[Op]):
    saves: bool = False  # whether the residuals follow the outputs

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.signature.arguments

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.signature.outputs + (self.signature.residuals if self.saves else ())

    @property
    def is_committed(self) -> bool:
        return self.saves

    def mapping(self, is_mapped: Sequence[bool]) -> Job[Op]:
        signature = self.signature
        if not signature.op.runs_users_code:
            return self
        slots = tuple(slot._replace(is_data=flag) for slot, flag in zip(signature.arguments, is_mapped, strict=True))
        return dataclasses.replace(self, signature=dataclasses.replace(signature, arguments=slots))

    def reference(self, call: Call, *operands: jax.Array) -> Arrays:
        op = self.signature.op
        function = op.reference_saving if self.saves and isinstance(op, SavingOp) else op.reference
        return call.over_loops(lambda *arrays: function(*self.signature.unflatten(arrays)), *operands)

    def plan(self, planner: Planner, arguments: Types) -> Launch:
        op = self.signature.op
        make_plan = op.plan
        function = op.forward
        if self.saves and isinstance(op, SavingOp):
            make_plan = op.plan_saving
            function = op.forward_saving
        plan = make_plan(planner, *self.signature.unflatten(arguments))
        return lambda *operands: function(plan, *self.signature.unflatten(operands))

    def jvp(self, call: Call, operands: Arrays, tangents: dict[int, jax.Array]) -> tuple[Arrays, Arrays] | None:
        """Residuals get no tangents: the references of the other jobs do not read them."""
        signature: Signature = self.signature
        if not isinstance(signature.op, DifferentiableOp):
            return None
        results = bind(call.doing(Forward(signature, saves=bool(signature.residuals))), *operands)
        arguments = operands if _keeps_arguments(signature) else []
        residuals = results[len(signature.outputs) :]
        moved = bind(call.doing(Tangent(signature, tuple(tangents))), *arguments, *residuals, *tangents.values())
        return results[: len(self.results)], moved

    def transpose(self, call: Call, cotangents: Arrays, operands: Arrays, linear: tuple[int, ...]) -> Arrays | None:
        signature: Signature = self.signature
        if not isinstance(signature.op, LinearOp):
            return None
        arguments = operands if _keeps_arguments(signature) else []
        return bind(call.doing(Backward(signature, linear)), *arguments, *cotangents)


@dataclasses.dataclass(frozen=True)
class _Derivative(Job[DifferentiableOp]):
    """Its operands are what was kept of the forward call, and then tangents or cotangents."""

    moving: tuple[int, ...]  # the arguments that have a tangent, or want a gradient

    @property
    def kept(self) -> tuple[Slot, ...]:
        signature = self.signature
        return (signature.arguments if _keeps_arguments(signature) else ()) + signature.residuals

    @property
    def moving_slots(self) -> tuple[Slot, ...]:
        return tuple(self.signature.arguments[number] for number in self.moving)

    def parts(self, operands: Arrays) -> tuple[Arrays, Arrays, Arrays]:
        """The arguments, if they were kept, the residuals, and the rest."""
        end = len(self.kept)
        start = end - len(self.signature.residuals)
        return operands[:start], operands[start:end], operands[end:]

    def by_argument(self, values: Arrays | Types) -> Arguments[PyTree, PyTree]:
        """From one value for each moving argument."""
        return self.signature.some(dict(zip(self.moving, values, strict=True)))

    def primal(self, call: Call, arguments: Arrays) -> tuple[Callable[[Arrays], Arrays], Arrays]:
        """The forward reference as a function of the moving arguments, and those."""
        forward: Job = Forward(self.signature)  # type: ignore[arg-type]
        function = functools.partial(forward.reference, call.doing(forward))
        return of_some(function, arguments, self.moving), [arguments[number] for number in self.moving]


@dataclasses.dataclass(frozen=True)
class Tangent(_Derivative):
    """The outputs' tangents, from those of the moving arguments."""

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.kept + self.moving_slots

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.signature.outputs

    def reference(self, call: Call, *operands: jax.Array) -> Arrays:
        arguments, _, tangents = self.parts(operands)
        # An op that keeps no arguments is linear, so any point will do.
        function, primals = self.primal(call, arguments or tangents)
        return jax.jvp(function, [primals], [list(tangents)])[1]

    def on_xla(self, call: Call, *operands: jax.Array) -> Arrays:
        op = self.signature.op
        if not isinstance(op, SavingOp):
            return self.reference(call, *operands)

        def one_example(*arrays: jax.Array) -> Arrays:
            arguments, residuals, tangents = self.parts(arrays)
            return op.linearized(*self.signature.unflatten(arguments), residuals, self.by_argument(tangents))

        return call.over_loops(one_example, *operands)

    def plan(self, planner: Planner, arguments: Types) -> Launch:
        op = self.signature.op
        if not isinstance(op, LinearOp):
            planner.leave("forward mode", "it has no kernel")
            return lambda *_: []  # With no part on a kernel, nothing launches it.
        plan = op.plan(planner, *self.signature.unflatten(arguments))

        def launch(*operands: jax.Array) -> Arrays:
            kept, _, tangents = self.parts(operands)
            return op.tangent(plan, *self.signature.unflatten(kept or arguments), self.by_argument(tangents))

        return launch

    def transpose(self, call: Call, cotangents: Arrays, operands: Arrays, linear: tuple[int, ...]) -> Arrays | None:
        count = len(self.kept)
        if min(linear) < count:  # A second derivative, with respect to what was kept.
            return None
        _, pull_back = jax.vjp(functools.partial(_push_forward, call, self, operands[:count]), operands[count:])
        (grads,) = pull_back(list(cotangents))
        return [grads[number - count] for number in linear]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _push_forward(call: Call, job: Tangent, kept: Arrays, tangents: Arrays) -> Arrays:
    return bind(call, *kept, *tangents)


def _pull_back(call: Call, job: Tangent, kept: Arrays, cotangents: Arrays) -> tuple[None, Arrays]:
    return None, bind(call.doing(Backward(job.signature, job.moving, idle=job.idle)), *kept, *cotangents)


_push_forward.defvjp(lambda call, _, kept, tangents: (bind(call, *kept, *tangents), kept), _pull_back)


@dataclasses.dataclass(frozen=True)
class Backward(_Derivative):
    """The moving arguments' gradients, from the outputs' cotangents."""

    @property
    def operands(self) -> tuple[Slot, ...]:
        return self.kept + self.signature.outputs

    @property
    def results(self) -> tuple[Slot, ...]:
        return self.moving_slots

    @property
    def sums_shards(self) -> bool:
        return True

    def without_need_of(self, results: Iterable[int]) -> "Backward":
        return self  # Its results are not the op's outputs.

    def reference(self, call: Call, *operands: jax.Array) -> Arrays:
        arguments, _, cotangents = self.parts(operands)
        if not arguments:  # The op is linear, so its derivative at zero serves.
            arguments = list(map(zeros, result_types(*map(jax.typeof, operands), call=call)))
        function, primals = self.primal(call, arguments)
        return jax.vjp(function, primals)[1](list(cotangents))[0]

    def on_xla(self, call: Call, *operands: jax.Array) -> Arrays:
        if not self.signature.residuals:
            return self.reference(call, *operands)
        arguments, residuals, cotangents = self.parts(operands)
        tangent = Tangent(self.signature, self.moving)
        linear = functools.partial(tangent.on_xla, call.doing(tangent), *arguments, *residuals)
        return jax.linear_transpose(linear, *(arguments[number] for number in self.moving))(list(cotangents))

    def plan(self, planner: Planner, arguments: Types) -> Launch:
        signature = self.signature
        wanted = self.by_argument([arguments[number] for number in self.moving])
        plan = signature.op.plan_backward(planner, *signature.unflatten(arguments), wanted)

        def launch(*operands: jax.Array) -> Arrays:
            kept, residuals, cotangents = self.parts(operands)
            grads = signature.op.backward(plan, *signature.unflatten(kept or arguments), residuals, cotangents, wanted)
            only_wanted = jax.tree.map(
                lambda asked, grad: None if asked is None else grad, tuple(wanted), tuple(grads), is_leaf=_is_none
            )
            return jax.tree.leaves(only_wanted)

        return launch


def _is_none(node: object) -> bool:
    return node is None

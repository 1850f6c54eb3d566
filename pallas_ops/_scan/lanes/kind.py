"""Says which loops are of this kind, how far they should grow, and how their arrays reach the op."""

import dataclasses
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var, unmapped_aval

from pallas_ops._core import binding
from pallas_ops._core.card import WARP
from pallas_ops._core.request import Request
from pallas_ops._core.steps import translate
from pallas_ops._core.steps.moves import Unsupported
from pallas_ops._core.steps.program import Builder
from pallas_ops._core.steps.translate import type_of
from pallas_ops._core.trees import Arrays
from pallas_ops._scan.apart.body import Body, size
from pallas_ops._scan.lanes import axes, planes
from pallas_ops._scan.lanes.op import Data, Loop
from pallas_ops._scan.lanes.step import Inputs, Outputs, Sized, Step

_RENAMINGS = "broadcast_in_dim", "reshape", "squeeze", "transpose"


def sized(loop: Body) -> Sized:
    """The step alone, with no derivative. Raises `Unsupported` if the kernels cannot take it."""
    builder = Builder()
    values = {
        x: translate.new_input(builder, type_of(x)) for x in (*loop.consts, *loop.carry, *loop.xs) if _is_taken(x)
    }
    for equation in loop.equations:
        if not values.keys() >= {x for x in equation.invars if isinstance(x, Var)}:
            dtypes = ", ".join(dict.fromkeys(str(type_of(x).dtype) for x in equation.invars if not _is_taken(x)))
            raise Unsupported(f"{dtypes} values, for {translate.where(equation)}")
        translate.translate_equation(builder, equation, values)

    def numbers(atoms: Sequence[translate.Atom]) -> list[int]:
        for atom in atoms:
            translate.kind_of(type_of(atom).dtype)
        return [part.number for atom in atoms for part in translate.parts(translate.read(builder, atom, values))]

    carry, new_carry, ys = map(numbers, (loop.carry, loop.new_carry, loop.ys))
    found = Sized(builder.program, axes.find(builder.program, ys, carry, zip(carry, new_carry, strict=True)))
    found.check_limits(carry)
    return found


def _is_taken(atom: translate.Atom) -> bool:
    return str(type_of(atom).dtype) in translate.KINDS


@dataclasses.dataclass
class Judge:
    """Lets a loop take on the work that it can do without giving up many lanes, or doing it many times over."""

    current: Sized

    def lets_grow(self, loop: Body, grown: Body, joining: Sequence[JaxprEqn], *, is_before: bool) -> bool:
        if is_before and not self._is_for_each_lane(*joining):
            return False
        try:
            new = sized(grown)
        except Unsupported:
            return False
        old = self.current
        has_same_lanes = math.prod(new.axes.lanes) == math.prod(old.axes.lanes)
        # A sum over a short lane, such as over Mamba's states, saves storing every term.
        is_short_sum = not is_before and len(grown.carry) == len(loop.carry) and _is_short(new)
        if not ((has_same_lanes or is_short_sum) and _largest(new) <= _largest(old) and _has_every_lane(new, grown)):
            return False
        self.current = new
        return True

    def _is_for_each_lane(self, equation: JaxprEqn) -> bool:
        """Work on an input that lanes share would be done again by each of them, and a product needs tensor cores."""
        name = equation.primitive.name
        result = size(equation.outvars[0])
        if name == "dot_general" and equation.params["dimension_numbers"][0][0]:
            return False
        is_no_reduction = all(size(operand) <= result for operand in equation.invars)
        return name in _RENAMINGS or (is_no_reduction and result >= math.prod(self.current.axes.lanes))


def _is_short(step: Sized) -> bool:
    return step.least_spread <= WARP and max(step.elements(step.least_spread)) <= 8


def _largest(step: Sized) -> int:
    return max(math.prod(step.program[number].shape) for number in step.axes.roles)


def _has_every_lane(step: Sized, loop: Body) -> bool:
    return all(size(carry) >= math.prod(step.axes.lanes) for carry in loop.carry)


@dataclasses.dataclass(frozen=True)
class Lanes:
    """One loop, as an op."""

    op: Loop
    outputs: Outputs[ShapedArray]  # of one step, as the user has them

    @classmethod
    def of(cls, loop: Body, make: type[Loop], length: int, reverse: bool, time_axis: int) -> "Lanes":
        """Raises `Unsupported` if the kernels cannot take it."""
        inputs = Inputs(loop.consts, loop.carry, loop.xs).map(type_of)
        outputs = Outputs[translate.Atom](loop.carry, loop.ys).map(type_of)

        if len({t.manual_axis_type.varying for t in inputs.flat}) > 1:
            raise Unsupported("a derivative rule of which only some arguments vary between the devices of shard_map")

        def on_planes(given: Inputs[jax.Array]) -> Outputs[jax.Array]:
            consts = planes.joined(given.consts, inputs.consts)
            carry = planes.joined(given.carry, inputs.carry)
            xs = [x.astype(t.dtype) for x, t in zip(given.xs, inputs.xs, strict=True)]
            return Outputs._make(map(planes.split, Outputs.of(loop.function(*consts, *carry, *xs), len(carry))))

        xs = list(map(planes.stored_type, inputs.xs))
        types = Inputs(planes.types(inputs.consts), planes.types(inputs.carry), xs)
        return cls(make(Step.trace(on_planes, types), length, reverse, time_axis), outputs)

    def stored(self, *, counts_residuals: bool) -> int:
        """It reads its inputs as they are, and saves a carry only once in many steps."""
        return 0

    def screen(self, request: Request) -> Request:
        types = self.op.step.input_types
        xs = [unmapped_aval(self.op.length, self.op.time_in(t.ndim), t) for t in types.xs]
        return binding.screen(request, self.op, Data(list(types.carry), xs), list(types.consts))

    def run(self, request: Request, consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        """Time comes first. The op has it where the user's arrays lie, so XLA cancels these transposes."""
        op = self.op
        placed = [jnp.moveaxis(planes.stored(x), 0, op.time_in(x.ndim - 1)) for x in xs]
        results = binding.run(request.slower(op.unrolled), op, Data(planes.split(init), placed), planes.split(consts))
        carry, ys = Outputs.of(results, len(op.step.outputs.carry))
        ys = [jnp.moveaxis(y, op.time_in(y.ndim - 1), 0) for y in ys]
        return planes.joined(carry, self.outputs.carry), planes.joined(ys, self.outputs.ys)

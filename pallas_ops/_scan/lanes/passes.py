"""What one thread computes in a step of the forward pass, and in one of the backward pass.

An array goes by the numbers of the thread's elements in the scalar program. None stands for one that the pass does
not need: an output that nothing reads, a gradient that nobody wants or that is zero, or an input that those alone use.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence

from pallas_ops._core.steps.program import Program, Value
from pallas_ops._scan.lanes.step import Inputs, Outputs, Step
from pallas_ops._scan.lanes.threads import Thread

type Numbers = tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Pass:
    program: Program = dataclasses.field(repr=False)
    spread: int  # the threads that share a lane
    part: int  # the input that says which of them this is
    inputs: Inputs[Numbers | None]
    outputs: Outputs[Numbers | None]


@dataclasses.dataclass(frozen=True, eq=False)
class BackwardPass(Pass):
    """Its `outputs` are the carries that it has to compute again."""

    cotangents: Outputs[Numbers | None]
    sums: Sequence[Numbers | None]  # inputs: each const's gradient so far, to which its entry in `gradients` adds
    gradients: Inputs[Numbers | None]

    @functools.cached_property
    def reused(self) -> Numbers:
        """What the gradients need of the values that differ from step to step, and depend on no cotangent."""
        program = self.program
        late = program.following_from(joined([*self.cotangents.flat, *self.sums]))
        changing = program.following_from(joined([*self.inputs.carry, *self.inputs.xs]))
        results = joined(self.gradients.flat)
        operands = (program[number].operands for number in late.intersection(program.needed_for(results)))
        return tuple(sorted(set(results).union(*operands) & (changing - late)))


def joined(arrays: Iterable[Numbers | None]) -> list[int]:
    return [number for numbers in arrays for number in numbers or ()]


def _numbers(values: Iterable[Value]) -> Numbers:
    return tuple(value.number for value in values)


def _around_the_loop(
    program: Program, results: Sequence[int], loops: Sequence[tuple[Numbers, Numbers]]
) -> Callable[[Numbers], bool]:
    """Says of an input whether `results` need it. Each of `loops` is an input, and its value in the next step."""
    needed = set(program.needed_for(results))
    while more := [n for old, new in loops if not needed.isdisjoint(old) for n in new if n not in needed]:
        needed.update(program.needed_for(more))
    return lambda numbers: not needed.isdisjoint(numbers)


@functools.lru_cache(maxsize=128)
def forward(step: Step, spread: int, is_wanted: Outputs[bool], *, differentiated: bool) -> Pass:
    thread = Thread(step.sized, spread)

    def held(number: int) -> Numbers:
        return _numbers(thread.holds(number).flat)

    inputs = step.inputs.map(held)
    outputs = (step.differentiated if differentiated else step.outputs).map(held)
    program = thread.builder.program
    finals = [old for old, flag in zip(inputs.carry, is_wanted.carry, strict=True) if flag]
    ys = [own if flag else None for own, flag in zip(outputs.ys, is_wanted.ys, strict=True)]
    is_needed = _around_the_loop(program, joined([*finals, *ys]), list(zip(inputs.carry, outputs.carry, strict=True)))
    carry = [new if is_needed(old) else None for old, new in zip(inputs.carry, outputs.carry, strict=True)]
    needed_inputs = inputs.map(lambda own: own if is_needed(own) else None)
    return Pass(program, spread, thread.part.number, needed_inputs, Outputs(carry, ys))


def _flowing(step: Step, spread: int, has_cotangent: Outputs[bool]) -> tuple[Thread, Outputs[bool]]:
    """A thread on which every cotangent that stays zero through all steps is a known zero, and which those are not."""
    flows = has_cotangent.map(lambda flag, number: flag and number is not None, step.cotangents)
    while True:
        absent = (number for number, flag in zip(step.cotangents.flat, flows.flat, strict=True) if not flag)
        thread = Thread(step.sized, spread, zeros={number for number in absent if number is not None})
        carry = tuple(
            flag or (number is not None and not all(x.is_zero for x in thread.holds(number).flat))
            for flag, number in zip(flows.carry, step.gradients.carry, strict=True)
        )
        if carry == flows.carry:
            return thread, flows
        flows = flows._replace(carry=carry)


@functools.lru_cache(maxsize=128)
def backward(step: Step, spread: int, is_wanted: Inputs[bool], has_cotangent: Outputs[bool]) -> BackwardPass:
    thread, flows = _flowing(step, spread, has_cotangent)

    def held(number: int | None, flag: bool = True) -> Numbers:
        return _numbers(thread.holds(number).flat) if flag and number is not None else ()

    def gradient(number: int | None, flag: bool) -> list[Value]:
        values = thread.holds(number).flat if flag and number is not None else []
        return [] if all(x.is_zero for x in values) else values

    inputs = step.inputs.map(held)
    new_carry = list(map(held, step.differentiated.carry))
    cotangents = step.cotangents.map(held, flows)
    zero = thread.builder.zero("f32").number
    d_carry = [
        held(number, bool(own)) or (zero,) * len(own)
        for number, own in zip(step.gradients.carry, cotangents.carry, strict=True)
    ]
    d_xs = [_numbers(own) for own in map(gradient, step.gradients.xs, is_wanted.xs)]
    terms = list(map(gradient, step.gradients.consts, is_wanted.consts))
    sums = [[thread.builder.input("f32") for _ in own] for own in terms]
    d_consts = [_numbers(map(Value.__add__, *pair)) for pair in zip(terms, sums, strict=True)]

    program = thread.builder.program
    of_init = [own for own, flag in zip(cotangents.carry, is_wanted.carry, strict=True) if flag]
    loops = [*zip(inputs.carry, new_carry, strict=True), *zip(cotangents.carry, d_carry, strict=True)]
    is_needed = _around_the_loop(program, joined([*d_consts, *of_init, *d_xs]), loops)

    def if_needed(source: Numbers, result: Numbers | None = None) -> Numbers | None:
        return (result or source) if is_needed(source) else None

    gradients = Inputs(
        consts=[own or None for own in d_consts],
        carry=list(map(if_needed, cotangents.carry, d_carry)),
        xs=[own or None for own in d_xs],
    )
    outputs = Outputs(list(map(if_needed, inputs.carry, new_carry)), [None] * len(step.outputs.ys))
    return BackwardPass(
        program,
        spread,
        thread.part.number,
        inputs.map(if_needed),
        outputs,
        cotangents.map(if_needed),
        [_numbers(own) or None for own in sums],
        gradients,
    )

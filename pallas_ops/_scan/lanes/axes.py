"""Finds the *role* of every axis in a step: a lane, the row, or an axis that a thread holds whole.

Axes that an operation lines up form one class. A class is a lane if a carry has it, and no operation makes one position
along it depend on another. Of the other classes, the longest is the row.
"""

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Sequence

from pallas_ops._core.steps.moves import MOVES, Unsupported
from pallas_ops._core.steps.program import Program
from pallas_ops._core.trees import Shape

type Role = int  # A lane's number, from 0, or else one of these:
ROW: Role = -1  # An array with several axes of the row's class has this role in the last of them.
HELD: Role = -2

type _Axis = tuple[int, int]  # an operation's number, and an axis of its result


@dataclasses.dataclass(frozen=True)
class Axes:
    lanes: Shape
    row: int  # its greatest length, or 1 if there is none
    roles: dict[int, tuple[Role, ...]]  # for each operation that is needed


def find(
    program: Program,
    results: Iterable[int],
    carry: Sequence[int],
    alike: Iterable[tuple[int, int]],
    cotangents: Sequence[int] = (),
) -> Axes:
    """The roles in all that leads to `results`.

    Args:
      program: The step.
      results: Of the step, and of its derivative.
      carry: The inputs that are its carry.
      alike: Pairs of arrays that have the same axes, such as a carry and its new value.
      cotangents: The inputs that are cotangents. A sum of those over a lane is left for later, and couples nothing.
    """
    alike = list(alike)
    needed = program.needed_for([*results, *itertools.chain(*alike)])
    is_cotangent = program.following_from(cotangents)
    classes = _Classes(program)
    for number in needed:
        if 0 in program[number].shape:
            raise Unsupported("empty arrays")
        classes.add(number, is_cotangent=number in is_cotangent)
    for first, second in alike:
        for axis in range(len(program[first].shape)):
            classes.join((first, axis), (second, axis))

    of = {number: classes.of(number) for number in needed}
    lengths: dict[_Axis, int] = {}
    coupled = set(map(classes.root, classes.coupled))
    for number, own in of.items():
        for root, length in zip(own, program[number].shape, strict=True):
            if length > 1:
                lengths[root] = max(length, lengths.get(root, 1))
                if own.count(root) > 1:  # all pairs
                    coupled.add(root)

    largest_first = sorted(carry, key=lambda number: -math.prod(program[number].shape))
    of_carry = dict.fromkeys(root for number in largest_first for root in of[number] if root in lengths)
    lanes = [root for root in of_carry if root not in coupled]
    reshaped = set(map(classes.root, classes.reshaped))
    row = max(
        (root for root in lengths if root not in lanes and root not in reshaped), key=lengths.__getitem__, default=None
    )

    def role(own: Sequence[_Axis], axis: int) -> Role:
        if own[axis] in lanes:
            return lanes.index(own[axis])
        return ROW if own[axis] == row and row not in own[axis + 1 :] else HELD

    roles = {number: tuple(role(own, axis) for axis in range(len(own))) for number, own in of.items()}
    for number in is_cotangent.intersection(needed):
        operands = program[number].operands
        lacking = set().union(*(set(range(len(lanes))).difference(roles[x]) for x in operands if x in is_cotangent))
        # A cotangent that lacks a lane stands for a sum over that lane, of which each thread has only its own term.
        if lacking and not (lacking.isdisjoint(roles[number]) and _is_linear(program, number, is_cotangent)):
            raise Unsupported("a derivative rule that combines the cotangents of several lanes")
    return Axes(tuple(lengths[root] for root in lanes), lengths[row] if row else 1, roles)


def _is_linear(program: Program, number: int, cotangents: Collection[int]) -> bool:
    """Whether an operation gives the same on a sum of cotangents as the sum of what it gives on each."""
    operation = program[number]
    are_cotangents = [operand in cotangents for operand in operation.operands]
    are_terms = [operand in cotangents or operand in program.zeros for operand in operation.operands]
    match operation.name, operation.detail:
        case "mul", _:
            return not all(are_cotangents)
        case "div", _:
            return not are_cotangents[1]
        case "select", _:
            return all(are_terms[1:])
        case "reduce", (instruction, _):
            return instruction == "add"
    return operation.name in ("add", "sub", "neg", *MOVES) and all(are_terms)


class _Classes:
    """A union-find over axes. An axis of length 1 lines up with nothing."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.parents: dict[_Axis, _Axis] = {}
        self.coupled: list[_Axis] = []
        self.reshaped: list[_Axis] = []  # merged with others, or cut into several

    def root(self, axis: _Axis) -> _Axis:
        while axis in self.parents:
            axis = self.parents[axis]
        return axis

    def of(self, number: int) -> list[_Axis]:
        return [self.root((number, axis)) for axis in range(len(self.program[number].shape))]

    def _length(self, axis: _Axis) -> int:
        return self.program[axis[0]].shape[axis[1]]

    def join(self, first: _Axis, second: _Axis) -> None:
        if self._length(first) > 1 and self._length(second) > 1:
            older, newer = sorted([self.root(first), self.root(second)])
            if older != newer:
                self.parents[newer] = older

    def add(self, number: int, *, is_cotangent: bool) -> None:
        operation = self.program[number]
        detail = operation.detail
        for operand in operation.operands:
            axes = range(len(self.program[operand].shape))
            pairs: Iterable[tuple[int, int]] = zip(axes, axes, strict=True)  # an axis of the operand and of the result
            match operation.name, detail:
                case "broadcast", tuple(targets):
                    pairs = enumerate(targets)
                case "reshape", _:
                    pairs = self._through_reshape(operand, number)
                case "slice", (int(axis), _):
                    self.coupled.append((operand, axis))
                case "concatenate", int(axis):
                    self.coupled.append((number, axis))
                case "reduce", (instruction, tuple(summed)):
                    pairs = zip((axis for axis in axes if axis not in summed), itertools.count())
                    if not (is_cotangent and instruction == "add"):
                        self.coupled += [(operand, axis) for axis in summed]
            for source, target in pairs:
                self.join((operand, source), (number, target))

    def _through_reshape(self, operand: int, number: int) -> list[tuple[int, int]]:
        """The axes that it keeps as they are: those that span the same strides before and after."""

        def spans(array: int) -> dict[tuple[int, int], int]:
            shape = self.program[array].shape
            return {(math.prod(shape[axis + 1 :]), length): axis for axis, length in enumerate(shape) if length > 1}

        before, after = spans(operand), spans(number)
        changed = [(operand, axis) for span, axis in before.items() if span not in after]
        changed += [(number, axis) for span, axis in after.items() if span not in before]
        self.coupled += changed
        self.reshaped += changed
        return [(axis, after[span]) for span, axis in before.items() if span in after]

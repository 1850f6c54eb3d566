"""Rewrites a step's program of arrays as one thread's program of scalars.

A thread has one position along each lane, and all of a held axis, so moving elements along those costs nothing. Along
the row, thread `part` of a lane has positions `part * run` to `(part + 1) * run`, and those past the end hold rubbish.
Two operations reach the lane's other threads:

| Operation | Gives |
|---|---|
| "fetch" | Its first operand, as the thread with the number in its second has it. That number wraps around. |
| "swap" | Its operand, as the thread whose number differs in the bit `detail` has it |
"""

import functools
import itertools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from pallas_ops._core.registers import Registers
from pallas_ops._core.steps.program import Builder, Kind, Operation, Value
from pallas_ops._scan.lanes.axes import ROW
from pallas_ops._scan.lanes.step import Sized

EXCHANGES = "fetch", "swap"

type Held = Registers[Value]

_NEUTRAL: dict[Kind, dict[str, float]] = {
    "f32": {"add": 0, "mul": 1, "max": -math.inf, "min": math.inf},
    "s32": {"add": 0, "mul": 1, "max": -(2**31), "min": 2**31 - 1, "or": 0, "and": -1},
    "pred": {"max": False, "or": False, "min": True, "and": True},
}


class Thread:
    """Builds the scalar program. Inputs that are `zeros` are cotangents which are known to be absent."""

    def __init__(self, sized: Sized, spread: int, zeros: Collection[int] = ()) -> None:
        self.sized = sized
        self.spread = spread
        self.run = sized.run(spread)
        self.zeros = zeros
        self.builder = Builder()
        self.part = self.builder.input("s32")
        self._held: dict[int, Held] = {}

    def holds(self, number: int) -> Held:
        """The thread's elements of an array."""
        for needed in self.sized.program.needed_for([number], given=self._held):
            if needed not in self._held:
                self._held[needed] = self._compute(needed)
        return self._held[number]

    def _row_axis(self, number: int) -> int | None:
        roles = self.sized.axes.roles[number]
        return roles.index(ROW) if ROW in roles and self.spread > 1 else None

    def _compute(self, number: int) -> Held:
        operation = self.sized.program[number]
        shape = self.sized.held_shape(number, self.spread)
        row = self._row_axis(number)
        match operation.name, operation.detail:
            case "input", _:
                make = self.builder.zero if number in self.zeros else self.builder.input
                return Registers.tabulate(shape, lambda *_: make(operation.kind))
            case "constant", _:
                return Registers([self.builder.constant(operation.constant, operation.kind)], ())
            case "broadcast", tuple(targets):
                x = self._laid_out(operation.operands[0], targets.index(row) if row in targets else None)
                kept = [x.shape[targets.index(axis)] if axis in targets else 1 for axis in range(len(shape))]
                x = x.transpose(*np.argsort(targets).tolist()).reshape(*kept)
                return x.rearranged(lambda array: np.broadcast_to(array, shape))
            case "reshape", _:
                return self._held[operation.operands[0]].reshape(*shape)
            case "slice", (int(axis), int(start)):
                return self._slice(operation, axis, start, row)
            case "concatenate", int(axis):
                if axis == row:
                    return self._concatenate_along_row(operation, axis)
                return Registers.concatenate([self._laid_out(operand, row) for operand in operation.operands], axis)
            case "reduce", (str(instruction), tuple(axes)):
                return self._reduce(operation, instruction, axes, row)
        first, *others = (self._laid_out(operand, row) for operand in operation.operands)
        return first.map(functools.partial(self.builder.apply, operation.name, kind=operation.kind), *others)

    # Moving values between threads.

    def _exchange(self, name: str, x: Value, *source: Value, bit: int | None = None) -> Value:
        if x.operation.name in ("constant", "zero"):
            return x
        if x.kind == "pred":
            return self._exchange(name, x.to("s32"), *source, bit=bit).to("pred")
        return self.builder.add(name, [x, *source], x.kind, detail=bit)

    def _fetch(self, x: Value, thread: Value | int) -> Value:
        return self._exchange("fetch", x, self.part.like(thread))

    def _position(self, index: int) -> Value:
        """Along the row, of one of the thread's elements."""
        return self.part * self.run + index

    def _along(self, x: Held, axis: int, function: Callable[[list[Value]], Sequence[Value]]) -> Held:
        """Replaces each line of elements along an axis."""
        others = [other for other in range(len(x.shape)) if other != axis]
        lines = x.transpose(*others, axis).reshape(-1, x.shape[axis])
        results = [value for line in lines for value in function(line.flat)]
        moved = Registers(results, (*(x.shape[other] for other in others), -1))
        return moved.transpose(*np.argsort([*others, axis]).tolist())

    def _picked(self, x: Held, axis: int, positions: range) -> Held:
        """Gives every thread these positions of a spread axis."""
        return self._along(x, axis, lambda line: [self._fetch(line[p % self.run], p // self.run) for p in positions])

    def _shifted(self, x: Held, axis: int, offset: int) -> Held:
        """Position `p` of a spread axis gets what was at `p + offset`."""

        def shift(line: list[Value]) -> list[Value]:
            moves = (divmod(index + offset, self.run) for index in range(self.run))
            return [self._fetch(line[index], self.part + hops) if hops else line[index] for hops, index in moves]

        return self._along(x, axis, shift)

    def _own_run(self, x: Held, axis: int | None) -> Held:
        """Spreads an axis that every thread has whole. One of length 1 goes on broadcasting."""
        if axis is None or not x.shape or x.shape[axis] == 1:
            return x

        def pick(candidates: Sequence[Value]) -> Value:
            chosen = candidates[0]
            for thread, candidate in enumerate(candidates[1:], 1):
                if candidate != chosen:
                    chosen = self.part.equals(thread).select(candidate, chosen)
            return chosen

        return self._along(x, axis, lambda line: [pick(line[i :: self.run] or line[:1]) for i in range(self.run)])

    def _laid_out(self, number: int, row: int | None) -> Held:
        """An operand with another axis spread than its own, or with none."""
        x = self._held[number]
        own = self._row_axis(number)
        if own == row:
            return x
        if own is not None:
            x = self._picked(x, own, range(self.sized.program[number].shape[own]))
        return self._own_run(x, row)

    # The operations that may cross threads.

    def _slice(self, operation: Operation, axis: int, start: int, row: int | None) -> Held:
        (operand,) = operation.operands
        length = operation.shape[axis]
        if axis != self._row_axis(operand):
            return self._held[operand].part(*[slice(None)] * axis, slice(start, start + length))
        if length > 1:
            return self._shifted(self._held[operand], axis, start)
        return self._own_run(self._picked(self._held[operand], axis, range(start, start + 1)), row)

    def _concatenate_along_row(self, operation: Operation, axis: int) -> Held:
        lengths = [self.sized.program[operand].shape[axis] for operand in operation.operands]
        positions = Registers(map(self._position, range(self.run)), (-1, *[1] * (len(operation.shape) - axis - 1)))
        pieces = []
        for operand, length, start in zip(
            operation.operands, lengths, itertools.accumulate([0, *lengths]), strict=False
        ):
            piece = self._laid_out(operand, axis)
            pieces.append((start, piece if length == 1 else self._shifted(piece, axis, -start)))
        (_, joined), *later = pieces
        for start, piece in later:
            joined = positions.map(lambda p, new, old: (p >= start).select(new, old), piece, joined)  # noqa: B023
        return joined

    def _reduce(self, operation: Operation, instruction: str, axes: Sequence[int], row: int | None) -> Held:
        (operand,) = operation.operands
        x = self._held[operand]
        own = self._row_axis(operand)
        crosses = own is not None and own in axes

        def combine(values: Sequence[Value]) -> Value:
            half = len(values) // 2
            return (
                self.builder.apply(instruction, combine(values[:half]), combine(values[half:])) if half else values[0]
            )

        for axis in axes:
            if axis != own:
                x = self._along(x, axis, lambda line: [combine(line)])
        if own is not None and crosses:
            length = self.sized.program[operand].shape[own]
            neutral = _NEUTRAL[operation.kind][instruction]
            x = self._along(x, own, lambda line: [combine(self._within(line, length, neutral))])
        x = x.reshape(*(length for axis, length in enumerate(x.shape) if axis not in axes))
        if not crosses:
            return x
        if row is None:
            return x.map(functools.partial(self._across_threads, instruction))
        return self._along(x, row, functools.partial(self._across_and_spread, instruction))

    def _within(self, line: Sequence[Value], length: int, neutral: float) -> list[Value]:
        """Puts `neutral` in the place of what lies past the end."""
        last = (self.spread - 1) * self.run
        return [
            x if last + index < length or x.is_zero else (self._position(index) < length).select(x, neutral)
            for index, x in enumerate(line)
        ]

    def _pair(self, instruction: str, own: Value, given: Value, bit: int) -> Value:
        """Never a multiply-add, so that both threads of a pair round alike."""
        other = self._exchange("swap", given, bit=bit)
        return own if own.is_zero and other.is_zero else self.builder.add(instruction, [own, other], own.kind)

    def _across_threads(self, instruction: str, x: Value) -> Value:
        for bit in range(self.spread.bit_length() - 1):
            x = self._pair(instruction, x, x, 1 << bit)
        return x

    def _across_and_spread(self, instruction: str, line: list[Value]) -> list[Value]:
        """Reduces each value over the threads, and leaves each its own run. Every round gives away half of the rest."""
        line = line + line[:1] * (self.spread * self.run - len(line))
        while (half := len(line) // 2) >= self.run:
            bit = half // self.run
            is_upper = (self.part & bit).differs(0)
            pairs = zip(line[:half], line[half:], strict=True)
            line = [self._pair(instruction, is_upper.select(b, a), is_upper.select(a, b), bit) for a, b in pairs]
        return line

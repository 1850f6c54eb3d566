"""Runs a part of a thread's scalar program in a kernel, with its exchanges between the threads of a lane.

Within a warp those are shuffles. A lane of several warps exchanges through shared memory: every thread stores its
values, waits at a barrier, and loads the others'. Two buffers alternate, so the next barrier frees the one before.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._core.steps import ptx
from pallas_ops._core.steps.program import Operation, Program
from pallas_ops._scan.lanes.kernels.position import Position
from pallas_ops._scan.lanes.threads import EXCHANGES

type Known = dict[int, Scalar]  # by the number of an operation


class Exchange:
    def __init__(self, position: Position, buffers: Pointer) -> None:
        self.position = position
        self.buffers = buffers
        self.rounds = itertools.count()

    def __call__(self, operations: Mapping[int, Operation], known: Known) -> Known:
        """The results of some exchanges that do not depend on each other."""
        plan = self.position.plan
        results: Known = {}
        across_warps: dict[int, dict[int, Operation]] = {}  # by the value that is given
        for number, operation in operations.items():
            value, *source = (jnp.asarray(known[operand]) for operand in operation.operands)
            if isinstance(operation.detail, int) and operation.detail < WARP:
                results[number] = simt.shuffle_xor(value, operation.detail)
            elif plan.spread <= WARP:
                results[number] = simt.shuffle(value, *source, width=plan.spread)
            else:
                across_warps.setdefault(operation.operands[0], {})[number] = operation
        for batch in itertools.batched(across_warps.items(), plan.exchanged or 1):
            results |= self._through_shared_memory(dict(batch), known)
        return results

    def _through_shared_memory(self, by_value: Mapping[int, Mapping[int, Operation]], known: Known) -> Known:
        plan, thread = self.position.plan, self.position.number
        buffer = self.buffers + next(self.rounds) % 2 * plan.exchanged * plan.threads * 4
        places = [
            (buffer + n * plan.threads * 4).view(jnp.result_type(known[given])) for n, given in enumerate(by_value)
        ]
        for place, given in zip(places, by_value, strict=True):
            simt.store(place + thread, [known[given]])
        simt.sync_block()

        def source(operation: Operation) -> jax.Array:
            if isinstance(operation.detail, int):
                return thread ^ operation.detail
            return (thread & -plan.spread) + (jnp.asarray(known[operation.operands[1]]) & (plan.spread - 1))

        return {
            number: simt.load(place + source(operation))[0]
            for place, operations in zip(places, by_value.values(), strict=True)
            for number, operation in operations.items()
        }


class Routine:
    """Computes `results` from the values that are `given`, in as few rounds of exchanges as their order allows."""

    def __init__(self, program: Program, given: Collection[int], results: Sequence[int]) -> None:
        self.program = program
        self.results = results
        needed = program.needed_for(results, given)
        self.inputs = {number for number in needed if number in given}
        depth = dict.fromkeys(self.inputs, 0)  # the exchanges on the longest way to a value
        self.rounds: dict[int, dict[int, Operation]] = {}
        users: dict[int, set[int]] = {number: set() for number in needed}
        for number in (number for number in needed if number not in given):
            operation = program[number]
            depth[number] = max((depth[operand] for operand in operation.operands), default=0)
            for operand in operation.operands:
                users[operand].add(number)
            if operation.name in EXCHANGES:
                depth[number] += 1
                self.rounds.setdefault(depth[number], {})[number] = operation

        # Before each round, a block of PTX computes what it exchanges, and keeps whatever else later ones use.
        # Only 32-bit values leave a block, so the next one computes a float64 again.
        self.kept: dict[int, list[int]] = {}
        done = set(self.inputs)
        for round in sorted(self.rounds):
            operands = {operand for operation in self.rounds[round].values() for operand in operation.operands}
            block = {n for n in program.needed_for(operands, done) if n not in done and program[n].operands}
            narrow = {number for number in block if program[number].kind != "f64"}
            self.kept[round] = sorted(n for n in narrow if n in results or not users[n] <= narrow)
            done |= narrow | self.rounds[round].keys()

    def __call__(self, given: Known, exchange: Exchange) -> Known:
        known = {number: given[number] for number in self.inputs}
        for round, kept in self.kept.items():
            exchanges = self.rounds[round]
            operands = (operand for operation in exchanges.values() for operand in operation.operands)
            constants = {
                n: self.program[n].constant for n in operands if n not in known and not self.program[n].operands
            }
            known.update(zip(kept, ptx.evaluate(self.program, known, kept), strict=True))
            known |= exchange(exchanges, known | constants)
        return dict(zip(self.results, ptx.evaluate(self.program, known, self.results), strict=True))

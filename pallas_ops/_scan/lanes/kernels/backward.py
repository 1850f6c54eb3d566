"""Every gradient of the loop, in one launch.

A thread takes the chunks from last to first. It runs a chunk's steps again from the saved state, with the very
instructions of the forward pass, so that it takes the same branches, and keeps in registers what their gradients need.
Then it goes back through them. It sums the consts' gradients over time in its registers, and XLA sums those
over the lanes.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._core.precision import longest_sum
from pallas_ops._core.simt import Pointer, Sums
from pallas_ops._scan.lanes.kernels.pipeline import Chunk, Pipeline, State, known, launch, picked, used
from pallas_ops._scan.lanes.kernels.position import kept_if
from pallas_ops._scan.lanes.kernels.routine import Known, Routine
from pallas_ops._scan.lanes.layout import Layout
from pallas_ops._scan.lanes.passes import BackwardPass, joined
from pallas_ops._scan.lanes.plan import Plan
from pallas_ops._scan.lanes.step import Inputs, Outputs

_MOST_COMPENSATED = 16  # sums. Each takes a second register.


class _Operands[T](NamedTuple):
    inputs: Inputs[T | None]
    saved: Sequence[T | None]
    cotangents: Outputs[T | None]


def backward(
    plan: Plan[BackwardPass],
    inputs: Inputs[jax.Array],
    saved: Sequence[jax.Array | None],
    cotangents: Outputs[jax.Array],
) -> Inputs[jax.Array]:
    """A gradient is zeros if the plan leaves it out."""
    partials = plan.gradients
    if jax.tree.leaves(plan.gradients):
        operands = _Operands(
            Inputs._make(map(used, inputs, plan.inputs)),
            used(saved, plan.saved),
            Outputs._make(map(used, cotangents, plan.outputs)),
        )
        partials = launch(plan, "scan_backward", lambda *args: _Backward(*args).run(), operands, plan.gradients)

    def total(like: jax.Array, partial: jax.Array | None) -> jax.Array:
        if partial is None:
            return jnp.zeros(like.shape, like.dtype)
        return partial.sum(tuple(range(partial.ndim - like.ndim)), partial.dtype)

    return inputs.map(total, partials)


class _Backward:
    def __init__(self, pipeline: Pipeline, operands: _Operands[Pointer], gradients: Inputs[Pointer | None]) -> None:
        plan: Plan[BackwardPass] = pipeline.plan
        code = plan.code
        self.pipeline = pipeline
        self.plan = plan
        self.operands = operands
        self.gradients = gradients
        self.xs = pipeline.reading(operands.inputs.xs, plan.inputs.xs)
        self.saved = pipeline.reading(operands.saved, plan.saved)
        self.d_ys = pipeline.reading(operands.cotangents.ys, plan.outputs.ys)
        self.d_xs = pipeline.writing(gradients.xs, plan.gradients.xs)
        consts = pipeline.load(operands.inputs.consts, plan.inputs.consts)
        self.fixed = {code.part: pipeline.position.part} | known(code.inputs.consts, consts)

        inputs = {code.part, *joined(code.inputs.flat)}
        self.again = Routine(code.program, inputs, [*joined(code.outputs.carry), *code.reused])
        late = joined([*code.cotangents.flat, *code.sums])
        self.back = Routine(code.program, {*self.fixed, *code.reused, *late}, joined(code.gradients.flat))

    def run(self) -> None:
        plan, pipeline = self.plan, self.pipeline
        d_carry = pipeline.load(self.operands.cotangents.carry, plan.outputs.carry)
        d_carry = self._counted_once(d_carry, plan.outputs.carry)
        zeros = {place: [jnp.float32(0)] * len(own) for place, own in enumerate(plan.code.sums) if own}
        is_long = plan.problem.segment_chunks * plan.problem.chunk > longest_sum(exact=True)
        d_consts = Sums.start(zeros, compensated=is_long and len(joined(plan.code.sums)) <= _MOST_COMPENSATED)

        d_carry, d_consts = pipeline.run(self._one_chunk, (d_carry, d_consts), descending=not plan.problem.reverse)
        pipeline.store(self.gradients.carry, plan.gradients.carry, d_carry)
        pipeline.store(self.gradients.consts, plan.gradients.consts, d_consts.totals)

    def _counted_once(self, cotangents: State, layouts: Sequence[Layout | None]) -> State:
        """Where several lanes compute one output, the first of them takes its cotangent."""
        is_first = self.pipeline.position.is_first_along
        return {
            place: kept_if(is_first(layout.shared_lanes), cotangents[place])
            for place, layout in enumerate(layouts)
            if layout
        }

    def _run_again(self, chunk: Chunk) -> dict[int, Known]:
        """What the way back needs of each step."""
        code = self.plan.code
        carry = {place: chunk.read[boxes](0) for place, boxes in self.saved.items()}
        kept = {}
        for step in chunk.steps:
            x = {place: chunk.read[boxes](step) for place, boxes in self.xs.items()}
            given = self.fixed | known(code.inputs.carry, carry) | known(code.inputs.xs, x)
            values = self.again(given, chunk.exchange)
            kept[step] = {number: values[number] for number in code.reused}
            new = picked(code.outputs.carry, values)
            carry = {place: kept_if(chunk.is_valid(step), new[place], old) for place, old in carry.items()}
        return kept

    def _one_chunk(self, chunk: Chunk, carried: tuple[State, Sums[State]]) -> tuple[State, Sums[State]]:
        code = self.plan.code
        d_carry, d_consts = carried
        kept = self._run_again(chunk)

        def go_back(sums: State) -> State:
            nonlocal d_carry
            for step in reversed(chunk.steps):
                d_y = {place: chunk.read[boxes](step) for place, boxes in self.d_ys.items()}
                given = self.fixed | kept[step] | known(code.sums, sums)
                given |= known(code.cotangents.carry, d_carry)
                given |= known(code.cotangents.ys, self._counted_once(d_y, self.plan.outputs.ys))
                values = self.back(given, chunk.exchange)

                for place, d_x in picked(code.gradients.xs, values).items():
                    chunk.write[self.d_xs[place]](step, d_x)
                if_valid = functools.partial(kept_if, chunk.is_valid(step))
                d_carry = {
                    place: if_valid(new, d_carry[place]) for place, new in picked(code.gradients.carry, values).items()
                }
                sums = {
                    place: if_valid(new, sums[place]) for place, new in picked(code.gradients.consts, values).items()
                }
            return sums

        d_consts = d_consts.add(go_back)
        return d_carry, d_consts

"""The whole loop, in one launch. A thread keeps its lane's carry and consts in registers from start to end."""

from collections.abc import Sequence

import jax

from pallas_ops._core.simt import Pointer
from pallas_ops._scan.lanes.kernels.pipeline import Chunk, Pipeline, State, known, launch, picked, used
from pallas_ops._scan.lanes.kernels.position import kept_if
from pallas_ops._scan.lanes.kernels.routine import Routine
from pallas_ops._scan.lanes.passes import Pass, joined
from pallas_ops._scan.lanes.plan import Plan
from pallas_ops._scan.lanes.step import Inputs, Outputs

type Results[T] = tuple[Outputs[T | None], Sequence[T | None]]


def forward(plan: Plan[Pass], inputs: Inputs[jax.Array]) -> Results[jax.Array]:
    """The outputs and the saved states, with None for those that the plan leaves out."""
    if not jax.tree.leaves(plan.outputs):
        return plan.outputs.map(lambda _: None), [None] * len(plan.saved)
    arrays: Inputs[jax.Array | None] = Inputs._make(map(used, inputs, plan.inputs))
    return launch(plan, "scan_forward", _body, arrays, (plan.outputs, plan.saved))


def _body(pipeline: Pipeline, inputs: Inputs[Pointer | None], results: Results[Pointer]) -> None:
    plan: Plan[Pass] = pipeline.plan
    code = plan.code
    outputs, saved_states = results
    xs = pipeline.reading(inputs.xs, plan.inputs.xs)
    ys = pipeline.writing(outputs.ys, plan.outputs.ys)
    saved = pipeline.writing(saved_states, plan.saved)
    fixed = {code.part: pipeline.position.part} | known(
        code.inputs.consts, pipeline.load(inputs.consts, plan.inputs.consts)
    )
    one_step = Routine(code.program, {code.part, *joined(code.inputs.flat)}, joined(code.outputs.flat))

    def one_chunk(chunk: Chunk, carry: State) -> State:
        for place, boxes in saved.items():
            chunk.write[boxes](0, carry[place])
        for step in chunk.steps:
            x = {place: chunk.read[boxes](step) for place, boxes in xs.items()}
            values = one_step(fixed | known(code.inputs.carry, carry) | known(code.inputs.xs, x), chunk.exchange)
            for place, y in picked(code.outputs.ys, values).items():
                chunk.write[ys[place]](step, y)
            new = picked(code.outputs.carry, values)
            carry = {place: kept_if(chunk.is_valid(step), new[place], old) for place, old in carry.items()}
        return carry

    carry = pipeline.load(inputs.carry, plan.inputs.carry)
    carry = pipeline.run(one_chunk, carry, descending=plan.problem.reverse)
    pipeline.store(outputs.carry, plan.outputs.carry, carry)

"""The outputs and the carry, from one read of `x`. A row's first strip also copies out its carry."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_ops._causal.kernels.strip import ZERO, Filter, Place, Step, Strip, launch, sigmoid
from pallas_ops._causal.plan import Plan
from pallas_ops._causal.reference import Sequences, Weights, carry_dtype
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer


def forward(plan: Plan, data: Sequences, weights: Weights) -> tuple[jax.Array, jax.Array | None]:
    """With one tap there is no carry."""
    problem = plan.problem

    def work(place: Place, inputs: tuple[Sequences, Weights], outputs: Any) -> None:
        own, strip = Filter(plan, place, inputs[1]), Strip(plan, place, place.row_run, inputs[0])
        target = strip.sequence(outputs[0])

        def visit(step: Step, _: None) -> None:
            values = own.apply(step)
            if problem.silu:
                values = [z * sigmoid(z) for z in values]
            if data.lengths is not None:
                values = [lax.select(step.links[0], value, ZERO) for value in values]
            simt.store(strip.at(target, step.first, step.number), values, step.position < strip.stop)

        strip.roll(strip.stop, [], visit, None)
        if outputs[1]:
            pl.when(strip.start == 0)(lambda: _store_carry(strip, strip.carry(outputs[1])))

    carry_shape = problem.groups, problem.batch, problem.taps - 1, problem.channels
    carry = jax.ShapeDtypeStruct(carry_shape, carry_dtype(data, weights)) if problem.taps > 1 else None
    outputs = jax.ShapeDtypeStruct(data.x.shape, problem.dtype), carry
    return launch(plan, "causal_forward", work, (data, weights), outputs)


def _store_carry(strip: Strip, carry: Pointer) -> None:
    end = jnp.asarray(strip.length)
    _, count = strip.segment_before(end)
    for back, values in enumerate(strip.inputs_before(end), 1):
        simt.store(carry + -back * strip.channels, [jnp.where(count >= back, value, ZERO) for value in values])

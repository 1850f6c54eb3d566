"""Every gradient, from one read of `x` and of the outputs' cotangent.

A thread recomputes each step's slope, and adds the step's terms to a ring of the input gradients that are still open.
It runs K - 1 steps past its strip to finish the last of those. The weights' gradients take only the strip's own steps:
each thread writes its sums, and XLA adds them in a fixed order.

The carry is a copy of some inputs, so the thread that wrote those inputs' gradients then adds its cotangent to them.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._causal.kernels.strip import ZERO, Filter, Place, Step, Strip, Vector, launch, sigmoid
from pallas_ops._causal.plan import Plan
from pallas_ops._causal.reference import Sequences, Weights
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._core.simt.products import add_products

Sums = dict[tuple[int, int], Scalar]  # by lag and channel
_BIAS = -1  # in place of a lag


def backward(
    plan: Plan, data: Sequences, weights: Weights, d_outputs: jax.Array, d_carry: jax.Array | None, wanted: Any
) -> tuple[Sequences, Weights]:
    """`wanted` is like `(data, weights)`, with bools. The weights' gradients are float32."""
    problem, channels = plan.problem, range(plan.vector)
    lags = Weights(range(problem.taps)[::-1] if wanted[1].kernel else (), [_BIAS] if wanted[1].bias else ())
    parts = plan.row_runs * plan.strips

    def work(place: Place, inputs: Any, outputs: Any) -> None:
        own, (d_x, d_initial, partials) = Filter(plan, place, inputs[1]), outputs

        def one_row(row: Scalar, sums: Sums) -> Sums:
            strip = Strip(plan, place, row, inputs[0])
            targets = strip.sequence(d_x), strip.carry(d_initial)
            sums = _roll(strip, own, strip.sequence(inputs[2]), *targets, sums)
            if inputs[3]:
                _add_carry_cotangent(strip, strip.carry(inputs[3]), *targets)
            return sums

        sums = {(lag, c): ZERO for lag in (*lags.kernel, *lags.bias) for c in channels}
        first = place.row_run * plan.rows
        if plan.rows == 1:
            sums = one_row(first, sums)
        else:
            sums = lax.fori_loop(first, jnp.minimum(first + plan.rows, problem.batch), one_row, sums)
        for partial, own_lags in zip(partials, lags, strict=True):
            if size := len(own_lags) * problem.channels:
                at = partial.at(place.group, parts * size).at(place.row_run, plan.strips * size).at(place.strip, size)
                for n, lag in enumerate(own_lags):
                    simt.store(at + place.channel + n * problem.channels, [sums[lag, c] for c in channels])

    def like(array: Any, is_wanted: bool) -> Any:
        return jax.ShapeDtypeStruct(array.shape, array.dtype) if is_wanted else None

    def partials_like(weight: Any, is_wanted: bool) -> Any:
        return jax.ShapeDtypeStruct((problem.groups, parts, *weight.shape[1:]), jnp.float32) if is_wanted else None

    outputs = *map(like, data[:2], wanted[0][:2]), Weights(*map(partials_like, weights, wanted[1]))
    d_x, d_initial, partials = launch(plan, "causal_backward", work, (data, weights, d_outputs, d_carry), outputs)
    return Sequences(d_x, d_initial, None, None), jax.tree.map(lambda partial: partial.sum(1), partials)


def _through_silu(z: Vector, cotangents: Vector) -> Vector:
    gates = [sigmoid(value) for value in z]
    factors = simt.fma(z, [1 - gate for gate in gates], [1.0] * len(z))
    return [cotangent * gate * factor for cotangent, gate, factor in zip(cotangents, gates, factors, strict=True)]


def _roll(strip: Strip, own: Filter, d_outputs: Pointer, d_x: Any, d_initial: Any, sums: Sums) -> Sums:
    """Stores the gradients of the strip's inputs, and returns `sums` with its terms added."""
    history, channels = strip.history, range(strip.plan.vector)

    def visit(step: Step, state: tuple[Sums, Sums]) -> tuple[Sums, Sums]:
        (ring, sums), (d_z,) = state, step.others
        if strip.plan.problem.silu:
            d_z = _through_silu(own.apply(step), d_z)

        # Past the length `d_z` is zero, so only a segment's start has to keep it from the inputs.
        links = [True, *step.links[1:]] if strip.segments else [True] * (history + 1)
        products = (((lag, c), d_z[c], taps[c], links[lag]) for lag, taps in enumerate(own.taps) for c in channels)
        ring = add_products(ring | {(0, c): ZERO for c in channels}, products)

        is_inside = step.position < strip.stop
        counts = {_BIAS: is_inside} | {lag: is_inside & link for lag, link in enumerate(step.links)}
        factors = {_BIAS: [np.float32(1)] * len(channels)} | dict(enumerate(step.window))
        sums = add_products(sums, (((lag, c), d_z[c], factors[lag][c], counts[lag]) for lag, c in sums))

        finished, offset = [ring[history, c] for c in channels], step.number - history
        if d_x:
            is_own = simt.within(step.first - strip.start + offset, strip.stop - strip.start)
            simt.store(strip.at(d_x, step.first, offset), finished, is_own)
        if d_initial and offset < 0:
            is_carried = (strip.start == 0) & (step.position < history)
            simt.store(strip.at(d_initial, step.first, offset), finished, is_carried)
        return {(lag + 1, c): value for (lag, c), value in ring.items() if lag < history}, sums

    ring = {(lag + 1, c): ZERO for lag in range(history) for c in channels}
    return strip.roll(strip.stop + history, [d_outputs], visit, (ring, sums))[1]


def _add_carry_cotangent(strip: Strip, d_carry: Pointer, d_x: Any, d_initial: Any) -> None:
    end, vector = jnp.asarray(strip.length), strip.plan.vector
    _, count = strip.segment_before(end)
    for back in range(1, strip.history + 1):
        position = end - back
        in_x = simt.within(position - strip.start, strip.stop - strip.start)
        in_carry = (position < 0) & (strip.start == 0)
        for target, is_own in ((d_x, in_x), (d_initial, in_carry)):
            if target:
                at, where = strip.at(target, end, -back), simt.both(is_own, count >= back)
                pairs = zip(*(simt.load(p, vector, where) for p in (at, d_carry + -back * strip.channels)), strict=True)
                simt.store(at, [a + b for a, b in pairs], where)

"""Every gradient, from one read of `x` and of the outputs' cotangent.

A thread recomputes each step's slope, and adds the step's terms to the gradients of the K inputs in its window. The
oldest of those is then complete, and is stored. So it runs K - 1 steps past its strip to finish the last ones. The
weights' gradients take only the strip's own steps: each thread writes its sums, and XLA adds them in a fixed order.

The carry is a copy of some inputs, so the thread that wrote those inputs' gradients then adds its cotangent to them.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._causal.kernels.strip import ZERO, Filter, Strip, ThreadIndex, Timestep, Vector, launch, sigmoid
from pallas_ops._causal.plan import Plan
from pallas_ops._causal.reference import Sequences, Weights
from pallas_ops._core import simt
from pallas_ops._core.simt import Bool, Float, Int, Pointer
from pallas_ops._core.simt.products import add_products

type Sums = dict[tuple[int, int], Float]  # by lag and channel
_BIAS = -1  # In place of a lag: the bias is a tap whose input is always 1.


class _Inputs[T](NamedTuple):
    data: Sequences[T]
    weights: Weights[T]
    d_outputs: T
    d_carry: T | None


class _Gradients[T](NamedTuple):
    """None where a gradient is not wanted. A weight's is `[groups, parts, ...]`, with a part for each thread's sum."""

    x: T | None
    initial_carry: T | None
    kernel: T | None
    bias: T | None


class _Open(NamedTuple):
    """The sums that one step hands to the next."""

    d_inputs: Sums
    d_weights: Sums


def backward(
    plan: Plan,
    data: Sequences[jax.Array],
    weights: Weights[jax.Array],
    d_outputs: jax.Array,
    d_carry: jax.Array | None,
    wanted: tuple[Sequences[bool], Weights[bool]],
) -> tuple[Sequences[jax.Array | None], Weights[jax.Array | None]]:
    """The gradients that are `wanted`. Those of the weights are float32."""
    wanted_data, wanted_weights = wanted

    def like(array: jax.Array | None, is_wanted: bool | None) -> jax.ShapeDtypeStruct | None:
        return jax.ShapeDtypeStruct(array.shape, array.dtype) if array is not None and is_wanted else None

    def parts_of(weight: jax.Array | None, is_wanted: bool | None) -> jax.ShapeDtypeStruct | None:
        if weight is None or not is_wanted:
            return None
        return jax.ShapeDtypeStruct((plan.problem.groups, plan.parts, *weight.shape[1:]), jnp.float32)

    types = _Gradients(
        x=like(data.x, wanted_data.x),
        initial_carry=like(data.initial_carry, wanted_data.initial_carry),
        kernel=parts_of(weights.kernel, wanted_weights.kernel),
        bias=parts_of(weights.bias, wanted_weights.bias),
    )
    inputs = _Inputs(data, weights, d_outputs, d_carry)
    found: _Gradients[jax.Array] = launch(plan, "causal_backward", functools.partial(_work, plan), inputs, types)
    d_data = Sequences(found.x, found.initial_carry, segment_ids=None, resets=None, lengths=None)
    return d_data, jax.tree.map(lambda parts: parts.sum(1), Weights(found.kernel, found.bias))


def _work(plan: Plan, index: ThreadIndex, inputs: _Inputs[Pointer], gradients: _Gradients[Pointer]) -> None:
    own_filter = Filter(plan, index, inputs.weights)

    def one_row(row: Int, d_weights: Sums) -> Sums:
        strip = Strip(plan, index, row, inputs.data)
        d_x = None if gradients.x is None else strip.in_sequence(gradients.x)
        d_initial = None if gradients.initial_carry is None else strip.in_carry(gradients.initial_carry)
        d_weights = _one_strip(strip, own_filter, strip.in_sequence(inputs.d_outputs), d_x, d_initial, d_weights)
        if inputs.d_carry is not None:
            _add_carry_cotangent(strip, strip.in_carry(inputs.d_carry), d_x, d_initial)
        return d_weights

    kernel_lags = [] if gradients.kernel is None else list(reversed(range(plan.problem.taps)))
    bias_lags = [] if gradients.bias is None else [_BIAS]
    d_weights: Sums = {(lag, channel): ZERO for lag in kernel_lags + bias_lags for channel in range(plan.vector)}
    first_row = index.row_block * plan.rows
    if plan.rows == 1:
        d_weights = one_row(first_row, d_weights)
    else:
        end_row = jnp.minimum(first_row + plan.rows, plan.problem.batch)
        d_weights = simt.fori_loop(first_row, end_row, one_row, d_weights)

    if gradients.kernel is not None:
        _store_part(plan, index, gradients.kernel, kernel_lags, d_weights)
    if gradients.bias is not None:
        _store_part(plan, index, gradients.bias, bias_lags, d_weights)


def _store_part(plan: Plan, index: ThreadIndex, parts: Pointer, lags: Sequence[int], d_weights: Sums) -> None:
    """Writes a thread's sums into `parts`, which is `[groups, row blocks, strips, lags, channels]`."""
    channels = plan.problem.channels
    size = len(lags) * channels
    part = parts.at(index.group, plan.parts * size).at(index.row_block, plan.strips * size).at(index.strip, size)
    for tap, lag in enumerate(lags):
        simt.store(part + index.channel + tap * channels, [d_weights[lag, channel] for channel in range(plan.vector)])


def _through_silu(z: Vector, cotangents: Vector) -> Vector:
    """The slope of `z * sigmoid(z)` is `sigmoid(z) * (1 + z * (1 - sigmoid(z)))`."""
    gates = [sigmoid(value) for value in z]
    factors = simt.fma(z, [1 - gate for gate in gates], [1.0] * len(z))
    return [cotangent * gate * factor for cotangent, gate, factor in zip(cotangents, gates, factors, strict=True)]


def _one_strip(
    strip: Strip,
    own_filter: Filter,
    d_outputs: Pointer,
    d_x: Pointer | None,
    d_initial: Pointer | None,
    d_weights: Sums,
) -> Sums:
    """Stores the gradients of the strip's inputs, and returns `d_weights` with the strip's terms added."""
    history = strip.history
    channels = range(strip.plan.vector)

    def add_input_terms(step: Timestep, d_z: Vector, d_inputs: Sums) -> Sums:
        # In the padding `d_z` is zero, so only a segment's start has to keep it from the inputs.
        sees: list[Bool] = [True] * (history + 1) if strip.marks is None else [True, *step.sees[1:]]
        products = [
            ((lag, channel), d_z[channel], tap[channel], sees[lag])
            for lag, tap in enumerate(own_filter.taps)
            for channel in channels
        ]
        newest: Sums = {(0, channel): ZERO for channel in channels}
        return add_products(d_inputs | newest, products)

    def add_weight_terms(step: Timestep, d_z: Vector, d_weights: Sums) -> Sums:
        in_strip = step.position < strip.stop
        counts = {_BIAS: in_strip} | {lag: in_strip & sees for lag, sees in enumerate(step.sees)}
        inputs: dict[int, Vector] = {_BIAS: [np.float32(1)] * len(channels), **dict(enumerate(step.window))}
        products = [((lag, channel), d_z[channel], inputs[lag][channel], counts[lag]) for lag, channel in d_weights]
        return add_products(d_weights, products)

    def store_oldest(step: Timestep, d_inputs: Sums) -> None:
        values = [d_inputs[history, channel] for channel in channels]
        offset = step.offset - history
        if d_x is not None:
            in_strip = simt.within(step.chunk_start - strip.start + offset, strip.stop - strip.start)
            simt.store(strip.at(d_x, step.chunk_start, offset), values, in_strip)
        if d_initial is not None and offset < 0:
            in_carry = (strip.start == 0) & (step.position < history)
            simt.store(strip.at(d_initial, step.chunk_start, offset), values, in_carry)

    def visit(step: Timestep, sums: _Open) -> _Open:
        (d_z,) = step.streams  # `z` is the output before the activation.
        if strip.plan.problem.silu:
            d_z = _through_silu(own_filter.apply(step), d_z)
        d_inputs = add_input_terms(step, d_z, sums.d_inputs)
        d_weights = add_weight_terms(step, d_z, sums.d_weights)
        store_oldest(step, d_inputs)
        one_step_older = {(lag + 1, channel): value for (lag, channel), value in d_inputs.items() if lag < history}
        return _Open(one_step_older, d_weights)

    d_inputs: Sums = {(lag, channel): ZERO for lag in range(1, history + 1) for channel in channels}
    return strip.slide(strip.stop + history, [d_outputs], visit, _Open(d_inputs, d_weights)).d_weights


def _add_carry_cotangent(strip: Strip, d_carry: Pointer, d_x: Pointer | None, d_initial: Pointer | None) -> None:
    """A row shorter than the carry passes on some of its initial carry, so both gradients may have a share."""
    row_end = jnp.asarray(strip.length)
    segment = strip.segment_before(row_end)
    for lag in range(1, strip.history + 1):
        position = row_end - lag
        in_strip = simt.within(position - strip.start, strip.stop - strip.start)
        in_carry = (position < 0) & (strip.start == 0)
        for gradient, is_own in ((d_x, in_strip), (d_initial, in_carry)):
            if gradient is None:
                continue
            target = strip.at(gradient, row_end, -lag)
            is_added = simt.both(is_own, segment.length >= lag)
            so_far = simt.load(target, strip.plan.vector, is_added)
            cotangents = simt.load(d_carry + -lag * strip.channels, strip.plan.vector, is_added)
            simt.store(target, [a + b for a, b in zip(so_far, cotangents, strict=True)], is_added)

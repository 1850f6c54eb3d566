"""What both kernels do: find a thread's strip, and roll down it with the next turn's loads in flight.

A thread owns a few adjacent channels of a strip of steps. Adjacent lanes have adjacent channels, so accesses are
coalesced. Everything lives in registers, and threads share nothing, so there are no barriers.

A step is *linked* to the input `lag` steps back if both are in one segment and the step is valid. Their product is
predicated on that, so segments and lengths cost a few instructions a step and none an element, and no NaN crosses.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl

from pallas_ops._causal.plan import Plan
from pallas_ops._causal.reference import Sequences, Weights
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._core.simt.grid import ThreadGrid
from pallas_ops._core.simt.products import add_products, unpack_each

ZERO = np.float32(0)

Vector = Sequence[Scalar]  # a value for each of a thread's channels


class Place(NamedTuple):
    """A thread's index."""

    channel: Scalar
    strip: Scalar
    row_run: Scalar
    group: Scalar


class Step(NamedTuple):
    position: Scalar
    number: int  # in its turn
    first: Scalar  # the position of the turn's first step
    window: Sequence[Vector]  # the inputs, by lag
    links: Sequence[Scalar]  # by lag. The first says whether the step is valid: its streams are zeros if not.
    others: Sequence[Vector]  # of the other streams


def launch(plan: Plan, name: str, work: Callable[[Place, Any, Any], None], inputs: Any, outputs: Any) -> Any:
    """Runs `work(place, inputs, outputs)` in each thread."""
    grid = ThreadGrid((plan.problem.channels // plan.vector, plan.strips, plan.row_runs, plan.problem.groups))

    def body(thread: simt.Thread, inputs: Any, outputs: Any, _shared: Pointer) -> None:
        has_work, (vector, *rest) = grid.locate(thread)
        pl.when(has_work)(lambda: work(Place(vector * plan.vector, *rest), inputs, outputs))

    return simt.launch(body, name=name, blocks=grid.blocks, inputs=inputs, outputs=outputs)


def sigmoid(z: Scalar) -> Scalar:
    """Accurate enough for float32, which `simt.tanh` is not."""
    return simt.reciprocal(1 + simt.exp2(z * -math.log2(math.e)))


class Filter:
    """A thread's weights."""

    def __init__(self, plan: Plan, place: Place, weights: Weights):
        taps, channels = plan.problem.taps, plan.problem.channels
        kernel = weights.kernel.at(place.group, taps * channels) + place.channel
        self.taps = [simt.load(kernel + tap * channels, plan.vector) for tap in reversed(range(taps))]  # by lag
        self.bias = [ZERO] * plan.vector
        if weights.bias:
            self.bias = simt.load(weights.bias.at(place.group, channels) + place.channel, plan.vector)

    def apply(self, step: Step) -> Vector:
        """The step's outputs, before the activation."""
        links = [True, *step.links[1:]]
        terms = zip(self.taps, step.window, links, strict=True)
        products = ((c, tap, inputs[c], link) for taps, inputs, link in terms for c, tap in enumerate(taps))
        return list(add_products(dict(enumerate(self.bias)), products).values())


class Strip:
    """A thread's steps `start <= position < stop` of one row. The initial carry is at negative positions."""

    def __init__(self, plan: Plan, place: Place, row: Scalar, data: Sequences):
        self.plan, self.place, self.row = plan, place, row
        self.steps, self.channels, self.history = plan.problem.steps, plan.problem.channels, plan.problem.taps - 1
        self.start = jnp.asarray(place.strip * plan.strip)
        self.stop = jnp.minimum(self.start + plan.strip, self.steps)
        self.x, self.initial_carry = self.sequence(data.x), self.carry(data.initial_carry)
        self.segments = data.segments and self._own_row(data.segments, self.steps)
        self.length = simt.load(self._own_row(data.lengths, 1))[0] if data.lengths else self.steps

    def _own_row(self, array: Pointer, size: int) -> Pointer:
        return array.at(self.place.group, self.plan.problem.batch * size).at(self.row, size)

    def sequence(self, array: Pointer | None) -> Any:
        """Position 0 of the thread's channels, in an array shaped like `x`."""
        return array and self._own_row(array, self.steps * self.channels) + self.place.channel

    def carry(self, array: Pointer | None) -> Any:
        """The same in an array shaped like the carry, which ends just before position 0."""
        size = self.history * self.channels
        return array and self._own_row(array, size) + self.place.channel + size

    def at(self, origin: Pointer, position: Scalar, offset: int = 0) -> Pointer:
        """Accesses with one `position` share their address arithmetic."""
        return origin.at(position, self.channels) + offset * self.channels

    def inputs_before(self, position: Scalar) -> list[Vector]:
        """Newest first, whatever their segment."""

        def one(back: int) -> Vector:
            at, vector = position - back, self.plan.vector
            values = simt.load(self.at(self.x, position, -back), vector, simt.within(at, self.length))
            if not self.initial_carry:
                return values
            carried = simt.load(self.at(self.initial_carry, position, -back), vector, is_carried := at < 0)
            return [lax.select(is_carried, *pair) for pair in zip(carried, values, strict=True)]

        return [one(back) for back in range(1, self.history + 1)]

    def segment_before(self, position: Scalar) -> tuple[Scalar, Scalar]:
        """The id of the step before `position`, and how many of `inputs_before` are in its segment."""
        if not (self.segments and self.history):
            return 0, self.history
        ids = [simt.load(self.segments + jnp.maximum(position - back, 0))[0] for back in range(1, self.history + 1)]
        count: Scalar = np.int32(self.history)
        for back in reversed(range(1, self.history)):
            count = jnp.where(ids[back] == ids[0], count, back)
        return ids[0], count

    def roll[S](self, end: Scalar, others: Sequence[Pointer], visit: Callable[[Step, S], S], state: S) -> S:
        """Visits the steps from the strip's start to `end`, and those that fill the last turn, which are not valid."""
        plan, streams, segments = self.plan, [self.x, *others], self.segments if self.history else None
        numbers, valid_end = range(plan.turn), jnp.minimum(end, self.length)

        def load(first: Scalar) -> Any:
            left = valid_end - first
            exists = [left > n for n in numbers]

            def words(at: Pointer) -> dict[int, Vector]:
                return {n: simt.load_words(at + n * self.channels, plan.vector, exists[n]) for n in numbers}

            at_ids = segments and segments + first
            ids = at_ids and [simt.load(at_ids + n, 1, exists[n])[0] for n in numbers]
            return [words(self.at(stream, first)) for stream in streams], ids

        def prefetch(first: Scalar) -> None:
            """Asks the L2 cache for a turn before it is loaded: for all of it or none, which takes one comparison."""
            is_whole = valid_end - first >= plan.turn
            for at in (self.at(stream, first) for stream in streams):
                for n in numbers:
                    simt.prefetch(at + n * self.channels, is_whole)

        def one_turn(turn: Scalar, carried: Any) -> Any:
            state, earlier, (last_id, count), (words, ids) = carried
            first = self.start + turn * plan.turn
            upcoming = load(first + plan.turn)
            prefetch(first + 2 * plan.turn)
            x, *rest = (unpack_each(own, at.dtype, plan.vector) for own, at in zip(words, streams, strict=True))
            left = valid_end - first
            for n in numbers:
                window, links = [x[n], *earlier], [left > n] * (self.history + 1)
                if segments:
                    reach = lax.select(ids[n] == last_id, count, np.int32(0))
                    links[1:] = [links[0] & (reach >= lag) for lag in range(1, self.history + 1)]
                    last_id, count = ids[n], reach + 1
                state = visit(Step(first + n, n, first, window, links, [own[n] for own in rest]), state)
                earlier = window[:-1]
            return state, earlier, (last_id, count), upcoming

        loaded = load(self.start)
        prefetch(self.start + plan.turn)
        turns = simt.divide(end - self.start + (plan.turn - 1), plan.turn)[0]
        carried = state, self.inputs_before(self.start), self.segment_before(self.start), loaded
        return lax.fori_loop(0, turns, one_turn, carried)[0]

"""Shares a loop's lanes out among blocks, and says how far ahead they read."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np

from pallas_ops._core.card import RESERVED_BYTES, WARP, WARPGROUP, Card, Needs
from pallas_ops._core.integers import ceil_div, power_of_two
from pallas_ops._core.trees import Shape
from pallas_ops._scan.lanes import passes
from pallas_ops._scan.lanes.axes import HELD, ROW, Role
from pallas_ops._scan.lanes.layout import BATCH, GROUP, OUTER_LANES, SEGMENT, TIME, Axis, Layout
from pallas_ops._scan.lanes.passes import BackwardPass, Pass
from pallas_ops._scan.lanes.step import MOST_SPREAD, Inputs, Outputs, Step
from pallas_ops._scan.lanes.threads import EXCHANGES

_FLOAT32 = np.dtype(np.float32)
_LONGEST_CHUNK = 32  # The barrier and the first loads of a chunk take as long as ten simple steps.
_HELD_REGISTERS = 208  # for the consts, their gradients, and what the backward pass holds of a chunk's steps
_CHUNK_INSTRUCTIONS = 8_000  # A chunk is unrolled, and should stay within the instruction cache.
_CHUNK_BYTES = 24 * 1024  # of one warp's boxes, or one lane's, so that two of each fit on any card
_BYTES_IN_FLIGHT = 48 * 1024  # on a multiprocessor: its share of the memory's rate, over a load's latency
_SHORT_LINE = 16  # lanes. Memory is slower if fewer neighbours are read together.
_WORTH_SHORT_LINES = 0.8  # of the traffic with long ones
_BLOCK_THREADS = 16  # What a block costs by itself, as timed, counted in threads that compute.
_MOST_STAGES = 12
_MOST_EXCHANGED = 8  # values that a thread gives to other warps between two barriers
_MOST_RESIDENT = 4  # blocks on a multiprocessor that are worth leaving shared memory for
_MOST_POSITIONS = 2**30  # along any axis, and the most blocks, since they are int32


@functools.lru_cache(maxsize=128)
def chunk_for(step: Step, length: int) -> int:
    """The steps between two saved states. Residuals depend on it, so it cannot depend on the lanes or the card."""
    sized = step.sized
    spread = sized.least_spread
    fullest = passes.backward(step, spread, step.inputs.map(lambda _: True), step.outputs.map(lambda _: True))
    of_consts = len(passes.joined([*fullest.inputs.consts, *fullest.sums]))
    streams = sized.elements(spread, [*step.inputs.xs, *step.inputs.xs, *step.outputs.ys])
    most = min(
        _LONGEST_CHUNK,
        power_of_two(length),
        (_HELD_REGISTERS - of_consts) // max(1, len(fullest.reused)),
        _CHUNK_INSTRUCTIONS // len(fullest.program.operations),
        _CHUNK_BYTES // max(1, 4 * max(WARP, spread) * sum(map(power_of_two, streams))),
    )
    return power_of_two(max(1, most) + 1) // 2


@dataclasses.dataclass(frozen=True)
class Problem:
    """A launch's arrays. An axis of length 1 broadcasts.

    Consts and carries are `[segments, groups, batch, ...]`. `xs` and `ys` are `[groups, batch, ...]`, with time among
    the later axes. Saved states are `[groups, batch, chunks, ...]`.
    """

    step: Step
    length: int
    reverse: bool
    time_axis: int  # as `scan` takes it
    chunk: int
    inputs: Inputs[jax.ShapeDtypeStruct]
    outputs: Outputs[jax.ShapeDtypeStruct]

    @property
    def chunks(self) -> int:
        return ceil_div(self.length, self.chunk)

    @property
    def segments(self) -> int:
        return self.outputs.carry[0].shape[SEGMENT]

    @property
    def segment_chunks(self) -> int:
        return ceil_div(self.chunks, self.segments)

    @functools.cached_property
    def lanes(self) -> Shape:
        """From the arrays, because a device may hold only some of the step's lanes."""
        sizes = dict(enumerate(self.outputs.carry[0].shape[:OUTER_LANES]))
        for number, t in zip(self.step.outputs.carry, self.outputs.carry, strict=True):
            sizes.update(zip(self.roles(number), t.shape[OUTER_LANES:], strict=True))
        return tuple(sizes[lane] for lane in range(OUTER_LANES + len(self.step.sized.axes.lanes)))

    def roles(self, number: int) -> list[Role]:
        """Of one of the step's arrays, with the lanes numbered as in a launch."""
        return [role + OUTER_LANES if role >= 0 else role for role in self.step.sized.axes.roles[number]]


def time_position(time_axis: int, ndim: int) -> int:
    """Where time goes among the `ndim` axes of one step's array. Arrays that the user never sees may have few."""
    return min(time_axis, ndim) if time_axis >= 0 else max(0, ndim + 1 + time_axis)


def limit(problem: Problem) -> str | None:
    if max(problem.length, math.prod(problem.lanes) // WARP * problem.step.sized.least_spread) > _MOST_POSITIONS:
        return f"the kernels take up to {_MOST_POSITIONS:,} steps, and as many warps of lanes"
    return None


@dataclasses.dataclass(frozen=True)
class Plan[Code: Pass]:
    problem: Problem
    code: Code
    saves: bool  # whether a forward pass saves the state before each chunk
    tile: Shape
    stages: int  # the chunks that shared memory has room for: one in use, and the others on their way

    @property
    def spread(self) -> int:
        return self.code.spread

    @property
    def workers(self) -> int:
        """The threads that compute. They are whole warps, and if they exchange through shared memory, all of them."""
        return max(WARPGROUP if self.spread > WARP else WARP, self.spread * math.prod(self.tile))

    @property
    def threads(self) -> int:
        return max(WARPGROUP, self.workers)

    @property
    def movers(self) -> int:
        """The last threads of a block, which copy boxes. Where some warps have no lanes, those do it alone."""
        return self.threads // 2 if self.workers < self.threads else self.threads

    @property
    def grid(self) -> Shape:
        return tuple(map(ceil_div, self.problem.lanes, self.tile))

    @property
    def blocks(self) -> int:
        return math.prod(self.grid)

    # The layout of each array. None is for one that the kernel does not touch.

    def _layout(self, like: jax.ShapeDtypeStruct, roles: Sequence[Role], steps: int = 1) -> Layout:
        run = self.problem.step.sized.run(self.spread)

        def axis(role: Role, size: int) -> Axis:
            if role == TIME:
                return Axis(TIME, size, steps, steps)
            if role == ROW and self.spread > 1:
                return Axis(ROW, size, self.spread * run, run)
            return Axis(role, size, self.tile[role]) if role >= 0 else Axis(HELD, size, power_of_two(size), size)

        is_complex = like.dtype == np.complex64
        sizes = (*like.shape, 2) if is_complex else like.shape
        axes = tuple(axis(role, size) for role, size in zip(roles, sizes, strict=True) if role == TIME or size > 1)
        present = {SEGMENT if own.role == TIME else own.role for own in axes}
        shared = tuple(lane for lane, size in enumerate(self.problem.lanes) if size > 1 and lane not in present)
        return Layout(like.shape, _FLOAT32 if is_complex else like.dtype, axes, shared, is_complex=is_complex)

    def _state(self, number: int, like: jax.ShapeDtypeStruct) -> Layout:
        return self._layout(like, [SEGMENT, GROUP, BATCH, *self.problem.roles(number)])

    def _stream(self, number: int, like: jax.ShapeDtypeStruct) -> Layout:
        roles = self.problem.roles(number)
        in_step = like.ndim - len([GROUP, BATCH, TIME])
        roles.insert(time_position(self.problem.time_axis, in_step), TIME)
        return self._layout(like, [GROUP, BATCH, *roles], self.problem.chunk)

    def _read_stream(self, number: int, like: jax.ShapeDtypeStruct) -> Layout:
        """An asynchronous copy moves 4 bytes or more, so XLA widens a 16-bit array whose lines are odd."""
        layout = self._stream(number, like)
        return layout if layout.vector * layout.dtype.itemsize >= 4 else dataclasses.replace(layout, dtype=_FLOAT32)

    def _saved(self, number: int, like: jax.ShapeDtypeStruct) -> Layout:
        shape = *like.shape[GROUP:OUTER_LANES], self.problem.chunks, *like.shape[OUTER_LANES:]
        return self._layout(
            jax.ShapeDtypeStruct(shape, state_dtype(like.dtype)), [GROUP, BATCH, TIME, *self.problem.roles(number)]
        )

    def _state_gradient(self, number: int, like: jax.ShapeDtypeStruct) -> Layout:
        """Each lane writes its own term, along more axes in front, and XLA adds them."""
        layout = self._state(number, like)
        more = [Axis(lane, self.problem.lanes[lane], self.tile[lane]) for lane in layout.shared_lanes]
        return Layout((*(axis.size for axis in more), *layout.shape), _FLOAT32, (*more, *layout.axes), ())

    def _stream_gradient(self, number: int, like: jax.ShapeDtypeStruct) -> Layout:
        """If lanes share the input, each block writes the sum over its own, and XLA adds those."""
        layout = self._stream(number, like)
        if not layout.shared_lanes:
            return layout
        more = [Axis(lane, self.grid[lane], 1) for lane in layout.shared_lanes]
        bits = sorted(bit for lane in layout.shared_lanes for bit in self._bits_of(lane))
        return Layout(
            (*(axis.size for axis in more), *layout.shape),
            _FLOAT32,
            (*more, *layout.axes),
            layout.shared_lanes,
            lane_bits=tuple(bit for bit in bits if bit < WARP),
            warp_bits=tuple(bit for bit in bits if bit >= WARP),
            is_summed=True,
            is_complex=layout.is_complex,
        )

    def _bits_of(self, lane: int) -> list[int]:
        """A worker's number has its part of a lane in the lowest bits, and then the lanes, the last one first."""
        lowest = self.spread * math.prod(self.tile[lane + 1 :])
        return [lowest << n for n in range(self.tile[lane].bit_length() - 1)]

    @staticmethod
    def _each(
        layout: Callable[[int, jax.ShapeDtypeStruct], Layout],
        numbers: Sequence[int],
        types: Sequence[jax.ShapeDtypeStruct],
        used: Sequence[passes.Numbers | None],
    ) -> list[Layout | None]:
        return [None if own is None else layout(n, t) for n, t, own in zip(numbers, types, used, strict=True)]

    @functools.cached_property
    def inputs(self) -> Inputs[Layout | None]:
        """The backward pass reads `saved` in place of the carry."""
        numbers, types, used = self.problem.step.inputs, self.problem.inputs, self.code.inputs
        carry = [None] * len(used.carry) if isinstance(self.code, BackwardPass) else used.carry
        return Inputs(
            self._each(self._state, numbers.consts, types.consts, used.consts),
            self._each(self._state, numbers.carry, types.carry, carry),
            self._each(self._read_stream, numbers.xs, types.xs, used.xs),
        )

    @functools.cached_property
    def saved(self) -> list[Layout | None]:
        is_used = self.saves or isinstance(self.code, BackwardPass)
        used = [own if is_used else None for own in self.code.inputs.carry]
        return self._each(self._saved, self.problem.step.outputs.carry, self.problem.outputs.carry, used)

    @functools.cached_property
    def outputs(self) -> Outputs[Layout | None]:
        """Those that a forward pass writes, or the cotangents that a backward pass reads."""
        numbers, types = self.problem.step.outputs, self.problem.outputs
        used = self.code.cotangents if isinstance(self.code, BackwardPass) else self.code.outputs
        stream = self._read_stream if isinstance(self.code, BackwardPass) else self._stream
        carry = self._each(self._state, numbers.carry, types.carry, used.carry)
        return Outputs(carry, self._each(stream, numbers.ys, types.ys, used.ys))

    @functools.cached_property
    def gradients(self) -> Inputs[Layout | None]:
        assert isinstance(self.code, BackwardPass)
        numbers, types, used = self.problem.step.inputs, self.problem.inputs, self.code.gradients
        return Inputs(
            self._each(self._state_gradient, numbers.consts, types.consts, used.consts),
            self._each(self._state_gradient, numbers.carry, types.carry, used.carry),
            self._each(self._stream_gradient, numbers.xs, types.xs, used.xs),
        )

    # Shared memory has `stages` boxes for each array that is read, two for each that is written, and then the exchange.

    @property
    def stage_bytes(self) -> int:
        read = [*self.inputs.xs, *([*self.saved, *self.outputs.ys] if isinstance(self.code, BackwardPass) else [])]
        return sum(layout.box_bytes for layout in read if layout)

    @property
    def _written_bytes(self) -> int:
        written = self.gradients.xs if isinstance(self.code, BackwardPass) else [*self.saved, *self.outputs.ys]
        return sum(layout.box_bytes * layout.copies for layout in written if layout)

    @property
    def traffic(self) -> float:
        """In bytes for a lane's chunk. A block's part of a sum is written, and then XLA reads it."""
        is_backward = isinstance(self.code, BackwardPass)
        streams = [*self.inputs.xs, *self.outputs.ys, *(self.gradients.xs if is_backward else [])]
        own = sum(layout.box_bytes for layout in streams if layout and not layout.shared_lanes)
        summed = sum(layout.box_bytes for layout in streams if layout and layout.is_summed)
        return (own + 2 * summed) / math.prod(self.tile)

    @functools.cached_property
    def exchanged(self) -> int:
        """The most values that a thread gives to other warps at once."""
        if self.spread <= WARP:
            return 0
        operations = self.code.program.operations
        given = {op.operands[0] for op in operations if op.name in EXCHANGES}
        return min(len(given), _MOST_EXCHANGED)

    @property
    def needs(self) -> Needs:
        exchange = 2 * self.exchanged * self.threads * 4
        return Needs(self.stages * self.stage_bytes + 2 * self._written_bytes + exchange)


def state_dtype(dtype: np.dtype) -> np.dtype:
    """A 16-bit carry is float32 between steps, and is saved so."""
    return dtype if dtype == np.int32 else _FLOAT32


def _spread(card: Card, problem: Problem) -> int:
    """With few lanes, a step is as long as a thread's instructions, so more threads share each row."""
    sized = problem.step.sized
    spread = sized.least_spread
    lanes = math.prod(problem.lanes)
    most = min(MOST_SPREAD, card.multiprocessors * WARPGROUP // lanes) if sized.has_long_row else 1
    while 2 * spread <= most and sized.run(spread) > 1:
        spread *= 2
    return spread


def _tile(lanes: Shape, room: int, longest_line: int) -> Shape:
    """Takes as much as it can of the last lanes, whose elements are most likely neighbours in memory."""
    extents = [1] * len(lanes)
    for lane in range(len(lanes) - 1, SEGMENT, -1):
        extents[lane] = min(room, longest_line, power_of_two(lanes[lane]))
        room //= extents[lane]
    return tuple(extents)


def _plan[Code: Pass](card: Card, problem: Problem, code: Code, saves: bool) -> Plan[Code]:
    def with_tile(workers: int, longest_line: int) -> Plan[Code]:
        return Plan(problem, code, saves, _tile(problem.lanes, max(1, workers // code.spread), longest_line), stages=2)

    def candidate(workers: int) -> Plan[Code]:
        """Short lines leave room for other lanes. If those share an input, a block sums more of its gradient."""
        long, short = with_tile(workers, workers), with_tile(workers, _SHORT_LINE)
        saves_traffic = short.traffic < _WORTH_SHORT_LINES * long.traffic
        return short if saves_traffic and short.blocks <= long.blocks else long

    def rounds(plan: Plan[Code]) -> int:
        return ceil_div(plan.blocks, card.multiprocessors)

    def cost(plan: Plan[Code]) -> float:
        """The lanes of the busiest multiprocessor. A larger tile has longer lines, so it wins a near tie."""
        lanes = rounds(plan) * (math.prod(plan.tile) + _BLOCK_THREADS / code.spread)
        # Of blocks that run one after another, none hides the wait for the next one's first chunk.
        runs_alone = rounds(plan) > 1 and 2 * plan.needs.shared_bytes > card.shared_bytes
        return 1.25 * lanes if runs_alone else lanes

    plans = list(map(candidate, (WARPGROUP, WARPGROUP // 2, WARP)))
    fitting = [plan for plan in plans if not card.lacks(plan.needs)] or plans[-1:]
    plan = min(fitting, key=cost)
    if not plan.stage_bytes:
        return plan
    resident = min(rounds(plan), _MOST_RESIDENT)
    spare = (card.shared_bytes - 2 * RESERVED_BYTES * resident) // resident - plan.needs.shared_bytes
    ahead = min(ceil_div(_BYTES_IN_FLIGHT, resident * plan.stage_bytes), 1 + spare // plan.stage_bytes)
    return dataclasses.replace(plan, stages=max(2, min(1 + ahead, _MOST_STAGES, problem.segment_chunks + 1)))


@functools.lru_cache(maxsize=256)
def forward(card: Card, problem: Problem, is_wanted: Outputs[bool], *, saves: bool) -> Plan[Pass]:
    """A pass that saves has every carry, since it cannot know which of them the backward pass will need."""
    if saves:
        is_wanted = is_wanted._replace(carry=(True,) * len(is_wanted.carry))
    code = passes.forward(problem.step, _spread(card, problem), is_wanted, differentiated=saves)
    return _plan(card, problem, code, saves)


@functools.lru_cache(maxsize=256)
def backward(card: Card, problem: Problem, is_wanted: Inputs[bool], has_cotangent: Outputs[bool]) -> Plan[BackwardPass]:
    code = passes.backward(problem.step, _spread(card, problem), is_wanted, has_cotangent)
    return _plan(card, problem, code, saves=False)

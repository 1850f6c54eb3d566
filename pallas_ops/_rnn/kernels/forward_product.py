"""The forward pass's product, `h @ recurrent_kernel`, across a team.

Each warp needs the whole `h` of its sequences, so every thread sends its units to every block, as operands. With
several splits, warps multiply a part of `h` each, and add up their sums through shared memory.

In float32, one fixed scale suits nearly every `h`. A thread notes if its own is too large or too small for that, and
its team then runs again in a second launch, in which each warp scales each sequence anew in every step. That makes a
step longer, so the first launch does without. The other teams leave the second launch at once.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Int, Pointer, Registers
from pallas_ops._core.trees import PyTree
from pallas_ops._rnn.cell import THREAD_UNITS
from pallas_ops._rnn.kernels import scaling, tensor_cores
from pallas_ops._rnn.kernels.fragments import Fragments
from pallas_ops._rnn.kernels.launch import Context, launch
from pallas_ops._rnn.kernels.ownership import Owner
from pallas_ops._rnn.kernels.tensor_cores import Accumulator
from pallas_ops._rnn.masking import select
from pallas_ops._rnn.tiling import QUAD, Plan

_FIXED_SCALE = 2.0**8
# The scaled magnitudes that float16 holds with all of its digits.
_SMALLEST = 2.0**-13
_LARGEST = 2.0**15
# A product, with its scales, is larger than this unless the whole `h` is about that small. One small unit does no harm.
_SMALL_PRODUCT = 2.0**8
_EVERY_LANE = 1, 2, 4, 8, 16  # the bits in which the numbers of a warp's lanes differ

type Misfit = jax.Array | None  # a float32 that is 1 once the fixed scale has failed, or None if there is no such scale


class Update[State](NamedTuple):
    """What a thread makes of one step."""

    state: State
    h: Registers[jax.Array]  # [sequence, unit]
    write: Callable[[], None]  # stores the step's results


class Ready[State, Inputs](NamedTuple):
    """What a thread has when a step starts."""

    state: State
    inputs: Inputs
    products: Registers[jax.Array]  # [sequence, unit, gate], still to be multiplied by `ForwardProduct.unscales`
    misfit: Misfit


def launch_forward[Inputs, Outputs](
    plan: Plan, kernel: Callable[[Context, Inputs, Outputs], Misfit], inputs: PyTree, outputs: PyTree
) -> PyTree:
    """As `launch`, for a kernel that returns its last `Ready.misfit`."""
    if not plan.layer.scaled:
        return launch(plan, kernel, inputs, outputs)
    warps = plan.team * plan.warps

    def first(context: Context, inputs: Inputs, results: tuple[Outputs, Pointer]) -> None:
        outputs, misfits = results
        thread = context.thread
        misfit = simt.across_lanes(kernel(context, inputs, outputs), _EVERY_LANE, jnp.maximum)
        assert misfit is not None
        own = misfits.at(thread.block, warps).at(thread.rank, plan.warps) + thread.warp
        simt.store(own, [misfit], thread.lane == 0)

    def second(context: Context, given: tuple[Inputs, Pointer], outputs: Outputs) -> None:
        inputs, misfits = given
        thread = context.thread
        own = misfits.at(thread.block, warps) + thread.lane
        loaded = [simt.load(own + start, 1, thread.lane < warps - start)[0] for start in range(0, warps, WARP)]
        has_misfit = simt.across_lanes(functools.reduce(jnp.maximum, loaded), _EVERY_LANE, jnp.maximum) > 0

        @simt.when(has_misfit)
        def _() -> None:
            kernel(context, inputs, outputs)

    results, misfits = launch(plan, first, inputs, (outputs, jax.ShapeDtypeStruct((plan.teams, warps), jnp.float32)))
    return launch(dataclasses.replace(plan, rescales=True), second, (inputs, misfits), results)


class ForwardProduct:
    def __init__(self, context: Context, owner: Owner, fragments: Fragments) -> None:
        self._plan = context.plan
        self._exchange = context.exchange
        self._split_sums = context.shared.split_sums.view(jnp.float32)
        self._owner = owner
        self._fragments = fragments
        self._tile_stride = self._plan.padded_hidden * self._plan.tile_sequences  # in the inbox
        self._has_fixed_scale = self._plan.layer.scaled and not self._plan.rescales
        self.no_misfit: Misfit = jnp.float32(0) if self._has_fixed_scale else None
        self.unscales = fragments.unscales  # what the products `[unit, gate]` must still be multiplied by
        self._scales = fragments.row_unscales  # what `h[unit]` is multiplied by first
        if self._has_fixed_scale and self._scales is not None:
            self._scales = self._scales.map(lambda scale: scale * _FIXED_SCALE)
            self.unscales = self.unscales.map(lambda unscale: unscale * (1 / _FIXED_SCALE))

    def prepare[State, Inputs](
        self, step: Int, update: Callable[[], Update[State]], read: Callable[[Int], Inputs], misfit: Misfit
    ) -> Ready[State, Inputs]:
        """Readies `step`, from an `update` that ends the one before. The whole team waits for `h`, so it goes first."""
        if self._plan.team == 1:  # There is no wait to fill, so the other work goes between the products.
            state, h, write = update()
            self._send(step, h)
            products = self._receive_and_multiply(step)
            inputs = read(step)
            write()
        else:

            def before_the_wait() -> tuple[State, Registers[jax.Array], Inputs]:
                state, h, write = update()
                self._send(step, h)
                self._owner.afterwards(write)  # The slopes' arithmetic would go ahead of the sends.
                return state, h, read(step)

            state, h, inputs = self._owner.if_has_column(before_the_wait)
            products = self._receive_and_multiply(step)
        return Ready(state, inputs, products, self._misfit(misfit, h, products))

    def _scaled(self, h: Registers[jax.Array]) -> Registers[jax.Array]:
        return h if self._scales is None else h.map(operator.mul, self._scales)

    def _misfit(self, before: Misfit, h: Registers[jax.Array], products: Registers[jax.Array]) -> Misfit:
        """After one more step's `h[sequence, unit]` and its products."""
        if before is None:
            return None
        for sequence, exists in enumerate(self._owner.exists):
            size = scaling.largest_magnitude(self._scaled(h.part(sequence)).flat)
            # Any gate's products show how large the whole `h` is.
            of_one_gate = products.part(sequence, slice(None), 0).flat
            has_small_products = scaling.largest_magnitude(of_one_gate) < _SMALL_PRODUCT
            is_small = (size > 0) & (size < _SMALLEST) & has_small_products
            before = jnp.where(exists & (is_small | (size > _LARGEST)), 1.0, before)
        return before

    def _send(self, step: Int, h: Registers[jax.Array]) -> None:
        """Gives `h[sequence, unit]` to the whole team. Only threads that own a column call it."""
        plan = self._plan
        owner = self._owner
        inbox = self._exchange.address(step)
        if plan.projects:  # Units past the last have weights of zero, which turn an infinite feature into NaN.
            h = select(owner.has_units, h)
        h = self._scaled(h)
        if plan.rescales:
            scales = scaling.scales_in_warp(owner, h)
            h = h.map(operator.mul, scales.reshape(-1, 1))
            first = self._unscales_in(inbox).at(owner.sequence_in_team, plan.team_warps) + owner.team_warp
            for own, scale in zip(plan.own_sequences, scales.flat, strict=True):
                target = first + own.offset * plan.team_warps
                self._exchange.send_once(step, target, scaling.inverse(scale), owner.quad)
        for sequence, own in enumerate(plan.own_sequences):
            place = owner.team_warp * plan.operand + tensor_cores.store_offset(owner, own.column)
            target = inbox + place + own.tile * self._tile_stride
            self._exchange.send(step, target, h.part(sequence).flat)

    def _unscales_in(self, inbox: Pointer) -> Pointer:
        return (inbox + self._plan.inbox_values).view(jnp.float32)

    def _receive_and_multiply(self, step: Int) -> Registers[jax.Array]:
        """Waits for the team's `h`, and returns the thread's products `[sequence, unit, gate]`, still scaled."""
        plan = self._plan
        gates = plan.layer.cell.gates
        inbox = self._exchange.receive(step)
        # Each split takes `depth` consecutive operands.
        first = inbox.at(self._owner.split, plan.depth * plan.operand)
        tiles = [first + tile * self._tile_stride for tile in range(plan.tiles)]
        slices = zip(*(tensor_cores.load_operands(self._owner, tile, plan.depth) for tile in tiles), strict=True)

        # These loops run at trace time: registers cannot be indexed at run time.
        sums = Registers.tabulate((plan.tiles, gates), lambda *_: Accumulator(inbox.dtype, pairs=plan.pairs_operands))
        for k, operands in enumerate(slices):
            if k % 2 == 0:  # One load serves two slices.
                unscales = self._load_two_unscales(inbox, k) if plan.rescales else None
            for gate in range(gates):
                fragment = self._fragments.get(k, gate)  # It may come from memory, so all tiles use it at once.
                for tile, operand in enumerate(operands):
                    if unscales is None:
                        sums[tile, gate].add(fragment, operand, part=k % plan.accumulators)
                    else:
                        sums[tile, gate].add_unscaled(fragment, operand, unscales.part(tile, slice(None), k % 2).flat)

        products = Registers.tabulate(
            (plan.tiles, plan.columns, THREAD_UNITS, gates),
            lambda tile, column, unit, gate: sums[tile, gate].total(unit, column),
        )
        if plan.splits > 1:
            products = self._add_splits(products)
        return products.reshape(-1, THREAD_UNITS, gates)

    def _load_two_unscales(self, inbox: Pointer, k: int) -> Registers[jax.Array]:
        """Those of slices `k` and `k + 1` for the sequences in this lane's columns, as `[tile, column, slice]`."""
        plan = self._plan
        owner = self._owner
        first = self._unscales_in(inbox).at(owner.quad_lane, plan.team_warps).at(owner.split, plan.depth) + k
        offsets = range(0, plan.team_sequences, QUAD)
        loaded = [value for offset in offsets for value in simt.load(first + offset * plan.team_warps, 2)]
        return Registers(loaded, (plan.tiles, plan.columns, 2))

    def _add_splits(self, shares: Registers[jax.Array]) -> Registers[jax.Array]:
        """From this split's share of `[tile, column, unit, gate]`, the totals `[tile, unit, gate]` of its own column.

        Shared memory holds them as `[tile, column, vector, thread]`. A `sync_block` completes that. The next exchange
        frees it, because only threads that send read it.
        """
        plan = self._plan
        owner = self._owner
        thread = owner.thread
        per_column = THREAD_UNITS * plan.layer.cell.gates
        vector = 4 if per_column % 4 == 0 else 2  # floats in one access
        vectors = per_column // vector
        vector_stride = plan.threads * vector
        column_stride = vectors * vector_stride

        # Threads lie side by side, which avoids bank conflicts.
        own_slot = self._split_sums.at(thread.index, vector)
        for number, values in enumerate(shares.reshape(-1, vector)):
            simt.store(own_slot + number * vector_stride, values.flat)
        simt.sync_block()

        # The threads with the same units are one split's threads apart.
        split_threads = plan.threads // plan.splits
        first = self._split_sums.at(thread.index & (split_threads - 1), vector).at(owner.column, column_stride)

        def load_share(tile: int, split: int) -> list[jax.Array]:
            start = first + (tile * plan.columns * column_stride + split * split_threads * vector)
            slots = [start + number * vector_stride for number in range(vectors)]
            return [value for slot in slots for value in simt.load(slot, vector, owner.has_column)]

        totals = []
        for tile in range(plan.tiles):
            totals += tensor_cores.sum_each(load_share(tile, split) for split in range(plan.splits))
        return Registers(totals, (plan.tiles, THREAD_UNITS, -1))

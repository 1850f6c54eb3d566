"""The weights as tensor-core fragments: how XLA arranges them before a launch, and where a thread then keeps them.

A warp's fragments are `[k, gate]`, where `k` counts the `Plan.depth` slices of 16 that it multiplies:

- Forward, a slice is 16 units of `h`. Every fragment gives the warp's own units, and splits share out the slices.
- Backward, `k` is `[receiver, warp]`. A fragment takes the gradients of that warp of its own block, and gives a share
  of the gradient of 16 units of the receiving block. Splits share out the receivers.

A projection's fragments follow, as further slices forward and as one more receiver backward.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Registers, Word
from pallas_ops._rnn.arrays import Weights
from pallas_ops._rnn.cell import THREAD_UNITS
from pallas_ops._rnn.kernels import scaling
from pallas_ops._rnn.kernels.ownership import Owner
from pallas_ops._rnn.tiling import FRAGMENT_ELEMENTS, QUAD, QUADS, Plan

_HARMLESS_SHORTFALL = 8  # binary orders of magnitude between two rows
_MOST_SHORTFALL = 100  # Its power of two is a normal number.
_MOST_OUTLYING = 52  # binary orders of magnitude between two columns. Each operand of a product has room for half.


class Arranged[Leaf](NamedTuple):
    """In 16 bits there are only the fragments."""

    fragments: Leaf  # [groups, block, fragment, thread, 8], so that a warp's load of one is consecutive
    unscales: Leaf | None = None  # [groups, gates * H], of each column of the recurrent weights
    row_unscales: Leaf | None = None  # [groups, H], of each of their rows on top
    largest_by_feature: Leaf | None = None  # [groups, features], what each row of a projection was scaled for


def arrange(plan: Plan, weights: Weights[jax.Array]) -> Arranged[jax.Array]:
    recurrent = weights.recurrent_kernel
    kernel = weights.kernel if plan.projects else None
    if not plan.layer.scaled:
        return Arranged(_fragments(plan, recurrent, kernel))

    shortfalls = _shortfalls(jnp.abs(recurrent).max(2))
    # A row of zeros multiplies nothing, so its unit may be as large as it likes.
    row_unscales = jnp.where((recurrent == 0).all(2), 0, scaling.power_of_two(-shortfalls))
    recurrent = recurrent * scaling.power_of_two(shortfalls)[:, :, None]
    largest = jnp.abs(recurrent).max(1)
    largest_by_feature = None
    if kernel is not None and plan.backward:
        scales = _shared_scales(largest)
        common_scale = scaling.scale_for((largest * scales).max(1))
        row_unscales = row_unscales * scaling.inverse(common_scale)[:, None]
        recurrent = recurrent * common_scale[:, None, None]
        kernel = kernel * scales[:, None, :]
    else:
        scales = scaling.scale_for(largest)
    if kernel is not None:
        largest_by_feature = jnp.abs(kernel).max(2)
        kernel = kernel * scaling.scale_for(largest_by_feature)[:, :, None]
    fragments = _fragments(plan, recurrent * scales[:, None, :], kernel)
    return Arranged(fragments, scaling.inverse(scales), row_unscales, largest_by_feature)


def _shortfalls(largest: jax.Array) -> jax.Array:
    """By how many binary orders of magnitude each row is too small beside the usual one.

    Such a row may belong to a unit that is as much too large, and would wipe out the others that share its scale. So
    the row is scaled up, and the unit down.
    """
    exponents = scaling.exponent(largest)
    counts = jnp.maximum((largest > 0).sum(1, keepdims=True, dtype=jnp.int32), 1)
    usual = jnp.where(largest > 0, exponents, 0).sum(1, keepdims=True, dtype=jnp.int32) // counts
    return jnp.clip(usual - exponents - _HARMLESS_SHORTFALL, 0, _MOST_SHORTFALL)


def _shared_scales(largest: jax.Array) -> jax.Array:
    """For the columns of both weights, since a backward pass multiplies both by the same gradients.

    Those take on the unscales, and one far larger than the others would wipe them out for the projection. So a column
    that stands out is brought only halfway to the usual size.
    """
    exponents = scaling.exponent(largest)
    exponents = jnp.maximum(exponents, exponents.max(1, keepdims=True) - _MOST_OUTLYING)
    usual = exponents.sum(1, keepdims=True, dtype=jnp.int32) // largest.shape[1]
    return scaling.power_of_two(-(jnp.maximum(exponents - usual, 0) // 2))


def _fragments(plan: Plan, recurrent: jax.Array, kernel: jax.Array | None) -> jax.Array:
    matrix = _as_operands(plan, recurrent, plan.padded_hidden)
    if kernel is not None:
        matrix = jnp.concatenate([matrix, _as_operands(plan, kernel, plan.projected_features)], 1)
    return _in_fragments(plan, matrix)


def _as_operands(plan: Plan, matrix: jax.Array, rows: int) -> jax.Array:
    """Narrows and pads a matrix to `[groups, rows, gates, padded_hidden]`."""
    layer = plan.layer
    by_gate = matrix.astype(layer.operand_dtype).reshape(layer.groups, -1, layer.cell.gates, layer.hidden)
    return jnp.pad(by_gate, [(0, 0), (0, rows - matrix.shape[1]), (0, 0), (0, plan.padded_hidden - layer.hidden)])


def _in_fragments(plan: Plan, matrix: jax.Array) -> jax.Array:
    """Cuts the axes of `[groups, rows, gates, padded_hidden]` into named digits, and puts those in a thread's order."""
    # The 16 units that a fragment gives: each quad of lanes gets two neighbours.
    given = {"quad": QUADS, "unit": THREAD_UNITS}
    # The 16 that it sums over: of each half, each lane of a quad holds a pair in one word.
    summed = {"half": 2, "quad_lane": QUAD, "pair": 2}
    if plan.backward:
        rows = {"split": plan.splits, "receiver": -1, "unit_warp": plan.unit_warps, **given}
        columns = {"block": plan.team, "k": plan.unit_warps, **summed}
        fragment = ["receiver", "k", "gate"]
    else:
        rows = {"split": plan.splits, "k": -1, **summed}
        columns = {"block": plan.team, "unit_warp": plan.unit_warps, **given}
        fragment = ["k", "gate"]
    thread = ["split", "unit_warp", "quad", "quad_lane"]
    element = ["half", "unit", "pair"]  # as `simt.mma` takes its left operand

    sizes = {"group": plan.layer.groups, **rows, "gate": plan.layer.cell.gates, **columns}
    order = ["group", "block", *fragment, *thread, *element]
    digits = matrix.reshape(*sizes.values()).transpose([list(sizes).index(name) for name in order])
    return digits.reshape(plan.layer.groups, plan.team, -1, plan.threads, FRAGMENT_ELEMENTS)


class Fragments:
    """A thread's fragments: in registers as far as they go, then in shared memory, and any left in the L2 cache.

    The three kinds are interleaved, so that loads overlap products. A thread reads only what it stored itself, so no
    barrier is needed.
    """

    def __init__(self, owner: Owner, weights: Arranged[Pointer], shared: Pointer) -> None:
        plan = owner.plan
        thread = owner.thread
        self._gates = plan.layer.cell.gates
        # Of the recurrent weights' columns, as `[unit, gate]`.
        self.unscales: Registers = Registers.full((THREAD_UNITS, self._gates), 1.0)
        if weights.unscales is not None:
            self.unscales = owner.load_per_unit(weights.unscales, self._gates)
        self.row_unscales = None  # of its own units' rows, as `[unit]`
        if weights.row_unscales is not None:
            self.row_unscales = owner.load_per_unit(weights.row_unscales, 1).reshape(-1)

        numbers = range(plan.all_fragments)
        stride = plan.threads * FRAGMENT_ELEMENTS
        of_block = weights.fragments.at(owner.group * plan.team + thread.rank, len(numbers) * stride)
        first = of_block.at(thread.index, FRAGMENT_ELEMENTS)
        self._sources = [first + number * stride for number in numbers]

        # No step waits for a projection, so its fragments are the ones to leave the registers.
        may_leave = numbers[plan.fragments :] if plan.projects else numbers
        in_memory = _evenly_spaced(list(may_leave), plan.shared_fragments + plan.l2_fragments)
        in_l2 = _evenly_spaced(in_memory, plan.l2_fragments)
        in_shared = [number for number in in_memory if number not in in_l2]
        in_registers = [number for number in numbers if number not in in_memory]

        # The copies to shared memory go first, and are on their way while the registers load.
        first_slot = shared.view(first.dtype).at(thread.index, FRAGMENT_ELEMENTS)
        for count, number in enumerate(in_shared):
            slot = first_slot + count * stride
            simt.copy_async(slot, self._sources[number], FRAGMENT_ELEMENTS)
            self._sources[number] = slot
        simt.commit_copies()
        self._registers = {number: self._load(number) for number in in_registers}
        simt.wait_copies(0)

    def get(self, k: int, gate: int) -> list[Word]:
        """A fragment. One that is not in registers is loaded each time."""
        number = k * self._gates + gate
        return self._registers[number] if number in self._registers else self._load(number)

    def _load(self, number: int) -> list[Word]:
        return simt.load_words(self._sources[number], FRAGMENT_ELEMENTS)


def _evenly_spaced(items: list[int], count: int) -> list[int]:
    """`count` of `items`, ending with the last."""
    return [item for i, item in enumerate(items) if (i + 1) * count // len(items) > i * count // len(items)]

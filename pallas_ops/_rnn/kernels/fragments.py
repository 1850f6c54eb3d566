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
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Pointer, Word
from pallas_ops._rnn.arrays import Weights
from pallas_ops._rnn.kernels import scaling
from pallas_ops._rnn.kernels.ownership import Owner
from pallas_ops._rnn.layer import THREAD_UNITS
from pallas_ops._rnn.tiling import FRAGMENT_ELEMENTS, QUAD, Plan


class Arranged[Leaf](NamedTuple):
    fragments: Leaf  # [groups, block, fragment, thread, 8], so that a warp's load of one is consecutive
    largest: Leaf | None  # [groups, 1], the magnitude that the recurrent weights were scaled for, if they were
    largest_by_feature: Leaf | None  # [groups, features], the same for each row of a projection's weights


def arrange(plan: Plan, weights: Weights[jax.Array]) -> Arranged[jax.Array]:
    scaled = plan.layer.scaled
    kernel = weights.kernel if plan.projects else None
    largest = jnp.abs(weights.recurrent_kernel).max((1, 2))[:, None] if scaled else None
    largest_by_feature = jnp.abs(kernel).max(2) if scaled and kernel is not None else None
    matrix = _as_operands(plan, weights.recurrent_kernel, plan.padded_hidden, largest)
    if kernel is not None:
        matrix = jnp.concatenate([matrix, _as_operands(plan, kernel, plan.projected_features, largest_by_feature)], 1)
    return Arranged(_in_fragments(plan, matrix), largest, largest_by_feature)


def _as_operands(plan: Plan, matrix: jax.Array, rows: int, largest: jax.Array | None) -> jax.Array:
    """Scales, narrows and pads a matrix to `[groups, rows, gates, padded_hidden]`."""
    layer = plan.layer
    if largest is not None:
        matrix = matrix * scaling.scale_for(largest)[..., None]
    by_gate = matrix.astype(layer.operand_dtype).reshape(layer.groups, -1, layer.cell.gates, layer.hidden)
    return jnp.pad(by_gate, [(0, 0), (0, rows - matrix.shape[1]), (0, 0), (0, plan.padded_hidden - layer.hidden)])


def _in_fragments(plan: Plan, matrix: jax.Array) -> jax.Array:
    """Cuts the axes of `[groups, rows, gates, padded_hidden]` into named digits, and puts those in a thread's order."""
    # The 16 units that a fragment gives: each quad of lanes gets two neighbours.
    given = {"quad": WARP // QUAD, "unit": THREAD_UNITS}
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
        self.unscale: jax.Array | float = 1.0  # of the recurrent weights
        if weights.largest is not None:
            (self.unscale,) = scaling.load_unscales(weights.largest + owner.group, 1)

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

"""The recurrent weights as tensor-core fragments: how they are arranged, and where a thread keeps them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._rnn.reference import Weights
from pallas_ops._rnn.tiling import Plan

SCALED_EXPONENT = 14  # float32 values are scaled so that the largest is in [2^14, 2^15), the top of float16's range.


class Arranged(NamedTuple):
    fragments: Any  # [groups, rank, fragment, thread, 8]
    size: Any  # [groups, 1], the magnitude that the recurrent weights were scaled for, if they were
    row_sizes: Any  # [groups, features], the same for each row of a projection's weights


def scale_for(largest: jax.Array) -> jax.Array:
    """The power of two that brings a float32 magnitude to `SCALED_EXPONENT`. It and its inverse are normal numbers."""
    exponent = jnp.maximum(jax.lax.bitcast_convert_type(largest, jnp.int32) & (0xFF << 23), (SCALED_EXPONENT + 1) << 23)
    return jax.lax.bitcast_convert_type((254 << 23) - exponent + (SCALED_EXPONENT << 23), jnp.float32)


def inverse(scale: jax.Array) -> jax.Array:
    """The exact reciprocal of a power of two."""
    return jax.lax.bitcast_convert_type((254 << 23) - jax.lax.bitcast_convert_type(scale, jnp.int32), jnp.float32)


def unscales(sizes: Pointer, count: int, where: Scalar = True) -> list[Scalar]:
    """The factors that undo the scaling for some consecutive sizes."""
    return [inverse(scale_for(size)) for size in simt.load(sizes, count, where)]


def _padded(plan: Plan, matrix: jax.Array, rows: int, size: jax.Array | None) -> jax.Array:
    layer = plan.layer
    matrix = matrix if size is None else matrix * scale_for(size)[..., None]
    by_gate = matrix.astype(layer.operand_dtype).reshape(layer.groups, -1, layer.cell.gates, layer.hidden)
    return jnp.pad(by_gate, [(0, 0), (0, rows - matrix.shape[1]), (0, 0), (0, plan.padded_hidden - layer.hidden)])


def arrange(plan: Plan, weights: Weights) -> Arranged:
    """Forward, a warp's fragments are ordered by 16 input units and then by gate, and those of a projection follow.

    Backward, they are ordered by the block that the result is for, then by 16 of its own block's units, then by gate.
    A projection counts as one more block.
    """
    layer, gates = plan.layer, plan.layer.cell.gates
    size = jnp.abs(weights.recurrent_kernel).max((1, 2))[:, None] if layer.scaled else None
    row_sizes = jnp.abs(weights.kernel).max(2) if layer.scaled and plan.projected else None
    padded = _padded(plan, weights.recurrent_kernel, plan.padded_hidden, size)
    if plan.projected:
        padded = jnp.concatenate([padded, _padded(plan, weights.kernel, plan.projected, row_sizes)], 1)
    # A fragment's rows are (r, i) and its columns (h, c, e); `simt.mma` wants (h, i, e) in lane (r, c).
    rows, columns = (8, 2), (2, 4, 2)
    shape: tuple[int, ...]
    if plan.backward:
        shape = (plan.splits, -1, plan.unit_warps, *rows, gates, plan.team, plan.unit_warps, *columns)
        order = "gspuriwbkhce->gbpkwsurchie"
    else:
        shape = (plan.splits, -1, *columns, gates, plan.team, plan.unit_warps, *rows)
        order = "gskhcewburi->gbkwsurchie"
    arranged = jnp.einsum(order, padded.reshape(layer.groups, *shape))
    return Arranged(arranged.reshape(layer.groups, plan.team, -1, plan.threads, 8), size, row_sizes)


def _spread(items: list[int], count: int) -> list[int]:
    """`count` of `items`, evenly spaced and ending with the last."""
    return [item for i, item in enumerate(items) if (i + 1) * count // len(items) > i * count // len(items)]


class Fragments:
    """A thread's fragments: in registers as far as they go, then in shared memory, and any left in the L2 cache.

    The three kinds are interleaved, so that loads overlap products. A thread reads only what it stored itself.
    """

    def __init__(self, plan: Plan, thread: simt.Thread, group: Scalar, weights: Arranged, shared: Pointer) -> None:
        arranged, stride, every = weights.fragments, plan.threads * 8, list(range(plan.all_fragments))
        self.unscale = unscales(weights.size + group, 1)[0] if weights.size else 1.0
        first = arranged.at(group * plan.team + thread.rank, len(every) * stride).at(thread.index, 8)
        self.sources = [first + number * stride for number in every]
        # No step waits for a projection, so its fragments are the first to leave the registers.
        leaving = every[plan.fragments :] if plan.projected else every
        loaded = _spread(leaving, max(0, len(every) - plan.held))
        cached = _spread(loaded, plan.cached)
        own = shared.view(arranged.dtype).at(thread.index, 8)
        for place, number in enumerate(number for number in loaded if number not in cached):
            simt.copy_async(own + place * stride, self.sources[number], 8)
            self.sources[number] = own + place * stride
        simt.commit_copies()
        self.held = {number: simt.load_words(self.sources[number], 8) for number in every if number not in loaded}
        simt.wait_copies(0)

    def __getitem__(self, number: int) -> list[Scalar]:
        return self.held.get(number) or simt.load_words(self.sources[number], 8)

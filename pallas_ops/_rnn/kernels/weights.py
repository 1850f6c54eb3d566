"""The recurrent weights as tensor-core fragments: how they are arranged, and where a thread keeps them."""

import jax
import jax.numpy as jnp

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._rnn.tiling import Plan

SCALED_EXPONENT = 14  # float32 values are scaled so that the largest is in [2^14, 2^15), the top of float16's range.


def scale_for(largest: jax.Array) -> jax.Array:
    """The power of two that brings a float32 magnitude to `SCALED_EXPONENT`. It and its inverse are normal numbers."""
    exponent = jnp.maximum(jax.lax.bitcast_convert_type(largest, jnp.int32) & (0xFF << 23), (SCALED_EXPONENT + 1) << 23)
    return jax.lax.bitcast_convert_type((254 << 23) - exponent + (SCALED_EXPONENT << 23), jnp.float32)


def inverse(scale: jax.Array) -> jax.Array:
    """The exact reciprocal of a power of two."""
    return jax.lax.bitcast_convert_type((254 << 23) - jax.lax.bitcast_convert_type(scale, jnp.int32), jnp.float32)


def arrange(plan: Plan, recurrent_kernel: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """Returns the weights as `[groups, rank, fragment, thread, 8]`, and the factor `[groups]` that undoes any scaling.

    Forward, a warp's fragments are ordered by 16 input units and then by gate. Backward, they are ordered by the
    block that the result is for, then by 16 of its own block's units, then by gate.
    """
    layer, gates, unscale = plan.layer, plan.layer.cell.gates, None
    if layer.scaled:
        scale = scale_for(jnp.abs(recurrent_kernel).max((1, 2)))
        recurrent_kernel, unscale = recurrent_kernel * scale[:, None, None], inverse(scale)
    extra = plan.padded_hidden - layer.hidden
    by_gate = recurrent_kernel.astype(layer.operand_dtype).reshape(layer.groups, layer.hidden, gates, layer.hidden)
    padded = jnp.pad(by_gate, [(0, 0), (0, extra), (0, 0), (0, extra)])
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
    return arranged.reshape(layer.groups, plan.team, plan.fragments, plan.threads, 8), unscale


def _spread(items: list[int], count: int) -> list[int]:
    """`count` of `items`, evenly spaced and ending with the last."""
    return [item for i, item in enumerate(items) if (i + 1) * count // len(items) > i * count // len(items)]


class Fragments:
    """A thread's fragments: in registers as far as they go, then in shared memory, and any left in the L2 cache.

    The three kinds are interleaved, so that loads overlap products. A thread reads only what it stored itself.
    """

    def __init__(self, plan: Plan, thread: simt.Thread, group: Scalar, arranged: Pointer, shared: Pointer) -> None:
        stride, every = plan.threads * 8, list(range(plan.fragments))
        first = arranged.at(group * plan.team + thread.rank, plan.fragments * stride).at(thread.index, 8)
        self.sources = [first + number * stride for number in every]
        loaded = _spread(every, max(0, plan.fragments - plan.held))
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

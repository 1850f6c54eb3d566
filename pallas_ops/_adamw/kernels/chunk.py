"""How a block finds its chunk in the plan's table, and how its threads share the chunk.

Threads take whole, aligned vectors side by side. What is left at either end, fewer than two vectors' worth, is the
*remainder*, of which a thread takes one element. Only a stack of tensors under `vmap` can leave any at the front.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._adamw.plan import SLOT_BITS, Plan, Row
from pallas_ops._core import simt
from pallas_ops._core.simt import Int, Pointer


class Access(NamedTuple):
    """A load or a store that a thread makes in each array."""

    start: jax.Array  # in the chunk
    exists: jax.Array


@dataclasses.dataclass(frozen=True)
class Chunk:
    plan: Plan
    group: Int
    slot: Int  # the leaf's position in the launch
    tag: Int
    number: Int  # among the chunks of its tensor
    length: Int  # zero in an idle block
    skipped_chunks: Int  # with `skipped_elements`, what precedes it in its array, which may not fit in 32 bits
    skipped_elements: Int
    vectors_start: Int  # the part of the chunk that is whole vectors
    vectors_end: Int

    def start(self, array: Pointer) -> Pointer:
        return array.at(self.skipped_chunks, self.plan.chunk) + self.skipped_elements

    def vectors(self, thread: simt.Thread, pass_number: Int = 0) -> list[Access]:
        """A thread's vectors in one pass. They are a block's width apart, so that each access is coalesced."""
        plan = self.plan
        stride = plan.threads * plan.vector
        first = self.vectors_start + thread.index * plan.vector + pass_number * (stride * plan.vectors)
        starts = [first + i * stride for i in range(plan.vectors)]
        return [Access(start, start < self.vectors_end) for start in starts]

    def remainder(self, thread: simt.Thread) -> Access:
        """A thread's element before the vectors, or else after them."""
        after_vectors = thread.index + (self.vectors_end - self.vectors_start)
        position = jnp.where(thread.index < self.vectors_start, thread.index, after_vectors)
        return Access(position, position < self.length)


def locate(thread: simt.Thread, table: Pointer, plan: Plan) -> Chunk:
    group, block = simt.divide(thread.block, plan.blocks) if plan.groups > 1 else (0, thread.block)
    row_words = len(Row._fields)
    row = Row(*simt.load(table.at(block >> plan.row_shift, row_words), row_words))
    last_length, slot = simt.divide(row.last_length_and_slot, 1 << SLOT_BITS)
    number = block - row.first_block
    is_whole = number < row.whole_chunks
    length = jnp.where(is_whole, plan.chunk, jnp.where(number == row.whole_chunks, last_length, 0))

    skipped_chunks: Int = number
    skipped_elements: Int = 0
    vectors_start: Int = 0
    if plan.groups > 1:
        # Each earlier group has `whole_chunks` chunks and `last_length` elements. `group * last_length` could overflow,
        # so every `plan.chunk` groups count as `last_length` more chunks.
        high, low = simt.divide(group, plan.chunk)
        skipped_chunks = number + group * row.whole_chunks + high * last_length
        skipped_elements = low * last_length
        to_alignment = (0 - skipped_elements) & (plan.vector - 1)
        vectors_start = jnp.minimum(to_alignment, length)
    vectors_end = vectors_start + ((length - vectors_start) & -plan.vector)
    return Chunk(
        plan, group, slot, row.tag, number, length, skipped_chunks, skipped_elements, vectors_start, vectors_end
    )

"""How a block finds its chunk in the plan's table, and how its threads share the chunk.

Threads take whole, aligned vectors side by side. What is left at either end, fewer than two vectors' worth, is the
*fringe*, of which a thread takes one element. Only a stack of tensors under `vmap` can leave any at the front.
"""

import dataclasses

import jax.numpy as jnp

from pallas_ops._adamw.plan import ROW_WORDS, SLOT_BITS, Plan
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar


@dataclasses.dataclass(frozen=True)
class Chunk:
    plan: Plan
    group: Scalar
    slot: Scalar  # the leaf's position in the launch
    tag: Scalar
    number: Scalar  # among the chunks of its tensor
    length: Scalar  # zero in an idle block
    skipped_chunks: Scalar  # with `skipped_elements`, what precedes it in its array, which may not fit in 32 bits
    skipped_elements: Scalar
    vectors_start: Scalar
    vectors_end: Scalar

    def start(self, array: Pointer) -> Pointer:
        start = array.at(self.skipped_chunks, self.plan.chunk)
        return start + self.skipped_elements

    def vectors(self, thread: simt.Thread, pass_: Scalar = 0) -> list[tuple[Scalar, Scalar]]:
        """Where each of a thread's vectors starts in the chunk, and whether it exists."""
        stride = self.plan.threads * self.plan.vector
        first = self.vectors_start + thread.index * self.plan.vector + pass_ * (stride * self.plan.vectors)
        starts = [first + i * stride for i in range(self.plan.vectors)]
        return [(start, start < self.vectors_end) for start in starts]

    def fringe(self, thread: simt.Thread) -> tuple[Scalar, Scalar]:
        """Where a thread's element of the fringe is in the chunk, and whether it exists."""
        behind = thread.index + (self.vectors_end - self.vectors_start)
        position = jnp.where(thread.index < self.vectors_start, thread.index, behind)
        return position, position < self.length


def locate(thread: simt.Thread, table: Pointer, plan: Plan) -> Chunk:
    group, block = simt.divide(thread.block, plan.blocks) if plan.groups > 1 else (0, thread.block)
    first_block, whole_chunks, packed, tag = simt.load(table.at(block >> plan.row_shift, ROW_WORDS), ROW_WORDS)
    remaining, slot = simt.divide(packed, 1 << SLOT_BITS)
    number = block - first_block
    length = jnp.where(number < whole_chunks, plan.chunk, jnp.where(number == whole_chunks, remaining, 0))

    front: Scalar
    skipped_chunks, skipped_elements, front = number, 0, 0
    if plan.groups > 1:
        high, low = simt.divide(group, plan.chunk)
        skipped_chunks, skipped_elements = number + group * whole_chunks + high * remaining, low * remaining
        front = jnp.minimum((0 - skipped_elements) & (plan.vector - 1), length)
    end = front + ((length - front) & -plan.vector)
    return Chunk(plan, group, slot, tag, number, length, skipped_chunks, skipped_elements, front, end)

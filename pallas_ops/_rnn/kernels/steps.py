"""The loop over time, which also tells each step about episode resets.

Reading a flag from memory in every step would cost a fifth of a small layer's step, so resets travel as bits. A word
serves 31 steps, and its last bit repeats the first of the next word, so that each step also sees the one after it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core.integers import ceil_div
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._rnn.kernels.ownership import Owner
from pallas_ops._rnn.reference import Sequences
from pallas_ops._rnn.tiling import Layer, Plan

_STEPS_PER_WORD = 31
THIS_STEP, NEXT_STEP = 1, 2


def _word_count(layer: Layer) -> int:
    return ceil_div(layer.steps, _STEPS_PER_WORD)


def reset_words(plan: Plan, data: Sequences, reverse: Any) -> jax.Array | None:
    """Packs `[groups, batch, steps]` flags into `[words, groups, batch]`, in the order of processing."""
    layer, resets, lengths = plan.layer, data.resets, data.lengths
    if resets is None:
        return None
    if lengths is not None:
        resets &= jnp.arange(layer.steps, dtype=jnp.int32)[None, None] < lengths[..., None]
    words = _word_count(layer)
    if reverse is None:
        flags = jnp.flip(resets, 2) if layer.reverse != plan.backward else resets
    else:
        flags = jnp.where(reverse[:, None, None] != int(plan.backward), jnp.flip(resets, 2), resets)
    flags = jnp.pad(flags, [(0, 0), (0, 0), (0, words * _STEPS_PER_WORD + 1 - layer.steps)])
    steps = jnp.arange(words)[:, None] * _STEPS_PER_WORD + jnp.arange(32)[None]
    bits = flags.at[..., steps].get(mode="promise_in_bounds").astype(jnp.int32)
    return jnp.moveaxis((bits << lax.broadcasted_iota(jnp.int32, bits.shape, 3)).sum(3, jnp.int32), 2, 0)


def run_steps(
    owner: Owner, words: Pointer | None, start: Callable[[Any], Any], step: Callable[[Scalar, Any, Any], Any]
) -> Any:
    """Runs `carried = start(resets)`, then `carried = step(number, resets, carried)` for every step.

    `resets` is None, or for each sequence a word with the bits `THIS_STEP` and `NEXT_STEP`.
    """
    layer = owner.plan.layer
    if words is None:
        unroll, carried = owner.plan.unroll, start(None)
        for number in range(layer.steps % unroll):
            carried = step(jnp.int32(number), None, carried)
        return lax.fori_loop(
            layer.steps % unroll, layer.steps, lambda n, own: step(n, None, own), carried, unroll=unroll
        )
    count = _word_count(layer)

    def load(word: Scalar) -> list[Scalar]:
        return [bits for (bits,) in owner.load(words.at(word, layer.groups * layer.batch), width=1)]

    def one_step(number: Scalar, state: Any) -> Any:
        resets, carried = state
        return [bits >> 1 for bits in resets], step(number, resets, carried)

    def one_word(word: Scalar, state: Any) -> Any:
        upcoming, first = load(jnp.minimum(word + 1, count - 1)), word * _STEPS_PER_WORD
        return upcoming, lax.fori_loop(first, jnp.minimum(first + _STEPS_PER_WORD, layer.steps), one_step, state)[1]

    resets = load(0)
    return lax.fori_loop(0, count, one_word, (resets, start(resets)))[1]

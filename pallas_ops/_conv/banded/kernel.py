"""A depthwise pass on the tensor cores: its target, its kernel gradient, or both from one read of the source.

A block owns a slab of channels and walks over tiles of pixels. Shared memory has a plane of sources and a plane of
targets for each channel, in either layout of the arrays. The planes of targets hold the partners first, and then the
results. Tiles come in through registers, where the next one waits during the products if there is room.

For the target, the block keeps a table of its bands, and any warp takes any run of lines. For the gradient, a warp
keeps the sums of the same channels and rows of taps in registers throughout, and stores them as one part.

The first barrier of a tile publishes its planes, and before the first tile the table and the zeros. With both roles, a
second lets the results replace the partners: it is a warp's own if each warp has whole channels. The last frees the
sources and publishes the results. A thread copies out the very places that it next fills with partners, so no barrier
comes between those two. One more at the end frees all of shared memory for the gradient's diagonals.
"""

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._conv.banded.convolve import Convolver
from pallas_ops._conv.banded.correlate import Correlator
from pallas_ops._conv.banded.plan import BATCH_WORDS, BandedPlan
from pallas_ops._conv.banded.staging import Move, Mover, Walk
from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar


def _body(plan: BandedPlan, thread: simt.Thread, inputs: Any, outputs: Any, shared: Pointer) -> None:
    work, tile, conv, walk = plan.work, plan.work.tile, plan.work.conv, Walk(plan, thread, shared)
    sizes = [math.prod(shape[1:]) for shape in (conv.source_shape, conv.target_shape, conv.target_shape)]
    source, partner, target, weights, bias = (
        array.at(walk.copy, size) if array and conv.copies > 1 else array
        for array, size in zip((*inputs[:2], outputs[0], *inputs[2:]), (*sizes, conv.weights, conv.groups), strict=True)
    )
    movers = [Mover(walk, planes, array) for planes, array in zip(work.fetched, (source, partner), strict=False)]
    convolver = Convolver(walk, source, weights, bias) if work.with_target else None
    correlator = Correlator(walk) if work.with_gradient else None

    def moves(turn: Scalar) -> list[tuple[Mover, Move]]:
        return [(mover, move) for mover in movers for move in mover.moves(turn)]

    def request(some: Any) -> list[list[Scalar]]:
        return [mover.request(move) for mover, move in some]

    def deposit(some: Any, parcels: list[list[Scalar]]) -> None:
        for (mover, move), words in zip(some, parcels, strict=True):
            mover.deposit(move, words)

    def one_tile(turn: Scalar, state: Any) -> Any:
        parcels, sums = state
        if work.fetches_ahead:
            following = moves(turn + 1)  # Their places in shared memory are this tile's too.
            deposit(following, parcels)
            parcels = request(following)
        else:
            for some in itertools.batched(moves(turn), BATCH_WORDS // max(p.parcel_words for p in work.fetched)):
                deposit(some, request(some))
        simt.sync_block()
        if correlator:
            sums = correlator.correlate(sums)
            (simt.sync_warp if convolver and tile.channels >= work.warps else simt.sync_block)()
        if convolver:
            convolver.convolve(turn)
            simt.sync_block()
            Mover(walk, tile.targets, target).drain(turn)
        return parcels, sums

    parcels = request(moves(0)) if work.fetches_ahead else None
    zeros, words = walk.buffers["zeros"].view(jnp.uint32) + thread.index, work.buffers["zeros"] // 4
    for first in range(0, words, work.threads):
        simt.store_words(zeros + first, [np.uint32(0)], thread.index < words - first)
    if convolver:
        convolver.fill_table()
    _, sums = lax.fori_loop(0, walk.turns, one_tile, (parcels, correlator and correlator.start()))
    if correlator:
        simt.sync_block()
        correlator.finish(sums, shared, outputs[1])


def run(
    plan: BandedPlan,
    source: jax.Array,
    *,
    partner: jax.Array | None = None,
    weights: jax.Array | None = None,
    bias: jax.Array | None = None,
) -> tuple[Any, Any]:
    """Returns the target and the partial kernel gradients, or None for what the plan leaves out."""
    work, conv = plan.work, plan.work.conv
    target = jax.ShapeDtypeStruct(conv.target_shape, conv.target_dtype)
    partials = jax.ShapeDtypeStruct((conv.copies, plan.parts, conv.weights), jnp.float32)
    return simt.launch(
        lambda *arguments: _body(plan, *arguments),
        name="conv_banded",
        blocks=math.prod(plan.block_grid),
        threads=work.threads,
        shared_bytes=work.shared_bytes,
        inputs=(source, partner, weights, bias),
        outputs=(target if work.with_target else None, partials if work.with_gradient else None),
    )

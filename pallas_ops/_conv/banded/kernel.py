"""A depthwise pass on the tensor cores: its target, its kernel gradient, or both from one read of the source.

A block owns a few channels and loops over tiles of pixels. Shared memory has a buffer of sources and a buffer of
targets, each with its channels apart, in either layout of the arrays. The buffer of targets holds the cotangents
first, and then the results. Tiles come in through registers, where the next one waits during the products if there is
room.

For the target (`convolve.py`), the block keeps a table of its bands, and any warp takes any run of lines. For the
kernel gradient (`correlate.py`), a warp keeps the sums of the same channels and rows of taps in registers throughout,
and stores them as one partial gradient. `stacked.py` has a variant of both, for narrow 16-bit windows.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from pallas_ops._conv.banded.block import Block
from pallas_ops._conv.banded.convolve import Convolver
from pallas_ops._conv.banded.correlate import Correlator
from pallas_ops._conv.banded.plan import BATCH_WORDS, BandedPlan
from pallas_ops._conv.banded.stacked import StackedConvolver, StackedCorrelator
from pallas_ops._conv.banded.staging import Atom, Copier
from pallas_ops._conv.family import Operands, Results, result_types
from pallas_ops._conv.fragments import Accumulator
from pallas_ops._core import simt
from pallas_ops._core.simt import Int, Pointer, Registers, Word

type _Copy = tuple[Copier, Atom]


class _Inputs[Array](NamedTuple):
    """The kernel's parameters: the arrays that come in tiles, and then the others."""

    source: Array
    cotangent: Array | None
    weights: Array | None
    bias: Array | None


class _State(NamedTuple):
    """What a thread carries from tile to tile."""

    loaded: list[list[Word]]  # the words of each of its atoms in the next tile, if it loads ahead
    gradient: Registers[Accumulator] | None


def run(plan: BandedPlan, operands: Operands[jax.Array]) -> list[jax.Array]:
    work = plan.work
    results = simt.launch(
        functools.partial(_kernel, plan),
        name="conv_banded",
        blocks=math.prod(plan.block_grid),
        threads=work.threads,
        shared_bytes=work.shared_bytes,
        inputs=_Inputs(**operands._asdict()),
        outputs=result_types(work.conv, work.goal, plan.partials),
    )
    return jax.tree.leaves(results)


def _kernel(
    plan: BandedPlan, thread: simt.Thread, inputs: _Inputs[Pointer], results: Results[Pointer], shared: Pointer
) -> None:
    work = plan.work
    conv = work.conv
    block = Block(plan, thread, shared)

    def own_copy(array: Pointer, size: int) -> Pointer:
        return array.at(block.copy, size) if conv.copies > 1 else array

    target_size = math.prod(conv.target_shape[1:])
    source = own_copy(inputs.source, math.prod(conv.source_shape[1:]))
    cotangent = None if inputs.cotangent is None else own_copy(inputs.cotangent, target_size)
    target = None if results.target is None else own_copy(results.target, target_size)
    weights = None if inputs.weights is None else own_copy(inputs.weights, conv.weights)
    bias = None if inputs.bias is None else own_copy(inputs.bias, conv.groups)

    copiers = [Copier.of_sources(block, source)]
    if cotangent is not None:
        copiers.append(Copier.of_targets(block, cotangent))
    convolver_class = Convolver if work.tile.stack == 1 else StackedConvolver
    correlator_class = Correlator if work.tile.stack == 1 else StackedCorrelator
    convolver = None if weights is None else convolver_class(block, source, weights, bias)
    correlator = None if cotangent is None else correlator_class(block)

    def copies_of(iteration: Int) -> list[_Copy]:
        return [(copier, atom) for copier in copiers for atom in copier.atoms(iteration)]

    def one_tile(iteration: Int, state: _State) -> _State:
        loaded, gradient = state
        if work.loads_ahead:
            following = copies_of(iteration + 1)
            _stage(following, loaded)  # This tile's atoms have the same places in shared memory as the next one's.
            loaded = _load(following)
        else:
            atoms_in_flight = BATCH_WORDS // max(buffer.atom_words for buffer in work.loaded)
            for batch in itertools.batched(copies_of(iteration), atoms_in_flight):
                _stage(batch, _load(batch))
        simt.sync_block()  # publishes the tile and, the first time, the zeros and the table

        if correlator is not None and gradient is not None:
            gradient = correlator.add_tile(gradient)
            # This frees the cotangents, for the results or for the next tile. With a channel or more for each warp,
            # a warp's results replace only cotangents that it read itself.
            if convolver is not None and work.tile.channels >= work.warps:
                simt.sync_warp()
            else:
                simt.sync_block()

        if convolver is not None and target is not None:
            convolver.convolve(iteration)
            simt.sync_block()  # frees the sources, and publishes the results
            # A thread stores the very places that it next fills with cotangents, so no barrier comes between the two.
            Copier.of_targets(block, target).store(iteration)
        return _State(loaded, gradient)

    # The first tile's loads start first, so that they are in flight while the block sets up.
    loaded = _load(copies_of(0)) if work.loads_ahead else []
    _fill_zeros(block)
    if convolver is not None:
        convolver.fill_table()
    state = _State(loaded, gradient=None if correlator is None else correlator.zeros())
    state = simt.fori_loop(0, block.scheduler.iterations, one_tile, state)

    if correlator is not None and state.gradient is not None and results.partials is not None:
        simt.sync_block()  # frees all of shared memory
        correlator.store(state.gradient, shared, results.partials)


def _load(copies: Sequence[_Copy]) -> list[list[Word]]:
    return [copier.load(atom) for copier, atom in copies]


def _stage(copies: Sequence[_Copy], loaded: Sequence[Sequence[Word]]) -> None:
    for (copier, atom), words in zip(copies, loaded, strict=True):
        copier.stage(atom, words)


def _fill_zeros(block: Block) -> None:
    index = block.thread.index
    own = block.shared.zeros + index
    words = block.work.region_bytes.zeros // 4
    for first in range(0, words, block.work.threads):
        simt.store_words(own + first, [jnp.uint32(0)], index < words - first)

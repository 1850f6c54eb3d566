"""The recurrence over a whole sequence, in one launch.

Each thread keeps its part of the state in float32 registers (`ownership.py`) and its fragments of the weights on chip
(`weights.py`). The product is transposed: 16 units by up to 8 sequences. So each warp needs the whole `h` of its
sequences, which every block receives in 16 bits (`exchange.py`).

In each step a thread updates its units and sends their `h` to the team. While that is on its way, the thread writes its
outputs and reads the next step's inputs. With several splits, warps multiply a part of `h` each, and add up their sums
through `swap`: a `sync_block` completes it, and the next exchange frees it, because only threads that send read it.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_ops._core import simt
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._rnn.cell import Terms
from pallas_ops._rnn.kernels import weights as fragments
from pallas_ops._rnn.kernels.exchange import Exchange, Shared, launch
from pallas_ops._rnn.kernels.ownership import Owner, by_value, total
from pallas_ops._rnn.kernels.prefetch import Prefetcher
from pallas_ops._rnn.kernels.projection import Projector
from pallas_ops._rnn.kernels.steps import NEXT_STEP, THIS_STEP, reset_words, run_steps
from pallas_ops._rnn.reference import Sequences, Weights, carry_dtypes, select
from pallas_ops._rnn.tiling import Plan


class _Inputs(NamedTuple):
    data: Sequences
    weights: Weights  # without the two matrices
    arranged: fragments.Arranged
    state_size: Any


def forward(plan: Plan, data: Sequences, weights: Weights, *, save: bool) -> tuple[Any, jax.Array, Sequence[jax.Array]]:
    """Returns the final states, the outputs and, if `save`, the residuals.

    `data.x` holds the input gates without their bias, unless the plan projects. Padding's slopes are left unwritten.
    """
    layer = plan.layer
    state_size = None
    if layer.scaled and data.initial_carry:  # `h` never outgrows the larger of its start and 1.
        size = jnp.abs(data.initial_carry[-1].astype(jnp.float32))
        state_size = jnp.where(jnp.isfinite(size), size, 0).max(-1)
    packed = data._replace(resets=reset_words(plan, data, weights.reverse))
    others = weights._replace(kernel=None, recurrent_kernel=None)
    inputs = _Inputs(packed, others, fragments.arrange(plan, weights), state_size)
    rows = layer.groups, layer.batch, layer.hidden
    carry = [jax.ShapeDtypeStruct(rows, dtype) for dtype in carry_dtypes(layer.cell, data)]
    widths = (1, 1, *layer.cell.saved) if save else (1,)
    sequences = [jax.ShapeDtypeStruct(layer.sequence_shape(width), layer.dtype) for width in widths]

    def body(exchange: Exchange, inputs: _Inputs, outputs: Any, shared: Shared) -> None:
        _Forward(exchange, inputs, shared).run(*outputs)

    carry, (outputs, *residuals) = launch(plan, body, inputs, (carry, sequences))
    return carry, outputs, residuals


class _Forward:
    def __init__(self, exchange: Exchange, inputs: _Inputs, shared: Shared) -> None:
        plan, thread, (data, weights, arranged, state_size) = exchange.plan, exchange.thread, inputs
        self.plan, self.thread, self.exchange, self.data, self.shared = plan, thread, exchange, data, shared
        self.cell = plan.layer.cell
        self.owner = owner = Owner(plan, thread, data.lengths, weights.reverse)
        self.weights = fragments.Fragments(plan, thread, owner.group, arranged, shared["weights"])
        self.gates = (
            Projector(owner, shared, self.weights, data.x, arranged.row_sizes)
            if plan.projected
            else Prefetcher(owner, shared["ring"], [owner.stream(data.x, self.cell.gates)])
        )
        self.always = simt.unknown(thread.index ^ thread.block) >= 0
        self.biases = [self._load_bias(bias) for bias in (weights.bias, weights.recurrent_bias)]

        self.state_scales: list[Scalar] = [1.0] * len(owner.exists)
        self.unscales: list[Scalar] = self.state_scales
        if plan.layer.scaled:
            self.state_scales = [2.0**fragments.SCALED_EXPONENT] * len(owner.exists)
            if state_size:
                sizes = owner.load(state_size, width=1)
                self.state_scales = [fragments.scale_for(jnp.maximum(size, 1.0)) for (size,) in sizes]
            unscale = self.weights.unscale
            self.unscales = [unscale * fragments.inverse(jnp.float32(scale)) for scale in self.state_scales]

    def _load_bias(self, bias: Pointer | None) -> list[Any]:
        """By unit, then by gate."""
        gates, hidden = self.cell.gates, self.plan.layer.hidden
        if bias is None:
            return [[0.0] * gates] * 2
        first = bias.at(self.owner.group, gates * hidden) + self.owner.unit
        return list(
            zip(*(simt.load(first + gate * hidden, 2, self.owner.has_units) for gate in range(gates)), strict=True)
        )

    def run(self, carry: Sequence[Pointer], sequences: Sequence[Pointer]) -> None:
        """States are nested lists, by sequence, by unit and then as the cell has them."""
        owner, cell, ragged = self.owner, self.cell, self.data.lengths is not None
        outputs, *residuals = (
            owner.stream(array, width, interleaved=True)
            for array, width in zip(sequences, (1, 1, *cell.saved), strict=False)
        )

        def start(resets: Any) -> Any:
            state = [[[jnp.float32(0)] * cell.states] * 2] * len(owner.exists)
            if self.data.initial_carry:
                state = owner.load_states(self.data.initial_carry)
            if resets:
                state = [select(bits & THIS_STEP == 0, pair) for bits, pair in zip(resets, state, strict=True)]
            return state, *self._exchange(0, state, lambda: None)

        def step(number: Scalar, resets: Any, carried: Any) -> Any:
            held, products, gates = carried
            valid = owner.valid(number, owner.lengths) if ragged else [True] * len(held)
            stepped = [
                [cell.step(pair[i], self._terms(s, i, gates[s][i::2], products[s][i])) for i in range(2)]
                for s, pair in enumerate(held)
            ]
            new, state = [[list(unit[0]) for unit in pair] for pair in stepped], []
            for s, pair in enumerate(held):
                goes_on = resets[s] & NEXT_STEP == 0 if resets else True
                state.append(select(valid[s] & goes_on, new[s], select(goes_on, pair) if ragged else None))

            def write() -> None:
                for stream, states in zip([outputs, *residuals], (new, held), strict=False):
                    stream.write(
                        number, [select(v, [u[-1] for u in pair]) for v, pair in zip(valid, states, strict=True)]
                    )
                if residuals:
                    slopes = [iter(by_value([unit[1]() for unit in pair])) for pair in stepped]
                    for stream, width in zip(residuals[1:], cell.saved, strict=True):
                        stream.write(
                            number, [[*itertools.islice(own, 2 * width)] for own in slopes], valid if ragged else None
                        )

            return state, *self._exchange(number + 1, state, write)

        owner.store_states(carry, run_steps(owner, self.data.resets, start, step)[0])

    def _terms(self, s: int, i: int, gates: Sequence[Scalar], products: Sequence[Scalar]) -> Terms:
        biases = self.biases[0][i], self.biases[1][i]
        return Terms(gates, products, *biases, self.unscales[s], simt.exp2, simt.reciprocal, simt.tanh)

    def _exchange(self, step: Scalar, state: Any, write: Callable[[], None]) -> tuple[Any, Any]:
        """Shares `h`, and returns its product with the weights and the gates of `step`. Calls `write` too."""
        pl.when(self.owner.has_column)(functools.partial(self._publish, step, state))
        if self.plan.team == 1:  # There is no wait to fill, so the other work goes between the products.
            products = self._multiply(self.exchange.receive(step))
            (gates,) = self.gates.read(step)
            write()
            return products, gates
        # With no branch between them, the compiler puts the slopes' arithmetic ahead of most of a cluster's sends.
        pl.when(self.plan.through_l2 or self.owner.has_column is not True or self.always)(write)
        (gates,) = self.gates.read(step)
        return self._multiply(self.exchange.receive(step)), gates

    def _publish(self, step: Scalar, state: Any) -> None:
        plan, owner = self.plan, self.owner
        operand = self.exchange.address(step, None).at(
            self.thread.rank * plan.unit_warps + owner.unit_warp, plan.operand
        )
        for pair, scale, (tile, column) in zip(state, self.state_scales, plan.own_columns, strict=True):
            target = operand + owner.operand_offset(column) + tile * plan.padded_hidden * plan.tile_sequences
            # Units past the last have weights of zero, which would turn an infinite feature into NaN.
            values = select(not plan.projected or owner.has_units, [unit[-1] * scale for unit in pair])
            self.exchange.send(step, None, target, values)

    def _multiply(self, buffer: Pointer) -> Any:
        """`h` times the weights, by sequence, unit and gate."""
        plan, gates = self.plan, self.cell.gates
        depth, per_tile = plan.fragments // gates, plan.padded_hidden * plan.tile_sequences
        rows = buffer.at(self.owner.split, depth * plan.operand) + self.owner.matrix_offset()
        acc = [[[[0.0] * 4 for _ in range(plan.chains)] for _ in range(gates)] for _ in range(plan.tiles)]
        for k in range(depth):
            if k % 2 == 0:
                words = [simt.load_matrices(rows + (tile * per_tile + k * plan.operand)) for tile in range(plan.tiles)]
            for gate in range(gates):
                fragment, chain = self.weights[gates * k + gate], k % plan.chains
                for tile in range(plan.tiles):
                    operand = words[tile][2 * (k % 2) :][:2]
                    acc[tile][gate][chain] = simt.mma(acc[tile][gate][chain], fragment, operand, buffer.dtype)
        sums = [
            [[total([chain[2 * i + column] for chain in chains]) for chains in acc[tile]] for i in range(2)]
            for tile in range(plan.tiles)
            for column in range(plan.columns)
        ]
        return sums if plan.splits == 1 else self._add_splits(sums)

    def _add_splits(self, sums: Any) -> Any:
        """Leaves its sums in `swap`, which is `[tile, column, vector, thread]`, and adds up those of its own column."""
        plan, owner, size = self.plan, self.owner, 2 * self.cell.gates
        count, width = 2 if size % 4 else 4, plan.threads // plan.splits
        swap, starts = self.shared["swap"].view(jnp.float32), range(0, size, count)
        for s, values in enumerate(map(jax.tree.leaves, sums)):
            for i in starts:
                simt.store(swap.at(self.thread.index, count) + (s * size + i) * plan.threads, values[i : i + count])
        simt.sync_block()
        first, totals = swap.at(self.thread.index & (width - 1), count).at(owner.column, size * plan.threads), []
        for tile in range(plan.tiles):
            own = [first + (tile * plan.columns * size * plan.threads + n * width * count) for n in range(plan.splits)]
            shares = [
                [value for i in starts for value in simt.load(share + i * plan.threads, count, owner.has_column)]
                for share in own
            ]
            values = list(map(total, zip(*shares, strict=True)))
            totals.append([values[: size // 2], values[size // 2 :]])
        return totals

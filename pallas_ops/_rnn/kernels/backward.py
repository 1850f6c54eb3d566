"""Backpropagation through the whole sequence, in one launch.

Threads own the same units, and blocks the same columns of the weights, as in the forward pass. Each thread keeps the
gradient of its state in float32 registers. In each step it turns that into the gradients of the gates' products, which
go to `gates` in its block's shared memory (two buffers that alternate, completed by a `sync_block`). The block
multiplies them by its weights, which gives its share of the gradient of *every* unit. Each share is sent to the block
that owns the unit (`exchange.py`), where they are added in a fixed order. A team of one block has nothing to send.
It can also multiply by the input's weights, where a thread gets the gradients of the features numbered as its units.

Gradients have no bound, so in float32 each warp scales each sequence's gate gradients to fit float16, in every step.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core import simt
from pallas_ops._core.card import WARP
from pallas_ops._core.simt import Pointer, Scalar
from pallas_ops._rnn.kernels import weights as fragments
from pallas_ops._rnn.kernels.exchange import Exchange, Shared, launch
from pallas_ops._rnn.kernels.ownership import Owner, Stream, by_value, total
from pallas_ops._rnn.kernels.prefetch import Prefetcher
from pallas_ops._rnn.kernels.steps import THIS_STEP, reset_words, run_steps
from pallas_ops._rnn.reference import Sequences, Weights
from pallas_ops._rnn.tiling import QUAD, Plan


class Gradients(NamedTuple):
    inputs: Any  # of the gates. A gate's product has the same gradient, unless the cell keeps them apart.
    products: Any  # of the last `Layer.rewritten` of those products, or None
    x: Any  # if the plan projects
    initial_carry: Any
    bias: Any
    recurrent_bias: Any


class _Inputs(NamedTuple):
    slopes: Any
    d_carry: Any
    d_outputs: Any
    lengths: Any
    resets: Any
    reverse: Any
    weights: fragments.Arranged


def backward(plan: Plan, data: Sequences, weights: Weights, slopes: Any, d_carry: Any, d_outputs: Any) -> Gradients:
    """From the forward kernel's slopes and the cotangents of its results. Padding gets zero gradients."""
    layer, cell = plan.layer, plan.layer.cell
    masks = data.lengths, reset_words(plan, data, weights.reverse), weights.reverse
    inputs = _Inputs(slopes, d_carry, d_outputs, *masks, fragments.arrange(plan, weights))
    gates, products = (
        jax.ShapeDtypeStruct(layer.sequence_shape(n), layer.dtype) for n in (cell.gates, layer.rewritten)
    )
    x = jax.ShapeDtypeStruct((*gates.shape[:-1], layer.features), layer.dtype) if plan.projected else None
    start = [jax.ShapeDtypeStruct(d.shape, d.dtype) for d in d_carry]
    rows = layer.groups, plan.batch_tiles * plan.splits, cell.gates * layer.hidden
    partials = [jax.ShapeDtypeStruct(rows, jnp.float32)] * (2 if cell.apart else 1)

    def body(exchange: Exchange, inputs: _Inputs, outputs: Any, shared: Shared) -> None:
        _Backward(exchange, inputs, shared).run(*outputs)

    *grads, partials = launch(plan, body, inputs, (gates, products if cell.apart else None, x, start, partials))
    biases = lax.reduce(partials, [np.float32(0)] * len(partials), functools.partial(jax.tree.map, operator.add), [1])
    return Gradients._make([*grads, biases[0], biases[-1]])


class _Backward:
    def __init__(self, exchange: Exchange, inputs: _Inputs, shared: Shared) -> None:
        plan, thread = exchange.plan, exchange.thread
        self.plan, self.thread, self.exchange, self.inputs, self.shared = plan, thread, exchange, inputs, shared
        self.cell = plan.layer.cell
        self.owner = owner = Owner(plan, thread, inputs.lengths, inputs.reverse)
        self.weights = fragments.Fragments(plan, thread, owner.group, inputs.weights, shared["weights"])
        arrays = zip((inputs.d_outputs, *inputs.slopes), (1, *self.cell.saved), strict=True)
        self.prefetcher = Prefetcher(owner, shared["ring"], [owner.stream(*each, interleaved=True) for each in arrays])

    def run(self, d_inputs: Pointer, d_products: Any, d_x: Any, d_start: Sequence[Pointer], partials: Any) -> None:
        """Gradients are nested lists, by sequence, by unit and then as the cell has them."""
        plan, owner, cell = self.plan, self.owner, self.cell
        streams = [(owner.stream(d_inputs, cell.gates), lambda sums: sums[: cell.gates])]
        if count := plan.layer.rewritten:
            streams.append((owner.stream(d_products, count), lambda sums: cell.of_products(sums)[-count:]))
        published: Any = list if d_x else cell.of_products
        write_x = d_x and self._writer(d_x)

        def start(_resets: Any) -> Any:
            d_outputs, slopes = self._read(0)
            d_state = jax.tree.map(_plus_h, d_outputs, owner.load_states(self.inputs.d_carry))
            return d_state, slopes, [jnp.float32(0)] * 2 * (cell.gates + cell.apart)

        def step(number: Scalar, resets: Any, carried: Any) -> Any:
            d_state, slopes, sums = carried
            pulled = [list(map(cell.pull, *pair)) for pair in zip(slopes, d_state, strict=True)]
            self._publish(number, [by_value([published(unit.sums) for unit in pair]) for pair in pulled])
            simt.sync_block()
            for stream, part in streams:
                stream.write(number, [by_value([part(unit.sums) for unit in pair]) for pair in pulled])
            for pair in pulled:
                sums = list(map(operator.add, sums, by_value([unit.sums for unit in pair])))
            multiply = self._operands(number)
            products = self._multiply(number, multiply)
            if d_x:
                write_x(number, multiply(plan.fragments, range(cell.gates)))
            d_outputs, next_slopes = self._read(number + 1)
            if plan.team > 1:
                products = self._receive(number)

            def earlier(s: int, i: int) -> list[Scalar]:
                d = _plus_h(products[s][i] * self.weights.unscale, _plus_h(d_outputs[s][i], pulled[s][i].state))
                if not resets:
                    return d
                fresh = [*[0.0] * (cell.states - 1), d_outputs[s][i]]
                return [jnp.where(resets[s] & THIS_STEP == 0, *both) for both in zip(d, fresh, strict=True)]

            return [[earlier(s, i) for i in range(2)] for s in range(len(pulled))], next_slopes, sums

        d_state, _, sums = run_steps(owner, self.inputs.resets, start, step)
        owner.store_states(d_start, d_state)
        self._write_bias_gradients(partials, sums)

    def _read(self, step: Scalar) -> tuple[Any, Any]:
        """The output cotangents and slopes of `step`. Padding reads as zeros, which pass a gradient on."""
        d_outputs, *arrays = self.prefetcher.read(step)
        by_sequence = ([value for own in parts for value in own] for parts in zip(*arrays, strict=True))
        return d_outputs, [[values[0::2], values[1::2]] for values in by_sequence]

    def _buffers(self, step: Scalar) -> tuple[Pointer, Pointer]:
        plan = self.plan
        gates = self.shared["gates"].at(step & 1, plan.gates_bytes).view(plan.layer.operand_dtype)
        return gates, self.shared["scales"].at(step & 1, plan.scales_bytes).view(jnp.float32)

    def _publish(self, step: Scalar, d_hidden: Any) -> None:
        """Writes the products' gradients, given by sequence, then gate and unit, as tensor-core operands."""
        plan, owner = self.plan, self.owner
        gates, scales = self._buffers(step)
        first = gates.at(owner.unit_warp, plan.published * plan.operand)
        if plan.layer.scaled:
            largest = [functools.reduce(jnp.maximum, map(jnp.abs, values)) for values in d_hidden]
            largest = simt.across_lanes(largest, (4, 8, 16), jnp.maximum)  # the lanes with the same sequences
            factors = [fragments.scale_for(value) for value in largest]
            d_hidden = [[value * factor for value in values] for values, factor in zip(d_hidden, factors, strict=True)]
            own, leads = scales.at(owner.place, plan.unit_warps) + owner.unit_warp, owner.has_column & (owner.row == 0)
            for factor, offset in zip(factors, plan.sequence_offsets, strict=True):
                simt.store(own + offset * plan.unit_warps, [fragments.inverse(factor)], leads)
        for values, (tile, column) in zip(d_hidden, plan.own_columns, strict=True):
            target = first + owner.operand_offset(column) + tile * plan.unit_warps * plan.published * plan.operand
            for n in range(plan.published):
                simt.store(target + n * plan.operand, values[2 * n : 2 * n + 2], owner.has_column)

    def _operands(self, step: Scalar) -> Callable[[int, Sequence[int]], Any]:
        """Loads what was published. The result multiplies some of it, one for each gate, by consecutive fragments."""
        plan, owner = self.plan, self.owner
        gates, scales = self._buffers(step)
        depth, rows = plan.published * plan.unit_warps, gates + owner.matrix_offset()
        words = [
            [word for k in range(0, depth, 2) for word in simt.load_matrices(rows + (tile * depth + k) * plan.operand)]
            for tile in range(plan.tiles)
        ]
        if plan.layer.scaled:
            places = range(0, plan.tiles * plan.tile_sequences, QUAD)
            own = scales.at(owner.quad, plan.unit_warps)
            unscales = [simt.load(own + place * plan.unit_warps, plan.unit_warps) for place in places]
        # Each warp's gradients have their own scale, so their products cannot share an accumulator.
        chains = plan.unit_warps if plan.layer.scaled else plan.chains

        def multiply(first: int, chosen: Sequence[int]) -> Any:
            acc = [[[0.0] * 4 for _ in range(chains)] for _ in range(plan.tiles)]
            for (gate, n), warp in itertools.product(enumerate(chosen), range(plan.unit_warps)):
                fragment, k = self.weights[first + len(chosen) * warp + gate], plan.published * warp + n
                for own, operands in zip(acc, words, strict=True):
                    own[warp % chains] = simt.mma(own[warp % chains], fragment, operands[2 * k :][:2], gates.dtype)
            products = []
            for s in range(plan.tiles * plan.columns):
                tile, column = divmod(s, plan.columns)
                terms = [[chain[2 * i + column] for chain in acc[tile]] for i in range(2)]
                if plan.layer.scaled:
                    products.append([functools.reduce(operator.add, map(operator.mul, t, unscales[s])) for t in terms])
                else:
                    products.append(list(map(total, terms)))
            return products

        return multiply

    def _multiply(self, step: Scalar, multiply: Callable[[int, Sequence[int]], Any]) -> Any:
        """Multiplies the block's gate gradients by its weights. Sends the results, or in a lone block returns them."""
        plan, receivers, every = self.plan, self.plan.team // self.plan.splits, range(self.plan.published)
        for receiver in range(receivers):
            chosen = self.cell.of_products(every) if plan.projected else every
            products = multiply(receiver * plan.fragments // receivers, chosen)
            if plan.team > 1:
                self._send(step, self.owner.split * receivers + receiver, products)
        return products

    def _writer(self, d_x: Pointer) -> Callable[[Scalar, Any], None]:
        """A function that writes a step's products with the input's weights."""
        owner, layer, sizes = self.owner, self.plan.layer, self.inputs.weights.row_sizes
        first, step_stride, stride = owner.row_of(d_x, owner.sequence, layer.features)
        has_features, offsets = owner.unit < layer.features, self.plan.sequence_offsets
        stream = Stream(owner, first + owner.unit, step_stride, [[offset * stride] for offset in offsets], 2, ())
        exists = [has_features & (owner.sequence + offset < layer.batch) for offset in offsets]
        unscales = (
            fragments.unscales(sizes.at(owner.group, layer.features) + owner.unit, 2, has_features)
            if sizes
            else [1.0] * 2
        )
        return lambda step, values: stream.write(step, [[*map(operator.mul, v, unscales)] for v in values], exists)

    def _own_place(self, inbox: Pointer) -> Pointer:
        """Where sender 0 leaves tile 0 for this lane and the same lane of the other splits."""
        return inbox.at(self.owner.unit_warp * WARP + self.thread.lane, 2 * self.plan.columns)

    def _send(self, step: Scalar, block: Scalar, products: Any) -> None:
        plan = self.plan
        per_tile = plan.unit_warps * plan.operand
        target = self._own_place(self.exchange.address(step, block)).at(self.thread.rank, plan.tiles * per_tile)
        for tile in range(plan.tiles):
            values = jax.tree.leaves(products[tile * plan.columns :][: plan.columns])
            self.exchange.send(step, block, target + tile * per_tile, values)

    def _receive(self, step: Scalar) -> Any:
        """Waits for every block's share of the thread's units, and adds them up."""
        plan = self.plan
        first = self._own_place(self.exchange.receive(step)).at(self.owner.column, 2)
        count, per_tile = 2 * len(plan.own_columns) // plan.tiles, plan.unit_warps * plan.operand
        totals: list[Scalar] = []
        for tile in range(plan.tiles):
            shares = [simt.load(first + (sender * plan.tiles + tile) * per_tile, count) for sender in range(plan.team)]
            totals += map(total, zip(*shares, strict=True))
        return [totals[i : i + 2] for i in range(0, len(totals), 2)]

    def _write_bias_gradients(self, partials: Sequence[Pointer], sums: Sequence[Scalar]) -> None:
        """Writes one row for each warp's sequences: of the input's bias, then of the product's if they differ."""
        plan, owner, hidden, gates = self.plan, self.owner, self.plan.layer.hidden, self.cell.gates
        sums = simt.across_lanes(sums, (1, 2))  # the lanes with the same units
        pairs = list(zip(sums[0::2], sums[1::2], strict=True))
        for array, own in zip(partials, (pairs[:gates], self.cell.of_products(pairs)), strict=False):
            row = array.at(self.thread.block * plan.splits + owner.split, gates * hidden) + owner.unit
            for gate, pair in enumerate(own):
                simt.store(row + gate * hidden, pair, owner.has_units & (owner.quad == 0))


def _plus_h(term: Scalar, state: Sequence[Scalar]) -> list[Scalar]:
    return [*state[:-1], term + state[-1]]

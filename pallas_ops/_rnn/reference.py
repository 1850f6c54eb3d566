"""A recurrent layer in plain JAX: the XLA path, and the specification of the kernels."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core.precision import Precision, widened
from pallas_ops._rnn.arrays import Sequences, Weights, carry_dtypes
from pallas_ops._rnn.cell import Addend, Cell, StepGradients, Terms, Values
from pallas_ops._rnn.masking import select

_GPU_UNROLL = 8  # On a GPU each iteration costs launches that unrolling shares. 8 halve the time, and more gain little.


class _Masks(NamedTuple):
    """Each is `[T, ..., 1]`, or None where it holds throughout."""

    valid: jax.Array | None  # whether a step is within its sequence's length
    continues: jax.Array | None  # whether it is valid and starts from the last state, and not from zeros

    @classmethod
    def of(cls, data: Sequences[jax.Array]) -> "_Masks":
        valid = None
        if data.lengths is not None:
            time = lax.broadcasted_iota(jnp.int32, (data.x.shape[-2], *[1] * (data.x.ndim - 1)), 0)
            valid = time < data.lengths[None, ..., None]
        if data.resets is None:
            return cls(valid, continues=valid)
        no_reset = ~jnp.moveaxis(data.resets, -1, 0)[..., None]
        return cls(valid, continues=no_reset if valid is None else valid & no_reset)

    def where_valid[Tree](self, values: Tree, otherwise: Tree | None = None) -> Tree:
        return values if self.valid is None else select(self.valid, values, otherwise)

    def starting_state(self, carry: Values) -> Values:
        return carry if self.continues is None else select(self.continues, carry)


class _Linear(NamedTuple):
    """What a step's sums are made of, each `[..., gates * H]`."""

    inputs: jax.Array
    products: jax.Array
    bias: jax.Array | None
    recurrent_bias: jax.Array | None

    def by_gate(self, cell: Cell, dtype: np.dtype) -> tuple[Values, Values]:
        """The inputs and the products, with their biases."""

        def split(x: jax.Array, bias: jax.Array | None) -> Values:
            biased = x if bias is None else x + jnp.expand_dims(bias, range(x.ndim - 1))
            return jnp.split(biased, cell.gates, -1)

        own = jax.tree.map(lambda x: x.astype(dtype), self)
        return split(own.inputs, own.bias), split(own.products, own.recurrent_bias)

    def sums(self, cell: Cell, dtype: np.dtype) -> Values:
        return cell.sums(*self.by_gate(cell, dtype))


def _wide_step(cell: Cell, state: Values, _narrow_h: jax.Array, linear: _Linear) -> Values:
    """The next state, in the state's dtype throughout."""
    return cell.reference(state, linear.sums(cell, state[0].dtype))


_narrow_step = jax.custom_jvp(_wide_step, nondiff_argnums=(0,))


@_narrow_step.defjvp
def _narrow_step_jvp(
    cell: Cell, primals: tuple[Values, jax.Array, _Linear], tangents: tuple[Values, jax.Array, _Linear]
) -> tuple[Values, Values]:
    """Keeps the saved `h` and the gates' derivatives in 16 bits, as the kernels do.

    A large layer's step is bound by its bytes. Without the barrier, XLA hands float32 from one fusion to the next.
    """
    state, narrow_h, linear = primals
    d_state, _, d_linear = tangents
    wide = state[0].dtype
    d_sums = lax.optimization_barrier(d_linear.sums(cell, narrow_h.dtype))
    point = cell.with_h(state, narrow_h.astype(wide)), linear.sums(cell, wide)
    _, d_next = jax.jvp(cell.reference, point, (d_state, [d.astype(wide) for d in d_sums]))
    return _narrow_step(cell, *primals), d_next


@dataclasses.dataclass(frozen=True)
class Recurrence:
    cell: Cell
    reverse: bool
    precision: Precision

    def run(self, data: Sequences[jax.Array], weights: Weights[jax.Array], *, saves: bool = False) -> list[jax.Array]:
        """Returns each final state `[..., H]`, and the outputs `[..., T, H]`.

        If `saves`, the `h` that each step started from and each of its slopes follow, shaped as the outputs.
        """
        cell = self.cell
        dtype = data.x.dtype
        wide = widened(dtype)
        narrow = wide if jax.default_backend() == "cpu" else dtype  # A CPU's 16-bit products round their partial sums.

        def multiply(rows: jax.Array, matrix: jax.Array) -> jax.Array:
            return jnp.matmul(rows.astype(narrow), matrix.astype(narrow), precision=self.precision)

        x = jnp.moveaxis(data.x, -2, 0)
        masks = _Masks.of(data)
        x = masks.where_valid(x)  # A NaN in the padding would reach the gradients as 0 * NaN.
        inputs = x if weights.kernel is None else multiply(x, weights.kernel)
        # What the loop reads in every step enters it wide, so that its gradient is summed over time in that dtype.
        recurrent_kernel = weights.recurrent_kernel.astype(wide)
        biases = jax.tree.map(lambda bias: bias.astype(wide), (weights.bias, weights.recurrent_bias))
        # The cell's wide intermediates cost more to store than to recompute.
        cell_step: Callable[..., Values] = _wide_step if narrow == wide else _narrow_step
        advance = jax.checkpoint(functools.partial(cell_step, cell), prevent_cse=False)

        def step(carry: Values, this_step: tuple[jax.Array, _Masks]) -> tuple[Values, Values]:
            inputs, masks = this_step
            state = masks.starting_state(carry)
            narrow_h = cell.h(state).astype(narrow)
            linear = _Linear(inputs, multiply(narrow_h, recurrent_kernel), *biases)
            new_state = advance(state, narrow_h, linear)
            results = [cell.output(new_state)]
            if saves:
                no_bias = [0.0] * cell.gates
                terms = Terms(
                    *linear.by_gate(cell, wide), bias=no_bias, recurrent_bias=no_bias, unscales=[1.0] * cell.gates
                )
                results += [cell.h(state), *cell.step(state, terms).slopes()]
            return masks.where_valid(new_state, carry), [y.astype(dtype) for y in masks.where_valid(results)]

        start: Values | None = data.initial_carry
        if start is None:
            # Only the type of the sum is used: its sharding.
            start = [jnp.zeros_like(inputs.sum(0)[..., : len(weights.recurrent_kernel)])] * cell.states
        return self._scan(step, start, (inputs, masks), data, weights)

    def linearized[Tangent: jax.Array | None](
        self,
        data: Sequences[jax.Array],
        weights: Weights[jax.Array],
        saved: Values,
        d_data: Sequences[Tangent],
        d_weights: Weights[Tangent],
    ) -> list[jax.Array]:
        """The tangents of one sequence's results, from what `run` saved. None stands for a tangent of zero."""
        cell = self.cell
        dtype = data.x.dtype
        wide = widened(dtype)
        masks = _Masks.of(data)
        x, previous_h, *slopes = masks.where_valid([data.x, *saved])

        def multiply(rows: jax.Array | None, matrix: jax.Array | None) -> jax.Array | None:
            if rows is None or matrix is None:
                return None
            return jnp.matmul(rows.astype(dtype), matrix, precision=self.precision, preferred_element_type=wide)

        no_gates: Sequence[Addend] = [0.0] * cell.gates

        def total_by_gate(*terms: jax.Array | None, like: jax.Array) -> Sequence[Addend]:
            shape = *like.shape[:-1], cell.gates * like.shape[-1]
            given = [jnp.broadcast_to(term.astype(wide), shape) for term in terms if term is not None]
            return jnp.split(functools.reduce(jnp.add, given), cell.gates, -1) if given else no_gates

        # The sums' tangents, but for the part that comes through the state, need no loop.
        d_x = masks.where_valid(d_data.x)
        from_x = d_x if weights.kernel is None else multiply(d_x, weights.kernel)
        d_inputs = total_by_gate(from_x, multiply(x, d_weights.kernel), d_weights.bias, like=previous_h)
        from_weights = multiply(previous_h, d_weights.recurrent_kernel)
        d_products = total_by_gate(from_weights, d_weights.recurrent_bias, like=previous_h)
        zeros = jnp.zeros_like(previous_h, wide)
        direct = [zeros + d_sum for d_sum in cell.sums(d_inputs, d_products)]

        def step(d_carry: Values, this_step: tuple[Values, Values, _Masks]) -> tuple[Values, Values]:
            slopes, direct, masks = this_step
            d_state = masks.starting_state(d_carry)
            d_h = cell.h(d_state)
            through_h = cell.sums(no_gates, total_by_gate(multiply(d_h, weights.recurrent_kernel), like=d_h))
            # A cell gives only its pullback. That is linear, and its transpose pushes tangents forward.
            pull_back = functools.partial(cell.pull_back, [slope.astype(jnp.float32) for slope in slopes])
            push_forward = jax.linear_transpose(pull_back, d_state)
            (d_new,) = push_forward(StepGradients(list(map(jnp.add, direct, through_h)), d_state))
            return masks.where_valid(d_new, d_carry), [masks.where_valid(cell.output(d_new)).astype(dtype)]

        d_start = [zeros[0] if d is None else d for d in d_data.initial_carry or [None] * cell.states]
        return self._scan(step, d_start, (slopes, direct, masks), data, weights)

    def _scan[Steps](
        self,
        step: Callable[[Values, Steps], tuple[Values, Values]],
        start: Values,
        steps: Steps,
        data: Sequences[jax.Array],
        weights: Weights[jax.Array],
    ) -> list[jax.Array]:
        """Scans in the layer's direction with a wide carry. Returns the final states, and then the steps' results."""

        def flipped_if_reversed[Tree](arrays: Tree) -> Tree:
            if weights.reverse is None:
                return arrays
            return select(weights.reverse != 0, jax.tree.map(lambda array: jnp.flip(array, 0), arrays), arrays)

        unroll = _GPU_UNROLL if jax.default_backend() == "gpu" else 1
        carry: Values = [state.astype(widened(data.x.dtype)) for state in start]
        carry, results = lax.scan(step, carry, flipped_if_reversed(steps), reverse=self.reverse, unroll=unroll)
        carry = [state.astype(dtype) for state, dtype in zip(carry, carry_dtypes(self.cell, data), strict=True)]
        return [*carry, *(jnp.moveaxis(y, 0, -2) for y in flipped_if_reversed(results))]

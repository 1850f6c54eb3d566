"""A recurrent layer in plain JAX: the XLA path, and the specification of the kernels."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._core.precision import widened
from pallas_ops._rnn.cell import Cell, Pulled, Terms, Values


class Sequences(NamedTuple):
    x: Any  # [..., T, I], or the input gates [..., T, gates * H] if there is no `kernel`
    initial_carry: Any  # a tuple with a [..., H] array for each state, or None
    lengths: Any  # [...] int32 within 0..T, or None
    resets: Any  # [..., T] bool, or None


class Weights(NamedTuple):
    kernel: Any  # [I, gates * H] in the dtype of `x`, or None
    recurrent_kernel: Any  # [H, gates * H] in the dtype of `x`
    bias: Any  # [gates * H], or None
    recurrent_bias: Any  # the same
    reverse: Any = None  # an int32 in place of the static setting, so that `vmap` can map over directions


def carry_dtypes(cell: Cell, data: Sequences) -> list[Any]:
    return [array.dtype for array in data.initial_carry or [data.x] * cell.states]


def _plus(x: jax.Array, bias: jax.Array | None) -> jax.Array:
    return x if bias is None else x + jnp.expand_dims(bias, range(x.ndim - 1))


def select(mask: Any, values: Any, otherwise: Any = None) -> Any:
    """Of two pytrees, of which the second is zeros by default. A `mask` of None or True takes the first whole."""
    if mask is None or mask is True:
        return values
    if otherwise is None:
        return jax.tree.map(lambda value: jnp.where(mask, value, 0.0), values)
    return jax.tree.map(functools.partial(jnp.where, mask), values, otherwise)


def _sums(cell: Cell, dtype: Any, *terms: Any) -> list[jax.Array]:
    """The part of a step that is linear."""
    inputs, products, biases = jax.tree.map(lambda x: x.astype(dtype), terms)
    return cell.sums(
        *(jnp.split(_plus(x, bias), cell.gates, -1) for x, bias in zip((inputs, products), biases, strict=True))
    )


def _wide_step(cell: Cell, state: Values, _narrow_h: jax.Array, *terms: Any) -> Values:
    return cell.reference(state, _sums(cell, state[0].dtype, *terms))


_narrow_step = jax.custom_jvp(_wide_step, nondiff_argnums=(0,))


@_narrow_step.defjvp
def _narrow_step_jvp(cell: Cell, primals: Any, tangents: Any) -> tuple[Values, Values]:
    """Keeps the saved `h` and the gates' derivatives in 16 bits, as the kernels do.

    A large layer's step is bound by its bytes. Without the barrier, XLA hands float32 from one fusion to the next.
    """
    state, narrow_h, *terms = primals
    wide, d_sums = state[0].dtype, lax.optimization_barrier(_sums(cell, narrow_h.dtype, *tangents[2:]))
    point = [*state[:-1], narrow_h.astype(wide)], _sums(cell, wide, *terms)
    moved = jax.jvp(cell.reference, point, (tangents[0], [d.astype(wide) for d in d_sums]))[1]
    return _narrow_step(cell, *primals), moved


@dataclasses.dataclass(frozen=True)
class Recurrence:
    cell: Cell
    reverse: bool
    precision: Any

    def run(self, data: Sequences, weights: Weights, *, save: bool = False) -> list[jax.Array]:
        """Returns each final state `[..., H]`, and the outputs `[..., T, H]`.

        If `save`, the `h` that each step started from and each of its slopes follow, shaped as the outputs.
        """
        cell, x = self.cell, jnp.moveaxis(data.x, -2, 0)
        dtype, wide, hidden = x.dtype, widened(x.dtype), len(weights.recurrent_kernel)
        narrow = wide if jax.default_backend() == "cpu" else dtype  # A CPU's 16-bit products round their partial sums.

        def multiply(rows: jax.Array, matrix: jax.Array) -> jax.Array:
            return jnp.matmul(rows.astype(narrow), matrix.astype(narrow), precision=self.precision)

        valid, goes_on = _masks(data)
        x = select(valid, x)  # A NaN in the padding would reach the gradients as 0 * NaN.
        inputs = x if weights.kernel is None else multiply(x, weights.kernel)
        # What the loop reads in every step enters it wide, so that its gradient is summed over time in that dtype.
        recurrent_kernel = weights.recurrent_kernel.astype(wide)
        biases = jax.tree.map(lambda bias: bias.astype(wide), (weights.bias, weights.recurrent_bias))
        # The cell's wide intermediates cost more to store than to recompute.
        own_step: Any = _wide_step if narrow == wide else _narrow_step
        advance = jax.checkpoint(functools.partial(own_step, cell), prevent_cse=False)

        def slopes(state: Values, *terms: jax.Array) -> Values:
            by_gate = [jnp.split(_plus(t.astype(wide), b), cell.gates, -1) for t, b in zip(terms, biases, strict=True)]
            return cell.step(state, Terms(by_gate[0], by_gate[1], [0.0] * cell.gates, [0.0] * cell.gates))[1]()

        def step(held: Values, own: Any) -> tuple[Values, list[jax.Array]]:
            inputs, valid, goes_on = own
            state = select(goes_on, held)
            narrow_h = state[-1].astype(narrow)
            products = multiply(narrow_h, recurrent_kernel)
            new = advance(state, narrow_h, inputs, products, biases)
            results = [new[-1], state[-1], *slopes(state, inputs, products)] if save else new[-1:]
            return select(valid, new, held), [y.astype(dtype) for y in select(valid, results)]

        # Only the type of the sum is used: its sharding.
        start = data.initial_carry or [jnp.zeros_like(inputs.sum(0)[..., :hidden])] * cell.states
        return self._scan(step, start, (inputs, valid, goes_on), data, weights)

    def linearized(self, data: Sequences, weights: Weights, kept: Values, d_data: Sequences, d: Weights) -> Values:
        """The tangents of one sequence's results, from what `run` saved. None stands for a tangent of zero."""
        cell, dtype, wide, (valid, goes_on) = self.cell, data.x.dtype, widened(data.x.dtype), _masks(data)
        x, previous, *slopes = select(valid, [data.x, *kept])

        def multiply(rows: Any, matrix: Any) -> Any:
            if rows is None or matrix is None:
                return None
            return jnp.matmul(rows.astype(dtype), matrix, precision=self.precision, preferred_element_type=wide)

        def total(like: jax.Array, *terms: Any) -> list[Any]:
            shape = *like.shape[:-1], cell.gates * like.shape[-1]
            given = [jnp.broadcast_to(term.astype(wide), shape) for term in terms if term is not None]
            return jnp.split(functools.reduce(jnp.add, given), cell.gates, -1) if given else [0.0] * cell.gates

        from_x = (
            select(valid, d_data.x) if weights.kernel is None else multiply(select(valid, d_data.x), weights.kernel)
        )
        d_inputs = total(previous, from_x, multiply(x, d.kernel), d.bias)
        d_products = total(previous, multiply(previous, d.recurrent_kernel), d.recurrent_bias)
        zeros = jnp.zeros_like(previous, wide)
        direct = [zeros + d_sum for d_sum in cell.sums(d_inputs, d_products)]

        def step(held: Values, own: Any) -> tuple[Values, list[jax.Array]]:
            slopes, direct, valid, goes_on = own
            state = select(goes_on, held)
            by_h = cell.sums([0.0] * cell.gates, total(state[-1], multiply(state[-1], weights.recurrent_kernel)))
            pull = functools.partial(cell.pull, [slope.astype(jnp.float32) for slope in slopes])
            (new,) = jax.linear_transpose(pull, state)(Pulled(list(map(jnp.add, direct, by_h)), state))
            return select(valid, new, held), [select(valid, new[-1]).astype(dtype)]

        start = [zeros[0] if moved is None else moved for moved in d_data.initial_carry or [None] * cell.states]
        return self._scan(step, start, (slopes, direct, valid, goes_on), data, weights)

    def _scan(self, step: Any, start: Values, steps: Any, data: Sequences, weights: Weights) -> list[jax.Array]:
        def ordered(arrays: Any) -> Any:
            if weights.reverse is None:
                return arrays
            return select(weights.reverse != 0, jax.tree.map(lambda array: jnp.flip(array, 0), arrays), arrays)

        # On a GPU each iteration costs launches that unrolling shares: 8 steps halve the time, and more gain little.
        unroll, wide = 8 if jax.default_backend() == "gpu" else 1, widened(data.x.dtype)
        start = [state.astype(wide) for state in start]
        carry, ys = lax.scan(step, start, ordered(steps), reverse=self.reverse, unroll=unroll)
        carry = [state.astype(dtype) for state, dtype in zip(carry, carry_dtypes(self.cell, data), strict=True)]
        return [*carry, *(jnp.moveaxis(y, 0, -2) for y in ordered(ys))]


def _masks(data: Sequences) -> tuple[Any, Any]:
    """As `[T, ..., 1]`: whether a step is within its row's length, and whether it takes over the state, or None."""
    valid = None
    if data.lengths is not None:
        steps = lax.broadcasted_iota(jnp.int32, (data.x.shape[-2], *[1] * (data.x.ndim - 1)), 0)
        valid = steps < data.lengths[None, ..., None]
    if data.resets is None:
        return valid, valid
    goes_on = ~jnp.moveaxis(data.resets, -1, 0)[..., None]
    return valid, goes_on if valid is None else valid & goes_on

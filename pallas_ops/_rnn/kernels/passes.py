"""A layer's two passes: the kernels, with XLA's large matrix products around them.

Arrays come and go as `[group, batch, time, ...]`. In between they are *as stored*: a time-major layer's are transposed
back to how the user holds them, and XLA cancels the two transposes.
"""

import dataclasses
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_ops._core.partials import totals
from pallas_ops._core.precision import Precision
from pallas_ops._core.trees import Arrays
from pallas_ops._rnn.arrays import Sequences, Weights
from pallas_ops._rnn.kernels.backward import backward
from pallas_ops._rnn.kernels.forward import forward
from pallas_ops._rnn.kernels.outer_products import summed_outer_products
from pallas_ops._rnn.kernels.weight_gradients import weight_gradients
from pallas_ops._rnn.padding import pad, pad_weights, unpad
from pallas_ops._rnn.tiling import Plan
from pallas_ops._rnn.weight_plan import Rows, WeightPlan


@dataclasses.dataclass(frozen=True)
class Pass:
    plan: Plan
    data: Sequences[jax.Array]
    weights: Weights[jax.Array]
    precision: Precision

    def forward(self, *, saves: bool = False, clears_padding: bool = False) -> list[jax.Array]:
        """Each final state, the outputs and, if `saves`, the residuals."""
        layer = self.plan.layer
        gates = layer.cell.gates
        hidden = self.weights.recurrent_kernel.shape[1]
        weights = pad_weights(self.weights, gates)
        x = layer.as_stored(self.data.x)
        if weights.kernel is None:
            x = pad(x, gates)
        elif not self.plan.projects:
            x = jnp.einsum("gabi,gij->gabj", x, weights.kernel, precision=self.precision)
        data = self.data._replace(x=x, initial_carry=jax.tree.map(pad, self.data.initial_carry))

        carry, outputs, residuals = forward(self.plan, data, weights, saves=saves)

        if clears_padding:
            residuals = [self._zeros_in_padding(array) for array in residuals]
        carry = [state[..., :hidden] for state in carry]
        return [*carry, *map(layer.as_stored, [outputs[..., :hidden], *residuals])]

    def backward(
        self, weight_plan: WeightPlan | None, residuals: Sequence[jax.Array], cotangents: Sequence[jax.Array]
    ) -> tuple[Sequences[jax.Array], Weights[jax.Array]]:
        """Every gradient. XLA drops the products for those that are not wanted."""
        layer = self.plan.layer
        gates = layer.cell.gates
        hidden = self.weights.recurrent_kernel.shape[1]
        weights = pad_weights(self.weights, gates)
        previous_h, *slopes = map(layer.as_stored, residuals)
        d_carry = [pad(d_state) for d_state in cotangents[:-1]]
        d_outputs = pad(layer.as_stored(cotangents[-1]))

        gradients = backward(self.plan, self.data, weights, slopes, d_carry, d_outputs)

        x = None
        if weights.kernel is None:
            d_x = unpad(gradients.inputs, gates, hidden)
        else:
            x = self._zeros_in_padding(layer.as_stored(self.data.x))  # Zero gradients do not cancel a NaN there.
            if gradients.x is not None:
                d_x = gradients.x
            else:
                d_x = jnp.einsum("gabj,gij->gabi", gradients.inputs, weights.kernel, precision=self.precision)
        rows = Rows(previous_h, x, gradients.inputs, gradients.products)
        of_biases = [partials for partials in (gradients.bias, gradients.recurrent_bias) if partials is not None]
        if weight_plan is None:
            d_weights = self._weight_gradients_by_xla(rows, of_biases)
        else:
            d_weights = self._weight_gradients(weight_plan, rows, of_biases)
        d_weights = d_weights._replace(recurrent_kernel=d_weights.recurrent_kernel[:, :hidden])

        d_start = None
        if self.data.initial_carry is not None:
            d_start = tuple(d_state[..., :hidden] for d_state in gradients.initial_carry)
        d_data = Sequences(layer.as_stored(d_x), d_start, lengths=None, resets=None)
        return d_data, jax.tree.map(lambda d: unpad(d, gates, hidden), d_weights)

    def _weight_gradients(self, plan: WeightPlan, rows: Rows[jax.Array], of_biases: Arrays) -> Weights[jax.Array]:
        """One launch gives the matrices' partial gradients, and the next adds up those and the biases'."""
        layer = plan.layer
        of_matrices = weight_gradients(plan, rows if plan.with_x else rows._replace(x=None))
        biases = self.weights.bias, self.weights.recurrent_bias
        dtypes = [layer.dtype if bias is None else bias.dtype for bias in biases] + [layer.dtype] * len(of_matrices)
        sums = totals([of_biases[0], of_biases[-1], *of_matrices], dtypes, name=f"{layer.cell.name}_partials")
        d_bias, d_recurrent_bias, d_recurrent_kernel = sums[:3]
        d_kernel = sums[3] if plan.with_x else self._kernel_gradient_by_xla(rows)
        return Weights(d_kernel, d_recurrent_kernel, d_bias, d_recurrent_bias)

    def _weight_gradients_by_xla(self, rows: Rows[jax.Array], of_biases: Arrays) -> Weights[jax.Array]:
        # One reduction of both arrays is one launch.
        sums = lax.reduce(of_biases, [np.float32(0)] * len(of_biases), lambda a, b: list(map(operator.add, a, b)), [1])
        return Weights(self._kernel_gradient_by_xla(rows), self._recurrent_gradient_by_xla(rows), sums[0], sums[-1])

    def _kernel_gradient_by_xla(self, rows: Rows[jax.Array]) -> jax.Array | None:
        if rows.x is None:
            return None
        return jnp.einsum("gabi,gabj->gij", rows.x, rows.d_inputs, precision=self.precision)

    def _recurrent_gradient_by_xla(self, rows: Rows[jax.Array]) -> jax.Array:
        if rows.d_products is None:
            return summed_outer_products(rows.previous_h, rows.d_inputs, self.precision)
        of_last_gates = summed_outer_products(rows.previous_h, rows.d_products, self.precision)
        other_columns = rows.d_inputs.shape[-1] - rows.d_products.shape[-1]
        if not other_columns:
            return of_last_gates
        # It slices the small result and not the large operand, which XLA would have to copy.
        of_others = summed_outer_products(rows.previous_h, rows.d_inputs, self.precision)[..., :other_columns]
        return jnp.concatenate([of_others, of_last_gates], -1)

    def _zeros_in_padding(self, stored: jax.Array) -> jax.Array:
        if self.data.lengths is None:
            return stored
        layer = self.plan.layer
        valid = jnp.arange(layer.steps, dtype=jnp.int32)[None, None] < self.data.lengths[..., None]
        return jnp.where(layer.as_stored(valid)[..., None], stored, 0)

"""The GRU as the binding sees it: the recurrence kernels, with the large matrix products around them."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core import binding
from pallas_ops._core.card import VECTOR_BYTES, Card
from pallas_ops._core.precision import allows_tf32
from pallas_ops._gru import plan, reference
from pallas_ops._gru.plan import Layer
from pallas_ops._gru.reference import Sequences, Weights


@dataclasses.dataclass(frozen=True)
class Gru(binding.Op):
    """Arrays come and go batch-major. With `time_major` the kernels see them transposed back, which XLA cancels."""

    reverse: bool
    time_major: bool
    precision: Any

    def reference(self, data: Sequences, weights: Weights, *, save: bool = False) -> Sequence[jax.Array]:
        results = reference.gru(data, weights, reverse=self.reverse, precision=self.precision, save=save)
        if not save:
            return results
        previous, *gates = map(_pad, results[2:])
        return [*results[:2], previous, jnp.take(jnp.concatenate(gates, -1), _saved_order(previous), -1, mode="clip")]

    def linearized(self, data: Sequences, weights: Weights, residuals: Any, moved: Any) -> Sequence[jax.Array]:
        previous, saved = residuals
        gates = jnp.split(jnp.take(saved, np.argsort(_saved_order(previous)), -1, mode="clip"), plan.SAVED_GATES, -1)
        kept = [x[:, : len(weights.recurrent_kernel)] for x in (previous, *gates)]
        return reference.linearized(data, weights, kept, *moved, reverse=self.reverse, precision=self.precision)

    def channels(self, data: Sequences, weights: Weights) -> Any:
        features = binding.Channels(-1, 1)
        return Sequences(features, features, binding.WHOLE, binding.WHOLE), binding.WHOLE, features

    def limit(self, card: Card, data: Sequences, weights: Weights) -> str | None:
        if not allows_tf32(self.precision, data.x.dtype):
            return (
                f"the kernels' float32 products have TF32's precision, which does not meet precision={self.precision}"
            )
        return plan.limit(card, weights.recurrent_kernel.shape[1])

    def slower(self, card: Card, data: Sequences, weights: Weights) -> str | None:
        return plan.slower(card, self._layer(data, weights.recurrent_kernel.shape[1]))

    def plan(self, card: Card, data: Sequences, weights: Weights, wanted: Any) -> list[binding.Part]:
        layer = self._layer(data, _even(weights.recurrent_kernel.shape[1]))
        return [binding.Part("backward" if wanted else "forward", plan.make_plan(card, layer, backward=bool(wanted)))]

    def forward(self, plans: Any, data: Sequences, weights: Weights, *, save: bool) -> list[jax.Array]:
        from pallas_ops._gru.forward import forward

        hidden, padded = weights.recurrent_kernel.shape[1], _padded(weights)
        x = self._stored(data.x)
        gates = _pad(x, 3) if padded.kernel is None else self._einsum("gabi,gij->gabj", x, padded.kernel)
        data = Sequences(gates, _pad(data.initial_carry), data.lengths, data.resets)
        carry, outputs, saved = forward(plans[0], data, padded, save=save)
        return [carry[..., :hidden], self._stored(outputs[..., :hidden]), *map(self._stored, saved)]

    def backward(
        self,
        plans: Any,
        data: Sequences,
        weights: Weights,
        residuals: Sequence[jax.Array],
        cotangents: Sequence[jax.Array],
        wanted: Any,
    ) -> tuple[Sequences, Weights]:
        """Writes out every product. XLA drops those that are not wanted."""
        from pallas_ops._gru.backward import backward

        hidden, padded = weights.recurrent_kernel.shape[1], _padded(weights)
        previous, saved = map(self._stored, residuals)
        grads = backward(
            plans[0],
            padded.recurrent_kernel,
            previous=previous,
            saved=saved,
            d_carry=_pad(cotangents[0]),
            d_outputs=_pad(self._stored(cotangents[1])),
            lengths=data.lengths,
            resets=data.resets,
        )
        d_kernel = None
        if weights.kernel is None:
            d_x = _unpad_gates(grads.input_gates, hidden)
        else:
            x = self._stored(data.x)
            if data.lengths is not None:  # Zero gradients do not cancel a NaN in the padding.
                valid = jnp.arange(data.x.shape[2], dtype=jnp.int32)[None, None] < data.lengths[..., None]
                x = jnp.where(self._stored(valid)[..., None], x, 0)
            d_x = self._einsum("gabj,gij->gabi", grads.input_gates, padded.kernel)
            d_kernel = self._einsum("gabi,gabj->gij", x, grads.input_gates)
        # The first product's last third is wasted, which is cheaper than a copy of the gradients without it.
        d_rz, d_n = (self._einsum("gabi,gabj->gij", previous, d) for d in (grads.input_gates, grads.hidden_n))
        d_recurrent = jnp.concatenate([d_rz[..., : 2 * _even(hidden)], d_n], -1)[:, :hidden]
        d_weights = Weights(d_kernel, d_recurrent, grads.bias, grads.recurrent_bias)
        d_data = Sequences(self._stored(d_x), grads.initial_carry[..., :hidden], None, None)
        return d_data, jax.tree.map(lambda grad: _unpad_gates(grad, hidden), d_weights)

    def _layer(self, data: Sequences, hidden: int) -> Layer:
        groups, batch, steps, _ = data.x.shape
        return Layer(groups, batch, steps, hidden, data.x.dtype, self.time_major, self.reverse)

    def _stored(self, array: Any) -> Any:
        """Converts between `[group, batch, time, ...]` and the order in which the user's arrays lie in memory."""
        return jnp.swapaxes(array, 1, 2) if self.time_major and array is not None else array

    def _einsum(self, subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum(subscripts, a, b, precision=self.precision)


def _saved_order(previous: jax.Array) -> np.ndarray:
    """How `Cells.stream` interleaves the gates: a pair of units' in vectors, and each vector's pairs together."""
    hidden, count = previous.shape[-1], VECTOR_BYTES // previous.dtype.itemsize
    return np.arange(plan.SAVED_GATES * hidden).reshape(-1, count // 2, hidden // 2, 2).swapaxes(1, 2).ravel()


def _even(hidden: int) -> int:
    """A thread moves two neighbouring units at a time, so an odd layer gets one more unit, which stays zero."""
    return hidden + hidden % 2


def _pad(array: Any, gates: int = 1) -> Any:
    """Pads each of the `gates` parts of the last axis to an even size."""
    if array is None or (hidden := array.shape[-1] // gates) % 2 == 0:
        return array
    parts = array.reshape(*array.shape[:-1], gates, hidden)
    return jnp.pad(parts, [(0, 0)] * array.ndim + [(0, 1)]).reshape(*array.shape[:-1], gates * (hidden + 1))


def _padded(weights: Weights) -> Weights:
    weights = jax.tree.map(lambda weight: _pad(weight, 3), weights)
    return weights._replace(recurrent_kernel=_pad(weights.recurrent_kernel.mT).mT)


def _unpad_gates(array: jax.Array, hidden: int) -> jax.Array:
    return array.reshape(*array.shape[:-1], 3, _even(hidden))[..., :hidden].reshape(*array.shape[:-1], 3 * hidden)

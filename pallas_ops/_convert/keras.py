"""Keras's lists of weights: those of `GRU` and `LSTM`, and those of Keras 2's `CuDNNGRU` and `CuDNNLSTM`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from pallas_ops._convert import arrays


def read(cell: arrays.Cell, weights: Sequence[object]) -> arrays.Weights:
    if not isinstance(weights, Sequence) or isinstance(weights, str):
        raise TypeError(
            f"weights must be the list from layer.get_weights(), [kernel, recurrent_kernel, bias], but got "
            f"{type(weights).__name__}."
        )
    if len(weights) not in (2, 3):
        raise ValueError(
            f"weights must be the 2 or 3 arrays of a built Keras {cell.name}, but has {len(weights)}. "
            "Convert the forward_layer and backward_layer of a Bidirectional one at a time, and pass layer.weights: "
            "a model's weights and layer.variables hold more."
        )
    found = arrays.checked(cell, "weights", weights[0], weights[1])
    if len(weights) == 3:
        bias = arrays.array("bias in weights", weights[2])
        found = _with_bias(cell, found["kernel"], found["recurrent_kernel"], bias)
    if cell == arrays.GRU:
        reordered = jax.tree.map(_reset_gate_first, found)
        return arrays.checked(cell, "weights", **reordered)  # which also undoes JAX's sorting of the keys
    return found


def _with_bias(cell: arrays.Cell, kernel: jax.Array, recurrent_kernel: jax.Array, bias: jax.Array) -> arrays.Weights:
    """The weights, with Keras's order of gates. Only the bias's shape tells which kind of layer they are from."""
    width = kernel.shape[1]
    if bias.shape == (2 * width,):  # A cuDNN layer has the input's biases, and then the state's.
        kernels = _from_cudnn(cell, kernel), _from_cudnn(cell, recurrent_kernel)
        return arrays.checked(cell, "weights", *kernels, bias[:width], bias[width:])
    if cell == arrays.LSTM:
        return arrays.checked(cell, "weights", kernel, recurrent_kernel, bias)
    if bias.shape == (width,):
        raise ValueError(
            "weights come from a Keras GRU with reset_after=False, which applies the reset gate before the recurrent "
            "product. That is another function, and no weights make gru compute it. Only reset_after=True converts."
        )
    if bias.shape[:-1] != (2,):
        raise ValueError(f"weights must end with a bias of shape [2, 3H], but got {bias.shape}.")
    return arrays.checked(cell, "weights", kernel, recurrent_kernel, bias[0], bias[1])


def _from_cudnn(cell: arrays.Cell, kernel: jax.Array) -> jax.Array:
    """Keras hands cuDNN each gate's `[I, H]` block row by row, and cuDNN reads those numbers as an `[H, I]` matrix."""
    blocks = jnp.split(kernel, cell.gates, axis=1)
    return jnp.concatenate([block.reshape(block.shape[::-1]).T for block in blocks], axis=1)


def _reset_gate_first(weight: jax.Array) -> jax.Array:
    update, reset, candidate = jnp.split(weight, 3, axis=-1)
    return jnp.concatenate([reset, update, candidate], axis=-1)

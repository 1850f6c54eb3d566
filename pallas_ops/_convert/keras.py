"""Keras's lists of weights."""

from collections.abc import Sequence
from typing import Any

import jax

from pallas_ops._convert import arrays


def read(cell: arrays.Cell, weights: Sequence[Any]) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """The kernel, recurrent kernel and bias, with Keras's order of gates. The bias's shape is left to the caller."""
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
    kernels = arrays.checked(cell, "weights", weights[0], weights[1])
    bias = arrays.array("bias in weights", weights[2]) if len(weights) == 3 else None
    if bias is not None and bias.shape == (2 * kernels["kernel"].shape[1],):
        raise ValueError(
            f"weights end with a bias of shape [{2 * cell.gates}H], as CuDNN{cell.name}'s do, whose kernels are laid "
            f"out differently. Load its file into a Keras 2 {cell.name} layer, which rearranges them, and convert that."
        )
    return kernels["kernel"], kernels["recurrent_kernel"], bias

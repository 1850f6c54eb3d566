"""Converts one GRU layer and direction between other libraries and `pallas_ops.gru`, importing none of them.

Each `gru_from_*` returns a dict of `kernel`, `recurrent_kernel`, `bias` and `recurrent_bias`, with None for an
absent bias, for use as `pallas_ops.gru(x, **weights)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._convert import arrays as _arrays
from pallas_ops._convert import keras as _keras
from pallas_ops._convert import modules as _modules
from pallas_ops._convert import pytorch as _pytorch

__all__ = ["gru_from_equinox", "gru_from_keras", "gru_from_linen", "gru_from_nnx", "gru_from_torch", "gru_to_torch"]

_GRU = _arrays.Cell("GRU", gates=3)


def gru_from_torch(
    state_dict: Mapping[str, Any], *, layer: int = 0, reverse: bool = False, prefix: str = ""
) -> _arrays.Weights:
    """Copies the weights of a `torch.nn.GRU` or `torch.nn.GRUCell`, with pruning and weight norm applied.

    Args:
      state_dict: Tensors on any device, or NumPy arrays, by PyTorch's names.
      layer: Which of the stacked layers.
      reverse: Whether to take the backward direction, which `gru` runs with `reverse=True`.
      prefix: What precedes the names in a larger or wrapped model, such as `"encoder.rnn."` or `"module."`.
    """
    return _pytorch.read(_GRU, state_dict, layer, reverse, prefix)


def gru_to_torch(
    weights: Mapping[str, Any], *, layer: int = 0, reverse: bool = False, prefix: str = ""
) -> dict[str, np.ndarray]:
    """The entries of a `torch.nn.GRU`'s state dict for one layer and direction, ready for `torch.from_numpy`.

    PyTorch has both biases or neither, so a lone bias gets zeros beside it. bfloat16, which `from_numpy` does not
    take, is widened to float32 exactly. The keywords are those of `gru_from_torch`.
    """
    return _pytorch.write(_GRU, weights, layer, reverse, prefix)


def gru_from_keras(weights: Sequence[Any]) -> _arrays.Weights:
    """Converts the `get_weights()` or the `weights` of a `keras.layers.GRU`.

    The layer must have the default activations and `reset_after=True`. Only the shape of the bias shows
    `reset_after=False`, so with `use_bias=False` that is for the caller to check.
    """
    kernel, recurrent_kernel, bias = _keras.read(_GRU, weights)
    if bias is not None and bias.shape == kernel.shape[1:]:
        raise ValueError(
            "weights come from a Keras GRU with reset_after=False, which applies the reset gate before the recurrent "
            "product. That is another function, and no weights make gru compute it. Only reset_after=True converts."
        )
    if bias is not None and bias.shape[:-1] != (2,):
        raise ValueError(f"weights must end with a bias of shape [2, 3H], but got {bias.shape}.")

    def reorder(array: jax.Array) -> jax.Array:
        z, r, n = jnp.split(array, 3, axis=-1)
        return jnp.concatenate([r, z, n], axis=-1)

    arrays = _arrays.checked(_GRU, "weights", kernel, recurrent_kernel, *(() if bias is None else bias))
    return {name: None if array is None else reorder(array) for name, array in arrays.items()}


def gru_from_linen(cell_params: Mapping[str, Any]) -> _arrays.Weights:
    """Converts the parameters of a `flax.linen.GRUCell` with the default activations."""
    inputs, recurrent = ["ir", "iz", "in"], ["hr", "hz", "hn"]
    groups = ("kernel", inputs), ("kernel", recurrent), ("bias", inputs), ("bias", ["hn"])
    kernel, recurrent_kernel, bias, bias_n = _modules.linen_params(_GRU, cell_params, *groups)
    return _arrays.checked(_GRU, "cell_params", kernel, recurrent_kernel, bias, _candidate_only(bias_n))


def gru_from_nnx(cell: Any) -> _arrays.Weights:
    """Converts a `flax.nnx.GRUCell`. It has no recurrent bias."""
    paths = "dense_i.kernel", "dense_h.kernel", "dense_i.bias", "dense_h.bias"
    weights = _modules.attributes(cell, "flax.nnx.GRUCell", *paths)
    _modules.require_default_activations(_GRU, cell)
    return _arrays.checked(_GRU, "cell", *weights)


def gru_from_equinox(cell: Any) -> _arrays.Weights:
    """Converts an `equinox.nn.GRUCell`."""
    *kernels, bias, bias_n = _modules.attributes(cell, "equinox.nn.GRUCell", "weight_ih", "weight_hh", "bias", "bias_n")
    recurrent_bias = None if bias_n is None else _candidate_only(bias_n)
    return _arrays.checked(_GRU, "cell", kernels[0].T, kernels[1].T, bias, recurrent_bias)


def _candidate_only(bias: jax.Array) -> jax.Array:
    """A recurrent bias that is zero for the gates r and z."""
    return jnp.pad(bias, (2 * len(bias), 0))

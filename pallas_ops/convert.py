"""Converts one GRU layer and direction between other libraries and `pallas_ops.gru`, importing none of them.

Each `gru_from_*` returns a dict of `kernel`, `recurrent_kernel`, `bias` and `recurrent_bias`, with None for an
absent bias, for use as `pallas_ops.gru(x, **weights)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._core import checks

__all__ = ["gru_from_equinox", "gru_from_keras", "gru_from_linen", "gru_from_nnx", "gru_from_torch", "gru_to_torch"]

_Weights = dict[str, Any]
_TORCH_NAMES = {"kernel": "weight_ih", "recurrent_kernel": "weight_hh", "bias": "bias_ih", "recurrent_bias": "bias_hh"}


def gru_from_torch(
    state_dict: Mapping[str, Any], *, layer: int = 0, reverse: bool = False, prefix: str = ""
) -> _Weights:
    """Copies the weights of a `torch.nn.GRU` or `torch.nn.GRUCell`.

    Args:
      state_dict: Tensors on any device, or NumPy arrays, by PyTorch's names.
      layer: Which of the stacked layers.
      reverse: Whether to take the backward direction, which `gru` runs with `reverse=True`.
      prefix: What precedes the names in a larger model, such as `"encoder.rnn."`.
    """
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, as from module.state_dict(), but got {type(state_dict).__name__}.")
    keys = _torch_keys(layer, reverse, prefix)
    if not layer and not reverse and f"{prefix}weight_ih" in state_dict:
        keys = {name: prefix + torch_name for name, torch_name in _TORCH_NAMES.items()}
    biased = keys["bias"] in state_dict or keys["recurrent_bias"] in state_dict
    wanted = {name: key for name, key in keys.items() if biased or "kernel" in name}
    if missing := [key for key in wanted.values() if key not in state_dict]:
        found = [key for key in state_dict if "weight_ih" in key]
        raise ValueError(
            f"state_dict has no {missing[0]!r}, which layer={layer}, reverse={reverse} and prefix={prefix!r} ask for. "
            f"Its recurrent layers are {found}."
        )
    return _checked("state_dict", **{name: _copy_of_tensor(state_dict[key]).T for name, key in wanted.items()})


def gru_to_torch(
    weights: Mapping[str, Any], *, layer: int = 0, reverse: bool = False, prefix: str = ""
) -> dict[str, np.ndarray]:
    """The entries of a `torch.nn.GRU`'s state dict for one layer and direction, ready for `torch.from_numpy`.

    PyTorch has both biases or neither, so a lone bias gets zeros beside it. bfloat16, which `from_numpy` does not
    take, is widened to float32 exactly. The keywords are those of `gru_from_torch`.
    """
    keys = _torch_keys(layer, reverse, prefix)
    if not isinstance(weights, Mapping):
        raise TypeError(f"weights must be a dict of gru's weight arguments, but got {type(weights).__name__}.")
    if not {"kernel", "recurrent_kernel"} <= set(weights) <= set(keys):
        raise ValueError(
            f"weights must have the keys {list(keys)}, the biases being optional, but has {list(weights)}."
        )
    _checked("weights", **weights)
    arrays = {name: np.asarray(array) for name, array in weights.items() if array is not None}
    if biases := [array for name, array in arrays.items() if "bias" in name]:
        arrays = {name: arrays.get(name, np.zeros_like(biases[0])) for name in keys}
    return {
        keys[name]: np.array(array.T, np.float32 if array.dtype == jnp.bfloat16 else None, order="C")
        for name, array in arrays.items()
    }


def gru_from_keras(weights: Sequence[Any]) -> _Weights:
    """Converts `keras.layers.GRU(...).get_weights()`.

    The layer must have the default activations and `reset_after=True`. Only the shape of the bias shows
    `reset_after=False`, so with `use_bias=False` that is for the caller to check.
    """
    if not isinstance(weights, Sequence):
        raise TypeError(f"weights must be the list from layer.get_weights(), but got {type(weights).__name__}.")
    if len(weights) not in (2, 3):
        raise ValueError(
            f"weights must be the 2 or 3 arrays of a built Keras GRU, but has {len(weights)}. "
            "Convert the forward_layer and backward_layer of a Bidirectional one at a time."
        )
    kernel, recurrent_kernel, *biases = weights
    _checked("weights", kernel, recurrent_kernel)
    if biases and np.ndim(biases[0]) == 1:
        raise ValueError(
            "weights come from a Keras GRU with reset_after=False, which applies the reset gate before the recurrent "
            "product. That is another function, and no weights make gru compute it. Only reset_after=True converts."
        )
    if biases and np.shape(biases[0])[:-1] != (2,):
        raise ValueError(f"weights must end with a bias of shape [2, 3H], but got {np.shape(biases[0])}.")

    def reorder(array: jax.Array) -> jax.Array:
        z, r, n = jnp.split(array, 3, axis=-1)
        return jnp.concatenate([r, z, n], axis=-1)

    arrays = _checked("weights", kernel, recurrent_kernel, *(biases[0] if biases else ()))
    return {name: None if array is None else reorder(array) for name, array in arrays.items()}


def gru_from_linen(cell_params: Mapping[str, Any]) -> _Weights:
    """Converts the parameters of a `flax.linen.GRUCell` with the default activations."""
    names = ["ir", "iz", "in", "hr", "hz", "hn"]
    if not isinstance(cell_params, Mapping):
        raise TypeError(f"cell_params must be a dict of parameters, but got {type(cell_params).__name__}.")
    if set(cell_params) != set(names):
        raise ValueError(
            f"cell_params must be the dict of a GRUCell itself, with the keys {names}, but has {list(cell_params)}."
        )

    def joined(dense_layers: Sequence[str], param: str) -> jax.Array:
        if lacking := [dense for dense in dense_layers if param not in cell_params[dense]]:
            raise ValueError(f"cell_params[{lacking[0]!r}] must hold a {param!r}, as a GRUCell's does.")
        parts = (cell_params[dense][param] for dense in dense_layers)
        return jnp.concatenate([part.unbox() if hasattr(part, "unbox") else part for part in parts], axis=-1)

    kernels = joined(names[:3], "kernel"), joined(names[3:], "kernel")
    return _checked("cell_params", *kernels, joined(names[:3], "bias"), _candidate_only(joined(["hn"], "bias")))


def gru_from_nnx(cell: Any) -> _Weights:
    """Converts a `flax.nnx.GRUCell`. It has no recurrent bias."""
    _require_cell(cell, "flax.nnx.GRUCell", "dense_i", "dense_h", "gate_fn", "activation_fn")
    probe = np.linspace(-3, 3, 8, dtype=np.float32)
    for name, label, values in (
        ("gate_fn", "sigmoid", 1 / (1 + np.exp(-probe))),
        ("activation_fn", "tanh", np.tanh(probe)),
    ):
        with jax.ensure_compile_time_eval():
            if not np.allclose(getattr(cell, name)(probe), values, atol=1e-4):
                raise ValueError(f"cell.{name} must be {label}, as in gru, but is {getattr(cell, name)}.")
    params = cell.dense_i.kernel, cell.dense_h.kernel, cell.dense_i.bias, cell.dense_h.bias
    return _checked("cell", *(None if param is None else param[...] for param in params))


def gru_from_equinox(cell: Any) -> _Weights:
    """Converts an `equinox.nn.GRUCell`."""
    _require_cell(cell, "equinox.nn.GRUCell", "weight_ih", "weight_hh", "bias", "bias_n")
    recurrent_bias = None if cell.bias_n is None else _candidate_only(cell.bias_n)
    return _checked("cell", cell.weight_ih.T, cell.weight_hh.T, cell.bias, recurrent_bias)


def _torch_keys(layer: int, reverse: bool, prefix: str) -> dict[str, str]:
    if not checks.is_integer(layer) or layer < 0:
        raise ValueError(f"layer must be a non-negative int, but got {layer!r}.")
    suffix = f"_l{layer}_reverse" if reverse else f"_l{layer}"
    return {name: f"{prefix}{torch_name}{suffix}" for name, torch_name in _TORCH_NAMES.items()}


def _copy_of_tensor(tensor: Any) -> np.ndarray:
    """A copy, because PyTorch goes on updating its tensors in place."""
    if not hasattr(tensor, "detach"):
        return np.array(tensor)
    tensor = tensor.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return tensor.float().numpy().astype(jnp.bfloat16)
    return tensor.numpy().copy()


def _candidate_only(bias: jax.Array) -> jax.Array:
    """A recurrent bias that is zero for the gates r and z."""
    return jnp.pad(bias, (2 * len(bias), 0))


def _require_cell(cell: Any, kind: str, *attributes: str) -> None:
    if not all(hasattr(cell, name) for name in attributes):
        raise TypeError(f"cell must be a {kind}, but got {type(cell).__module__}.{type(cell).__name__}.")


def _checked(source: str, kernel: Any, recurrent_kernel: Any, bias: Any = None, recurrent_bias: Any = None) -> _Weights:
    given = dict(zip(_TORCH_NAMES, (kernel, recurrent_kernel, bias, recurrent_bias), strict=True))
    present = {name: x for name, x in given.items() if x is not None or "kernel" in name}
    arrays = {name: checks.float_array(f"{name} in {source}", x) for name, x in present.items()}
    shapes = {name: array.shape for name, array in arrays.items()}
    inputs, hidden = ((*shapes[name], 0)[0] for name in ("kernel", "recurrent_kernel"))
    leading = {"kernel": (inputs,), "recurrent_kernel": (hidden,)}
    if any(shape != (*leading.get(name, ()), 3 * hidden) for name, shape in shapes.items()):
        raise ValueError(
            f"{source} must hold a GRU, with weights [I, 3H], [H, 3H] and [3H] in gru's layout, but gives {shapes}."
        )
    return {name: arrays.get(name) for name in given}

"""PyTorch's state dicts."""

import re
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._convert import arrays
from pallas_ops._core import checks
from pallas_ops._core.precision import widened

_NAMES = dict(zip(arrays.NAMES, ("weight_ih", "weight_hh", "bias_ih", "bias_hh"), strict=True))
# A weight's key. `part` ends the keys of the tensors that pruning or a parametrization stores in its place.
_KEY = re.compile(
    r"(?P<prefix>.*?)(?:parametrizations\.)?(?<!_packed_)(?P<name>(?:weight|bias)_(?:ih|hh|hr))"
    r"(?P<suffix>_l\d+(?:_reverse)?|)(?P<part>[_.].*|)"
)
_PYTORCH_PART = re.compile(r"(_orig|_mask|_[guv])*|\.original\d*|\.\d+\..+")
_PACKED = re.compile(r"(?P<prefix>.*?)(?:_all_weight_values\.\d+\.param|_packed_weight_[ih]h)")


def read(cell: arrays.Cell, state_dict: Mapping[str, Any], layer: int, reverse: bool, prefix: str) -> arrays.Weights:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, as from module.state_dict(), but got {type(state_dict).__name__}.")
    suffix = _suffix(layer, reverse)
    ours = [key for key in _matches(_KEY, state_dict) if key["prefix"] == prefix]
    suffixes = {key["suffix"] for key in ours}
    if suffix == "_l0" and (suffixes == {""} or f"{prefix}weight_ih" in state_dict):
        suffix = ""  # a cell
    stored: dict[str, dict[str, str]] = {}
    for key in ours:
        if key["suffix"] == suffix:
            stored.setdefault(key["name"], {})[key["part"]] = key.string

    if "weight_hr" in stored:
        raise ValueError(
            f"state_dict has {list(stored['weight_hr'].values())}, from an LSTM with proj_size. "
            f"{cell.name.lower()} has no such projection."
        )
    wanted = [name for name in _NAMES.values() if "weight" in name or {"bias_ih", "bias_hh"} & set(stored)]
    if missing := [f"{prefix}{name}{suffix}" for name in wanted if name not in stored]:
        raise ValueError(
            f"state_dict has no {missing[0]!r}, which layer={layer}, reverse={reverse} and prefix={prefix!r} ask for. "
            + _where_to_look(state_dict, prefix)
        )
    weights = (_weight(state_dict, f"{prefix}{name}{suffix}", stored[name]).T for name in wanted)
    return arrays.checked(cell, "state_dict", *weights)


def write(
    cell: arrays.Cell, weights: Mapping[str, Any], layer: int, reverse: bool, prefix: str
) -> dict[str, np.ndarray]:
    suffix = _suffix(layer, reverse)
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"weights must be a dict of {cell.name.lower()}'s weight arguments, but got {type(weights).__name__}."
        )
    if not {"kernel", "recurrent_kernel"} <= set(weights) <= set(_NAMES):
        raise ValueError(
            f"weights must have the keys {list(_NAMES)}, the biases being optional, but has {list(weights)}."
        )
    given = {name: arrays.unwrapped(f"{name} in weights", x) for name, x in weights.items()}
    arrays.checked(cell, "weights", **given)
    present = {name: np.asarray(x) for name, x in given.items() if x is not None}
    if biases := [x for name, x in present.items() if "bias" in name]:
        present = {name: present.get(name, np.zeros_like(biases[0])) for name in _NAMES}
    return {
        f"{prefix}{_NAMES[name]}{suffix}": np.array(x.T, np.float32 if x.dtype == jnp.bfloat16 else None, order="C")
        for name, x in present.items()
    }


def _suffix(layer: int, reverse: bool) -> str:
    if not checks.is_integer(layer) or layer < 0:
        raise ValueError(f"layer must be a non-negative int, but got {layer!r}.")
    return f"_l{layer}_reverse" if reverse else f"_l{layer}"


def _matches(pattern: re.Pattern[str], state_dict: Mapping[Any, Any]) -> list[re.Match[str]]:
    return [match for key in state_dict if isinstance(key, str) and (match := pattern.fullmatch(key))]


def _weight(state_dict: Mapping[str, Any], name: str, keys: dict[str, str]) -> jax.Array:
    """The weight that the module computes with. `keys` holds all that is stored for it, by part."""

    def part(ending: str) -> jax.Array:
        value = state_dict[keys[ending]]
        if isinstance(value, np.ndarray):
            value = np.array(value)  # It may share a tensor's memory, and JAX may share its.
        return arrays.array(f"state_dict[{keys[ending]!r}]", value)

    def masked(weight: jax.Array) -> jax.Array:
        mask = np.asarray(arrays.unwrapped(f"state_dict[{keys['_mask']!r}]", state_dict[keys["_mask"]]))
        if mask.shape != weight.shape:
            raise ValueError(f"state_dict[{keys['_mask']!r}] must have shape {weight.shape}, but has {mask.shape}.")
        return weight * mask.astype(weight.dtype)

    parts = set(keys)
    # PyTorch drops a weight that it replaces by parts, so one that is there too was computed by the caller.
    replaced = all(map(_PYTORCH_PART.fullmatch, parts)) and any("orig" in x or x == "_v" for x in parts)
    if parts == {""} or ("" in parts and replaced):
        return part("")
    if parts == {"", "_mask"} and jnp.array_equal(masked(part("")), part("")):
        return part("")
    if parts == {"_orig", "_mask"}:
        return masked(part("_orig"))
    if parts in ({"_g", "_v"}, {".original0", ".original1"}):
        length, direction = map(part, sorted(parts))
        shape = length.shape or (1,) * direction.ndim
        axes = tuple(axis for axis, size in enumerate(shape) if size == 1)
        fits = shape == tuple(1 if axis in axes else size for axis, size in enumerate(direction.shape))
        if fits and len(axes) >= direction.ndim - 1:
            length, wide = (array.astype(widened(direction.dtype)) for array in (length, direction))
            return (wide * (length / jnp.sqrt(jnp.sum(wide**2, axes, keepdims=True)))).astype(direction.dtype)

    if parts == {"_orig"}:
        cause = "a pruned weight without its mask, which module.state_dict() has"
    elif any(ending.endswith("_u") for ending in parts):
        cause = "a spectral norm"
    else:
        cause = "a parametrization or quantization that the keys do not define"
    raise ValueError(
        f"state_dict stores {name!r} as {list(keys.values())}: {cause}. "
        f"Replace those keys with {name!r}, holding the weight that the module computes with in eval mode."
    )


def _where_to_look(state_dict: Mapping[str, Any], prefix: str) -> str:
    layers = [key for key in _matches(_KEY, state_dict) if key["name"] == "weight_ih"]
    packed = _matches(_PACKED, state_dict)
    if packed := [key for key in packed if key["prefix"] == prefix or not layers]:
        return f"{packed[0].string!r} is packed by dynamic quantization. Convert the model from before quantizing."
    if layers:
        names = dict.fromkeys(f"{key['prefix']}weight_ih{key['suffix']}" for key in layers)
        prefixes = dict.fromkeys(f"prefix={key['prefix']!r}" for key in layers)
        return f"Its recurrent layers are {list(names)}, under {' or '.join(prefixes)}."
    if inner := list(arrays.nested("state_dict", state_dict, lambda x: _matches(_KEY, x) or _matches(_PACKED, x))):
        return f"The layers are in a nested dict: pass {' or '.join(inner)}."
    return f"It has no recurrent layer, and its first keys are {list(state_dict)[:8]}."

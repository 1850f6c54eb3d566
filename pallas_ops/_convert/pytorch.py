"""PyTorch's state dicts."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._convert import arrays
from pallas_ops._core import checks
from pallas_ops._core.precision import widened

type StateDict = Mapping[str, object]

_NAMES = {"kernel": "weight_ih", "recurrent_kernel": "weight_hh", "bias": "bias_ih", "recurrent_bias": "bias_hh"}
_KEY = re.compile(
    r"(?P<prefix>.*?)(?:parametrizations\.)?(?<!_packed_)(?P<name>(?:weight|bias)_(?:ih|hh|hr))"
    r"(?P<suffix>_l\d+(?:_reverse)?|)(?P<part>[_.].*|)"
)
# What pruning, the old weight and spectral norms, and parametrizations add to a weight's name.
_PYTORCH_PART = re.compile(r"(_orig|_mask|_[guv])*|\.original\d*|\.\d+\..+")
# Where dynamic quantization keeps the weights of a layer, or of a cell.
_PACKED = re.compile(r"(?P<prefix>.*?)(?:_all_weight_values\.\d+\.param|_packed_weight_[ih]h)")
_UNDROPPED = "undropped"  # what `_part_within` calls the trained matrix that fastai keeps


class _Key(NamedTuple):
    """The key of a weight, such as `rnn.weight_hh_l1_reverse_mask`, taken apart."""

    whole: str
    prefix: str  # `rnn.`
    name: str  # `weight_hh`
    suffix: str  # `_l1_reverse`. A cell has none.
    part: str  # `_mask`. Only the tensors that pruning or a parametrization stores in the weight's place have one.


def read(cell: arrays.Cell, state_dict: StateDict, layer: int, reverse: bool, prefix: str) -> arrays.Weights:
    if not isinstance(state_dict, Mapping):
        raise TypeError(f"state_dict must be a dict, as from module.state_dict(), but got {type(state_dict).__name__}.")
    _check_place(layer, reverse, prefix)
    keys = _keys(state_dict)
    suffix = _suffix(layer, reverse)
    suffixes = {key.suffix for key in keys if key.prefix == prefix}
    if suffix == "_l0" and (suffixes == {""} or f"{prefix}weight_ih" in state_dict):
        suffix = ""  # a cell

    stored: dict[str, dict[str, str]] = {}  # the whole keys, by name and part
    for key in keys:
        if key.suffix == suffix and (part := _part_within(prefix, key)) is not None:
            stored.setdefault(key.name, {})[part] = key.whole

    if "weight_hr" in stored:
        raise ValueError(
            f"state_dict has {list(stored['weight_hr'].values())}, from an LSTM with proj_size. "
            f"{cell.name.lower()} has no such projection."
        )
    wanted = ["weight_ih", "weight_hh"]
    if "bias_ih" in stored or "bias_hh" in stored:
        wanted += ["bias_ih", "bias_hh"]
    if missing := [f"{prefix}{name}{suffix}" for name in wanted if name not in stored]:
        raise ValueError(
            f"state_dict has no {missing[0]!r}, which layer={layer}, reverse={reverse} and prefix={prefix!r} ask for. "
            + _where_to_look(state_dict, prefix)
        )
    weights = [_weight(state_dict, f"{prefix}{name}{suffix}", stored[name]).T for name in wanted]
    return arrays.checked(cell, "state_dict", *weights)


def write(
    cell: arrays.Cell, weights: Mapping[str, object], layer: int, reverse: bool, prefix: str
) -> dict[str, np.ndarray]:
    _check_place(layer, reverse, prefix)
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
    arrays.checked(cell, "weights", **given)  # Its results are not used, because JAX may have rounded float64.
    present = {name: np.asarray(x) for name, x in given.items() if x is not None}
    if biases := [x for name, x in present.items() if "bias" in name]:  # PyTorch has both or neither.
        present = {name: present.get(name, np.zeros_like(biases[0])) for name in _NAMES}

    def for_torch(weight: np.ndarray) -> np.ndarray:
        dtype = np.float32 if weight.dtype == jnp.bfloat16 else weight.dtype
        return np.array(weight.T, dtype, order="C")

    return {f"{prefix}{_NAMES[name]}{suffix}": for_torch(x) for name, x in present.items()}


def _check_place(layer: int, reverse: bool, prefix: str) -> None:
    if not checks.is_integer(layer) or layer < 0:
        raise ValueError(f"layer must be a non-negative int, but got {layer!r}.")
    checks.flag("reverse", reverse)
    if not isinstance(prefix, str):
        raise TypeError(f"prefix must be a string, but got {prefix!r}.")


def _suffix(layer: int, reverse: bool) -> str:
    return f"_l{layer}_reverse" if reverse else f"_l{layer}"


def _matches(pattern: re.Pattern[str], state_dict: StateDict) -> list[re.Match[str]]:
    return [match for key in state_dict if isinstance(key, str) and (match := pattern.fullmatch(key))]


def _keys(state_dict: StateDict) -> list[_Key]:
    return [_Key(match.string, **match.groupdict()) for match in _matches(_KEY, state_dict)]


def _part_within(prefix: str, key: _Key) -> str | None:
    """Which part of a weight of the module at `prefix` the key holds, or None if it is another module's."""
    if key.prefix == prefix:
        return key.part
    # fastai's `WeightDropout` holds the trained matrix, and overwrites its `module`'s with a dropped-out copy.
    if key.part == "_raw" and prefix == f"{key.prefix}module.":
        return _UNDROPPED
    # Any other wrapper may do the like. PyTorch's own parts are always beside the weight that they replace.
    if prefix.startswith(key.prefix) and not _PYTORCH_PART.fullmatch(key.part):
        return key.whole
    return None


def _weight(state_dict: StateDict, name: str, keys: dict[str, str]) -> jax.Array:
    """The weight that the module computes with in eval mode. `keys` holds all that is stored for it, by part."""

    def tensor(part: str) -> jax.Array:
        value = state_dict[keys[part]]
        if isinstance(value, np.ndarray):
            value = np.array(value)  # It may share a tensor's memory, and JAX may share its.
        return arrays.array(f"state_dict[{keys[part]!r}]", value)

    def masked(weight: jax.Array) -> jax.Array:
        source = f"state_dict[{keys['_mask']!r}]"
        mask = np.asarray(arrays.unwrapped(source, state_dict[keys["_mask"]]))
        if mask.shape != weight.shape:
            raise ValueError(f"{source} must have shape {weight.shape}, but has {mask.shape}.")
        return weight * mask.astype(weight.dtype)

    parts = set(keys)
    # PyTorch drops a weight that it replaces by parts, so one that is there too was computed by the caller.
    is_replaced = all(map(_PYTORCH_PART.fullmatch, parts)) and any("orig" in x or x == "_v" for x in parts)
    if parts == {""} or ("" in parts and is_replaced):
        return tensor("")
    if parts in ({_UNDROPPED}, {"", _UNDROPPED}):
        return tensor(_UNDROPPED)
    if parts == {"", "_mask"} and jnp.array_equal(masked(tensor("")), tensor("")):
        return tensor("")
    if parts == {"_orig", "_mask"}:
        return masked(tensor("_orig"))
    for length, direction in (("_g", "_v"), (".original0", ".original1")):
        if parts == {length, direction} and (weight := _weight_norm(tensor(length), tensor(direction))) is not None:
            return weight

    if parts == {"_orig"}:
        cause = "a pruned weight without its mask, which module.state_dict() has"
    elif any(part.endswith("_u") for part in parts):
        cause = "a spectral norm"
    else:
        cause = "a parametrization or quantization that the keys do not define"
    raise ValueError(
        f"state_dict stores {name!r} as {list(keys.values())}: {cause}. "
        f"Replace those keys with {name!r}, holding the weight that the module computes with in eval mode."
    )


def _weight_norm(length: jax.Array, direction: jax.Array) -> jax.Array | None:
    """`direction` scaled to `length`, or None if `length` is not that of the whole or of each slice along one axis."""
    shape = length.shape or (1,) * direction.ndim
    summed = tuple(axis for axis, size in enumerate(shape) if size == 1)
    shape_of_norm = tuple(1 if axis in summed else size for axis, size in enumerate(direction.shape))
    if shape != shape_of_norm or len(summed) < direction.ndim - 1:
        return None
    dtype = widened(direction.dtype)
    wide = direction.astype(dtype)
    norm = jnp.sqrt(jnp.sum(wide**2, summed, keepdims=True))
    return (wide * (length.astype(dtype) / norm)).astype(direction.dtype)


def _where_to_look(state_dict: StateDict, prefix: str) -> str:
    layers = [key for key in _keys(state_dict) if key.name == "weight_ih"]
    packed = [match.string for match in _matches(_PACKED, state_dict) if match["prefix"] == prefix or not layers]
    if packed:
        return f"{packed[0]!r} is packed by dynamic quantization. Convert the model from before quantizing."
    if layers:
        names = dict.fromkeys(f"{key.prefix}weight_ih{key.suffix}" for key in layers)
        prefixes = dict.fromkeys(f"prefix={key.prefix!r}" for key in layers)
        return f"Its recurrent layers are {list(names)}, under {' or '.join(prefixes)}."
    if inner := list(arrays.nested("state_dict", state_dict, _has_a_layer)):
        return f"The layers are in a nested dict: pass {' or '.join(inner)}."
    return f"It has no recurrent layer, and its first keys are {list(state_dict)[:8]}."


def _has_a_layer(state_dict: StateDict) -> bool:
    return bool(_keys(state_dict) or _matches(_PACKED, state_dict))

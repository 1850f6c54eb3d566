"""The cells of Flax and Equinox."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._convert import arrays


class Group(NamedTuple):
    """The same parameter of several dense layers, one for each gate."""

    param: str
    layers: Sequence[str]


def linen_params(cell: arrays.Cell, params: Mapping[str, object], *groups: Group) -> list[jax.Array]:
    """Each group's arrays, side by side. `params` may hold nothing else."""
    if not isinstance(params, Mapping):
        raise TypeError(f"cell_params must be a dict of parameters, but got {type(params).__name__}.")
    layers = list(dict.fromkeys(layer for group in groups for layer in group.layers))
    if set(params) != set(layers):
        inner = " or ".join(arrays.nested("cell_params", params, lambda x: set(x) == set(layers)))
        hint = f" Pass {inner}." if inner else ""
        hint += arrays.other_cell(cell, lambda other: other.linen_key in params)
        raise ValueError(
            f"cell_params must be the dict of the {cell.name}Cell itself, with the keys {layers}, but has "
            f"{list(params)}.{hint}"
        )

    held = {layer: _present(params[layer]) for layer in layers}
    for layer in layers:
        wanted = [group.param for group in groups if layer in group.layers]
        if set(held[layer]) != set(wanted):
            raise ValueError(
                f"cell_params[{layer!r}] must hold a {' and a '.join(map(repr, wanted))} and nothing else, as "
                f"{cell.name}Cell's does, but has {list(held[layer])}."
            )

    def joined(group: Group) -> jax.Array:
        values = {f"cell_params[{layer!r}][{group.param!r}]": held[layer][group.param] for layer in group.layers}
        return _joined("cell_params", {name: arrays.array(name, value) for name, value in values.items()})

    return [joined(group) for group in groups]


def _present(layer: object) -> dict[str, object]:
    """The parameters of a dense layer, by name."""
    return {name: x for name, x in layer.items() if x is not None} if isinstance(layer, Mapping) else {}


def attributes(module: object, kind: str, *paths: str) -> dict[str, jax.Array]:
    """The arrays at dotted `paths` in a module of the class `kind`, which may compute with no others.

    A bias that is None is left out.
    """
    roots = {_root(path) for path in paths}
    if isinstance(module, Mapping) or not all(hasattr(module, root) for root in roots):
        hint = " Load the state into a cell, and pass that." if isinstance(module, Mapping) else ""
        raise TypeError(f"cell must be a {kind}, but got {type(module).__module__}.{type(module).__name__}.{hint}")

    extra = [path for path in _weight_paths(module) if path not in paths]
    # The library's own __call__ cannot use what a subclass adds beside its weights, such as a learned first state.
    if _root(getattr(type(module).__call__, "__module__", "")) == _root(kind):
        extra = [path for path in extra if _root(path) in roots]
    if extra:
        raise ValueError(
            f"cell has the weights {extra}, which a plain {kind} lacks. "
            "Merge an adapter or a normalization into a plain cell's weights first."
        )

    found = {}
    for path in paths:
        value = module
        for name in path.split("."):
            if not hasattr(value, name):
                raise TypeError(f"cell must have {path}, as a {kind} does, but has a {type(value).__name__} there.")
            value = getattr(value, name)
        if value is not None or "bias" not in path:
            found[path] = arrays.array(f"cell.{path}", value)
    return found


def _root(path: str) -> str:
    return path.partition(".")[0]


def _weight_paths(module: object) -> list[str]:
    """The dotted path of each floating-point array."""
    return [
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        for path, leaf in jax.tree.leaves_with_path(module)
        if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    ]


def _nnx_layers(module: object) -> tuple[Sequence[str], Sequence[str]]:
    """The names of a cell's dense layers for the input, and for the state. `LSTMCell` has one for each gate."""
    if hasattr(module, "if_"):
        return ("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")
    return ("dense_i",), ("dense_h",)


def nnx_weights(cell: arrays.Cell, module: object) -> arrays.Weights:
    inputs, recurrent = _nnx_layers(module)
    groups = Group("kernel", inputs), Group("kernel", recurrent), Group("bias", inputs), Group("bias", recurrent)

    def paths(group: Group) -> list[str]:
        return [f"{layer}.{group.param}" for layer in group.layers]

    found = attributes(module, f"flax.nnx.{cell.name}Cell", *(path for group in groups for path in paths(group)))
    _require_default_activations(cell, module)

    def joined(group: Group) -> jax.Array | None:
        parts = {path: found.get(path) for path in paths(group)}
        return None if all(part is None for part in parts.values()) else _joined("cell", parts)

    return arrays.checked(cell, "cell", *map(joined, groups))


def _joined(source: str, parts: Mapping[str, jax.Array | None]) -> jax.Array:
    """One parameter of every gate, side by side."""
    shapes = {name: None if part is None else part.shape for name, part in parts.items()}
    if len(set(shapes.values())) > 1 or () in shapes.values():
        raise ValueError(f"{source} must have parameters of one shape for every gate, but has {shapes}.")
    return jnp.concatenate([part for part in parts.values() if part is not None], axis=-1)


def _require_default_activations(cell: arrays.Cell, module: object) -> None:
    probe = np.linspace(-3, 3, 8, dtype=np.float32)
    for name, label, values in (
        ("gate_fn", "sigmoid", 1 / (1 + np.exp(-probe))),
        ("activation_fn", "tanh", np.tanh(probe)),
    ):
        function = getattr(module, name, None)
        with jax.ensure_compile_time_eval():
            if function is None or not np.allclose(function(probe), values, atol=1e-4):
                raise ValueError(f"cell.{name} must be {label}, as in {cell.name.lower()}, but is {function}.")

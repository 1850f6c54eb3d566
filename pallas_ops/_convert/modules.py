"""The cells of Flax and Equinox."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from pallas_ops._convert import arrays


def linen_params(cell: arrays.Cell, params: Any, *groups: tuple[str, Sequence[str]]) -> list[jax.Array]:
    """For each group, one parameter of several dense layers, joined. `params` may hold nothing else."""
    layers = list(dict.fromkeys(dense for _, group in groups for dense in group))
    if not isinstance(params, Mapping):
        raise TypeError(f"cell_params must be a dict of parameters, but got {type(params).__name__}.")
    if set(params) != set(layers):
        inner = " or ".join(arrays.nested("cell_params", params, lambda x: set(x) == set(layers)))
        raise ValueError(
            f"cell_params must be the dict of the {cell.name}Cell itself, with the keys {layers}, but has "
            f"{list(params)}."
            + (f" Pass {inner}." if inner else "")
            + arrays.other_cell(cell, lambda other: other.linen_key in params)
        )
    for dense in layers:
        wanted = [param for param, group in groups if dense in group]
        held = [key for key, x in params[dense].items() if x is not None] if isinstance(params[dense], Mapping) else []
        if set(held) != set(wanted):
            raise ValueError(
                f"cell_params[{dense!r}] must hold a {' and a '.join(map(repr, wanted))} and nothing else, as "
                f"{cell.name}Cell's does, but has {held}."
            )

    def joined(param: str, group: Sequence[str]) -> jax.Array:
        names = {f"cell_params[{dense!r}][{param!r}]": params[dense][param] for dense in group}
        return _joined("cell_params", {name: arrays.array(name, value) for name, value in names.items()})

    return [joined(*group) for group in groups]


def attributes(module: Any, kind: str, *paths: str) -> list[Any]:
    """The arrays at dotted `paths` in a module of the class `kind`, which may compute with no others."""
    roots = {path.partition(".")[0] for path in paths}
    if isinstance(module, Mapping) or not all(hasattr(module, root) for root in roots):
        hint = " Load the state into a cell, and pass that." if isinstance(module, Mapping) else ""
        raise TypeError(f"cell must be a {kind}, but got {type(module).__module__}.{type(module).__name__}.{hint}")

    # The library's own __call__ cannot use what a subclass adds beside its weights, such as a learned first state.
    stock = getattr(type(module).__call__, "__module__", "").partition(".")[0] == kind.partition(".")[0]
    leaves = [
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
        for path, leaf in jax.tree.leaves_with_path(module)
        if hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.inexact)
    ]
    if extra := [x for x in leaves if x not in paths and (x.partition(".")[0] in roots or not stock)]:
        raise ValueError(
            f"cell has the weights {extra}, which a plain {kind} lacks. "
            "Merge an adapter or a normalization into a plain cell's weights first."
        )

    def at(path: str) -> jax.Array | None:
        value = module
        for name in path.split("."):
            if not hasattr(value, name):
                raise TypeError(f"cell must have {path}, as a {kind} does, but has a {type(value).__name__} there.")
            value = getattr(value, name)
        return None if value is None and "bias" in path else arrays.array(f"cell.{path}", value)

    return [at(path) for path in paths]


def nnx_layers(module: Any) -> tuple[Sequence[str], Sequence[str]]:
    """The names of a cell's dense layers for the input, and for the state. `LSTMCell` has one for each gate."""
    if hasattr(module, "if_"):
        return ("ii", "if_", "ig", "io"), ("hi", "hf", "hg", "ho")
    return ("dense_i",), ("dense_h",)


def nnx_weights(cell: arrays.Cell, module: Any) -> arrays.Weights:
    groups = [[f"{dense}.{param}" for dense in side] for param in ("kernel", "bias") for side in nnx_layers(module)]
    paths = [path for group in groups for path in group]
    found = dict(zip(paths, attributes(module, f"flax.nnx.{cell.name}Cell", *paths), strict=True))
    _require_default_activations(cell, module)
    weights = (_joined("cell", {path: found[path] for path in group}) for group in groups)
    return arrays.checked(cell, "cell", *weights)


def _joined(source: str, parts: Mapping[str, Any]) -> Any:
    """One parameter of every gate, side by side, or None if no gate has it."""
    shapes = {name: None if part is None else part.shape for name, part in parts.items()}
    if len(set(shapes.values())) > 1 or () in shapes.values():
        raise ValueError(f"{source} must have parameters of one shape for every gate, but has {shapes}.")
    return None if None in shapes.values() else jnp.concatenate(list(parts.values()), axis=-1)


def _require_default_activations(cell: arrays.Cell, module: Any) -> None:
    probe = np.linspace(-3, 3, 8, dtype=np.float32)
    for name, label, values in (
        ("gate_fn", "sigmoid", 1 / (1 + np.exp(-probe))),
        ("activation_fn", "tanh", np.tanh(probe)),
    ):
        function = getattr(module, name, None)
        with jax.ensure_compile_time_eval():
            if function is None or not np.allclose(function(probe), values, atol=1e-4):
                raise ValueError(f"cell.{name} must be {label}, as in {cell.name.lower()}, but is {function}.")

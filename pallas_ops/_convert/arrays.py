"""Gets arrays out of what the libraries keep them in, and checks that they are a cell's weights."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from pallas_ops._core import checks

Weights = dict[str, Any]
NAMES = ("kernel", "recurrent_kernel", "bias", "recurrent_bias")
_SEARCH_DEPTH = 8  # A checkpoint can hold itself.


class Cell(NamedTuple):
    name: str
    gates: int
    linen_key: str  # a layer that only this cell has


GRU, LSTM = Cell("GRU", 3, "hn"), Cell("LSTM", 4, "hg")


def other_cell(cell: Cell, fits: Callable[[Cell], bool]) -> str:
    """A hint for an error, if the weights are another cell's."""
    others = (other.name for other in (GRU, LSTM) if other != cell and fits(other))
    return "".join(f" Those are {name} weights: use the {name.lower()}_ converters." for name in others)


def unwrapped(name: str, value: Any) -> Any:
    """The values in a Flax box, a variable or a PyTorch tensor. Tracers stay tracers, so gradients flow."""
    if isinstance(value, Mapping) and list(value) == ["value"]:  # a Flax box, restored without a target
        value = value["value"]
    if hasattr(value, "unbox"):
        value = value.unbox()
    if getattr(value, "is_meta", False) or any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(value)):
        raise ValueError(f"{name} is a meta tensor or an abstract array, with no values. Load the weights first.")
    if getattr(value, "__jax_array__", None):
        return value.__jax_array__()
    if hasattr(getattr(value, "value", None), "detach"):  # a Keras variable on the PyTorch backend
        value = value.value
    return _from_tensor(name, value) if hasattr(value, "detach") else value


def _from_tensor(name: str, tensor: Any) -> np.ndarray:
    try:
        tensor = tensor.detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype.startswith(("bfloat16", "float8")):  # which NumPy lacks
            return tensor.float().numpy().astype(dtype)
        return tensor.numpy().copy()  # PyTorch goes on updating its tensors in place.
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a whole, plain tensor, but is a {type(tensor).__name__}: {error}") from error


def array(name: str, value: Any) -> jax.Array:
    value = unwrapped(name, value)
    if isinstance(value, np.ndarray) and value.dtype.type is np.void:
        raise TypeError(f"{name} holds raw bytes, as bfloat16 does after np.save. Restore its dtype with view().")
    return checks.float_array(name, value)


def checked(
    cell: Cell, source: str, kernel: Any, recurrent_kernel: Any, bias: Any = None, recurrent_bias: Any = None
) -> Weights:
    """The op's four weight arguments. `source` is the converter's argument that they came from."""
    given = dict(zip(NAMES, (kernel, recurrent_kernel, bias, recurrent_bias), strict=True))
    arrays = {name: array(f"{name} in {source}", x) for name, x in given.items() if x is not None or "kernel" in name}
    shapes = {name: x.shape for name, x in arrays.items()}
    inputs, hidden = ((*shapes[name], 0)[0] for name in ("kernel", "recurrent_kernel"))
    leading = {"kernel": (inputs,), "recurrent_kernel": (hidden,)}
    if any(shape != (*leading.get(name, ()), cell.gates * hidden) for name, shape in shapes.items()):
        width = f"{cell.gates}H"
        raise ValueError(
            f"{source} must hold one {cell.name} layer, with weights [I, {width}], [H, {width}] and [{width}] in "
            f"{cell.name.lower()}'s layout, but gives {shapes}."
            + other_cell(cell, lambda other: shapes["recurrent_kernel"] == (hidden, other.gates * hidden))
        )
    return {name: arrays.get(name) for name in NAMES}


def nested(source: str, tree: Any, holds: Callable[[Mapping[Any, Any]], Any], depth: int = 0) -> Iterator[str]:
    """How to index the dicts inside `tree` that `holds` accepts, as in `source['model']`."""
    if depth == _SEARCH_DEPTH or isinstance(tree, np.lib.npyio.NpzFile):  # which is flat, and reads on each access
        return
    for key, inner in tree.items():
        if isinstance(inner, Mapping):
            place = f"{source}[{key!r}]"
            yield from [place] if holds(inner) else nested(place, inner, holds, depth + 1)

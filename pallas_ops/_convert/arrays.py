"""Gets arrays out of what the libraries keep them in, and checks that they are a cell's weights."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol, Self, TypedDict, TypeGuard

import jax
import numpy as np

from pallas_ops._core import checks

_SEARCH_DEPTH = 8  # A checkpoint can hold itself.


class Weights(TypedDict):
    """The weight arguments of `gru` and `lstm`."""

    kernel: jax.Array
    recurrent_kernel: jax.Array
    bias: jax.Array | None
    recurrent_bias: jax.Array | None


class Cell(NamedTuple):
    name: str
    gates: int
    linen_key: str  # a layer that only this cell has


GRU = Cell("GRU", gates=3, linen_key="hn")
LSTM = Cell("LSTM", gates=4, linen_key="hg")


class _Tensor(Protocol):
    """What we use of a `torch.Tensor`."""

    dtype: object
    is_quantized: bool

    def detach(self) -> Self: ...
    def cpu(self) -> Self: ...
    def dequantize(self) -> Self: ...
    def to_dense(self) -> Self: ...
    def float(self) -> Self: ...
    def numpy(self) -> np.ndarray: ...


def other_cell(cell: Cell, fits: Callable[[Cell], bool]) -> str:
    """A hint for an error, if the weights are the other cell's."""
    other = LSTM if cell == GRU else GRU
    return f" Those are {other.name} weights: use the {other.name.lower()}_ converters." if fits(other) else ""


def unwrapped(name: str, value: object) -> object:
    """The values in a Flax box, a variable or a PyTorch tensor. Tracers stay tracers, so gradients flow."""
    if isinstance(value, Mapping) and list(value) == ["value"]:  # a Flax box, restored without a target
        value = value["value"]
    if unbox := getattr(value, "unbox", None):
        value = unbox()
    if getattr(value, "is_meta", False) or any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(value)):
        raise ValueError(f"{name} is a meta tensor or an abstract array, with no values. Load the weights first.")
    if to_jax := getattr(value, "__jax_array__", None):
        return to_jax()
    held = getattr(value, "value", None)
    if _is_tensor(held):  # a Keras variable on the PyTorch backend
        return _from_tensor(name, held)
    return _from_tensor(name, value) if _is_tensor(value) else value


def _is_tensor(value: object) -> TypeGuard[_Tensor]:
    return hasattr(value, "detach")


def _from_tensor(name: str, tensor: _Tensor) -> np.ndarray:
    try:
        tensor = tensor.detach().cpu()
        tensor = tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
        dtype = str(tensor.dtype).removeprefix("torch.")
        if dtype.startswith(("bfloat16", "float8")):  # which NumPy lacks
            return tensor.float().numpy().astype(dtype)
        return tensor.numpy().copy()  # PyTorch goes on updating its tensors in place.
    except (RuntimeError, TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a whole, plain tensor, but is a {type(tensor).__name__}: {error}") from error


def array(name: str, value: object) -> jax.Array:
    value = unwrapped(name, value)
    if isinstance(value, np.ndarray) and value.dtype.type is np.void:
        raise TypeError(f"{name} holds raw bytes, as bfloat16 does after np.save. Restore its dtype with view().")
    return checks.float_array(name, value)


def checked(
    cell: Cell,
    source: str,
    kernel: object,
    recurrent_kernel: object,
    bias: object = None,
    recurrent_bias: object = None,
) -> Weights:
    """The op's four weight arguments. `source` is the converter's argument that they came from."""
    weights = Weights(
        kernel=array(f"kernel in {source}", kernel),
        recurrent_kernel=array(f"recurrent_kernel in {source}", recurrent_kernel),
        bias=None if bias is None else array(f"bias in {source}", bias),
        recurrent_bias=None if recurrent_bias is None else array(f"recurrent_bias in {source}", recurrent_bias),
    )
    shapes = {name: x.shape for name, x in weights.items() if isinstance(x, jax.Array)}
    inputs = _rows(weights["kernel"])
    hidden = _rows(weights["recurrent_kernel"])
    width = cell.gates * hidden
    wanted = {
        "kernel": (inputs, width),
        "recurrent_kernel": (hidden, width),
        "bias": (width,),
        "recurrent_bias": (width,),
    }
    if any(shape != wanted[name] for name, shape in shapes.items()):
        gates = f"{cell.gates}H"
        hint = other_cell(cell, lambda other: shapes["recurrent_kernel"] == (hidden, other.gates * hidden))
        raise ValueError(
            f"{source} must hold one {cell.name} layer, with weights [I, {gates}], [H, {gates}] and [{gates}] in "
            f"{cell.name.lower()}'s layout, but gives {shapes}.{hint}"
        )
    return weights


def _rows(matrix: jax.Array) -> int:
    return len(matrix) if matrix.ndim else 0


def nested[K](
    source: str, tree: Mapping[K, object], holds: Callable[[Mapping[K, object]], bool], depth: int = 0
) -> Iterator[str]:
    """How to index the dicts inside `tree` that `holds` accepts, as in `source['model']`."""
    if depth == _SEARCH_DEPTH or isinstance(tree, np.lib.npyio.NpzFile):  # which is flat, and reads on each access
        return
    for key, inner in tree.items():
        if not isinstance(inner, Mapping):
            continue
        place = f"{source}[{key!r}]"
        if holds(inner):
            yield place
        else:
            yield from nested(place, inner, holds, depth + 1)

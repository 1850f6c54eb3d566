"""One call for each kind of kernel, large enough to time and small enough for a card with 4 GB."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops
from pallas_ops._core.trees import PyTree

_BOUNDS = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 2e-2}
_PRODUCT_BOUNDS = _BOUNDS | {"float32": 2e-3}  # of ops whose float32 matrix products are TF32-grade


class Case(NamedTuple):
    name: str
    function: Callable[..., PyTree]  # It takes its implementation from `options`.
    shapes: list[tuple[int, ...]]
    dtype: str
    bound: float  # of either path's relative error

    @property
    def types(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]

    def arrays(self) -> list[np.ndarray]:
        rng = np.random.default_rng(0)
        return [rng.standard_normal(shape, np.float32).astype(jnp.dtype(self.dtype)) for shape in self.shapes]


def _with_gradients(function: Callable[..., jax.Array]) -> Callable[..., PyTree]:
    def run(*args: jax.Array) -> PyTree:
        y, pull_back = jax.vjp(function, *args)
        return y, pull_back(y)

    return run


def recurrent(cell: Literal["gru", "lstm"], batch: int, steps: int, hidden: int, dtype: str) -> Case:
    def layer(x: jax.Array, kernel: jax.Array, recurrent_kernel: jax.Array, bias: jax.Array) -> jax.Array:
        op = pallas_ops.gru if cell == "gru" else pallas_ops.lstm
        scale = hidden**-0.5
        _, outputs = op(x, kernel * scale, recurrent_kernel * scale, bias)
        return outputs

    gates = (3 if cell == "gru" else 4) * hidden
    shapes = [(batch, steps, hidden), (hidden, gates), (hidden, gates), (gates,)]
    return Case(f"{cell}, {hidden} units", _with_gradients(layer), shapes, dtype, _PRODUCT_BOUNDS[dtype])


def conv(name: str, x: tuple[int, ...], kernel: tuple[int, ...], dtype: str, strides: int = 1) -> Case:
    layer = functools.partial(pallas_ops.conv2d, strides=strides, feature_group_count=x[-1] // kernel[2])
    return Case(f"conv2d, {name}", _with_gradients(layer), [x, kernel, kernel[-1:]], dtype, _PRODUCT_BOUNDS[dtype])


def causal(x: tuple[int, ...], taps: int, dtype: str) -> Case:
    def layer(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        ids = (x[..., 0] > 2).astype(jnp.int32)
        return pallas_ops.causal_conv1d(x, kernel, bias, activation="silu", segment_ids=ids)[1]

    shapes = [x, (taps, x[-1]), x[-1:]]
    return Case(f"causal_conv1d, {taps} taps", _with_gradients(layer), shapes, dtype, _BOUNDS[dtype])


def pool(x: tuple[int, ...], size: int, dtype: str) -> Case:
    layer = functools.partial(pallas_ops.adaptive_avg_pool2d, output_size=size)
    return Case(f"adaptive_avg_pool2d, {x[-1]} channels", _with_gradients(layer), [x], dtype, _BOUNDS[dtype])


def adamw(leaves: int, size: int) -> Case:
    def step(*arrays: jax.Array) -> PyTree:
        grads = arrays[:leaves]
        params = arrays[leaves:]
        tx = pallas_ops.adamw(0.1, max_grad_norm=1.0)
        return tx.step(grads, tx.init(params), params)

    shapes: list[tuple[int, ...]] = [(size + 8 * leaf,) for leaf in range(leaves)]
    return Case(f"adamw, {leaves} leaves", step, shapes * 2, "float32", _BOUNDS["float32"])


CASES = [
    recurrent("gru", 32, 256, 64, "float32"),
    recurrent("lstm", 64, 128, 128, "bfloat16"),
    recurrent("gru", 32, 128, 384, "bfloat16"),
    conv("depthwise 7x7", (64, 56, 56, 96), (7, 7, 1, 96), "bfloat16"),
    conv("depthwise 3x3, stride 2", (64, 56, 56, 144), (3, 3, 1, 144), "float32", strides=2),
    conv("groups of 8", (128, 28, 28, 256), (3, 3, 8, 256), "bfloat16"),
    conv("channel multiplier", (32, 56, 56, 32), (3, 3, 1, 64), "float32"),
    causal((8, 2048, 1024), 4, "bfloat16"),
    pool((64, 27, 27, 576), 12, "float32"),
    pool((64, 500, 375, 3), 224, "bfloat16"),
    adamw(24, 200_000),
]

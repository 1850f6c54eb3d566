"""One call for each kind of kernel, large enough to time and small enough for a card with 4 GB."""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops
from pallas_ops._core.trees import PyTree, Shape

_BOUNDS = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 2e-2}
_PRODUCT_BOUNDS = _BOUNDS | {"float32": 2e-3}  # of ops whose float32 matrix products are TF32-grade


class Case(NamedTuple):
    name: str
    function: Callable[..., PyTree]  # It takes its implementation from `options`.
    shapes: list[Shape]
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

    gate_columns = (3 if cell == "gru" else 4) * hidden
    shapes = [(batch, steps, hidden), (hidden, gate_columns), (hidden, gate_columns), (gate_columns,)]
    return Case(f"{cell}, {hidden} units", _with_gradients(layer), shapes, dtype, _PRODUCT_BOUNDS[dtype])


def cell(batch: int, steps: int, hidden: int, dtype: str) -> Case:
    """A light GRU, written as a step."""

    def layer(xs: jax.Array, matrix: jax.Array) -> jax.Array:
        def step(h: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
            gate, candidate = jnp.split(x + h @ (matrix * hidden**-0.5), 2, -1)
            h += jax.nn.sigmoid(gate) * (jnp.tanh(candidate) - h)
            return h, h

        return pallas_ops.scan(step, jnp.zeros((batch, hidden), dtype), xs)[1]

    shapes: list[Shape] = [(steps, batch, 2 * hidden), (hidden, 2 * hidden)]
    return Case(f"scan, a cell of {hidden} units", _with_gradients(layer), shapes, dtype, _PRODUCT_BOUNDS[dtype])


def conv(name: str, x: Shape, kernel: Shape, dtype: str, strides: int = 1) -> Case:
    layer = functools.partial(pallas_ops.conv2d, strides=strides, feature_group_count=x[-1] // kernel[2])
    return Case(f"conv2d, {name}", _with_gradients(layer), [x, kernel, kernel[-1:]], dtype, _PRODUCT_BOUNDS[dtype])


def causal(x: Shape, taps: int, dtype: str) -> Case:
    def layer(x: jax.Array, kernel: jax.Array, bias: jax.Array) -> jax.Array:
        ids = (x[..., 0] > 2).astype(jnp.int32)
        return pallas_ops.causal_conv1d(x, kernel, bias, activation="silu", segment_ids=ids)[1]

    shapes = [x, (taps, x[-1]), x[-1:]]
    return Case(f"causal_conv1d, {taps} taps", _with_gradients(layer), shapes, dtype, _BOUNDS[dtype])


def selective_scan(x: tuple[int, int, int], states: int, dtype: str) -> Case:
    def layer(x: jax.Array, b: jax.Array, a: jax.Array) -> jax.Array:
        wide = jnp.promote_types(x.dtype, jnp.float32)
        rates = a[None].astype(wide)

        def step(h: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            x, b = (each.astype(wide) for each in inputs)
            h = jax.nn.sigmoid(x[..., None] + rates) * h + x[..., None] * b[:, None]
            return h, h.mean(-1).astype(a.dtype)

        start = jnp.zeros((*x.shape[1:], states), wide)
        return pallas_ops.scan(step, start, (x, b))[1]

    shapes = [x, (*x[:2], states), (x[2], states)]
    return Case(f"scan, {states} states a lane", _with_gradients(layer), shapes, dtype, _BOUNDS[dtype])


def row_scan(x: tuple[int, int, int]) -> Case:
    def step(row: jax.Array, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        row = jnp.logaddexp(row, jnp.roll(row, 1, -1)) / 2 + x
        return row, row

    def layer(x: jax.Array) -> jax.Array:
        return pallas_ops.scan(step, x[0], x)[1]

    return Case(f"scan, rows of {x[2]}", _with_gradients(layer), [x], "float32", _BOUNDS["float32"])


def associative_scan(x: Shape) -> Case:
    def combine(earlier: PyTree, later: PyTree) -> PyTree:
        return later[0] * earlier[0], later[0] * earlier[1] + later[1]

    def layer(a: jax.Array, x: jax.Array) -> jax.Array:
        return pallas_ops.associative_scan(combine, (jax.nn.sigmoid(a), x))[1]

    return Case(f"associative_scan, {x[0]:,} steps", _with_gradients(layer), [x, x], "float32", _BOUNDS["float32"])


def pool(x: Shape, size: int, dtype: str) -> Case:
    layer = functools.partial(pallas_ops.adaptive_avg_pool2d, output_size=size)
    return Case(f"adaptive_avg_pool2d, {x[-1]} channels", _with_gradients(layer), [x], dtype, _BOUNDS[dtype])


def max_pool(x: Shape, window: int, dtype: str) -> Case:
    layer = functools.partial(pallas_ops.max_pool, window_shape=(window, window), strides=(2, 2), padding="SAME")
    return Case(f"max_pool, {x[-1]} channels", _with_gradients(layer), [x], dtype, _BOUNDS[dtype])


def adamw(leaves: int, size: int) -> Case:
    def step(*arrays: jax.Array) -> PyTree:
        grads = arrays[:leaves]
        params = arrays[leaves:]
        tx = pallas_ops.adamw(0.1, max_grad_norm=1.0)
        return tx.step(grads, tx.init(params), params)

    shapes: list[Shape] = [(size + 8 * leaf,) for leaf in range(leaves)]
    return Case(f"adamw, {leaves} leaves", step, shapes * 2, "float32", _BOUNDS["float32"])


CASES = [
    recurrent("gru", 32, 256, 64, "float32"),
    recurrent("lstm", 64, 128, 128, "bfloat16"),
    recurrent("gru", 32, 128, 384, "bfloat16"),
    cell(32, 128, 192, "float32"),
    conv("depthwise 7x7", (64, 56, 56, 96), (7, 7, 1, 96), "bfloat16"),
    conv("depthwise 3x3, stride 2", (64, 56, 56, 144), (3, 3, 1, 144), "float32", strides=2),
    conv("groups of 8", (128, 28, 28, 256), (3, 3, 8, 256), "bfloat16"),
    conv("channel multiplier", (32, 56, 56, 30), (3, 3, 1, 60), "float32"),
    causal((8, 2048, 1024), 4, "bfloat16"),
    selective_scan((256, 4, 512), 16, "bfloat16"),
    row_scan((256, 32, 200)),
    associative_scan((32_768, 64)),
    pool((64, 27, 27, 576), 12, "float32"),
    pool((64, 500, 375, 3), 224, "bfloat16"),
    max_pool((32, 112, 112, 64), 3, "bfloat16"),
    max_pool((64, 224, 224, 3), 2, "float32"),
    adamw(24, 200_000),
]

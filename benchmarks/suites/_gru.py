"""A recurrent layer as each library runs it: forward and backward, with every gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import pallas_ops
from benchmarks import timing

BOUNDS = {"bfloat16": 2e-2, "float32": 2e-3}


def argument_types(shape: dict[str, int], dtype: str, time_major: bool = True, cell: str = "gru") -> tuple[Any, Any]:
    """The types and scales of `((x, kernel, recurrent_kernel, bias, recurrent_bias, initial_carry), cotangents)`."""
    batch, time, features, hidden = (shape[key] for key in ("batch", "time", "input", "hidden"))
    rows, gates = (time, batch) if time_major else (batch, time), {"gru": 3, "lstm": 4}[cell] * hidden

    def of(*shape: int) -> Any:
        return jax.ShapeDtypeStruct(shape, dtype)

    def carry(state: Any) -> Any:
        return state if cell == "gru" else (state, state)

    weights, states = (of(features, gates), of(hidden, gates), of(gates), of(gates)), carry(of(batch, hidden))
    types = (of(*rows, features), *weights, states), (states, of(*rows, hidden))
    return types, ((1, features**-0.5, hidden**-0.5, 0.5, 0.5, carry(0.5)), (carry(1), 1))


def ours(*args: Any, time_major: bool = True, **options: Any) -> tuple[Any, jax.Array]:
    layer: Any = pallas_ops.lstm if isinstance(args[-1], tuple) else pallas_ops.gru
    return layer(*args[:-1], initial_carry=args[-1], time_major=time_major, **options)


def _gru_step(h: jax.Array, a: jax.Array, product: Callable[[jax.Array], jax.Array]) -> tuple[Any, jax.Array]:
    (a_r, a_z, a_n), (b_r, b_z, b_n) = jnp.split(a, 3, axis=-1), jnp.split(product(h), 3, axis=-1)
    r, z = jax.nn.sigmoid(a_r + b_r), jax.nn.sigmoid(a_z + b_z)
    h = (1 - z) * jnp.tanh(a_n + r * b_n) + z * h
    return h, h


def _lstm_step(state: Any, a: jax.Array, product: Callable[[jax.Array], jax.Array]) -> tuple[Any, jax.Array]:
    i, f, g, o = jnp.split(a + product(state[1]), 4, axis=-1)
    c = jax.nn.sigmoid(f) * state[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (c, h), h


def scan(
    *args: Any, unroll: int = 1, precision: Any = None, resets: jax.Array | None = None, reverse: bool = False
) -> tuple[Any, jax.Array]:
    """A `lax.scan` as it is usually written, all in one dtype, with the input projection hoisted out."""
    x, kernel, recurrent_kernel, bias, recurrent_bias, start = args
    cell: Any = _lstm_step if isinstance(start, tuple) else _gru_step

    def step(state: Any, inputs: Any) -> tuple[Any, jax.Array]:
        gates, reset = inputs
        state = state if reset is None else jax.tree.map(lambda s: jnp.where(reset[:, None], 0, s), state)
        return cell(state, gates, lambda h: jnp.dot(h, recurrent_kernel, precision=precision) + recurrent_bias[None])

    gates = jnp.dot(x, kernel, precision=precision) + bias[None, None]
    return lax.scan(step, start, (gates, resets), unroll=unroll, reverse=reverse)


def exact(*args: Any) -> tuple[Any, jax.Array]:
    return scan(*jax.tree.map(lambda x: x.astype(jnp.float32), args), precision="highest")


def with_gradients(layer: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    def run(args: Sequence[Any], cotangents: Sequence[Any]) -> Any:
        results, pull_back = jax.vjp(functools.partial(layer, **options), *args)
        return results, pull_back(jax.tree.map(lambda c, y: c.astype(y.dtype), tuple(cotangents), results))

    return run


def copies(shape: dict[str, int]) -> int:
    """From a low estimate of our time: a step's latency, or the memory traffic."""
    return timing.copies_for(shape["time"] * max(0.8, shape["batch"] * shape["hidden"] / 5e4))


def cudnn_us(shape: dict[str, int], dtype: str, cell: str) -> float:
    import torch

    options = {"device": "cuda", "dtype": getattr(torch, dtype)}
    layer = getattr(torch.nn, cell.upper())(shape["input"], shape["hidden"], **options)
    x = torch.randn(shape["time"], shape["batch"], shape["input"], requires_grad=True, **options)
    count = 2 if cell == "lstm" else 1
    start = [torch.randn(1, shape["batch"], shape["hidden"], requires_grad=True, **options) for _ in range(count)]
    lengths = shape["time"], *[1] * count
    cotangents = [torch.randn(steps, shape["batch"], shape["hidden"], **options) for steps in lengths]

    def run() -> None:
        outputs, carry = layer(x, tuple(start) if cell == "lstm" else start[0])
        results = [outputs, *carry] if cell == "lstm" else [outputs, carry]
        torch.autograd.grad(results, [x, *start, *layer.parameters()], cotangents)

    return timing.torch_us([run])

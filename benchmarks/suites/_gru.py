"""The GRU layer as each library runs it: forward and backward, with every gradient."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import pallas_ops
from benchmarks import timing

BOUNDS = {"bfloat16": 2e-2, "float32": 2e-3}


def argument_types(shape: dict[str, int], dtype: str, time_major: bool = True) -> tuple[Any, Any]:
    """The types and scales of `((x, kernel, recurrent_kernel, bias, recurrent_bias, initial_carry), cotangents)`."""
    batch, time, features, hidden = (shape[key] for key in ("batch", "time", "input", "hidden"))
    rows, gates = (time, batch) if time_major else (batch, time), 3 * hidden
    args = [(*rows, features), (features, gates), (hidden, gates), (gates,), (gates,), (batch, hidden)]
    groups = (args, [(batch, hidden), (*rows, hidden)])
    types = tuple(tuple(jax.ShapeDtypeStruct(s, dtype) for s in shapes) for shapes in groups)
    return types, ((1, features**-0.5, hidden**-0.5, 0.5, 0.5, 0.5), (1, 1))


def ours(*args: jax.Array, time_major: bool = True, **options: Any) -> tuple[jax.Array, jax.Array]:
    return pallas_ops.gru(*args[:-1], initial_carry=args[-1], time_major=time_major, **options)


def scan(
    *args: jax.Array, unroll: int = 1, precision: Any = None, resets: jax.Array | None = None, reverse: bool = False
) -> tuple[jax.Array, jax.Array]:
    """A `lax.scan` as it is usually written, all in one dtype, with the input projection hoisted out."""
    x, kernel, recurrent_kernel, bias, recurrent_bias, start = args

    def step(h: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
        gates, reset = inputs
        h = h if reset is None else jnp.where(reset[:, None], 0, h)
        a_r, a_z, a_n = jnp.split(gates, 3, axis=-1)
        b_r, b_z, b_n = jnp.split(jnp.dot(h, recurrent_kernel, precision=precision) + recurrent_bias[None], 3, axis=-1)
        r, z = jax.nn.sigmoid(a_r + b_r), jax.nn.sigmoid(a_z + b_z)
        h = (1 - z) * jnp.tanh(a_n + r * b_n) + z * h
        return h, h

    gates = jnp.dot(x, kernel, precision=precision) + bias[None, None]
    return lax.scan(step, start, (gates, resets), unroll=unroll, reverse=reverse)


def exact(*args: jax.Array) -> tuple[jax.Array, jax.Array]:
    return scan(*(x.astype(jnp.float32) for x in args), precision="highest")


def with_gradients(layer: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    def run(args: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> Any:
        results, pull_back = jax.vjp(functools.partial(layer, **options), *args)
        return results, pull_back(tuple(c.astype(y.dtype) for c, y in zip(cotangents, results, strict=True)))

    return run


def copies(shape: dict[str, int]) -> int:
    """From a low estimate of our time: a step's latency, or the memory traffic."""
    return timing.copies_for(shape["time"] * max(0.8, shape["batch"] * shape["hidden"] / 5e4))


def cudnn_us(shape: dict[str, int], dtype: str, cell: str = "GRU") -> float:
    import torch

    options = {"device": "cuda", "dtype": getattr(torch, dtype)}
    layer = getattr(torch.nn, cell)(shape["input"], shape["hidden"], **options)
    x = torch.randn(shape["time"], shape["batch"], shape["input"], requires_grad=True, **options)
    count = 2 if cell == "LSTM" else 1
    start = [torch.randn(1, shape["batch"], shape["hidden"], requires_grad=True, **options) for _ in range(count)]
    cotangents = [torch.randn(steps, shape["batch"], shape["hidden"], **options) for steps in (shape["time"], 1)]

    def run() -> None:
        outputs, carry = layer(x, tuple(start) if cell == "LSTM" else start[0])
        results = [outputs, carry[0] if cell == "LSTM" else carry]
        torch.autograd.grad(results, [x, *start, *layer.parameters()], cotangents)

    return timing.torch_us([run])

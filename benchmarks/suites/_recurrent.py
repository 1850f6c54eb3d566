"""A recurrent layer's arguments, and the layer as ours and as a `lax.scan`."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

import pallas_ops
from benchmarks import timing
from benchmarks.values import Normal
from pallas_ops._core.trees import PyTree

type Product = Callable[[jax.Array], jax.Array]


@dataclasses.dataclass(frozen=True)
class Sizes:
    batch: int
    time: int
    input: int
    hidden: int

    def __str__(self) -> str:
        return f"{self.batch}×{self.time}×{self.input}×{self.hidden}"

    def arguments(self, cell: str, dtype: str, time_major: bool = True) -> tuple[PyTree, PyTree]:
        """`(x, kernel, recurrent_kernel, bias, recurrent_bias, initial_carry)`, and the results' cotangents."""
        rows = (self.time, self.batch) if time_major else (self.batch, self.time)
        gates = {"gru": 3, "lstm": 4}[cell] * self.hidden

        def carry(scale: float) -> PyTree:
            state = Normal((self.batch, self.hidden), dtype, scale)
            return state if cell == "gru" else (state, state)

        x = Normal((*rows, self.input), dtype)
        kernels = [Normal((fan_in, gates), dtype, fan_in**-0.5) for fan_in in (self.input, self.hidden)]
        bias = Normal((gates,), dtype, 0.5)
        return (x, *kernels, bias, bias, carry(0.5)), (carry(1), Normal((*rows, self.hidden), dtype))

    def copies(self) -> int:
        """From a low estimate of our time: a step's latency, or the memory traffic."""
        return timing.copies_for(self.time * max(0.8, self.batch * self.hidden / 5e4))


def ours(*args: PyTree, time_major: bool = True, **options: PyTree) -> tuple[PyTree, jax.Array]:
    *operands, start = args
    layer = pallas_ops.lstm if isinstance(start, tuple) else pallas_ops.gru
    return layer(*operands, initial_carry=start, time_major=time_major, **options)


def _gru_step(h: jax.Array, a: jax.Array, product: Product) -> tuple[jax.Array, jax.Array]:
    a_r, a_z, a_n = jnp.split(a, 3, axis=-1)
    b_r, b_z, b_n = jnp.split(product(h), 3, axis=-1)
    r = jax.nn.sigmoid(a_r + b_r)
    z = jax.nn.sigmoid(a_z + b_z)
    h = (1 - z) * jnp.tanh(a_n + r * b_n) + z * h
    return h, h


def _lstm_step(state: tuple[jax.Array, jax.Array], a: jax.Array, product: Product) -> tuple[PyTree, jax.Array]:
    c, h = state
    i, f, g, o = jnp.split(a + product(h), 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    h = jax.nn.sigmoid(o) * jnp.tanh(c)
    return (c, h), h


def scan(
    *args: PyTree,
    unroll: int = 1,
    precision: str | None = None,
    resets: jax.Array | None = None,
    reverse: bool = False,
    loop: Callable[..., tuple[PyTree, jax.Array]] = lax.scan,
) -> tuple[PyTree, jax.Array]:
    """A `lax.scan` as it is usually written, all in one dtype, with the input projection hoisted out."""
    x, kernel, recurrent_kernel, bias, recurrent_bias, start = args
    cell = _lstm_step if isinstance(start, tuple) else _gru_step

    def step(state: PyTree, inputs: tuple[jax.Array, jax.Array | None]) -> tuple[PyTree, jax.Array]:
        gates, reset = inputs
        state = state if reset is None else jax.tree.map(lambda s: jnp.where(reset[:, None], 0, s), state)
        return cell(state, gates, lambda h: jnp.dot(h, recurrent_kernel, precision=precision) + recurrent_bias[None])

    gates = (jnp.dot(x, kernel, precision=precision) + bias[None, None]).astype(x.dtype)
    return loop(step, start, (gates, resets), unroll=unroll, reverse=reverse)


def exact(*args: PyTree) -> tuple[PyTree, jax.Array]:
    return scan(*jax.tree.map(lambda x: x.astype(jnp.float32), args), precision="highest")

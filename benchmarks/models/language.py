"""Language models of bytes, in plain JAX, with float32 parameters. They scan over their layers, and recompute each."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops
from benchmarks.models import Training
from benchmarks.models.training import cross_entropy, drawn, plain_training
from benchmarks.rows import OURS
from benchmarks.suites import _steps
from pallas_ops._core.trees import PyTree

_BYTES, _TAPS, _STATES = 256, 4, 16

type Weights = dict[str, jax.Array]
type Shapes = dict[str, tuple[int, ...]]


def _normalised(x: jax.Array) -> jax.Array:
    wide = x.astype(jnp.float32)
    return (wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)).astype(x.dtype)


def _dense(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel.astype(x.dtype)


def _convolved(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """A causal convolution as shifted slices, which XLA runs well, so that the sides differ only in their loops."""
    padded = jnp.pad(x, [(0, 0), (_TAPS - 1, 0), (0, 0)])
    terms = [padded[:, tap : tap + x.shape[1]] * kernel[None, None, tap].astype(x.dtype) for tap in range(_TAPS)]
    return sum(terms[1:], terms[0])


def _model(
    layer: Callable[[jax.Array, Weights], jax.Array], shapes: Shapes, dtype: str, layers: int, width: int
) -> tuple[PyTree, Callable[[PyTree, jax.Array], jax.Array]]:
    """The parameters and the loss of a stack of layers, whose weights each have the given shapes."""
    stacked = {name: (layers, *shape) for name, shape in shapes.items()}
    parameters = drawn({"embedding": (_BYTES, width), "head": (width, _BYTES)}), drawn(stacked)

    def loss(parameters: PyTree, text: jax.Array) -> jax.Array:
        ends, stack = parameters
        x = ends["embedding"][text[:, :-1]].astype(dtype)
        x, _ = lax.scan(jax.checkpoint(lambda x, weights: (layer(x, weights), None), prevent_cse=False), x, stack)
        return cross_entropy(_dense(_normalised(x), ends["head"]), text[:, 1:]).mean()

    return parameters, loss


def _texts(batch: int, time: int) -> list[np.ndarray]:
    rng = np.random.default_rng(1)
    return [(rng.zipf(1.2, (batch, time + 1)) % _BYTES).astype(np.int32) for _ in range(2)]


def mamba(side: str, dtype: str, *, batch: int, time: int, width: int, layers: int) -> Training:
    """The baseline builds every step's decays and inputs for `lax.associative_scan`. Ours builds them in the step."""
    inner = 2 * width
    rank = width // 16

    def layer(residual: jax.Array, weights: Weights) -> jax.Array:
        x, gate = jnp.split(_dense(_normalised(residual), weights["in"]), 2, -1)
        x = jax.nn.silu(_convolved(x, weights["taps"]))
        low_rank, b, c = jnp.split(_dense(x, weights["select"]), [rank, rank + _STATES], -1)
        inputs = _dense(low_rank, weights["dt"]), x, b, c
        a = jnp.arange(1, _STATES + 1.0)[None] * jnp.exp(weights["log_a"])
        if side == OURS:
            start = jnp.zeros((batch, inner, _STATES))
            _, y = pallas_ops.scan(partial(_steps.selective_step, a), start, inputs, axis=1)
        else:
            y = _steps.selective_associative(partial(lax.associative_scan, axis=1), a, inputs)
        return residual + _dense((y + x) * jax.nn.silu(gate), weights["out"])

    shapes: Shapes = {
        "in": (width, 2 * inner),
        "taps": (_TAPS, inner),
        "select": (inner, rank + 2 * _STATES),
        "dt": (rank, inner),
        "log_a": (inner, _STATES),
        "out": (inner, width),
    }
    parameters, loss = _model(layer, shapes, dtype, layers, width)
    return plain_training(parameters, loss, _texts(batch, time), learning_rate=1e-4)


def griffin(side: str, dtype: str, *, batch: int, time: int, width: int, layers: int) -> Training:
    """Every layer is a recurrent block and a gated MLP. Ours is the `lax.scan` version, under `accelerate`."""

    def step(h: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        decay, value = inputs
        h = decay * h + value
        return h, h.astype(dtype)

    def rglru(x: jax.Array, weights: Weights) -> jax.Array:
        recurrence_gate, input_gate = jnp.split(jax.nn.sigmoid(_dense(x, weights["gates"])), 2, -1)
        decays = jnp.exp(-8 * jax.nn.softplus(weights["rates"] - 4)[None] * recurrence_gate)
        values = (jnp.sqrt(1.001 - decays**2) * input_gate * x).astype(dtype)
        if side == "lax.associative_scan":
            states = _steps.linear_states(partial(lax.associative_scan, axis=1), decays, values.astype(jnp.float32))
            return states.astype(dtype)
        _, states = lax.scan(step, jnp.zeros((batch, width)), (decays.swapaxes(0, 1), values.swapaxes(0, 1)))
        return states.swapaxes(0, 1)

    def layer(residual: jax.Array, weights: Weights) -> jax.Array:
        x, gate = jnp.split(_dense(_normalised(residual), weights["in"]), 2, -1)
        residual += _dense(rglru(_convolved(x, weights["taps"]), weights) * jax.nn.gelu(gate), weights["out"])
        x, gate = jnp.split(_dense(_normalised(residual), weights["up"]), 2, -1)
        return residual + _dense(x * jax.nn.gelu(gate), weights["down"])

    shapes: Shapes = {
        "in": (width, 2 * width),
        "taps": (_TAPS, width),
        "gates": (width, 2 * width),
        "rates": (1, width),
        "out": (width, width),
        "up": (width, 6 * width),
        "down": (3 * width, width),
    }
    parameters, loss = _model(layer, shapes, dtype, layers, width)
    loss = pallas_ops.accelerate(loss) if side == OURS else loss
    return plain_training(parameters, loss, _texts(batch, time), learning_rate=1e-4)

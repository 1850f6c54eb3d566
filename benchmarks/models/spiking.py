"""A spiking classifier, with the whole network in one step of `lax.scan`. Ours differs in `accelerate` alone."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops
from benchmarks.models import Training
from benchmarks.models.training import cross_entropy, drawn, plain_training
from benchmarks.rows import OURS
from benchmarks.suites._steps import spike
from pallas_ops._core.trees import PyTree

_CLASSES = 20


def _neurons(v: jax.Array, current: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Leaky integration. Returns the potentials and the spikes."""
    v = 0.9 * v + current
    z = spike(v - 1)
    return v - z, z


def spiking(side: str, dtype: str, *, batch: int, time: int, inputs: int, hidden: int) -> Training:
    """A recurrent layer, a plain one, and a readout that leaks but never spikes."""

    def loss(weights: dict[str, jax.Array], data: tuple[jax.Array, jax.Array]) -> jax.Array:
        def step(carry: PyTree, x: jax.Array) -> tuple[PyTree, jax.Array]:
            first, z, second, readout = carry
            first, z = _neurons(first, x @ weights["input"] + z @ weights["recurrent"])
            second, spikes = _neurons(second, z @ weights["plain"])
            readout = 0.9 * readout + spikes @ weights["readout"]
            return (first, z, second, readout), readout

        trains, labels = data
        zeros = jnp.zeros((batch, hidden), dtype)
        _, readouts = lax.scan(step, (zeros, zeros, zeros, jnp.zeros((batch, _CLASSES), dtype)), trains)
        return cross_entropy(readouts.mean(0), labels).mean()

    rng = np.random.default_rng(1)
    rates = 0.1 * rng.random((_CLASSES, inputs), np.float32)

    def recordings() -> tuple[np.ndarray, np.ndarray]:
        labels = rng.integers(_CLASSES, size=batch, dtype=np.int32)
        return (rng.random((time, batch, inputs), np.float32) < rates[labels]).astype(dtype), labels

    square = hidden, hidden
    weights = drawn({"input": (inputs, hidden), "recurrent": square, "plain": square, "readout": (hidden, _CLASSES)})
    weights["recurrent"] *= 0.1  # Stronger feedback makes the gradient explode over so many steps.
    own_loss = pallas_ops.accelerate(loss) if side == OURS else loss
    return plain_training(weights, own_loss, [recordings(), recordings()], learning_rate=5e-4)

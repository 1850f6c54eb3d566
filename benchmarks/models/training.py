"""Turns a model and its loss into a pure training step. Nothing here runs on a device."""

import math
from collections.abc import Callable, Mapping
from typing import TypedDict

import jax
import numpy as np
import optax
from flax import nnx

import pallas_ops
from benchmarks.models import Training
from pallas_ops._core.trees import PyTree


class Options(TypedDict):
    """What every Flax layer of a model is given."""

    dtype: str
    rngs: nnx.Rngs


def initialised[M: nnx.Module](make: Callable[[nnx.Rngs], M], seed: int = 0, **constants: float) -> M:
    """The model with Flax's usual scales, drawn by NumPy, which compiles nothing. `constants` fill leaves by name."""
    graph, state = nnx.split(nnx.eval_shape(lambda: make(nnx.Rngs(0))))
    rng = np.random.default_rng(seed)
    constants = {"bias": 0, "mean": 0, "scale": 1, "var": 1, **constants}
    for (*_, name), variable in nnx.to_flat_state(state):
        like = variable.get_value()
        if name in constants:
            variable.set_value(np.full(like.shape, constants[name], like.dtype))
        else:
            fan_in = like.shape[-1] if name == "embedding" else math.prod(like.shape[:-1])
            variable.set_value(rng.standard_normal(like.shape, np.float32) * np.float32(fan_in**-0.5))
    return nnx.merge(graph, state)


def training[M: nnx.Module](
    model: M,
    loss: Callable[[M, PyTree], jax.Array],
    batches: list[PyTree],
    *,
    ours: bool,
    learning_rate: float,
    max_grad_norm: float | None = None,
) -> Training:
    """Trains with AdamW: ours, or optax's in Flax's optimizer."""
    if ours:
        tx = pallas_ops.adamw(learning_rate, max_grad_norm=max_grad_norm)
    else:
        tx = optax.adamw(learning_rate)
        tx = tx if max_grad_norm is None else optax.chain(optax.clip_by_global_norm(max_grad_norm), tx)
    kind = pallas_ops.nnx.Optimizer if ours else nnx.Optimizer
    graph, state = nnx.split((model, nnx.eval_shape(lambda model: kind(model, tx, wrt=nnx.Param), model)))
    leaves, tree = jax.tree.flatten(state)  # A flat list keeps Python's share of a call small.

    def step(leaves: list[jax.Array], batch: PyTree) -> tuple[list[jax.Array], jax.Array]:
        model, optimizer = nnx.merge(graph, jax.tree.unflatten(tree, leaves))
        value, grads = nnx.value_and_grad(loss)(model, batch)
        optimizer.update(model, grads)
        return jax.tree.leaves(nnx.state((model, optimizer))), value

    arrays = [np.zeros(x.shape, x.dtype) if isinstance(x, jax.ShapeDtypeStruct) else np.asarray(x) for x in leaves]
    return Training(step, arrays, batches)


def drawn(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, np.ndarray]:
    """Matrices, or stacks of them, with the usual scale."""
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(s, np.float32) * np.float32(s[-2] ** -0.5) for name, s in shapes.items()}


def plain_training(
    parameters: PyTree, loss: Callable[[PyTree, PyTree], jax.Array], batches: list[PyTree], *, learning_rate: float
) -> Training:
    """Trains a pure function with optax's AdamW."""
    tx = optax.adamw(learning_rate)

    def step(state: PyTree, batch: PyTree) -> tuple[PyTree, jax.Array]:
        parameters, moments = state
        value, grads = jax.value_and_grad(loss)(parameters, batch)
        updates, moments = tx.update(grads, moments, parameters)
        return (optax.apply_updates(parameters, updates), moments), value

    moments = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), jax.eval_shape(tx.init, parameters))
    return Training(step, (parameters, moments), batches)


def tinted_images(batch: int, size: int, dtype: str) -> list[tuple[np.ndarray, np.ndarray]]:
    """Two batches of noise, channels last and tinted by class, with their ten classes."""
    rng = np.random.default_rng(1)
    colours = rng.standard_normal((10, 1, 1, 3), np.float32)

    def images() -> tuple[np.ndarray, np.ndarray]:
        labels = rng.integers(len(colours), size=batch, dtype=np.int32)
        return (rng.standard_normal((batch, size, size, 3), np.float32) + colours[labels]).astype(dtype), labels

    return [images(), images()]


def cross_entropy(logits: jax.Array, labels: jax.Array) -> jax.Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype(np.float32), labels)

"""A bidirectional GRU tagger, a bidirectional LSTM speech model and a recurrent PPO update.

The baseline is Flax's cell as written or, if `hoisted`, its weights in the layer benchmark's unrolled scan.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

import pallas_ops
from benchmarks.suites import _gru
from benchmarks.suites._training import Training, cross_entropy, initialised, training

_LAYERS, _WORDS, _TAGS = 2, 10_000, 17
_OBSERVATION, _ACTIONS, _MINIBATCHES, _EPISODE_STEPS = 32, 8, 4, 50
_MELS, _PHONES = 80, 40
_UNROLL = 8


def _hoisted(cell: Any, start: Any, x: jax.Array, **options: Any) -> jax.Array:
    """The outputs of an `nnx.GRUCell` or `nnx.OptimizedLSTMCell` over a time-major sequence."""
    layers = cell.dense_i, cell.dense_h
    kernels = [layer.kernel[...] for layer in layers]
    biases = [layer.bias[...] if layer.use_bias else jnp.zeros_like(kernels[0][0]) for layer in layers]
    return _gru.scan(x, *kernels, *biases, start, unroll=_UNROLL, **options)[1]


class FlaxEncoder(nnx.Module):
    def __init__(self, features: int, hidden: int, is_lstm: bool, hoisted: bool, dtype: str, rngs: nnx.Rngs) -> None:
        def rnn(layer: int) -> nnx.RNN:
            cell = nnx.OptimizedLSTMCell if is_lstm else nnx.GRUCell
            return nnx.RNN(cell(2 * hidden if layer else features, hidden, dtype=dtype, rngs=rngs), rngs=False)

        self.features, self.hidden, self.is_lstm, self.hoisted = features, hidden, is_lstm, hoisted
        self.layers: Any = nnx.List([nnx.Bidirectional(rnn(layer), rnn(layer), rngs=False) for layer in range(_LAYERS)])

    def __call__(self, x: Any, seq_lengths: jax.Array) -> tuple[None, jax.Array]:
        zeros = jnp.zeros((len(x), self.hidden), x.dtype)
        start = (zeros, zeros) if self.is_lstm else zeros
        if not self.hoisted:
            for layer in self.layers:
                x = layer(x, initial_carry=(start, start), seq_lengths=seq_lengths)
            return None, x

        # Going backwards, a reset at each row's last step does the work of Flax's two flips of the sequence.
        x, last = x.swapaxes(0, 1), jnp.arange(x.shape[1])[:, None] == seq_lengths[None] - 1
        for layer in self.layers:
            forward = _hoisted(layer.forward_rnn.cell, start, x)
            x = jnp.concatenate([forward, _hoisted(layer.backward_rnn.cell, start, x, resets=last, reverse=True)], -1)
        return None, x.swapaxes(0, 1)


class Labeller(nnx.Module):
    """Gives each step of a sequence a label."""

    def __init__(self, embed: Any, encoder: FlaxEncoder, labels: int, **options: Any) -> None:
        self.embed, self.encoder, self.head = embed, encoder, nnx.Linear(2 * encoder.hidden, labels, **options)

    def loss(self, batch: dict[str, jax.Array]) -> jax.Array:
        _, features = self.encoder(self.embed(batch["inputs"]), seq_lengths=batch["lengths"])
        valid = jnp.arange(features.shape[1])[None] < batch["lengths"][:, None]
        return jnp.mean(cross_entropy(self.head(features), batch["labels"]), where=valid)


def _converted(encoder: Any, dtype: str) -> nnx.Module:
    """Our layer with the same parameters: like Flax's cells, it is left with one bias."""
    kind: Any = pallas_ops.nnx.LSTM if encoder.is_lstm else pallas_ops.nnx.GRU
    convert: Any = pallas_ops.convert.lstm_from_nnx if encoder.is_lstm else pallas_ops.convert.gru_from_nnx
    options = {"num_layers": _LAYERS, "bidirectional": True, "dtype": dtype}
    ours = nnx.eval_shape(lambda: kind(encoder.features, encoder.hidden, **options, rngs=nnx.Rngs(0)))
    for layer, forward, backward in zip(encoder.layers, ours.forward, ours.backward, strict=True):
        for rnn, direction in ((layer.forward_rnn, forward), (layer.backward_rnn, backward)):
            for name, weight in convert(rnn.cell).items():
                setattr(direction, name, None if weight is None else nnx.Param(weight))
    return ours


def _labelling(make: Callable[[nnx.Rngs], Labeller], draw: Callable[[Any], Any], ours: bool, dtype: str) -> Training:
    """`draw(rng)` gives a batch's inputs, and a class for each step. A step's label is the class of the next."""
    model, rng = initialised(make), np.random.default_rng(1)
    if ours:
        model.encoder = _converted(model.encoder, dtype)

    def ragged() -> dict[str, np.ndarray]:
        inputs, classes = draw(rng)
        batch, time = classes.shape
        lengths = rng.integers(time // 4, time, batch, np.int32, endpoint=True)
        lengths[0] = time  # A batch is padded to its longest row.
        return {"inputs": inputs, "labels": np.roll(classes, -1, axis=1).astype(np.int32), "lengths": lengths}

    return training(model, Labeller.loss, [ragged() for _ in range(8)], ours=ours, learning_rate=1e-3)


def tagger(*, ours: bool, dtype: str, batch: int, time: int, hidden: int, hoisted: bool = False) -> Training:
    def make(rngs: nnx.Rngs) -> Labeller:
        embed = nnx.Embed(_WORDS, hidden, dtype=dtype, rngs=rngs)
        return Labeller(embed, FlaxEncoder(hidden, hidden, False, hoisted, dtype, rngs), _TAGS, dtype=dtype, rngs=rngs)

    def sentences(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        words = (rng.zipf(1.2, (batch, time)) % _WORDS).astype(np.int32)
        return words, words % _TAGS

    return _labelling(make, sentences, ours, dtype)


def speech(*, ours: bool, dtype: str, batch: int, time: int, hidden: int, hoisted: bool = False) -> Training:
    """Classifies frames. CTC's loss would add a scan of its own to every side."""

    def make(rngs: nnx.Rngs) -> Labeller:
        embed = nnx.Sequential(nnx.Linear(_MELS, 2 * hidden, dtype=dtype, rngs=rngs), nnx.relu)
        encoder = FlaxEncoder(2 * hidden, hidden, True, hoisted, dtype, rngs)
        return Labeller(embed, encoder, _PHONES, dtype=dtype, rngs=rngs)

    spectra = np.random.default_rng(2).standard_normal((_PHONES, _MELS), np.float32)

    def utterances(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        phones = rng.zipf(1.2, (batch, time)) % _PHONES
        return rng.standard_normal((batch, time, _MELS), np.float32) + spectra[phones], phones

    return _labelling(make, utterances, ours, dtype)


class ActorCritic(nnx.Module):
    def __init__(self, hidden: int, ours: bool, hoisted: bool, dtype: str, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, dtype=dtype, rngs=rngs)
        self.ours, self.hoisted = ours, hoisted
        self.embed = linear(_OBSERVATION, hidden)
        self.cell = nnx.GRUCell(hidden, hidden, dtype=dtype, rngs=rngs)
        self.actor = nnx.Sequential(linear(hidden, hidden), nnx.relu, linear(hidden, _ACTIONS))
        self.critic = nnx.Sequential(linear(hidden, hidden), nnx.relu, linear(hidden, 1))

    def remember(self, start: jax.Array, x: jax.Array, resets: jax.Array) -> jax.Array:
        if self.ours:
            weights = pallas_ops.convert.gru_from_nnx(self.cell)
            return pallas_ops.gru(x, **weights, initial_carry=start, resets=resets, time_major=True)[1]
        if self.hoisted:
            return _hoisted(self.cell, start, x, resets=resets)

        def step(h: jax.Array, inputs: Any) -> tuple[jax.Array, jax.Array]:
            x, reset = inputs
            return self.cell(jnp.where(reset[:, None], 0, h), x)

        return lax.scan(step, start, (x, resets))[1]

    def loss(self, batch: dict[str, jax.Array]) -> jax.Array:
        """PPO's clipped objective, with a value loss and an entropy bonus."""
        features = self.remember(batch["carry"], nnx.relu(self.embed(batch["observations"])), batch["resets"])
        log_probs, values = nnx.log_softmax(self.actor(features)), self.critic(features)[..., 0]
        ratio = jnp.exp(jnp.take_along_axis(log_probs, batch["actions"][..., None], -1)[..., 0] - batch["log_probs"])
        advantages = (batch["advantages"] - batch["advantages"].mean()) / (batch["advantages"].std() + 1e-8)
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
        entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)
        return jnp.mean(0.25 * (values - batch["returns"]) ** 2 - gain - 0.01 * entropy)


def ppo(*, ours: bool, dtype: str, seeds: int, batch: int, time: int, hidden: int, hoisted: bool = False) -> Training:
    """One epoch over a recorded rollout, in minibatches of `batch` environments, for every seed at once."""
    make = functools.partial(ActorCritic, hidden, ours, hoisted, dtype)
    options: dict[str, Any] = {"ours": ours, "learning_rate": 2.5e-4, "max_grad_norm": 0.5}
    agents = [training(initialised(make, seed), ActorCritic.loss, [], **options) for seed in range(seeds)]

    def step(state: list[Any], rollout: Any) -> tuple[list[Any], jax.Array]:
        state, losses = jax.vmap(functools.partial(lax.scan, agents[0].step))(state, rollout)
        return state, losses.mean()

    rng, shape = np.random.default_rng(1), (seeds, _MINIBATCHES, time, batch)
    observations = rng.standard_normal((*shape, _OBSERVATION), np.float32)
    actions = rng.integers(_ACTIONS, size=shape, dtype=np.int32)
    previous = np.roll(observations, 1, axis=2)  # What is rewarded was seen a step earlier.
    rollout = {
        "carry": np.zeros((seeds, _MINIBATCHES, batch, hidden), np.float32),
        "observations": observations,
        "resets": rng.random(shape) < 1 / _EPISODE_STEPS,
        "actions": actions,
        "log_probs": np.full(shape, -np.log(_ACTIONS), np.float32),
        "advantages": np.take_along_axis(previous, actions[..., None], -1)[..., 0],
        "returns": previous[..., -1].copy(),
    }
    return Training(
        step, [np.stack(leaves) for leaves in zip(*(agent.state for agent in agents), strict=True)], [rollout]
    )

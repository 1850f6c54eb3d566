"""A bidirectional GRU tagger, a bidirectional LSTM speech model and a recurrent PPO update.

A baseline is Flax's cell as written, or its weights in the recurrent suite's unrolled scan.
"""

import functools
from collections.abc import Callable
from typing import Unpack

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax

import pallas_ops
from benchmarks.models import HOISTED, Training
from benchmarks.models.training import Options, cross_entropy, initialised, training
from benchmarks.rows import EDITED, OURS
from benchmarks.suites._recurrent import scan
from pallas_ops import convert
from pallas_ops._core.trees import PyTree

_LAYERS, _WORDS, _TAGS = 2, 10_000, 17
_OBSERVATION, _ACTIONS, _MINIBATCHES, _EPISODE_STEPS = 32, 8, 4, 50
_MELS, _PHONES = 80, 40
_UNROLL = 8
_agent = functools.partial(training, learning_rate=2.5e-4, max_grad_norm=0.5)

type Cell = nnx.GRUCell | nnx.OptimizedLSTMCell
type Draw = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]


def _hoisted(cell: Cell, start: PyTree, x: jax.Array, resets: jax.Array | None, reverse: bool = False) -> jax.Array:
    """The cell's outputs over a time-major sequence."""
    layers = cell.dense_i, cell.dense_h
    kernels = [layer.kernel[...] for layer in layers]
    biases = [jnp.zeros_like(kernels[0][0]) if layer.bias is None else layer.bias[...] for layer in layers]
    return scan(x, *kernels, *biases, start, unroll=_UNROLL, resets=resets, reverse=reverse)[1]


class FlaxEncoder(nnx.Module):
    def __init__(self, features: int, hidden: int, is_lstm: bool, side: str, **options: Unpack[Options]) -> None:
        cell = nnx.OptimizedLSTMCell if is_lstm else nnx.GRUCell
        widths = [features] + [2 * hidden] * (_LAYERS - 1)
        self.hidden = hidden
        self.is_lstm = is_lstm
        self.side = side
        # For each layer, the forward and the backward cell.
        self.cells = nnx.data([[cell(width, hidden, **options) for _ in range(2)] for width in widths])

    def __call__(self, x: jax.Array, seq_lengths: jax.Array) -> tuple[None, jax.Array]:
        zeros = jnp.zeros((len(x), self.hidden), x.dtype)
        start = (zeros, zeros) if self.is_lstm else zeros
        if self.side != HOISTED:
            for forward, backward in self.cells:
                layer = nnx.Bidirectional(nnx.RNN(forward, rngs=False), nnx.RNN(backward, rngs=False), rngs=False)
                x = jnp.asarray(layer(x, initial_carry=(start, start), seq_lengths=seq_lengths))
            return None, x

        x = x.swapaxes(0, 1)
        # Going backwards, a reset at each row's last step does the work of Flax's two flips of the sequence.
        last = jnp.arange(len(x))[:, None] == seq_lengths[None] - 1
        for forward, backward in self.cells:
            outputs = _hoisted(forward, start, x, None), _hoisted(backward, start, x, last, reverse=True)
            x = jnp.concatenate(outputs, -1)
        return None, x.swapaxes(0, 1)

    def converted(self, dtype: str) -> Callable[..., PyTree]:
        """Our layer with the same parameters: like Flax's cells, it is left with one bias."""
        kind = pallas_ops.nnx.LSTM if self.is_lstm else pallas_ops.nnx.GRU
        sizes = self.cells[0][0].in_features, self.hidden
        ours = nnx.eval_shape(
            lambda: kind(*sizes, num_layers=_LAYERS, bidirectional=True, dtype=dtype, rngs=nnx.Rngs(0))
        )
        for cells, *directions in zip(self.cells, ours.forward, ours.backward, strict=True):
            for cell, direction in zip(cells, directions, strict=True):
                weights = convert.gru_from_nnx(cell) if isinstance(cell, nnx.GRUCell) else convert.lstm_from_nnx(cell)
                for name, weight in weights.items():
                    setattr(direction, name, None if weight is None else nnx.Param(weight))
        return ours


class Labeller(nnx.Module):
    """Gives each step of a sequence a label."""

    def __init__(self, embed: Callable[..., jax.Array], encoder: FlaxEncoder, head: nnx.Linear) -> None:
        self.embed = embed
        self.encoder: Callable[..., PyTree] = encoder
        self.head = head

    def loss(self, batch: dict[str, jax.Array]) -> jax.Array:
        _, features = self.encoder(self.embed(batch["inputs"]), seq_lengths=batch["lengths"])
        valid = jnp.arange(features.shape[1])[None] < batch["lengths"][:, None]
        return jnp.mean(cross_entropy(self.head(features), batch["labels"]), where=valid)


def _labelling(make: Callable[[nnx.Rngs], Labeller], draw: Draw, side: str, dtype: str) -> Training:
    """`draw` gives a batch's inputs, and a class for each step. A step's label is the class of the next."""
    model = initialised(make)
    rng = np.random.default_rng(1)
    if side == OURS and isinstance(model.encoder, FlaxEncoder):
        model.encoder = model.encoder.converted(dtype)

    def ragged() -> dict[str, np.ndarray]:
        inputs, classes = draw(rng)
        batch, time = classes.shape
        lengths = rng.integers(time // 4, time, batch, np.int32, endpoint=True)
        lengths[0] = time  # A batch is padded to its longest row.
        return {"inputs": inputs, "labels": np.roll(classes, -1, axis=1).astype(np.int32), "lengths": lengths}

    return training(model, Labeller.loss, [ragged() for _ in range(8)], ours=side == OURS, learning_rate=1e-3)


def tagger(side: str, dtype: str, *, batch: int, time: int, hidden: int) -> Training:
    def make(rngs: nnx.Rngs) -> Labeller:
        options = Options(dtype=dtype, rngs=rngs)
        encoder = FlaxEncoder(hidden, hidden, False, side, **options)
        return Labeller(nnx.Embed(_WORDS, hidden, **options), encoder, nnx.Linear(2 * hidden, _TAGS, **options))

    def sentences(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        words = (rng.zipf(1.2, (batch, time)) % _WORDS).astype(np.int32)
        return words, words % _TAGS

    return _labelling(make, sentences, side, dtype)


def speech(side: str, dtype: str, *, batch: int, time: int, hidden: int) -> Training:
    """Classifies frames. CTC's loss would add a scan of its own to every side."""

    def make(rngs: nnx.Rngs) -> Labeller:
        options = Options(dtype=dtype, rngs=rngs)
        embed = nnx.Sequential(nnx.Linear(_MELS, 2 * hidden, **options), nnx.relu)
        encoder = FlaxEncoder(2 * hidden, hidden, True, side, **options)
        return Labeller(embed, encoder, nnx.Linear(2 * hidden, _PHONES, **options))

    spectra = np.random.default_rng(2).standard_normal((_PHONES, _MELS), np.float32)

    def utterances(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        phones = rng.zipf(1.2, (batch, time)) % _PHONES
        return rng.standard_normal((batch, time, _MELS), np.float32) + spectra[phones], phones

    return _labelling(make, utterances, side, dtype)


class ActorCritic(nnx.Module):
    def __init__(self, hidden: int, side: str, dtype: str, rngs: nnx.Rngs) -> None:
        linear = functools.partial(nnx.Linear, dtype=dtype, rngs=rngs)
        self.side = side
        self.embed = linear(_OBSERVATION, hidden)
        self.cell = nnx.GRUCell(hidden, hidden, dtype=dtype, rngs=rngs)
        self.actor = nnx.Sequential(linear(hidden, hidden), nnx.relu, linear(hidden, _ACTIONS))
        self.critic = nnx.Sequential(linear(hidden, hidden), nnx.relu, linear(hidden, 1))

    def remember(self, start: jax.Array, x: jax.Array, resets: jax.Array) -> jax.Array:
        if self.side == OURS:
            weights = convert.gru_from_nnx(self.cell)
            return pallas_ops.gru(x, **weights, initial_carry=start, resets=resets, time_major=True)[1]
        if self.side == HOISTED:
            return _hoisted(self.cell, start, x, resets)

        def step(h: jax.Array, inputs: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            x, reset = inputs
            return self.cell(jnp.where(reset[:, None], 0, h), x)

        return lax.scan(step, start, (x, resets))[1]

    def loss(self, batch: dict[str, jax.Array]) -> jax.Array:
        """PPO's clipped objective, with a value loss and an entropy bonus."""
        features = self.remember(batch["carry"], nnx.relu(self.embed(batch["observations"])), batch["resets"])
        log_probs = nnx.log_softmax(self.actor(features))
        values = self.critic(features)[..., 0]
        ratio = jnp.exp(jnp.take_along_axis(log_probs, batch["actions"][..., None], -1)[..., 0] - batch["log_probs"])
        advantages = (batch["advantages"] - batch["advantages"].mean()) / (batch["advantages"].std() + 1e-8)
        gain = jnp.minimum(ratio * advantages, jnp.clip(ratio, 0.8, 1.2) * advantages)
        entropy = -jnp.sum(jnp.exp(log_probs) * log_probs, axis=-1)
        return jnp.mean(0.25 * (values - batch["returns"]) ** 2 - gain - 0.01 * entropy)


def _ppo(agents: list[Training], minibatches: int, batch: int, time: int, hidden: int) -> Training:
    """One pass over a recorded rollout, in minibatches of `batch` environments, for every seed's agent at once."""
    seeds = len(agents)

    def step(state: PyTree, rollout: PyTree) -> tuple[PyTree, jax.Array]:
        state, losses = jax.vmap(functools.partial(lax.scan, agents[0].step))(state, rollout)
        return state, losses.mean()

    rng = np.random.default_rng(1)
    shape = (seeds, minibatches, time, batch)
    observations = rng.standard_normal((*shape, _OBSERVATION), np.float32)
    actions = rng.integers(_ACTIONS, size=shape, dtype=np.int32)
    previous = np.roll(observations, 1, axis=2)  # What is rewarded was seen a step earlier.
    rollout = {
        "carry": np.zeros((seeds, minibatches, batch, hidden), np.float32),
        "observations": observations,
        "resets": rng.random(shape) < 1 / _EPISODE_STEPS,
        "actions": actions,
        "log_probs": np.full(shape, -np.log(_ACTIONS), np.float32),
        "advantages": np.take_along_axis(previous, actions[..., None], -1)[..., 0],
        "returns": previous[..., -1].copy(),
    }
    state = [np.stack(leaves) for leaves in zip(*(agent.state for agent in agents), strict=True)]
    return Training(step, state, [rollout])


def ppo(side: str, dtype: str, *, seeds: int, batch: int, time: int, hidden: int) -> Training:
    make = functools.partial(ActorCritic, hidden, side, dtype)
    agents = [_agent(initialised(make, seed), ActorCritic.loss, [], ours=side == OURS) for seed in range(seeds)]
    return _ppo(agents, _MINIBATCHES, batch, time, hidden)


def flax_ppo(side: str, dtype: str, *, seeds: int, minibatches: int, batch: int, time: int, hidden: int) -> Training:
    """Ours is the scanned cell under `accelerate`, and the edited model calls `gru`. Every side keeps optax."""
    make = functools.partial(ActorCritic, hidden, OURS if side == EDITED else "a scanned cell", dtype)
    loss = pallas_ops.accelerate(ActorCritic.loss) if side == OURS else ActorCritic.loss
    agents = [_agent(initialised(make, seed), loss, [], ours=False) for seed in range(seeds)]
    return _ppo(agents, minibatches, batch, time, hidden)

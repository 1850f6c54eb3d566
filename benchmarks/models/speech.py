"""Flax's bidirectional LSTMs and `optax.ctc_loss`. Ours differs in `accelerate` alone."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen
from jax import lax

import pallas_ops
from benchmarks.models import Training
from benchmarks.models.training import drawn, plain_training
from benchmarks.rows import OURS
from pallas_ops._core.trees import PyTree

_MELS, _CLASSES = 80, 64  # The first class is the blank.
_FRAMES_PER_LABEL = 4


def ctc_speech(side: str, dtype: str, *, batch: int, time: int, hidden: int, layers: int) -> Training:
    forward, backward = (linen.RNN(linen.OptimizedLSTMCell(hidden, dtype=dtype)) for _ in range(2))
    layer = linen.Bidirectional(forward, backward)

    def loss(parameters: PyTree, data: dict[str, jax.Array]) -> jax.Array:
        ends, stack = parameters

        def encode(x: jax.Array, weights: PyTree) -> tuple[jax.Array, None]:
            return jnp.asarray(layer.apply(weights, x, seq_lengths=data["lengths"]), dtype), None

        x, _ = lax.scan(encode, jax.nn.relu(data["frames"] @ ends["embedding"].astype(dtype)), stack)
        logits = (x @ ends["head"].astype(dtype)).astype(jnp.float32)
        paddings = (jnp.arange(time)[None] >= data["lengths"][:, None]).astype(jnp.float32)
        label_paddings = paddings[:, ::_FRAMES_PER_LABEL]
        return optax.ctc_loss(logits, paddings, data["labels"], label_paddings).mean()

    rng = np.random.default_rng(1)

    def stacked(like: jax.ShapeDtypeStruct) -> np.ndarray:
        if like.ndim == 1:
            return np.zeros((layers, *like.shape), np.float32)
        return rng.standard_normal((layers, *like.shape), np.float32) * np.float32(like.shape[0] ** -0.5)

    def utterances() -> dict[str, np.ndarray]:
        labels = 1 + rng.zipf(1.2, (batch, time // _FRAMES_PER_LABEL)) % (_CLASSES - 1)
        return {
            "frames": rng.standard_normal((batch, time, _MELS), np.float32).astype(dtype),
            "lengths": rng.integers(3 * time // 4, time, batch, np.int32, endpoint=True),
            "labels": labels.astype(np.int32),
        }

    types = jax.eval_shape(lambda: layer.init(jax.random.key(0), jnp.zeros((batch, time, 2 * hidden), dtype)))
    ends = drawn({"embedding": (_MELS, 2 * hidden), "head": (2 * hidden, _CLASSES)})
    own_loss = pallas_ops.accelerate(loss) if side == OURS else loss
    parameters = ends, jax.tree.map(stacked, types)
    return plain_training(parameters, own_loss, [utterances(), utterances()], learning_rate=1e-4)

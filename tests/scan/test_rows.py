"""Dynamic programs as their libraries and users write them, under `accelerate`."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, nn

from tests.scan.oracle import check_accelerated, in_float64, with_gradients
from tests.support.accuracy import relative_error
from tests.support.data import normal

FRAMES = 12
# Ordinary, repeated, none, and one with padded frames.
LABELS = np.int32([[1, 2, 3, 4, 2, 1], [2, 2, 2, 3, 3, 1], [0, 0, 0, 0, 0, 0], [4, 1, 0, 0, 0, 0]])
LENGTHS = np.int32([12, 12, 9, 5])


@pytest.fixture(autouse=True)
def as_libraries_expect():
    with jax.numpy_rank_promotion("allow"), jax.default_matmul_precision("highest"):
        yield


def ctc(logits, labels=LABELS, lengths=LENGTHS):
    padding = (np.arange(logits.shape[1]) >= lengths[:, None]).astype(np.float32)
    return optax.ctc_loss(logits, padding, labels, (labels == 0).astype(np.float32))


def test_optax_ctc():
    check_accelerated(ctc, normal((4, FRAMES, 5)))


def test_ctc_with_more_labels_than_frames():
    """Such a path costs optax's 1e5, beside which float32 has two decimals."""
    check_accelerated(lambda logits: ctc(logits, lengths=np.int32([4, 5, 1, 1])), normal((4, FRAMES, 5)), within=2e-2)


def test_ctc_with_a_row_of_several_warps():
    labels = np.random.default_rng(0).integers(1, 9, (1, 70), np.int32)
    labels[:, 4:] *= np.arange(4, 70) < 6
    check_accelerated(lambda logits: ctc(logits, labels, np.int32([FRAMES])), normal((1, FRAMES, 9)))


@pytest.mark.slow
def test_keras_ctc():
    os.environ["KERAS_BACKEND"] = "jax"
    keras = pytest.importorskip("keras")

    def loss(logits):
        return keras.ops.ctc_loss(LABELS, logits, (LABELS > 0).sum(-1), LENGTHS)

    check_accelerated(loss, normal((4, FRAMES, 5)))


def soft_dtw(a, b):
    """Along the anti-diagonals of the table of costs, each from the two before it."""
    costs = (a[:, None] - b[None]) ** 2
    rows, columns = costs.shape
    row = np.arange(rows)
    column = np.arange(rows + columns - 1)[:, None] - row
    diagonals = jnp.where((column >= 0) & (column < columns), costs[row, column.clip(0, columns - 1)], 1e4)

    def step(carry, cost):
        before, last = carry
        nearest = -nn.logsumexp(-jnp.stack([before[:-1], last[:-1], last[1:]]), 0)
        return (last, jnp.pad(cost + nearest, (1, 0), constant_values=1e4)), None

    far = jnp.full(rows + 1, 1e4, a.dtype)
    return lax.scan(step, (far.at[0].set(0), far), diagonals)[0][1][-1]


@pytest.mark.parametrize("rows", [7, pytest.param(40, marks=pytest.mark.slow)])
def test_soft_dtw(rows):
    check_accelerated(jax.vmap(soft_dtw), normal((3, rows)), normal((3, 9), seed=1))


def test_the_likelihood_of_an_hmm():
    def likelihood(logits, emissions):
        transitions = nn.softmax(logits)

        def step(carry, t):
            total, predicted = carry
            joint = predicted * jnp.exp(emissions[t] - emissions[t].max())
            norm = joint.sum()
            return (total + jnp.log(norm) + emissions[t].max(), transitions.T @ (joint / norm)), joint / norm

        start = jnp.zeros((), logits.dtype), jnp.full(len(logits), 1 / len(logits), logits.dtype)
        (total, _), filtered = lax.scan(step, start, jnp.arange(len(emissions)))
        return total, filtered

    check_accelerated(jax.vmap(likelihood, (None, 0)), normal((6, 6)), normal((3, 14, 6), seed=1))


def test_viterbi_scores_with_forbidden_transitions():
    allowed = np.triu(np.ones((6, 6), bool))

    def best(transitions, emissions):
        def step(scores, x):
            return (scores[:, :, None] + jnp.where(allowed, transitions, -jnp.inf)).max(1) + x, None

        return lax.scan(step, emissions[0], emissions[1:])[0].max(-1)

    check_accelerated(best, normal((6, 6)), normal((9, 3, 6), seed=1))


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "frames", "count"), [(32, 500, 100), (1, 2500, 2047)])
def test_ctc_at_full_size(batch, frames, count):
    """Gradients come from differences of log-probabilities in the thousands, so lax's error sets the bound."""
    labels = np.random.default_rng(0).integers(1, 32, (batch, count), np.int32)
    logits = normal((batch, frames, 32))

    def loss(logits):
        return ctc(logits, labels, np.full(batch, frames))

    (of_lax,), (exact,) = jax.jit(with_gradients(loss))(logits)[1], in_float64(with_gradients(loss), logits)[1]
    check_accelerated(loss, logits, within=4 * relative_error(of_lax, exact))

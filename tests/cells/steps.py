"""Cells as users write them, with random arguments, and the check of one against `lax.scan` in float64."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.nn import sigmoid

import pallas_ops
from tests.support import offline
from tests.support.accuracy import BOUNDS, assert_close

FEATURES = 5


@dataclasses.dataclass
class Draw:
    """Makes a cell's arguments."""

    steps: int = 5
    batch: int = 3
    hidden: int = 18
    dtype: str = "float32"
    seed: int = 0

    def __post_init__(self):
        self.rng = np.random.default_rng(self.seed)

    def normal(self, *shape, scale=1.0):
        return (scale * self.rng.standard_normal(shape, np.float32)).astype(jnp.dtype(self.dtype))

    def matrix(self, gates=1, rows=None, scale=1.0):
        rows = rows or self.hidden
        return self.normal(rows, gates * self.hidden, scale=scale * rows**-0.5)

    def parameter(self, gates=1):
        return self.normal(1, gates * self.hidden, scale=0.5)

    def state(self):
        return self.normal(self.batch, self.hidden, scale=0.5)

    def stream(self, gates=1):
        return self.normal(self.steps, self.batch, gates * self.hidden)

    def features(self):
        return self.normal(self.steps, self.batch, FEATURES)

    def flags(self, share, *last):
        return self.rng.random((self.steps, self.batch, *last)) < share


@dataclasses.dataclass
class Cell:
    step: Callable  # (weights, carry, x) -> (carry, y)
    weights: object
    init: object
    xs: object
    loops: int = 1

    @property
    def arguments(self):
        return self.weights, self.init, self.xs

    def scanned(self, scan, **options):
        return lambda weights, init, xs: scan(functools.partial(self.step, weights), init, xs, **options)

    def ours(self, implementation="mosaic", **options):
        return self.scanned(pallas_ops.scan, implementation=implementation, **options)


def elman(draw):
    def step(u, h, x):
        h = jnp.tanh(x + h @ u)
        return h, h

    return Cell(step, draw.matrix(), draw.state(), draw.stream())


def gru_with_six_products(draw):
    """With resets, as in reinforcement learning."""

    def step(w, h, inputs):
        x, reset = inputs
        h = jnp.where(reset[:, None], 0, h)
        r, z = (sigmoid(x @ w["i" + gate] + w["b" + gate] + h @ w["h" + gate]) for gate in "rz")
        n = jnp.tanh(x @ w["in"] + w["bn"] + r * (h @ w["hn"] + w["bh"]))
        h = (1 - z) * n + z * h
        return h, h

    weights = {"i" + gate: draw.matrix(rows=FEATURES) for gate in "rzn"}
    weights |= {"h" + gate: draw.matrix() for gate in "rzn"} | {"b" + gate: draw.parameter() for gate in "rznh"}
    return Cell(step, weights, draw.state(), (draw.features(), draw.flags(0.3)))


def joined_lstm(draw):
    """x is joined to h, a mask holds the state, and both states are outputs."""

    def step(weights, old, inputs):
        (w, b), (c, h), (x, valid) = weights, old, inputs
        i, f, g, o = jnp.split(jnp.concatenate([x, h], -1) @ w + b, 4, -1)
        c = sigmoid(f + 1) * c + sigmoid(i) * jnp.tanh(g)
        new = jax.tree.map(functools.partial(jnp.where, valid[:, None]), (c, sigmoid(o) * jnp.tanh(c)), old)
        return new, new

    weights = draw.matrix(4, rows=FEATURES + draw.hidden), draw.parameter(4)
    return Cell(step, weights, (draw.state(), draw.state()), (draw.features(), draw.flags(0.7)))


def peephole(draw):
    """Its states lie in one array, its matrix is transposed, and its mask is a float with a gradient."""
    hidden = draw.hidden

    def step(weights, state, inputs):
        (u, p), (x, mask) = weights, inputs
        c, h = state[:, :hidden], state[:, hidden:]
        sums = (x + (u @ h.T).T).reshape(-1, 4, hidden)
        c = sigmoid(sums[:, 0] + p[:, :hidden] * c) * c + sigmoid(sums[:, 1]) * jnp.tanh(sums[:, 2])
        h = sigmoid(sums[:, 3] + p[:, hidden:] * c) * jnp.tanh(c)
        return mask * jnp.concatenate([c, h], -1) + (1 - mask) * state, h

    init = np.concatenate([draw.state(), draw.state()], -1)
    mask = draw.flags(0.7, 1).astype(init.dtype)
    return Cell(step, (draw.matrix(4).T, draw.parameter(2)), init, (draw.stream(4), mask))


def slstm(draw):
    """Four gates and four states."""

    def step(u, carry, x):
        c, n, m, h = carry
        i, f, z, o = jnp.split(x + h @ u, 4, -1)
        f = jax.nn.log_sigmoid(f) + m
        m = jnp.logaddexp(f, i)
        c = jnp.exp(f - m) * c + jnp.exp(i - m) * jnp.tanh(z)
        n = jnp.exp(f - m) * n + jnp.exp(i - m)
        h = sigmoid(o) * c / n
        return (c, n, m, h), h

    init = draw.state(), 1 + np.abs(draw.state()), draw.state(), draw.state()
    return Cell(step, draw.matrix(4), init, draw.stream(4))


def rates(draw):
    """The operand is a function of the state, with dropout masks that do and do not change, and a scalar weight."""

    def step(weights, v, inputs):
        (u, dt, kept), (x, spared) = weights, inputs
        rate = jnp.where(spared, jax.nn.softplus(v), 0) * kept
        return v + dt * (rate @ u + x - v), rate + 8 * dt

    weights = draw.matrix(), np.asarray(0.25, jnp.dtype(draw.dtype)), draw.state()
    return Cell(step, weights, draw.state(), (draw.stream(), draw.flags(0.8, draw.hidden)))


@jax.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, d: (d / (1 + jnp.abs(v)) ** 2,))


def spiking(draw):
    """With a refractory count. All values are multiples of 1/16, which no rounding moves across the threshold."""

    def step(u, carry, x):
        v, z, wait = carry
        v = jnp.where(wait > 0, 0, v + x + z @ u)
        z = spike(v - 17 / 32)
        return (jnp.clip(v, -4.03125, 4.03125) - z, z, jnp.where(z > 0, 2, jnp.maximum(wait - 1, 0))), z

    def rounded(x):
        return (np.round(x.astype(np.float32) * 16) / 16).astype(x.dtype)

    init = rounded(draw.state()), np.zeros_like(draw.state()), np.zeros((draw.batch, draw.hidden), np.int32)
    return Cell(step, rounded(draw.matrix()), init, rounded(draw.stream()))


def stack(draw):
    """Two layers in one step. The second joins the first's output to its own state."""

    def step(weights, carry, x):
        first = jnp.tanh(x + carry[0] @ weights[0])
        second = jnp.tanh(jnp.concatenate([first, carry[1]], -1) @ weights[1])
        return (first, second), second

    weights = draw.matrix(), draw.matrix(rows=2 * draw.hidden)
    return Cell(step, weights, (draw.state(), draw.state()), draw.stream(), loops=2)


def mixed_precision(draw):
    """The weights and the state are float32, and the product has the dtype of the sequence."""

    def step(u, h, x):
        h = 0.5 * h + jnp.tanh(x.astype(h.dtype) + (h.astype(x.dtype) @ u.astype(x.dtype)).astype(h.dtype))
        return h, h.astype(x.dtype)

    return Cell(step, draw.matrix().astype(np.float32), draw.state().astype(np.float32), draw.stream())


CELLS = {
    make.__name__: make
    for make in (elman, gru_with_six_products, joined_lstm, peephole, slstm, rates, spiking, stack, mixed_precision)
}


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_gradients(function):
    """The results, and the gradient of a fixed random sum of them by each argument that is a float."""

    def both(*arguments):
        leaves, tree = jax.tree.flatten(arguments)

        def loss(floats):
            given = iter(floats)
            results = function(*tree.unflatten([next(given) if is_float(x) else x for x in leaves]))
            rng = np.random.default_rng(1)
            ys = list(filter(is_float, jax.tree.leaves(results)))
            factors = [rng.standard_normal(y.shape).astype(jnp.bfloat16).astype(y.dtype) for y in ys]
            return sum(jnp.sum(y * factor).astype(float) for y, factor in zip(ys, factors, strict=True)), results

        return jax.grad(loss, has_aux=True)(list(filter(is_float, leaves)))[::-1]

    return both


def exact(function, *arguments):
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64) if is_float(x) else np.asarray(x), arguments)
        return jax.tree.map(np.asarray, jax.jit(with_gradients(function))(*wide))


def check(ours, theirs, *arguments, dtype="float32"):
    """Values and every gradient. Their dtypes are those of the original."""
    got = jax.jit(with_gradients(ours))(*arguments)
    assert_close(got, exact(theirs, *arguments), BOUNDS[dtype])
    dtypes = functools.partial(jax.tree.map, lambda y: y.dtype)
    assert dtypes(got[0]) == dtypes(jax.eval_shape(theirs, *arguments))
    return got


def check_cell(cell, dtype="float32", implementation="mosaic", **options):
    theirs = cell.scanned(lax.scan, **options)
    return check(cell.ours(implementation, **options), theirs, *cell.arguments, dtype=dtype)


def launches_and_loops(function, *arguments):
    """In the program for an H100, with gradients."""
    with offline.as_on_h100():
        program = offline.lower(with_gradients(function), *arguments)
    return offline.kernel_count(program), program.as_text().count("stablehlo.while")


def check_relu_cell(draw, size):
    """The first sequence is of that size, and the others are not. Each is checked by itself."""

    def step(u, h, x):
        h = jax.nn.relu(x + h @ u)
        return h, h

    # No sum is so near zero that rounding could move it across.
    cell = Cell(step, draw.matrix(scale=0.1), draw.state(), 2 * np.sign(draw.stream()))
    cell.init[0] *= size
    cell.xs[:, 0] *= size
    (_, got), _ = check_cell(cell)
    (_, want), _ = exact(cell.scanned(lax.scan), *cell.arguments)
    assert_close(list(got.swapaxes(0, 1)), list(want.swapaxes(0, 1)), BOUNDS["float32"])

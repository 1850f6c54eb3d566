"""An independent GRU and LSTM for the tests: float64 NumPy, with backpropagation written out by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import pallas_ops
from tests.support.accuracy import BOUNDS, assert_close

each_cell = pytest.mark.parametrize("cell", ["gru", "lstm"])


def problem(
    batch, steps, hidden, dtype="float32", *, features=7, lengths=None, resets=None, without=(), seed=0, cell="gru"
):
    """Random batch-major arguments, masks and cotangents. `features=None` gives the arguments of `gru_scan`."""
    rng = np.random.default_rng(seed)
    gates = 3 if cell == "gru" else 4

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))

    def carry(scale):
        return normal(batch, hidden, scale=scale) if cell == "gru" else tuple(normal(2, batch, hidden, scale=scale))

    args = {
        "recurrent_kernel": normal(hidden, gates * hidden, scale=hidden**-0.5),
        "recurrent_bias": normal(gates * hidden, scale=0.5),
        "initial_carry": carry(0.5),
    }
    if features is None:
        args["input_gates"] = normal(batch, steps, gates * hidden)
    else:
        args["x"] = normal(batch, steps, features)
        args["kernel"] = normal(features, gates * hidden, scale=max(features, 1) ** -0.5)
        args["bias"] = normal(gates * hidden, scale=0.5)
    masks = {}
    if lengths is not None:
        masks["seq_lengths"] = rng.integers(-1, steps + 2, batch) if lengths is True else np.asarray(lengths)
    if resets is not None:
        masks["resets"] = rng.random((batch, steps)) < 0.3 if resets is True else np.asarray(resets)
    args = {name: value for name, value in args.items() if name not in without}
    return args, masks, (carry(1), normal(batch, steps, hidden))


def _sigmoid(x):
    return np.exp(-np.logaddexp(0, -x))


def _gru(state, a, b):
    """The next state, and a function from its gradient to those of the state before, of `a` and of `b`."""
    (h,) = state
    a_r, a_z, a_n = np.split(a, 3, 1)
    b_r, b_z, b_n = np.split(b, 3, 1)
    r = _sigmoid(a_r + b_r)
    z = _sigmoid(a_z + b_z)
    n = np.tanh(a_n + r * b_n)

    def back(d):
        d_n = d * (1 - z) * (1 - n**2)
        d_rz = [d_n * b_n * r * (1 - r), d * (h - n) * z * (1 - z)]
        return [d * z], np.hstack([*d_rz, d_n]), np.hstack([*d_rz, d_n * r])

    return [(1 - z) * n + z * h], back


def _lstm(state, a, b):
    i, f, g, o = np.split(a + b, 4, 1)
    i, f, o = map(_sigmoid, (i, f, o))
    g = np.tanh(g)
    c = f * state[0] + i * g

    def back(d_c, d_h):
        d_c = d_c + d_h * o * (1 - np.tanh(c) ** 2)
        by_c = [g * i * (1 - i), state[0] * f * (1 - f), i * (1 - g**2)]
        d = np.hstack([*(d_c * slope for slope in by_c), d_h * np.tanh(c) * o * (1 - o)])
        return [d_c * f, 0 * d_h], d, d

    return [c, o * np.tanh(c)], back


def _cell_name(args):
    hidden, gates = args["recurrent_kernel"].shape[-2:]
    return "gru" if gates == 3 * hidden else "lstm"


def expected(args, masks, cotangents, reverse=False):
    """`((carry, outputs), gradients by name)`."""
    given, (d_carry, d_y) = jax.tree.map(lambda x: np.asarray(x).astype(np.float64), (args, tuple(cotangents)))
    batch, steps, _ = d_y.shape
    u = given["recurrent_kernel"]
    cell = {"gru": _gru, "lstm": _lstm}[_cell_name(args)]
    valid = np.arange(steps) < np.asarray(masks.get("seq_lengths", np.full(batch, steps)))[:, None]
    fresh = valid & (np.asarray(masks.get("resets", False)) != 0)
    x = np.where(valid[..., None], given["x" if "x" in given else "input_gates"], 0)
    a = (x @ given["kernel"] if "kernel" in given else x) + given.get("bias", 0)
    d_state, carry_tree = jax.tree.flatten(d_carry)
    state = jax.tree.leaves(given.get("initial_carry", jax.tree.map(np.zeros_like, d_carry)))

    y = np.zeros_like(d_y)
    previous_h = np.zeros_like(d_y)
    tape = []
    for t in range(steps)[:: -1 if reverse else 1]:
        on = valid[:, t, None]
        before = np.where(fresh[:, t, None], 0, state)
        new, back = cell(before, a[:, t], before[-1] @ u + given.get("recurrent_bias", 0))
        state = np.where(on, new, state)
        y[:, t] = np.where(on, new[-1], 0)
        previous_h[:, t] = before[-1]
        tape.append((t, on, back))

    d_a = np.zeros_like(a)
    d_b = np.zeros_like(a)
    for t, on, back in reversed(tape):
        direct, d_a[:, t], d_b[:, t] = back(*np.where(on, [*d_state[:-1], d_state[-1] + d_y[:, t]], 0))
        direct[-1] += d_b[:, t] @ u.T
        d_state = np.where(on, np.where(fresh[:, t, None], 0, direct), d_state)
    grads = {
        "input_gates": d_a,
        "bias": d_a.sum((0, 1)),
        "recurrent_kernel": np.tensordot(previous_h, d_b, ((0, 1), (0, 1))),
        "recurrent_bias": d_b.sum((0, 1)),
        "initial_carry": carry_tree.unflatten(d_state),
    }
    if "kernel" in given:
        grads |= {"x": d_a @ given["kernel"].T, "kernel": np.tensordot(x, d_a, ((0, 1), (0, 1)))}
    return (carry_tree.unflatten(state), y), {name: grads[name] for name in given}


def layer(args, masks, *, time_major=False, **options):
    """Calls the op on batch-major arguments, which with `time_major` it first transposes."""

    def turned(name, value):
        return jnp.swapaxes(value, 0, 1) if time_major and name in ("x", "input_gates", "resets") else value

    cell = _cell_name(args)
    op = getattr(pallas_ops, cell if "x" in args else f"{cell}_scan")
    keywords = {name: turned(name, value) for name, value in (args | masks).items()}
    carry, outputs = op(**keywords, time_major=time_major, **options)
    return carry, turned("x", outputs)


@functools.partial(jax.jit, static_argnames=("implementation", "reverse", "time_major", "precision"))
def actual(args, masks, cotangents, **options):
    """What `expected` gives, from the op."""
    results, pull_back = jax.vjp(lambda args: layer(args, masks, **options), args)
    return results, pull_back(jax.tree.map(lambda c, y: c.astype(y.dtype), tuple(cotangents), results))[0]


def check(case, implementation="mosaic", *, reverse=False, bound=None, **options):
    """Compares the values and every gradient of a `problem` with the oracle's, and returns the op's."""
    got = actual(*case, implementation=implementation, reverse=reverse, **options)
    assert_close(got, expected(*case, reverse), bound or max(BOUNDS[x.dtype.name] for x in jax.tree.leaves(case[0])))
    return got

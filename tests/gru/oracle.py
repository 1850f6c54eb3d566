"""An independent GRU for the tests: float64 NumPy, with backpropagation written out by hand."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops
from tests.support.accuracy import BOUNDS, assert_close


def problem(batch, steps, hidden, dtype="float32", *, features=7, lengths=None, resets=None, without=(), seed=0):
    """Random batch-major arguments, masks and cotangents. `features=None` gives the arguments of `gru_scan`."""
    rng = np.random.default_rng(seed)

    def normal(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape, np.float32)).astype(jnp.dtype(dtype))

    args = {
        "recurrent_kernel": normal(hidden, 3 * hidden, scale=hidden**-0.5),
        "recurrent_bias": normal(3 * hidden, scale=0.5),
        "initial_carry": normal(batch, hidden, scale=0.5),
    }
    if features is None:
        args["input_gates"] = normal(batch, steps, 3 * hidden)
    else:
        args["x"] = normal(batch, steps, features)
        args["kernel"] = normal(features, 3 * hidden, scale=max(features, 1) ** -0.5)
        args["bias"] = normal(3 * hidden, scale=0.5)
    masks = {}
    if lengths is not None:
        masks["seq_lengths"] = rng.integers(-1, steps + 2, batch) if lengths is True else np.asarray(lengths)
    if resets is not None:
        masks["resets"] = rng.random((batch, steps)) < 0.3 if resets is True else np.asarray(resets)
    args = {name: value for name, value in args.items() if name not in without}
    return args, masks, (normal(batch, hidden), normal(batch, steps, hidden))


def _sigmoid(x):
    return 0.5 + 0.5 * np.tanh(0.5 * x)


def expected(args, masks, cotangents, reverse=False):
    """`((carry, outputs), gradients by name)`."""
    given = {name: np.asarray(value).astype(np.float64) for name, value in args.items()}
    d_h, d_y = (np.asarray(c).astype(np.float64) for c in cotangents)
    (batch, steps, hidden), u = d_y.shape, given["recurrent_kernel"]
    valid = np.arange(steps) < np.asarray(masks.get("seq_lengths", np.full(batch, steps)))[:, None]
    fresh = valid & (np.asarray(masks.get("resets", False)) != 0)
    x = np.where(valid[..., None], given["x" if "x" in given else "input_gates"], 0)
    a = (x @ given["kernel"] if "kernel" in given else x) + given.get("bias", 0)

    h, y, tape = given.get("initial_carry", np.zeros((batch, hidden))), np.zeros_like(d_y), []
    for t in range(steps)[:: -1 if reverse else 1]:
        on, before = valid[:, t, None], np.where(fresh[:, t, None], 0, h)
        b = before @ u + given.get("recurrent_bias", 0)
        r, z = np.split(_sigmoid(a[:, t, : 2 * hidden] + b[:, : 2 * hidden]), 2, 1)
        n = np.tanh(a[:, t, 2 * hidden :] + r * b[:, 2 * hidden :])
        h = np.where(on, (1 - z) * n + z * before, h)
        y[:, t] = np.where(on, h, 0)
        tape.append((t, on, before, r, z, n, b[:, 2 * hidden :]))

    d_a, d_b, befores = np.zeros_like(a), np.zeros_like(a), np.zeros_like(y)
    for t, on, before, r, z, n, b_n in reversed(tape):
        d = np.where(on, d_h + d_y[:, t], 0)
        d_n = d * (1 - z) * (1 - n**2)
        d_rz = [d_n * b_n * r * (1 - r), d * (before - n) * z * (1 - z)]
        d_a[:, t], d_b[:, t], befores[:, t] = np.hstack([*d_rz, d_n]), np.hstack([*d_rz, d_n * r]), before
        d_h = np.where(on, np.where(fresh[:, t, None], 0, d * z + d_b[:, t] @ u.T), d_h)
    grads = {
        "input_gates": d_a,
        "bias": d_a.sum((0, 1)),
        "recurrent_kernel": np.tensordot(befores, d_b, ((0, 1), (0, 1))),
        "recurrent_bias": d_b.sum((0, 1)),
        "initial_carry": d_h,
    }
    if "kernel" in given:
        grads |= {"x": d_a @ given["kernel"].T, "kernel": np.tensordot(x, d_a, ((0, 1), (0, 1)))}
    return (h, y), {name: grads[name] for name in given}


def layer(args, masks, *, time_major=False, **options):
    """Calls the op on batch-major arguments, which with `time_major` it first transposes."""

    def turned(name, value):
        return jnp.swapaxes(value, 0, 1) if time_major and name in ("x", "input_gates", "resets") else value

    op = pallas_ops.gru if "x" in args else pallas_ops.gru_scan
    keywords = {name: turned(name, value) for name, value in (args | masks).items()}
    carry, outputs = op(**keywords, time_major=time_major, **options)
    return carry, turned("x", outputs)


@functools.partial(jax.jit, static_argnames=("implementation", "reverse", "time_major", "precision"))
def actual(args, masks, cotangents, **options):
    """What `expected` gives, from the op."""
    results, pull_back = jax.vjp(lambda args: layer(args, masks, **options), args)
    return results, pull_back(tuple(c.astype(y.dtype) for c, y in zip(cotangents, results, strict=True)))[0]


def check(case, implementation="mosaic", *, reverse=False, bound=None, **options):
    """Compares the values and every gradient of a `problem` with the oracle's, and returns the op's."""
    got = actual(*case, implementation=implementation, reverse=reverse, **options)
    assert_close(got, expected(*case, reverse), bound or max(BOUNDS[x.dtype.name] for x in case[0].values()))
    return got

"""Seeded random calls on random meshes, against one device: `python -m tests.core.random_meshes FIRST STOP`.

It prints each case before it runs it, and the verdict after, so that a case that aborts the process can be told.
"""

import contextlib
import functools
import math
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops
import tests.conftest  # noqa: F401
from tests.comparison.case import pick
from tests.support import interpreter
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import normal
from tests.support.ops import OPS, X

AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
NAMINGS = "in_shardings", "in_shardings", "placed", "set_mesh", "explicit", "mixed", "partly manual", "gspmd", "export"


def convolution(rng):
    """A function of `(x, kernel, implementation)`, lax's own, and their arguments."""
    groups, inputs, outputs = pick(rng, 1, 1, 2, 3, 4, 8), pick(rng, 1, 4), pick(rng, 1, 4)
    stride, spread, dilation = pick(rng, (1, 1, 1), (1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2))
    taps = pick(rng, 1, 2, 3, 3, 5)
    padding = pick(rng, "SAME", "SAME", "VALID", [(taps * dilation, -1)] * 2)
    if spread > 1:
        padding = [(taps - 1, 1)] * 2
    settings = (stride,) * 2, padding, (spread,) * 2, (dilation,) * 2, ("NHWC", "HWIO", "NHWC"), groups
    x = normal((pick(rng, 4, 6, 8), 12, pick(rng, 9, 12), groups * inputs))
    kernel = normal((taps, taps, inputs, groups * outputs), seed=1, scale=0.3)

    def ours(x, kernel, implementation):
        return pallas_ops.conv_general_dilated(x, kernel, *settings, implementation=implementation)

    def theirs(x, kernel):
        return lax.conv_general_dilated(x, kernel, *settings)

    text = f"x {x.shape}, kernel {kernel.shape}, {settings}"
    if rng.random() < 0.2:
        return f"accelerated, {text}", lambda x, kernel, _: pallas_ops.accelerate(theirs)(x, kernel), theirs, x, kernel
    return text, ours, theirs, x, kernel


def any_op(rng):
    name = pick(rng, *OPS)
    op, weight = OPS[name]
    return name, op, functools.partial(op, implementation="xla"), X, weight


def over_weights(text, ours, theirs, x, weight):
    def mapped(function):
        return lambda x, weight, *rest: jax.vmap(lambda x, weight: function(x, weight, *rest))(x, weight)

    return f"vmap of {text}", mapped(ours), mapped(theirs), np.stack([x, x[::-1]]), np.stack([weight, weight / 2])


def spec(rng, mesh, shape):
    """Each mesh axis splits one of the array's axes that it divides, or none."""
    entries = [() for _ in shape]
    for name in rng.permutation(mesh.axis_names).tolist():
        axis = pick(rng, 0, len(shape) - 1, *range(len(shape) + 1))
        if 0 <= axis < len(shape) and shape[axis] % math.prod(mesh.shape[n] for n in (*entries[axis], name)) == 0:
            entries[axis] += (name,)
    return jax.P(*(names or None for names in entries))


def with_gradients(function):
    def run(x, weight):
        y, pull_back = jax.vjp(function, x, weight)
        return y, *pull_back(jnp.cos(y))

    return run


def on_mesh(rng, naming, mesh, function, arrays, results):
    shardings = [jax.NamedSharding(mesh, spec(rng, mesh, x.shape)) for x in arrays]
    outputs = [jax.NamedSharding(mesh, spec(rng, mesh, y.shape)) for y in results] if rng.random() < 0.5 else None
    if naming in ("in_shardings", "gspmd", "export"):
        jitted = jax.jit(function, in_shardings=shardings, out_shardings=outputs and tuple(outputs))
        if naming == "export":
            return jax.jit(jax.export.export(jitted)(*arrays).call)(*jax.device_put(arrays, shardings))
        return jitted(*arrays)
    if naming == "partly manual":
        function = jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names={"a"})
    with contextlib.nullcontext() if naming == "placed" else jax.set_mesh(mesh):
        return jax.jit(function)(*jax.device_put(arrays, shardings))


def check(seed):
    rng = np.random.default_rng(seed)
    case = pick(rng, convolution, any_op)(rng)
    text, ours, theirs, *arrays = over_weights(*case) if rng.random() < 0.2 else case
    naming, sizes = pick(rng, *NAMINGS), pick(rng, (2, 2), (2, 2), (4,), (2, 3), (6,), (2, 2, 2), (4, 2))
    types = {"explicit": (EXPLICIT,) * 3, "mixed": (EXPLICIT, AUTO, AUTO)}.get(naming, (AUTO,) * 3)
    mesh = jax.make_mesh(sizes, tuple("abc"[: len(sizes)]), types[: len(sizes)])
    path = pick(rng, "xla", "on a CPU", *["on a GPU"] * (0 if naming == "export" else 2))
    print(f"{seed} {text}, {naming} {sizes}, {path}", flush=True)

    want = jax.jit(with_gradients(theirs))(*arrays)
    state = rng.bit_generator.state

    def run(function):
        rng.bit_generator.state = state
        return on_mesh(rng, naming, mesh, with_gradients(function), arrays, want)

    jax.config.update("jax_use_shardy_partitioner", naming != "gspmd" or jax.__version_info__ >= (0, 12))
    try:
        with interpreter.as_gpu() if path == "on a GPU" else contextlib.nullcontext():
            got = run(lambda x, weight: ours(x, weight, "xla" if path == "xla" else None))
    except Exception as error:
        if EXPLICIT not in mesh.axis_types:
            raise
        try:  # Explicit types refuse some shardings, and so may we where plain JAX does.
            run(theirs)
        except type(error):
            return
        raise
    assert_close(got, want, BOUNDS["float32"])


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 8)
    for seed in range(*map(int, sys.argv[1:])):
        try:
            check(seed)
        except Exception as error:
            print(f"{seed} FAILED {type(error).__name__}: {str(error)[:400]!r}", flush=True)
        else:
            print(f"{seed} passed", flush=True)

"""lax's scans in float64, and how ours are compared with them."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import pallas_ops
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close
from tests.support.data import normal

scan = functools.partial(pallas_ops.scan, implementation="mosaic")
associative_scan = functools.partial(pallas_ops.associative_scan, implementation="mosaic")


def bound(dtype):
    return EXACT_FLOAT32 if dtype == "float32" else BOUNDS[str(dtype)]


def lax_scan(f, init, xs=None, length=None, reverse=False, *, axis=0):
    xs = jax.tree.map(lambda x: jnp.moveaxis(x, axis, 0), xs)
    carry, ys = lax.scan(f, init, xs, length, reverse)
    return carry, jax.tree.map(lambda y: jnp.moveaxis(y, 0, axis), ys)


def _widened(x):
    if jnp.iscomplexobj(x):
        return np.asarray(x, np.complex128)
    return np.asarray(x, np.float64) if jnp.issubdtype(x.dtype, jnp.floating) else x


def in_float64(function, *args):
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_get(jax.jit(function)(*jax.tree.map(_widened, args)))


def _as_reals(tree):
    return jax.tree.map(lambda x: jnp.stack([x.real, x.imag]) if jnp.iscomplexobj(x) else x, tree)


def with_gradients(function):
    """The results, and the gradients for random cotangents that 16 bits hold exactly."""

    def run(*args):
        results, pull_back = jax.vjp(lambda *args: _as_reals(function(*args)), *args)

        def cotangent(y):
            is_float = jnp.issubdtype(y.dtype, jnp.floating)
            return (
                normal(y.shape, "bfloat16", y.size).astype(y.dtype)
                if is_float
                else np.zeros(y.shape, jax.dtypes.float0)
            )

        gradients = jax.tree.leaves(pull_back(jax.tree.map(cotangent, results)))
        return results, _as_reals([x for x in gradients if x.dtype != jax.dtypes.float0])

    return run


def check(function, *args, ours=scan, theirs=lax_scan, within=EXACT_FLOAT32):
    """Compares the results of `function(scan, *args)` and every gradient."""
    got = jax.jit(with_gradients(functools.partial(function, ours)))(*args)
    assert_close(got, in_float64(with_gradients(functools.partial(function, theirs)), *args), within)


def check_accelerated(function, *args, within=EXACT_FLOAT32):
    """The same for a function that calls `lax.scan`, all of whose loops must go to the kernels."""
    with pallas_ops.options(implementation="mosaic"):
        ours = jax.jit(with_gradients(pallas_ops.accelerate(function)))
        assert "stablehlo.while" not in ours.lower(*args).as_text()
        got = ours(*args)
    assert_close(got, in_float64(with_gradients(function), *args), within)

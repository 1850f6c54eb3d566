"""What works with "xla" works by default on a GPU: every op under every transform, with the kernels interpreted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import jet

import pallas_ops
from tests.support import interpreter, offline
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import normal
from tests.support.ops import LINEAR, OPS, X, every_op, gradients

DX = normal(X.shape, seed=2)


def _jvp(function):
    return lambda x, weight: jax.jvp(function, (x, weight), (DX, jnp.cos(weight)))


def _linearized(function):
    return lambda x, weight: jax.linearize(function, x, weight)[1](DX, jnp.cos(weight))


def _at_compile_time(function):
    def run(x, weight):
        with jax.ensure_compile_time_eval():
            constant = function(X, np.ones(weight.shape, weight.dtype) / 4)
        return function(x, weight) + np.asarray(constant)

    return run


def _jet(function):
    return lambda x, weight: jet.jet(lambda x: function(x**2, weight), (x,), ((DX, jnp.cos(x)),))


def _transposed(function):
    return lambda x, weight: jax.linear_transpose(lambda x: function(x, weight), x)(function(DX, weight))


def _solved(function):
    def run(x, weight):
        def normal_equations(x):
            return 9 * x + _transposed_at(function, weight)(function(x, weight))

        return jax.scipy.sparse.linalg.gmres(normal_equations, x, restart=2, maxiter=1)[0]

    return run


def _transposed_at(function, weight):
    return lambda y: jax.linear_transpose(lambda x: function(x, weight), X)(y)[0]


TRANSFORMS = {
    "jvp": _jvp,
    "jacfwd": lambda f: lambda x, weight: jax.jacfwd(lambda s: f(x * s[0], weight * s[1]))(jnp.ones(2)),
    "linearize": _linearized,
    "grad of jvp": lambda f: gradients(lambda x, weight: _jvp(f)(x, weight)[1]),
    "jvp of checkpoint": lambda f: _jvp(jax.checkpoint(f)),
    "compile-time evaluation": _at_compile_time,
}
OF_LINEAR_OPS = {"linear_transpose": _transposed, "gmres": _solved, "jet": _jet}
KERNEL_OPS = "gru", "lstm", "depthwise", "general", "causal", "scan", "associative", "pool", "max pool", "adamw"


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "transform"),
    [(name, each) for name in KERNEL_OPS for each in [*TRANSFORMS, *(OF_LINEAR_OPS if name in LINEAR else ())]],
)
def test_transform(name, transform):
    (op, weight), transform = OPS[name], (TRANSFORMS | OF_LINEAR_OPS)[transform]
    want = jax.jit(transform(functools.partial(op, implementation="xla")))(X, weight)
    with interpreter.as_gpu():
        assert_close(jax.jit(transform(op))(X, weight), want, BOUNDS["float32"])
        report = pallas_ops.explain(transform(op))(X, weight)
    if name in LINEAR and transform in (_jvp, _linearized, _transposed, _solved):
        assert {row.path for row in report} == {"mosaic"}


@pytest.mark.parametrize("name", KERNEL_OPS)
@pytest.mark.slow
def test_pmap_keeps_the_kernels(name):
    (op, weight), x = OPS[name], np.stack([X, DX])
    want = jax.jit(jax.vmap(gradients(functools.partial(op, implementation="xla")), (0, None)))(x, weight)
    interpreter.launches.clear()
    with interpreter.as_gpu():
        got = jax.pmap(gradients(op), in_axes=(0, None), backend="cpu")(x, weight)
    assert_close(got, want, BOUNDS["float32"])
    assert interpreter.launches or name == "adamw"  # whose derivative is plain JAX


@pytest.mark.parametrize("device", [interpreter.as_gpu, interpreter.uninstalled], ids=["GPU", "CPU"])
@pytest.mark.parametrize("name", KERNEL_OPS)
@pytest.mark.slow
def test_jaxs_debugging_checks_find_nothing(name, device):
    op, weight = OPS[name]

    def run(implementation):
        """What the forward pass saves is a result of its program, and so is checked for NaN."""
        function = jax.jit(functools.partial(op, implementation=implementation))
        y, pull_back = jax.vjp(function, X.astype(jnp.bfloat16), weight.astype(jnp.bfloat16))
        return y, pull_back(y)

    with device(), jax.numpy_dtype_promotion("strict"), jax.checking_leaks(), jax.debug_nans():
        got = run(None)
    assert_close(got, run("xla"), BOUNDS["bfloat16"])


def exported(function, shape, **options):
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape), np.float32)
    return jax.export.export(jax.jit(function), **options)(x)


@every_op
@pytest.mark.parametrize(("shape", "wrap"), [("n, 4, 4, 4", lambda f: f), ("n, 4, 4, 4, 4", jax.vmap)])
@pytest.mark.slow
def test_export_with_a_symbolic_batch(name, shape, wrap):
    op, weight = OPS[name]
    x = X if wrap is not jax.vmap else np.stack([X, DX])
    with interpreter.as_gpu():
        program = exported(wrap(lambda x: op(x, weight)), shape, platforms=["cpu"])
    assert_close(program.call(x), wrap(lambda x: op(x, weight, "xla"))(x), BOUNDS["float32"])
    with pytest.raises(NotImplementedError, match="symbolic"):
        exported(wrap(lambda x: op(x, weight, "mosaic")), shape)


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: OPS["gru"][0](x, OPS["gru"][1]), "4, 4, t, 4"),
        (lambda x: pallas_ops.conv2d(x, OPS["depthwise"][1], strides=2, feature_group_count=4), "b, h, w, 4"),
        (lambda x: pallas_ops.causal_conv1d(x, OPS["causal"][1], segment_ids=x.argmax(-1))[1], "b, 4, t, 4"),
        (lambda x: pallas_ops.adaptive_avg_pool2d(x, 1), "b, h, w, 4"),
        (lambda x: pallas_ops.adaptive_avg_pool2d(x, 3), "b, h, w, 4"),
        (lambda x: pallas_ops.adaptive_max_pool2d(x, 3), "b, h, w, 4"),
        (lambda x: pallas_ops.max_pool(x, (3, x.shape[2]), (2, 1), "SAME"), "b, h, w, 4"),
    ],
    ids=["gru", "strided convolution", "causal", "global pooling", "pooling", "maxima", "fixed windows"],
)
def test_export_with_symbolic_lengths(function, shape):
    with interpreter.as_gpu():
        program = exported(function, shape, platforms=["cpu"])
    assert_close(program.call(X), function(X), BOUNDS["float32"])


@pytest.mark.lowering
@pytest.mark.parametrize("name", ["gru", "depthwise", "causal", "scan", "pool", "adamw"])
def test_an_export_has_kernels_only_for_a_named_card(name, plug_in):
    op, weight = OPS[name]
    plug_in(offline.device("NVIDIA H100 80GB HBM3", "9.0", 132, 227))
    assert offline.kernel_count(offline.lower(lambda x: op(x, weight), X))
    for card in (None, "H100"):
        with pallas_ops.options(card=card):
            program = exported(lambda x: op(x, weight), "4, 4, 4, 4", platforms=["cuda"])
        assert ("mosaic_gpu" in program.mlir_module()) == bool(card)

"""`scan` has lax's arguments, results and errors, and leaves to lax what the kernels cannot take."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops
from tests.scan.oracle import scan
from tests.support import interpreter
from tests.support.accuracy import EXACT_FLOAT32, assert_close
from tests.support.data import normal

XS = normal((6, 4))


def decay(h, x):
    return h / 2 + x, h


@pytest.mark.parametrize(
    "args",
    [
        (None, XS[0], XS),
        (decay, XS[0], (XS, XS[1:])),
        (decay, XS[0], XS, 5),
        (decay, XS[0], None),
        (decay, XS[0], 3.0),
        (decay, XS[0, :1], XS),
        (decay, XS[0].astype(np.int32), XS),
        (lambda h, x: h + x, XS[0], XS),
        (decay, XS[0], XS, None, False, -1),
    ],
)
def test_errors_are_those_of_lax(args):
    with pytest.raises((TypeError, ValueError)) as theirs:
        lax.scan(*args)
    with pytest.raises(theirs.type) as ours:
        scan(*args)
    assert str(ours.value) == str(theirs.value)


def test_a_bad_axis():
    with pytest.raises(ValueError, match=r"xs\['b'\] has shape \(4,\), and so has no axis=1"):
        scan(decay, XS[:, 0], {"a": XS, "b": XS[0]}, axis=1)
    with pytest.raises(TypeError, match="axis must be an int"):
        scan(decay, XS[0], XS, axis=0.0)


@pytest.mark.parametrize("x64", [False, True])
def test_results_have_the_types_that_lax_gives(x64):
    def step(carry, x):
        h, weak, count = carry
        return (h / 2 + x, weak * 0.5 + 1, count + 1), (
            h > 0,
            count,
            1.5,
            None,
            x.astype(jnp.bfloat16) * h.astype(jnp.bfloat16),
        )

    with jax.enable_x64(x64), interpreter.as_gpu():
        got, want = (own(step, (XS[0], 0.0, 0), XS) for own in (pallas_ops.scan, lax.scan))
        assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, want)
    assert_close(got, want, 1e-2)


def printing(h, x):
    jax.debug.print("{}", h[0])
    return decay(h, x)


def sorting(h, x):
    return decay(jnp.sort(h), x)


def branching(h, x):
    return lax.cond(h[0] > 0, decay, lambda h, x: (x, h), h, x)


def with_bytes(h, x):
    return decay(h + (abs(h) * 9).astype(jnp.uint8) % 3, x)


@pytest.mark.parametrize(
    ("step", "lacking"), [(printing, "debug_"), (sorting, "sort"), (branching, "cond"), (with_bytes, "uint8")]
)
def test_what_the_kernels_lack_goes_to_lax_with_its_source_line(step, lacking):
    def run(xs, **options):
        return pallas_ops.scan(step, xs[0], xs, **options)

    with interpreter.as_gpu():
        (row,) = pallas_ops.explain(run)(XS)
        assert_close(run(XS), lax.scan(step, XS[0], XS), EXACT_FLOAT32)
    assert row.path == "xla" and lacking in row.reason and "test_api.py:" in row.reason
    with pytest.raises(NotImplementedError, match=lacking):
        run(XS, implementation="mosaic")


@jax.custom_vjp
def clipping(x):
    return x


clipping.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -1, 1),))


@jax.custom_vjp
def penalised(h, w):
    return h * w


penalised.defvjp(lambda h, w: (h * w, (h, w)), lambda saved, g: (g * saved[1], (g * saved[0]).sum() + saved[1]))


@jax.custom_vjp
def through_the_host(x):
    return x


through_the_host.defvjp(lambda x: (x, None), lambda _, g: (jax.pure_callback(np.tanh, jax.typeof(g), g),))


@pytest.mark.parametrize(
    ("step", "path"),
    [
        (lambda w, h, x: (clipping(h) * w + x, h), "mosaic"),
        (lambda w, h, x: (lambda x: (h * w + x, h + jnp.sort(x)))(clipping(x)), "mosaic"),
        (lambda w, h, x: (h * clipping(w) + x, h), "xla"),
        (lambda w, h, x: (penalised(h, w) + x, h), "xla"),
        (lambda w, h, x: (h * w + through_the_host(x), h), "xla"),
    ],
    ids=["of the carry", "of an input with two uses", "of a weight", "that adds a term", "that vmap cannot take"],
)
def test_a_gradient_rule_that_is_not_linear(step, path):
    def gradients(scan):
        return jax.grad(lambda w, xs: scan(lambda h, x: step(w, h, x), xs[0], xs)[1].sum(), (0, 1))

    with interpreter.as_gpu():
        (row,) = pallas_ops.explain(gradients(pallas_ops.scan))(np.float32(0.9), XS)
        assert_close(jax.jit(gradients(pallas_ops.scan))(0.9, XS), gradients(lax.scan)(0.9, XS), EXACT_FLOAT32)
    assert row.path == path


def test_a_step_that_writes_to_a_ref():
    def run(xs):
        total = jax.new_ref(jnp.zeros(4))

        def step(h, x):
            total[...] += h
            return decay(h, x)

        return pallas_ops.scan(step, xs[0], xs)[1].sum(0), total[...]

    with interpreter.as_gpu():
        assert_close(*jax.jit(run)(XS), EXACT_FLOAT32)


def test_a_few_steps_are_unrolled():
    def run(xs):
        return pallas_ops.scan(decay, xs[0], xs)

    with interpreter.as_gpu():
        (row,) = pallas_ops.explain(run)(XS[:3])
        assert row.path == "xla" and "stablehlo.while" not in jax.jit(run).lower(XS[:3]).as_text()
        assert_close(run(XS[:3]), lax.scan(decay, XS[0], XS[:3]), EXACT_FLOAT32)


def test_float64_goes_to_lax():
    with jax.enable_x64(), interpreter.as_gpu():
        xs = jnp.asarray(XS, jnp.float64)
        (row,) = pallas_ops.explain(lambda xs: pallas_ops.scan(decay, xs[0], xs))(xs)
    assert row.path == "xla" and "float64" in row.reason


@pytest.mark.parametrize(
    ("step", "row", "limit"),
    [
        (lambda h, x: (jnp.roll(h, 1) + x, h), 5000, "rows of over 4,096"),
        (lambda h, x: (jnp.tanh(h[:, None] * h[None]).mean(0) + x, h), 300, "couples so many values"),
    ],
)
def test_a_step_past_the_limits_is_refused(step, row, limit):
    with pytest.raises(NotImplementedError, match=limit):
        jax.eval_shape(lambda xs: scan(step, xs[0], xs), jax.ShapeDtypeStruct((9, row), np.float32))


def test_a_derivative_rule_that_raises_troubles_only_a_gradient():
    @jax.custom_jvp
    def one_way(x):
        return x / 2

    @one_way.defjvp
    def refuse(primals, tangents):
        raise RuntimeError("no derivative")

    def run(xs):
        return pallas_ops.scan(lambda h, x: (one_way(h) + x, h), xs[0], xs)

    with interpreter.as_gpu():
        assert_close(run(XS), lax.scan(decay, XS[0], XS), EXACT_FLOAT32)
        with pytest.raises(RuntimeError, match="no derivative"):
            jax.grad(lambda xs: run(xs)[0].sum())(XS)


def test_steps_that_differ_in_a_constant_or_a_rule_do_not_share_a_kernel():
    def slope_of(rate, slope):
        half = jax.custom_jvp(lambda x: x * rate)
        half.defjvp(lambda x, dx: (x[0] * rate, dx[0] * slope))
        return jax.value_and_grad(lambda h: scan(lambda h, _: (half(h), None), h, length=4)[0])(jnp.float32(1))

    assert [slope_of(2, 2), slope_of(3, 2), slope_of(2, 3)] == [(16, 16), (81, 16), (16, 81)]

"""Custom rules that are not linear, units of very different sizes, explicit sharding, and loops that save memory."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops
from tests.cells import steps
from tests.cells.steps import Cell, Draw
from tests.support import interpreter
from tests.support.accuracy import BOUNDS, assert_close


@jax.custom_vjp
def penalised(*values):
    return values


penalised.defvjp(lambda *values: (values, values), lambda values, ds: jax.tree.map(lambda x, d: d + x / 4, values, ds))


@jax.custom_vjp
def rounded_unless_differentiated(x):
    return jnp.round(x)


rounded_unless_differentiated.defvjp(lambda x: (x, None), lambda _, d: (d,))


def two_results(total, h):
    first, second = penalised(total, h)
    return jnp.tanh(first) + second / 2


def the_same_value_twice(total, _):
    first, second = jnp.split(*penalised(jnp.concatenate([total, total], -1)), 2, -1)
    return jnp.tanh(first) * jax.nn.sigmoid(second)


def its_own_forward_function(total, _):
    return jnp.tanh(rounded_unless_differentiated(total))


def cell_of(update, draw, gates=1):
    return Cell(lambda u, h, x: (update(x + h @ u, h),) * 2, draw.matrix(gates), draw.state(), draw.stream(gates))


@pytest.mark.parametrize("update", [two_results, the_same_value_twice, its_own_forward_function])
def test_a_custom_gradient_runs_once_for_each_element(update):
    steps.check_cell(cell_of(update, Draw(dtype="float16")), "float16")


def test_a_custom_gradient_that_is_used_in_part_is_refused():
    cell = cell_of(lambda total, _: jnp.tanh(penalised(total)[0][:, :200]), Draw(hidden=200), gates=2)
    with pytest.raises(NotImplementedError, match="only a part is used"):
        jax.eval_shape(cell.ours(), *cell.arguments)


@pytest.mark.parametrize(("hidden", "weights"), [(18, 1e-12), pytest.param(70, 0, marks=pytest.mark.slow)])
def test_one_huge_unit_with_tiny_weights(hidden, weights):
    cell = steps.elman(Draw(hidden=hidden))
    cell.init[:, 0] *= 1e12
    cell.weights[0] *= weights
    _, (_, d_init, _) = steps.check_cell(cell)
    _, (_, want, _) = steps.exact(cell.scanned(lax.scan), *cell.arguments)
    assert_close(d_init[:, 0], want[:, 0], 2 * BOUNDS["float32"])


@pytest.mark.slow
def test_the_padding_of_an_odd_width_has_no_nan():
    draw = Draw(hidden=11, dtype="bfloat16")
    scale, h, xs = 1 + abs(draw.parameter()), draw.state(), draw.stream()

    def loss(u):
        return pallas_ops.scan(lambda h, x: (jnp.tanh(x + h @ u) / scale,) * 2, h, xs, implementation="mosaic")[1].sum()

    with jax.debug_nans(True):
        assert np.isfinite(jax.grad(loss)(draw.matrix()).astype(np.float32)).all()


def heads(scan, u, h, xs):
    return scan(lambda h, x: (jnp.tanh(x + jnp.einsum("bni,nij->bnj", h, u)),) * 2, h, xs)


def joined(scan, u, h, xs):
    return scan(lambda h, x: (jnp.tanh(jnp.concatenate([x, h], -1) @ u),) * 2, h, xs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "shapes", "specs"),
    [
        (heads, [(2, 16, 16), (4, 2, 16), (5, 4, 2, 16)], [jax.P("d"), jax.P(None, "d"), jax.P()]),
        (joined, [(20, 15), (4, 15), (5, 4, 5)], [jax.P("d"), jax.P("d"), jax.P(None, "d")]),
    ],
    ids=["sharded heads with a whole input", "a joined matrix with sharded rows"],
)
def test_explicit_axes(layer, shapes, specs):
    arguments = [Draw().normal(*shape, scale=0.2) for shape in shapes]
    mesh = jax.make_mesh((2,), ("d",), (jax.sharding.AxisType.Explicit,), devices=jax.devices("cpu")[:2])
    want = steps.exact(functools.partial(layer, lax.scan), *arguments)
    with jax.set_mesh(mesh), interpreter.as_gpu():
        got = jax.jit(steps.with_gradients(functools.partial(layer, pallas_ops.scan)))(
            *jax.device_put(arguments, specs)
        )
    assert_close(got, want, BOUNDS["float32"])


def path(function, *shapes):
    with pallas_ops.options(card="H100"):
        (row,) = pallas_ops.explain(function)(*(jax.ShapeDtypeStruct(shape, "float32") for shape in shapes))
    return row.path


@pytest.mark.parametrize(("length", "expected"), [(100, "mosaic"), (10_000, "xla")])
def test_a_constant_of_each_sequence_counts_for_every_step(length, expected):
    def settle(u, context, h):
        return pallas_ops.scan(lambda h, _: (jnp.tanh(context + h @ u), None), h, None, length)[0]

    assert path(settle, (128, 128), (16384, 128), (16384, 128)) == expected


@pytest.mark.parametrize(("wrap", "expected"), [(lambda step: step, "mosaic"), (jax.checkpoint, "xla")])
def test_a_checkpoint_limits_what_a_cell_may_save(wrap, expected):
    def final(u, w, h, xs):
        def step(carry, x):
            i, f, g, o = jnp.split(x @ w + carry[1] @ u, 4, -1)
            c = jax.nn.sigmoid(f) * carry[0] + jax.nn.sigmoid(i) * jnp.tanh(g)
            return (c, jax.nn.sigmoid(o) * jnp.tanh(c)), None

        return pallas_ops.scan(wrap(step), (h, h), xs)[0]

    assert path(final, (64, 256), (64, 256), (32, 64), (500, 32, 64)) == expected

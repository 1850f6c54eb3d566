"""Cells under JAX's transforms, and those that stay with lax."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import pallas_ops
from pallas_ops._scan.cells.op import Loop
from tests.cells import steps
from tests.cells.steps import CELLS, Cell, Draw
from tests.support import interpreter
from tests.support.accuracy import BOUNDS, assert_close, assert_same_bits


def rows(function, *arguments):
    with pallas_ops.options(card="H100"):
        return list(pallas_ops.explain(function)(*arguments))


def test_batch_major_data_and_a_loss_on_the_final_state_alone():
    cell = CELLS["joined_lstm"](Draw(dtype="bfloat16"))
    xs = jax.tree.map(lambda x: x.swapaxes(0, 1), cell.xs)

    def final(implementation):
        return lambda *arguments: cell.ours(implementation, axis=1)(*arguments)[0]

    steps.check(final("mosaic"), final("xla"), cell.weights, cell.init, xs, dtype="bfloat16")


def test_a_cell_with_no_inputs_and_no_batch():
    draw = Draw(dtype="bfloat16")
    cell = Cell(lambda u, h, _: (jnp.sin(u @ h + 1),) * 2, draw.matrix(scale=0.5), draw.state()[0], None)
    steps.check_cell(cell, "bfloat16", length=6)


def test_forward_mode_and_second_derivatives_follow_custom_rules():
    cell = CELLS["rates"](Draw())

    def derivatives(function):
        def loss(init):
            return jnp.sum(function(cell.weights, init, cell.xs)[1] ** 2)

        return jax.jit(lambda init: jax.jvp(jax.value_and_grad(loss), [init], [init]))(cell.init)

    assert_close(derivatives(cell.ours()), derivatives(cell.scanned(lax.scan)), BOUNDS["float32"])


@pytest.mark.parametrize("kind", ["Auto", pytest.param("Explicit", marks=pytest.mark.slow), "shard_map"])
def test_a_sharded_batch(kind):
    cell = CELLS["gru_with_six_products"](Draw(batch=4, dtype="bfloat16"))
    axis_type = jax.sharding.AxisType.Auto if kind == "Auto" else jax.sharding.AxisType.Explicit
    mesh = jax.make_mesh((2,), ("d",), (axis_type,), devices=jax.devices("cpu")[:2])
    specs = jax.P(), jax.P("d"), jax.P(None, "d")
    ours = jax.shard_map(cell.ours(), in_specs=specs, out_specs=specs[1:]) if kind == "shard_map" else cell.ours()
    want = steps.exact(cell.scanned(lax.scan), *cell.arguments)
    with jax.set_mesh(mesh):
        got = jax.jit(steps.with_gradients(ours))(*jax.device_put(cell.arguments, specs))
    assert_close(got, want, BOUNDS["bfloat16"])


@pytest.mark.slow
def test_the_reference_saves_what_the_kernel_saves(monkeypatch):
    """Under Auto mesh axes one pass may take XLA, and the other the kernels."""

    def with_reference(self, plan, data, weights):
        return jax.vmap(self.reference_saving)(data, weights)

    monkeypatch.setattr(Loop, "forward_saving", with_reference)
    steps.check_cell(CELLS["spiking"](Draw(hidden=11, dtype="bfloat16")), "bfloat16")
    steps.check_cell(CELLS["slstm"](Draw(hidden=11)))


def test_the_backward_pass_takes_the_branch_that_the_forward_pass_took():
    """Each sum is just above the threshold, and would be on it if it were rounded to be saved."""
    hidden = 16

    def step(u, h, x):
        total = x + h @ u
        return (jnp.where(total > 1, total, 0),) * 2

    u = np.eye(hidden).astype(jnp.bfloat16) * jnp.bfloat16(2**-12)
    ones = np.ones((4, 2, hidden), jnp.bfloat16)
    run = functools.partial(Cell(step, u, ones[0], ones).ours(), u, ones[0])
    (_, ys), pull_back = jax.vjp(jax.jit(run), ones)
    assert (np.asarray(ys) == 1).all()
    assert (np.asarray(pull_back((0 * ones[0], ones))[0]) == 1).all()


def test_nan_stays_in_its_row_and_a_reset_clears_it():
    cell = CELLS["gru_with_six_products"](Draw(dtype="bfloat16"))
    cell.xs[1][:] = False
    cell.xs[1][2] = True
    run = jax.jit(steps.with_gradients(cell.ours()))
    (_, clean), (*_, d_clean) = run(*cell.arguments)
    cell.init[0] = np.nan
    (_, ys), (*_, d_x) = run(*cell.arguments)
    assert np.isnan(np.asarray(ys[:2, 0], np.float32)).all()
    assert_same_bits((ys[2:], ys[:, 1:], d_x[:, 1:]), (clean[2:], clean[:, 1:], d_clean[:, 1:]))


def layer_norm(u, h, x):
    return jnp.tanh(jax.nn.standardize(x + h @ u))


@pytest.mark.parametrize(
    ("update", "reason"),
    [
        (lambda u, h, x: jnp.tanh(x + jnp.tanh(h @ u) @ u), "two matrix products in series"),
        (layer_norm, "reduce_sum at"),
        (lambda u, h, x: jnp.tanh(h @ u + (x * h) @ u), "products of two different values"),
        (lambda u, h, x: jnp.tanh(x + jnp.roll(h, 1, 1) + h @ u), "units that come from different arrays"),
        (lambda u, h, x: jnp.tanh(x + h[:1] + h @ u), "each unit of each sequence|from one unit or sequence"),
        (lambda u, h, x: jnp.tanh(x + jnp.dot(h, u, precision="highest")), "more precise than TF32"),
    ],
    ids=["series", "layer norm", "two operands", "shift", "across sequences", "precision"],
)
def test_what_is_no_cell_stays_with_lax_and_says_why(update, reason):
    draw = Draw(hidden=200)
    cell = Cell(lambda *arguments: (update(*arguments),) * 2, draw.matrix(), draw.state(), draw.stream())
    with pytest.raises(NotImplementedError, match=reason):
        jax.eval_shape(cell.ours(), *cell.arguments)
    assert [row.path for row in rows(cell.ours(None), *cell.arguments)] == ["xla"]
    with interpreter.as_gpu():
        assert_same_bits(*(jax.jit(run)(*cell.arguments) for run in (cell.ours(None), cell.scanned(lax.scan))))


def test_an_output_with_another_sequence_s_state_stays_with_lax():
    """No new state reads that half of it."""
    draw = Draw(hidden=200)

    def step(u, state, x):
        c, h = jnp.split(state, 2, -1)
        output = 2 * jnp.concatenate([h, jnp.broadcast_to(h[:1], h.shape)], -1)
        h = jnp.tanh(x + c + output[:, : draw.hidden] @ u)
        return jnp.concatenate([c / 2 + h, h], -1), output

    cell = Cell(step, draw.matrix(), np.concatenate([draw.state(), draw.state()], -1), draw.stream())
    (row,) = rows(cell.ours(None), *cell.arguments)
    assert row.path == "xla" and "from one unit or sequence to another" in row.reason


@pytest.mark.parametrize(("hidden", "path"), [(1024, "mosaic"), (1026, "xla")])
def test_the_widest_cell(hidden, path):
    cell = CELLS["slstm"](Draw(hidden=hidden, dtype="bfloat16"))
    assert [row.path for row in rows(cell.ours(None), *cell.arguments)] == [path]


def test_an_lstm_saves_its_sums_and_c():
    cell = CELLS["joined_lstm"](Draw(dtype="bfloat16"))
    with pallas_ops.options(card="H100"):
        jaxpr = jax.make_jaxpr(lambda init: jax.vjp(lambda init: cell.ours()(cell.weights, init, cell.xs), init))
        sizes = [t.shape[-1] for t in jaxpr(cell.init).out_avals if t.shape[:2] == (3, 5) and t.shape[-1] > 1]
    assert sorted(sizes) == [18, 18, 4 * 18, 4 * 18]  # h, c, the sums, and the input gates, which XLA drops

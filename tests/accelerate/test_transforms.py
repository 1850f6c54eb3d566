"""`accelerate` through each of JAX's transforms, against the function that it wraps."""

import functools
import gc
import re
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.extend.core import primitives

import pallas_ops
from pallas_ops import accelerate, explain
from pallas_ops._accelerate import rewrites
from tests.support import interpreter, offline
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import normal

X, K = normal((4, 6, 8)), normal((3, 1, 8), seed=1, scale=0.5)
AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit


def conv(x, k, call=lax.conv_general_dilated):
    groups = x.shape[-1] // k.shape[1]
    return call(x, k, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=groups)


# Both rules differ from the true derivative, so that losing one shows.
with_jvp = jax.custom_jvp(lambda x, k: conv(x, k))
with_jvp.defjvp(lambda primals, moved: (with_jvp(*primals), 2 * conv(moved[0], primals[1])))
with_vjp = jax.custom_vjp(lambda x, k: conv(x, k))
with_vjp.defvjp(lambda x, k: (conv(x, k), k), lambda k, dy: (3 * conv(dy, k), None))


def on_shards(f, **options):
    mesh = jax.make_mesh((2,), ("d",), (AUTO,), devices=jax.devices("cpu"))
    return jax.shard_map(f, mesh=mesh, in_specs=(jax.P("d"), jax.P()), out_specs=jax.P("d"), **options)


def looped(f):
    return lambda x, k: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1], k)), (0, x))[1]


WRAPPERS = {
    "jit": jax.jit,
    "scan": lambda f: lambda x, k: lax.scan(lambda x, _: (f(x, k) + X[0, :1, :1, None], None), x, length=2)[0],
    "cond": lambda f: lambda x, k: lax.cond(k[0, 0, 0] < 9, f, lambda x, k: x, x, k),
    "checkpoint": jax.checkpoint,
    "shard_map": on_shards,
}
NESTS = {
    **{name: wrap(conv) for name, wrap in WRAPPERS.items()},
    "while": looped(conv),
    "custom_jvp": with_jvp,
    "custom_vjp": with_vjp,
    "unchecked shard_map": jax.jit(on_shards(conv, check_vma=False)),
    "pmap": lambda x, k: jax.pmap(conv, in_axes=(0, None))(x[None], k),
    "vmap": lambda x, k: jax.vmap(conv, (None, 0))(x, k[None]),
    "accelerate": accelerate(jax.jit(conv)),
}
DEEP = functools.reduce(lambda f, wrap: wrap(f), WRAPPERS.values(), lambda x, k: with_vjp(with_jvp(conv(x, k), k), k))


def with_gradients(f):
    return jax.value_and_grad(lambda x, k: jnp.sum(jnp.sin(f(x, k))), (0, 1))


def lax_convolutions(f, *args):
    with offline.as_on_h100():
        return str(jax.make_jaxpr(f)(*args)).count(" conv_general_dilated[")


@pytest.mark.parametrize("name", NESTS)
def test_no_convolution_is_left(name):
    assert not lax_convolutions(accelerate(NESTS[name]), X, K)
    assert name == "while" or not lax_convolutions(with_gradients(accelerate(NESTS[name])), X, K)
    assert name == "accelerate" or lax_convolutions(NESTS[name], X, K)  # JAX's caches still have the original.


def test_values_and_gradients_through_all_of_them():
    f = jax.jit(DEEP)
    assert not lax_convolutions(with_gradients(accelerate(f)), X, K)
    with interpreter.as_gpu():
        got = jax.jit(lambda x, k: (with_gradients(accelerate(f))(x, k), accelerate(looped(conv))(x, k)))(X, K)
    assert_close(got, jax.jit(lambda x, k: (with_gradients(f)(x, k), looped(conv)(x, k)))(X, K), BOUNDS["float32"])


def test_a_function_that_jit_has_compiled_is_still_rewritten_and_not_traced_again():
    traces = []

    @jax.jit
    def f(x, k):
        traces.append(None)
        return conv(x, k)

    counts = []
    with interpreter.as_gpu():
        for g in (f, f, accelerate(f), accelerate(f), f):  # The second call takes jit's fast path.
            interpreter.launches.clear()
            g(X, K).block_until_ready()
            counts.append(len(interpreter.launches))
    assert counts == [0, 0, 1, 1, 0] and len(traces) == 1


def test_eager_calls_reach_the_kernels_and_compile_once(caplog):
    jitted = jax.jit(conv)

    def f(x, k):
        return jitted(x, k) if jnp.sum(k) < 99 else None

    with interpreter.as_gpu():
        want = f(X, K)
        interpreter.launches.clear()
        assert_close(accelerate(f)(X, K), want, BOUNDS["float32"])
        with jax.log_compiles():
            accelerate(f)(X, K).block_until_ready()
        f(X, K).block_until_ready()
    assert len(interpreter.launches) == 2 and "Compiling" not in caplog.text


@pytest.mark.parametrize("axis_type", [AUTO, EXPLICIT])
def test_on_a_mesh(axis_type):
    mesh = jax.make_mesh((2, 2), ("d", "model"), (axis_type,) * 2, devices=jax.devices("cpu"))
    with jax.set_mesh(mesh), interpreter.as_gpu():
        x = jax.device_put(X, jax.P("d"))
        interpreter.launches.clear()
        got = jax.block_until_ready(jax.jit(with_gradients(accelerate(jax.checkpoint(conv))))(x, K))
    assert interpreter.launches and got[1][0].sharding.is_equivalent_to(x.sharding, 3)
    assert_close(got, jax.jit(with_gradients(conv))(X, K), BOUNDS["float32"])


def test_with_no_grouped_convolution_the_program_is_the_same():
    def program(wrap):
        f = WRAPPERS["scan"](jax.jit(lambda x, k: jax.nn.relu(conv(x, k))))
        with offline.as_on_h100():
            return offline.lower(with_gradients(wrap(f)), X, normal((3, 8, 8))).as_text()

    assert program(accelerate) == program(lambda f: f)


def test_explain_and_options():
    def f(x, k):
        return conv(conv(conv(x, k), k), jnp.ones((1, 8, 8)))

    def paths(f, **options):
        with pallas_ops.options(card="H100", **options):
            return [row.path for row in explain(f)(X, K)]

    assert paths(f) == []
    assert paths(accelerate(f)) == paths(accelerate(jax.jit(f))) == ["mosaic", "mosaic", "xla"]
    assert paths(accelerate(f), implementation="xla") == ["xla"] * 3
    assert paths(accelerate(f), implementation="mosaic") == ["mosaic"] * 3
    with pallas_ops.options(implementation="mosaic"), pytest.raises(NotImplementedError, match=r"taps|windows"):
        accelerate(conv)(X, np.ones((999, 1, 8), "float32"))


def entering(f, **options):
    def inside(x, k):
        with pallas_ops.options(**options):
            return f(x, k)

    return inside


def with_own_rule(f):
    wrapped = jax.custom_jvp(lambda x, k: f(x, k))
    wrapped.defjvp(lambda primals, moved: jax.jvp(f, primals, moved))
    return wrapped


def calls(f):
    """Each of our calls that is on its way to the kernels."""
    return re.findall(r"pallas_ops\[", str(jax.make_jaxpr(f)(X, K)))


BODIES = {
    **WRAPPERS,
    "while": looped,
    "custom_jvp": lambda f: jax.jit(with_own_rule(f)),
    "vmap": lambda f: jax.jit(lambda x, k: jax.vmap(f, (0, None))(x[None], k)),
    "inlined": lambda f: jax.jit(jax.jit(f, inline=True)),
    "grad": lambda f: jax.jit(jax.grad(lambda x, k: jnp.sum(f(x, k) ** 2))),
}


@pytest.mark.parametrize("name", BODIES)
def test_options_entered_in_a_body_hold_there(name):
    wrap = BODIES[name]
    with offline.as_on_h100():
        assert calls(accelerate(wrap(conv)))
        assert not calls(accelerate(wrap(entering(conv, implementation="xla"))))
        assert not calls(accelerate(jax.jit(entering(wrap(conv), implementation="xla"))))
    with pallas_ops.options(implementation="xla"):
        assert calls(accelerate(wrap(entering(conv, implementation=None, card="H100"))))


def test_options_in_a_body_end_with_their_block_and_nest():
    dense = functools.partial(conv, k=jnp.ones((1, 8, 8)))

    @jax.jit
    def f(x, k):
        with pallas_ops.options(implementation="xla", card="L4"):
            x = conv(x, k)
            with pallas_ops.options(implementation=None):
                x = conv(x, k)
            with pallas_ops.options(implementation="mosaic"):
                x = jax.jit(dense)(x)
        return conv(x, k)

    with offline.as_on_h100():
        rows = explain(accelerate(f))(X, K)
    assert [row.reason.split()[-1] for row in rows] == ["for", "L4", "for", "H100"]
    assert [row.path for row in rows] == ["xla", "mosaic", "mosaic", "mosaic"]
    assert calls(accelerate(jax.jit(entering(lambda x, _: dense(x), implementation="mosaic"))))


def test_options_in_a_body_reach_derivative_rules():
    for f in (with_jvp, with_vjp):
        with offline.as_on_h100():
            assert not calls(with_gradients(accelerate(jax.jit(entering(f, implementation="xla")))))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit])
def test_a_gradient_taken_inside_is_told_to_move_out(wrap):
    step = accelerate(wrap(with_gradients(conv)))
    with offline.as_on_h100():
        (left,) = [row for row in explain(step)(X, K) if row.path == "xla"]
    assert "take gradients outside" in left.reason
    with pallas_ops.options(implementation="mosaic"), pytest.raises(NotImplementedError, match="gradients outside"):
        jax.eval_shape(step, X, K)


def test_rules_keep_the_options_of_the_call():
    def f(x, k):
        with pallas_ops.options(implementation="xla"):
            return accelerate(with_vjp)(x, k)

    with offline.as_on_h100():
        assert not offline.kernel_count(offline.lower(with_gradients(f), X, K))


def test_what_is_left_alone():
    on_xla = functools.partial(conv, call=functools.partial(pallas_ops.conv_general_dilated, implementation="xla"))

    def solve(x, k):
        return lax.custom_linear_solve(lambda x: conv(x, k), x, lambda matvec, b: matvec(b))

    for f in (on_xla, jax.jit(on_xla), solve, jax.jit(solve)):
        assert lax_convolutions(accelerate(f), X, K) == lax_convolutions(f, X, K) > 0


def test_what_any_of_our_ops_gives_to_xla_is_left_alone(monkeypatch):
    offered = []
    monkeypatch.setitem(rewrites.REWRITES, primitives.scan_p, lambda *types, **params: offered.append(params["length"]))

    def f(x, k):
        return pallas_ops.gru_scan(jnp.tile(x, 3), jnp.tile(k[0], (8, 3)), implementation="xla")[1]

    for g in (f, jax.jit(f), with_gradients(f), jax.vmap(lambda x, k: f(x, K), (0, None))):
        jax.eval_shape(accelerate(g), X, K)
    assert not offered
    jax.eval_shape(accelerate(jax.jit(WRAPPERS["scan"](f))), X, K)
    assert set(offered) == {2}


def test_a_rewrite_of_a_loop_sees_its_rewritten_body_and_may_decline(monkeypatch):
    bodies = []

    def rewrite(*types, **params):
        def replacement(*operands):
            bodies.append(str(params["jaxpr"]))
            return primitives.scan_p.bind(*operands, **params)

        return replacement if params["length"] == 2 else None

    monkeypatch.setitem(rewrites.REWRITES, primitives.scan_p, rewrite)
    declined = jax.jit(lambda x: lax.scan(lambda c, x: (c + x, c), x[0], x))
    with offline.as_on_h100():
        jax.eval_shape(accelerate(jax.jit(WRAPPERS["scan"](conv))), X, K)
        (kept,) = jax.make_jaxpr(accelerate(declined))(X).eqns
        assert kept.params["jaxpr"] is declined.trace(X).jaxpr
    assert len(bodies) == 1 and "pallas_ops[" in bodies[0]


def test_weak_types_stay():
    def f():
        return conv(jnp.full(X.shape, 1.0), jnp.full(K.shape, 1.0))

    with offline.as_on_h100():
        assert jax.make_jaxpr(accelerate(f))().out_avals == jax.make_jaxpr(f)().out_avals


def test_other_leaves_pass_through():
    given = {"z": jax.nn.relu, "train": True, "name": "a", "rate": 0.5, "none": None, "table": np.arange(3.0)}
    got = accelerate(lambda tree, *, fun: (tree, fun))(given, fun=3)
    assert got[1] == 3 and list(got[0]) == list(given) and all(got[0][key] is given[key] for key in given)


def test_a_function_can_be_collected():
    f = jax.jit(lambda x, k: conv(x, k))
    jaxpr = weakref.ref(f.trace(X, K).jaxpr)
    lax_convolutions(accelerate(f), X, K)
    del f
    gc.collect()
    assert jaxpr() is None


def test_errors():
    with pytest.raises(TypeError, match=re.escape("fun must be callable, but got int.")):
        accelerate(3)
    with pytest.raises(ZeroDivisionError):
        accelerate(lambda: 1 / 0)()
    assert lax_convolutions(conv, X, K) == 1

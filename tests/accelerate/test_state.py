"""Whatever a function does to its arguments and modules without `accelerate`, it does with it."""

import functools
import types

import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from flax import errors, linen, nnx
from jax import lax
from jax.extend.core import get_opaque_trace_state, primitives

from pallas_ops import accelerate
from pallas_ops._accelerate import rewrites
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import normal

X, K = normal((2, 3, 4)), normal((2, 1, 4), seed=1)
KEY = jax.random.key(0, impl="rbg")  # which compiles the fastest


def conv(x, k):
    return lax.conv_general_dilated(x, k, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"), feature_group_count=4)


@pytest.fixture
def assert_invisible(monkeypatch):
    """Compares `run(accelerate)` with `run(identity)`, in structure, settings and values, and returns the first."""
    offered, rewrite = [], rewrites.REWRITES[primitives.conv_general_dilated_p]

    def spy(*types, **params):
        offered.append(types)
        return rewrite(*types, **params)

    def arrays(tree):
        return [x for x in jax.tree.leaves(tree) if eqx.is_array(x) and jnp.issubdtype(x.dtype, jnp.number)]

    def check(run):
        with jax.numpy_rank_promotion("allow"):
            want, got = run(lambda f: f), run(accelerate)
        assert offered
        assert eqx.tree_equal(*(eqx.filter(tree, eqx.is_array, inverse=True) for tree in (got, want)))
        assert_close(arrays(got), arrays(want), BOUNDS["float32"])
        return got

    monkeypatch.setitem(rewrites.REWRITES, primitives.conv_general_dilated_p, spy)
    return check


class Loss(nnx.Variable):
    pass


class Net(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(KEY)
        self.kernel = nnx.Param(jnp.asarray(K))
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(1, 4, decode=True, kernel_init=nnx.initializers.ones, rngs=rngs)
        self.calls = jnp.zeros(())
        self.label = "new"

    def __call__(self, x):
        self.calls = self.calls + 1
        return self.dropout(self.norm(conv(x, self.kernel[...])))


def whole(model):
    graph, state = nnx.split(model)
    return str(graph), state


def updates(model, x):
    return jnp.sum(jnp.sin(model(x)))


def restructures(model, x):
    loss = updates(model, x)
    model.sow(Loss, "penalty", jnp.sum(model.kernel[...] ** 2))
    model.last = nnx.BatchStat(loss)
    model.attention.init_cache(x.shape)
    model.eval()
    del model.label
    return loss


def with_sown_loss(f):
    return lambda model, x: f(model, x) + sum(jax.tree.leaves(nnx.state(model, Loss)))


def scanned(f):
    step = nnx.scan(lambda model, x: (model, f(model, x)))
    return lambda model, x: step(model, jnp.stack([x, 2 * x]))[1]


def mapped(f):
    """Over a batch of one model, whose every array is mapped."""

    def run(model, x):
        nnx.update(model, jax.tree.map(lambda array: array[None], nnx.state(model)))
        return nnx.vmap(f)(model, x[None])

    return run


TRANSFORMS = {
    "eager": lambda f: f,
    "jit": nnx.jit,
    "grad": lambda f: nnx.jit(nnx.value_and_grad(with_sown_loss(f))),
    "vmap": lambda f: nnx.jit(mapped(f)),
    "scan": scanned,
    "remat": lambda f: nnx.jit(nnx.value_and_grad(with_sown_loss(nnx.remat(f)))),
}


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
@pytest.mark.parametrize("name", TRANSFORMS)
@pytest.mark.parametrize("is_inside", [True, pytest.param(False, marks=pytest.mark.slow)], ids=["inside", "outside"])
def test_nnx_transforms(name, is_inside, assert_invisible):
    f = updates if name == "scan" else restructures  # A carry must keep its structure.
    transform = TRANSFORMS[name]

    def run(wrap):
        model = Net()
        result = (transform(wrap(f)) if is_inside else wrap(transform(f)))(model, X)
        assert jnp.all(model.calls > 0) and (name == "scan" or model.dropout.deterministic)
        model.dropout.rngs.count[...] += 1  # Flax still takes the model for this level's.
        return result, whole(model)

    assert_invisible(run)


@pytest.mark.parametrize("transform", [lambda f: f, nnx.jit], ids=["eager", "jit"])
def test_a_module_passed_twice_stays_one(transform, assert_invisible):
    def f(first, second, x):
        assert first is second
        return second(first(x)), first

    def run(wrap):
        model = Net()
        y, same = transform(wrap(f))(model, model, X)
        assert same is model and model.calls == 2
        return y, whole(model)

    assert_invisible(run)


@pytest.mark.parametrize(
    "close", [lambda m: functools.partial(m, X), lambda m: functools.partial(m.__call__, X), lambda m: lambda: m(X)]
)
def test_a_module_that_the_function_closes_over(close, assert_invisible):
    def run(wrap):
        model = Net()
        return wrap(close(model))(), whole(model)

    assert_invisible(run)


def test_sown_values_are_captured(assert_invisible):
    class Sowing(nnx.Module):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "y", conv(x, K))
            return x

    def run(wrap):
        return nnx.capture(wrap(lambda model, x: model(x)), nnx.Intermediate)(Sowing(), X)

    _, captured = assert_invisible(run)
    assert_close(jax.tree.leaves(captured), [conv(X, K)], BOUNDS["float32"])


def test_a_module_made_inside_can_change_afterwards(assert_invisible):
    def make():
        model = Net()
        model(X)
        return model

    def run(wrap):
        model = wrap(make)()
        return model(X), whole(model)

    assert_invisible(run)


def test_flax_still_refuses_a_change_from_another_level():
    model = Net()
    for f in (jax.jit(accelerate(lambda: model(X))), accelerate(jax.jit(lambda: model(X)))):
        with pytest.raises(errors.TraceContextError):
            f()


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.vmap, jax.grad, jax.checkpoint])
def test_the_trace_level_is_the_caller_s(transform):
    def f(x):
        assert accelerate(accelerate(get_opaque_trace_state))() == get_opaque_trace_state()
        return jnp.sum(x)

    with jax.checking_leaks():
        transform(f)(X)


def test_plain_objects_are_the_caller_s_own(assert_invisible):
    def f(inputs, log, *, box):
        y = conv(inputs.pop(0), inputs["w"])  # JAX cannot sort these keys.
        log.append(y)
        box.total += y.sum()
        return log

    def run(wrap):
        def step(x):
            inputs, log, box = {0: x, "w": K}, [], types.SimpleNamespace(total=1.0)
            assert wrap(f)(inputs, log, box=box) is log and list(inputs) == ["w"]
            return log, box.total

        return step(X), jax.jit(step)(X)

    assert_invisible(run)


def test_refs(assert_invisible):
    def f(total, x):
        total[...] += conv(x, K)

    def run(wrap):
        total = jax.new_ref(jnp.zeros_like(X))
        for g in (wrap(f), wrap(jax.jit(f)), jax.jit(wrap(f))):
            g(total, X)
        wrap(jax.jit(lambda x: f(total, x)))(X)
        return total[...]

    assert_close(assert_invisible(run), 4 * conv(X, K), BOUNDS["float32"])


def test_linen_inside_a_module(assert_invisible):
    def run(wrap):
        class Block(linen.Module):
            @linen.compact
            @wrap
            def __call__(self, x):
                y = linen.BatchNorm(False)(conv(x, self.param("kernel", lambda _: K)))
                self.sow("losses", "size", jnp.sum(y**2))
                return linen.Dropout(0.5, deterministic=False)(y)

        variables = jax.jit(Block().init)(KEY, X)
        return jax.jit(lambda v: Block().apply(v, X, rngs={"dropout": KEY}, mutable=True))(variables)

    assert_invisible(run)


def test_equinox_state_is_used_up_as_without_it(assert_invisible):
    norm, start = eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "batch", mode="batch")

    def f(state, x):
        return jax.vmap(lambda x: norm(x, state), out_axes=(0, None), axis_name="batch")(conv(x, K))

    def run(wrap):
        state = jax.tree.map(lambda x: x, start)
        y, new = wrap(f)(state, X)
        with pytest.raises(ValueError, match="old state"):
            state.get(norm.batch_counter)
        return y, jax.tree.leaves(new)

    assert_invisible(run)

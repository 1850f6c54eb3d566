"""Other libraries' own layers under `accelerate`, with no edit."""

import functools
import os

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax import lax

import pallas_ops
from tests.cells import steps
from tests.support import interpreter
from tests.support.accuracy import BOUNDS, assert_close
from tests.support.data import normal

FEATURES, HIDDEN = 5, 12
X = normal((3, 6, FEATURES))
LENGTHS = np.array([6, 4, 1], np.int32)
KEY = jax.random.key(0)


@pytest.fixture(autouse=True)
def as_libraries_expect():
    with jax.numpy_rank_promotion("allow"):
        yield


def randomised(types):
    leaves, tree = jax.tree.flatten(types)
    return tree.unflatten([normal(t.shape, seed=seed) * np.float32(0.3) for seed, t in enumerate(leaves)])


def check(model, *arguments, cells=1):
    """Each cell is a launch backward and, in float32, two forward."""
    fast = pallas_ops.accelerate(model)
    assert steps.launches_and_loops(fast, *arguments)[1] == 0
    interpreter.launches.clear()
    with interpreter.as_gpu():
        steps.check(fast, model, *arguments)
    if jax.default_backend() == "cpu":
        assert interpreter.launches.count("cell_backward") == cells


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def flax_layer(api, cell, arrangement):
    def rnn(features):
        if api is linen:
            return linen.RNN(getattr(linen, cell)(HIDDEN, carry_init=lambda _, shape, __: jnp.zeros(shape)))
        return nnx.RNN(getattr(nnx, cell)(features, HIDDEN, rngs=nnx.Rngs(0)))

    if arrangement == "stacked":
        layers = rnn(FEATURES), rnn(HIDDEN)
        return linen.Sequential(layers) if api is linen else nnx.Sequential(*layers)
    if arrangement == "bidirectional":
        return api.Bidirectional(rnn(FEATURES), rnn(FEATURES), **({} if api is linen else {"rngs": False}))
    return rnn(FEATURES)


@pytest.mark.parametrize(
    ("api", "cell", "arrangement"),
    [
        (linen, "GRUCell", "alone"),
        slow(nnx, "OptimizedLSTMCell", "alone"),
        slow(linen, "OptimizedLSTMCell", "bidirectional"),
        slow(linen, "LSTMCell", "alone"),
        slow(linen, "SimpleCell", "stacked"),
        slow(nnx, "GRUCell", "bidirectional"),
        slow(nnx, "LSTMCell", "stacked"),
        slow(nnx, "SimpleCell", "alone"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_flax(api, cell, arrangement):
    call = {} if arrangement == "stacked" else {"seq_lengths": LENGTHS, "return_carry": True}
    if api is linen:
        layer = flax_layer(api, cell, arrangement)
        params = jax.eval_shape(layer.init, KEY, X)
        model = functools.partial(layer.apply, **call)
    else:
        graph, params, rest = nnx.split(nnx.eval_shape(lambda: flax_layer(api, cell, arrangement)), nnx.Param, ...)

        def model(params, x):
            layer = nnx.merge(graph, params, jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype), rest), copy=True)
            for _, module in nnx.iter_modules(layer):
                if isinstance(module, nnx.RNNCellBase | nnx.Linear):
                    module.dtype = module.param_dtype = x.dtype  # The reference is float64 throughout.
            return layer(x, **call)

    check(model, randomised(params), X, cells=1 if arrangement == "alone" else 2)


class ScannedWithResets(linen.Module):
    @functools.partial(linen.scan, variable_broadcast="params", split_rngs={"params": False})
    @linen.compact
    def __call__(self, carry, inputs):
        x, resets = inputs
        fresh = linen.GRUCell(HIDDEN).initialize_carry(KEY, x.shape)
        return linen.GRUCell(HIDDEN)(jnp.where(resets[:, None], fresh, carry), x)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["inside", "outside"])
def test_a_linen_scan_with_resets_under_a_vmap_over_seeds(where):
    arguments = normal((2, 3, HIDDEN)), (normal((2, 6, 3, FEATURES)), normal((2, 6, 3)) > 0.5)
    module = ScannedWithResets()
    params = randomised(jax.eval_shape(jax.vmap(functools.partial(module.init, KEY)), *arguments))
    assert list(params["params"]) == ["GRUCell_1"]
    if where == "inside":
        check(jax.vmap(module.apply), params, *arguments)
    else:
        with interpreter.as_gpu():
            steps.check(jax.vmap(pallas_ops.accelerate(module.apply)), jax.vmap(module.apply), params, *arguments)
        assert steps.launches_and_loops(jax.vmap(pallas_ops.accelerate(module.apply)), params, *arguments) == (3, 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [eqx.nn.GRUCell, eqx.nn.LSTMCell])
def test_equinox_s_unbatched_cells_under_vmap(kind):
    def one_example(cell, xs):
        zeros = jnp.zeros(HIDDEN, xs.dtype)
        start = zeros if kind is eqx.nn.GRUCell else (zeros, zeros)
        return lax.scan(lambda state, x: (cell(x, state),) * 2, start, xs)

    check(jax.vmap(one_example, (None, 0)), randomised(eqx.filter_eval_shape(kind, FEATURES, HIDDEN, key=KEY)), X)


def haiku_model(make):
    hk = pytest.importorskip("haiku")

    def unrolled(x):
        core = make(hk)
        start = jax.tree.map(lambda state: state.astype(x.dtype), core.initial_state(len(x)))
        return hk.dynamic_unroll(core, x, start, time_major=False)

    model = hk.without_apply_rng(hk.transform(unrolled))
    return model.apply, randomised(jax.eval_shape(model.init, KEY, X))


@pytest.mark.slow
def test_haiku_s_lstm():
    check(*haiku_model(lambda hk: hk.LSTM(HIDDEN)), X)


@pytest.mark.slow
def test_haiku_s_deep_rnn():
    check(*haiku_model(lambda hk: hk.DeepRNN([hk.LSTM(HIDDEN), jnp.tanh, hk.LSTM(HIDDEN), hk.Linear(3)])), X, cells=2)


def test_haiku_s_gru_stays_with_lax():
    model, params = haiku_model(lambda hk: hk.GRU(64))
    with pallas_ops.options(card="H100"):
        (row,) = pallas_ops.explain(pallas_ops.accelerate(model))(params, X)
    assert row.path == "xla" and "two matrix products in series" in row.reason


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
@pytest.mark.parametrize("name", ["GRU", "LSTM", "SimpleRNN"])
def test_keras_through_fit_with_masks(name):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    x = X * (np.arange(6) < LENGTHS[:, None])[..., None]

    def trained(wrap):
        keras.utils.set_random_seed(0)
        recurrent = getattr(keras.layers, name)(HIDDEN, return_sequences=name != "GRU", dropout=0.2)
        model = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Masking(), recurrent])
        before = model.get_weights()
        model.call = wrap(model.call)
        model.compile(optimizer=keras.optimizers.SGD(1.0), loss="mse", jit_compile=True)
        history = model.fit(x, normal((3, *model.output_shape[1:])), epochs=2, shuffle=False, verbose=0)
        return model, (history.history["loss"], list(map(np.subtract, model.get_weights(), before)))

    with interpreter.as_gpu():
        interpreter.launches.clear()
        model, got = trained(pallas_ops.accelerate)
    assert jax.default_backend() != "cpu" or interpreter.launches.count("cell_backward") == 2
    with jax.default_matmul_precision("highest"):
        assert_close(got, trained(lambda call: call)[1], BOUNDS["float32"])
    others = [variable.value for variable in model.non_trainable_variables]
    weights = [variable.value for variable in model.trainable_variables]
    assert steps.launches_and_loops(lambda weights: model.stateless_call(weights, others, x)[0], weights)[1] == 0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GRU", "LSTM"])
def test_keras_in_both_directions_with_no_mask(name):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    keras = pytest.importorskip("keras")
    layer = keras.layers.Bidirectional(getattr(keras.layers, name)(HIDDEN, return_sequences=True, use_cudnn=False))
    layer.build(X.shape)
    others = [variable.value for variable in layer.non_trainable_variables]
    fast = pallas_ops.accelerate(lambda weights: layer.stateless_call(weights, others, X)[0])
    assert steps.launches_and_loops(fast, [variable.value for variable in layer.trainable_variables]) == (6, 0)

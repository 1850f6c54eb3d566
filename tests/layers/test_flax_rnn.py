"""`nnx.RNN` and `linen.RNN` against Flax's own."""

import copy
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx, serialization

import pallas_ops
from tests.layers.libraries import FEATURES, HIDDEN, normal, randomised
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close, assert_same_bits

X = normal(1, 3, 6, FEATURES)
LENGTHS = np.array([6, 4, 1])
KEY = jax.random.key(0, impl="rbg")
CHEAP = {"kernel_init": nn.initializers.uniform(), "recurrent_kernel_init": nn.initializers.uniform()}
every_api = pytest.mark.parametrize("api", [nnx, nn], ids=["nnx", "linen"])


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"), jax.numpy_rank_promotion("allow"):
        yield


def ours(api):
    return pallas_ops.nnx.RNN if api is nnx else pallas_ops.linen.RNN


def make(api, rnn, cell="GRUCell", both_ways=False, **options):
    """Random `params`, and `apply(params, x, ...)`."""

    def new():
        shared = {"rngs": False} if api is nnx else {}
        sizes = {"in_features": FEATURES, "hidden_features": HIDDEN, "rngs": nnx.Rngs(0)} if api is nnx else {}
        kind = functools.partial(getattr(api, cell), **(sizes or {"features": HIDDEN}), **CHEAP, **options)
        return api.Bidirectional(rnn(kind()), rnn(kind()), **shared) if both_ways else rnn(kind())

    if api is nn:
        return randomised(jax.eval_shape(new().init, KEY, X)), new().apply
    graph, params, rest = nnx.split(nnx.eval_shape(new), nnx.Param, ...)

    def apply(params, *args, **kwargs):
        zeros = jax.tree.map(lambda t: jnp.zeros(t.shape, t.dtype), rest)
        return nnx.merge(graph, params, zeros, copy=True)(*args, **kwargs)

    return randomised(params), apply


def once(fun):
    return jax.jit(fun, compiler_options={"xla_backend_optimization_level": 0})()


def ops(apply, params, **kwargs):
    return [row.op for row in pallas_ops.explain(apply)(params, X, **kwargs)]


@pytest.mark.parametrize(("api", "cell"), [(nnx, "LSTMCell"), (nn, "GRUCell")])
def test_values_and_gradients_inside_bidirectional(api, cell):
    states = [normal(seed, 3, HIDDEN) for seed in range(4)]
    start = tuple(states[:2]) if cell == "GRUCell" else (tuple(states[:2]), tuple(states[2:]))
    (params, theirs), (own_params, apply) = (make(api, rnn, cell, both_ways=True) for rnn in (api.RNN, ours(api)))

    def gradients(apply):
        def loss(params, x, start):
            carry, y = apply(params, x, initial_carry=start, seq_lengths=LENGTHS, return_carry=True)
            results = carry, y
            return sum(jnp.vdot(y, normal(3, *y.shape)) for y in jax.tree.leaves(results)), results

        return jax.grad(loss, (0, 1, 2), has_aux=True)(params, X, start)

    got, want = once(lambda: (gradients(apply), gradients(theirs)))
    assert jax.tree.structure((got, own_params)) == jax.tree.structure((want, params))
    assert_close(got, want, EXACT_FLOAT32)
    assert ops(apply, params, initial_carry=start) == ["scan"] * 2


@pytest.mark.parametrize(
    ("api", "cell", "time_major", "keep_order", "lengths"),
    [
        (nnx, "OptimizedLSTMCell", False, False, LENGTHS),
        (nnx, "GRUCell", True, True, None),
        (nn, "OptimizedLSTMCell", True, False, LENGTHS),
        (nn, "LSTMCell", False, False, None),
    ],
)
def test_settings_from_the_constructor_and_the_call(api, cell, time_major, keep_order, lengths):
    built = {"time_major": time_major, "keep_order": not keep_order, "reverse": True, "return_carry": True}
    x = X.swapaxes(0, int(time_major))
    (params, apply), (_, theirs) = (make(api, functools.partial(rnn, **built), cell) for rnn in (ours(api), api.RNN))
    got, want = once(lambda: [f(params, x, seq_lengths=lengths, keep_order=keep_order) for f in (apply, theirs)])
    assert_close(got, want, EXACT_FLOAT32)


@pytest.mark.parametrize(("api", "cell"), [(nnx, "LSTMCell"), (nn, "MGUCell"), (nnx, "SimpleCell"), (nn, "GRUCell")])
def test_resets_are_the_scanned_cell_of_rl_code(api, cell):
    """On the kernels, but for the MGU, which has two products in series."""
    params, step = make(api, functools.partial(api.RNN, return_carry=True), cell)
    start = (normal(2, 3, HIDDEN), normal(3, 3, HIDDEN)) if cell == "LSTMCell" else normal(2, 3, HIDDEN)
    done = normal(4, 3, 6) > 0.5

    def scanned(carry, inputs):
        carry = jax.tree.map(lambda state: jnp.where(inputs[1][:, None], 0, state), carry)
        return step(params, inputs[0][:, None], initial_carry=carry)

    carry, y = jax.lax.scan(scanned, start, (X.swapaxes(0, 1), done.T))
    _, apply = make(api, functools.partial(ours(api), implementation=None if cell == "MGUCell" else "mosaic"), cell)
    with jax.default_matmul_precision(None):
        got = once(lambda: apply(params, X, initial_carry=start, resets=done, return_carry=True))
    assert_close(got, (carry, y[:, :, 0].swapaxes(0, 1)), BOUNDS["float32"])


@every_api
@pytest.mark.parametrize("time_major", [False, True])
def test_lengths_resets_and_two_batch_axes_as_gru_has_them(api, time_major):
    """A length of 0 keeps the carry. Only the padding's outputs differ."""
    params, apply = make(api, functools.partial(ours(api), reverse=True, keep_order=True, return_carry=True))
    x = normal(1, 2, 2, 6, FEATURES)
    start = normal(2, 2, 2, HIDDEN)
    done = normal(4, 2, 2, 6) > 0.5
    lengths = np.array([[6, 0], [2, 5]])
    valid = (np.arange(6) < lengths[..., None])[..., None]
    if time_major:
        x, done, valid = (np.moveaxis(array, 2, 0) for array in (x, done, valid))
    if api is nn:
        weights = pallas_ops.convert.gru_from_linen(params["params"]["cell"])
    else:
        nnx.update(cell := nnx.eval_shape(lambda: nnx.GRUCell(FEATURES, HIDDEN, rngs=nnx.Rngs(0))), params["cell"])
        weights = pallas_ops.convert.gru_from_nnx(cell)
    given = {"initial_carry": start, "seq_lengths": lengths, "resets": done, "time_major": time_major}
    (carry, y), want = once(lambda: (apply(params, x, **given), pallas_ops.gru(x, **weights, **given, reverse=True)))
    assert_close((carry, y * valid), want, EXACT_FLOAT32)
    assert_same_bits(carry[0, 1], start[0, 1])


@every_api
@pytest.mark.parametrize(
    "mask", [{"resets": np.zeros((3, 0))}, {"seq_lengths": np.zeros(3, int)}], ids=["resets", "lengths"]
)
def test_no_steps_keep_the_initial_carry(api, mask):
    params, apply = make(api, functools.partial(ours(api), return_carry=True))
    start = normal(2, 3, HIDDEN)
    got = once(lambda: apply(params, X[:, :0], initial_carry=start, **mask))
    assert_same_bits(got, (start, normal(0, 3, 0, HIDDEN)))


def test_linen_has_flax_s_initial_weights_paths_and_random_carry():
    class Model(nn.Module):
        rnn: type

        @nn.compact
        def __call__(self, x):
            rnn = self.rnn(nn.GRUCell(HIDDEN, **CHEAP, carry_init=nn.initializers.uniform(1)))
            return rnn(x) + rnn(x, init_key=KEY)

    (got, variables), (want, theirs) = once(lambda: [Model(rnn).init_with_output(KEY, X) for rnn in (ours(nn), nn.RNN)])
    assert serialization.to_bytes(variables) == serialization.to_bytes(theirs)
    assert_close(got, want, EXACT_FLOAT32)


@pytest.mark.filterwarnings("ignore:carry_init")
def test_nnx_has_flax_s_state_and_random_carry():
    def run(kind):
        rngs = nnx.Rngs(KEY)
        cell = nnx.GRUCell(FEATURES, HIDDEN, **CHEAP, carry_init=nn.initializers.uniform(1), rngs=rngs)
        rnn = kind(copy.deepcopy(cell), rngs=rngs)
        return [rnn(X), rnn(X), rnn(X, rngs=rngs)], nnx.state(rnn), nnx.state(rngs)

    (got, *state), (want, *theirs) = once(lambda: (run(pallas_ops.nnx.RNN), run(nnx.RNN)))
    assert jax.tree.all(jax.tree.map(lambda a, b: (a == b).all(), state, theirs))
    assert_close(got, want, EXACT_FLOAT32)


@pytest.mark.parametrize(("api", "cell"), [(nnx, "GRUCell"), (nn, "OptimizedLSTMCell")])
def test_dtypes_are_flax_s(api, cell):
    cases = [("bfloat16", "float32", "float32"), ("bfloat16", "bfloat16", "float32"), (None, "float32", "int32")]
    for (dtype, param_dtype, x_dtype), rows in zip(cases, itertools.cycle([(2, 3, 6), (6,)])):
        types = []
        for rnn in (ours(api), api.RNN):
            params, apply = make(api, rnn, cell, dtype=dtype, param_dtype=param_dtype)
            x = np.zeros((*rows, FEATURES), x_dtype)
            types.append(jax.eval_shape(functools.partial(apply, return_carry=True), params, x))
        assert types[0] == types[1]


def both(api, *args, x=X, options=None, **call):
    """Ours on the kernels, and Flax's."""
    rnns = functools.partial(ours(api), implementation="mosaic"), api.RNN
    (params, apply), (_, theirs) = (make(api, rnn, *args, **options or {}) for rnn in rnns)
    return once(lambda: (apply(params, x, **call), theirs(params, x, **call)))


@pytest.mark.parametrize(
    ("api", "call"),
    [
        (nnx, {"seq_lengths": np.array([5, 2, 1])}),
        (nn, {"seq_lengths": np.array([9, 7, 2]), "reverse": True, "return_carry": True}),
        (nn, {"seq_lengths": np.array([5.0, 2.0, 1.0])}),
        (nnx, {"seq_lengths": np.array(3), "return_carry": True}),
        (nnx, {"x": X[:1], "initial_carry": normal(2, 2, HIDDEN)}),
        (nnx, {"options": {"activation_fn": jnp.sin}}),
    ],
    ids=["padding", "lengths above T", "float lengths", "one length", "broadcast", "another activation"],
)
def test_whatever_flax_runs_gives_its_results(api, call):
    with jax.default_matmul_precision(None):
        assert_close(*both(api, **call), BOUNDS["float32"])


def test_a_complex_cell_with_an_unused_variable():
    def run(kind):
        starts = dict.fromkeys(CHEAP, nn.initializers.normal(0.3))
        cell = nnx.GRUCell(FEATURES, HIDDEN, **starts, param_dtype=jnp.complex64, rngs=nnx.Rngs(KEY))
        cell.unused = nnx.Param(jnp.ones(2))
        return kind(cell)(X).view(jnp.float32)

    assert_close(*once(lambda: (run(pallas_ops.nnx.RNN), run(nnx.RNN))), EXACT_FLOAT32)


def test_linen_s_interceptors_see_the_layers_of_the_cell():
    def doubled(method, args, kwargs, context):
        return method(*args, **kwargs) * 2 if isinstance(context.module, nn.Dense) else method(*args, **kwargs)

    with nn.intercept_methods(doubled), jax.default_matmul_precision(None):
        got, want = both(nn)
    assert_close(got, want, BOUNDS["float32"])
    assert not np.allclose(want, both(nn)[1], atol=0.1)


def test_a_cell_that_the_kernels_lack_is_left_to_flax_with_the_reason():
    class Sorted(nn.GRUCell):
        def __call__(self, carry, x):
            return super().__call__(jnp.sort(carry), x)

    rnn = pallas_ops.linen.RNN(Sorted(16, **CHEAP))
    with jax.default_matmul_precision(None), pallas_ops.options(card="H100"):
        params = jax.eval_shape(rnn.init, KEY, X)
        (row,) = pallas_ops.explain(rnn.apply)(params, X)
        with pytest.raises(NotImplementedError, match="sort"), pallas_ops.options(implementation="mosaic"):
            jax.eval_shape(rnn.apply, params, X)
    assert (row.op, row.path) == ("scan", "xla") and "sort" in row.reason


@every_api
def test_bad_input(api):
    params, apply = make(api, ours(api), "OptimizedLSTMCell")
    with pytest.raises(ValueError, match=r"resets must have shape \(3, 6\)"):
        apply(params, X, resets=np.zeros((6, 3)))
    with pytest.raises(ValueError, match="With resets, each array of the carry must start with the batch shape"):
        apply(params, X, resets=np.zeros((3, 6)), initial_carry=(normal(0, 3, HIDDEN), np.float32(0)))
    with pytest.raises(ValueError, match="inputs needs a time axis"):
        apply(params, X[0, 0])
    with pytest.raises(ValueError, match="implementation must be"):
        make(api, functools.partial(ours(api), implementation="cudnn"))

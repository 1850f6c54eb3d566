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

X, LENGTHS, KEY = normal(1, 3, 6, FEATURES), np.array([6, 4, 1]), jax.random.key(0, impl="rbg")
VALID = (np.arange(6) < LENGTHS[:, None])[..., None]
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
            results = carry, y * VALID
            return sum(jnp.vdot(y, normal(3, *y.shape)) for y in jax.tree.leaves(results)), results

        return jax.grad(loss, (0, 1, 2), has_aux=True)(params, X, start)

    got, want = once(lambda: (gradients(apply), gradients(theirs)))
    assert jax.tree.structure((got, own_params)) == jax.tree.structure((want, params))
    assert_close(got, want, EXACT_FLOAT32)
    assert ops(apply, params, initial_carry=start) == ["gru" if cell == "GRUCell" else "lstm"] * 2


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
    x, valid = (array.swapaxes(0, int(time_major)) for array in (X, VALID | (lengths is None)))
    (params, apply), (_, theirs) = (make(api, functools.partial(rnn, **built), cell) for rnn in (ours(api), api.RNN))
    got, (carry, y) = once(lambda: [f(params, x, seq_lengths=lengths, keep_order=keep_order) for f in (apply, theirs)])
    assert_close(got, (carry, y * valid), EXACT_FLOAT32)


@every_api
def test_resets_are_the_scanned_cell_of_rl_code_and_reach_the_kernels(api):
    params, step = make(api, functools.partial(api.RNN, return_carry=True), "LSTMCell")
    start, done = (normal(2, 3, HIDDEN), normal(3, 3, HIDDEN)), normal(4, 3, 6) > 0.5

    def scanned(carry, inputs):
        carry = jax.tree.map(lambda state: jnp.where(inputs[1][:, None], 0, state), carry)
        return step(params, inputs[0][:, None], initial_carry=carry)

    carry, y = jax.lax.scan(scanned, start, (X.swapaxes(0, 1), done.T))
    with jax.default_matmul_precision(None):
        _, apply = make(api, functools.partial(ours(api), implementation="mosaic"), "LSTMCell")
        got = apply(params, X, initial_carry=start, resets=done, return_carry=True)
    with pytest.raises(NotImplementedError, match="lstm cannot run"):
        apply(params, X)
    assert_close(got, (carry, y[:, :, 0].swapaxes(0, 1)), BOUNDS["float32"])


def test_padding_is_zeros_and_a_length_of_0_keeps_the_carry():
    params, apply = make(nn, functools.partial(pallas_ops.linen.RNN, reverse=True, return_carry=True))
    start = normal(2, 3, HIDDEN)
    with jax.set_mesh(jax.make_mesh((3,), ("d",), devices=jax.devices("cpu")[:3])):  # whose axis is Explicit
        x, lengths = jax.device_put((X, np.array([9, 0, 2])), jax.P("d"))
        carry, y = jax.device_get(jax.jit(apply)(params, x, initial_carry=start, seq_lengths=lengths))
    assert (y.any(-1) == (np.arange(6) < [[6], [0], [2]])).all()
    assert_same_bits((y[0, 5], start[1], y[2, 1]), list(carry))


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


@pytest.mark.parametrize(
    ("api", "options", "reason"),
    [(nnx, {"activation_fn": jnp.sin}, "activations are not"), (nn, {"cell": "SimpleCell"}, "cell is a SimpleCell")],
)
def test_other_cells_are_left_to_flax(api, options, reason):
    (params, apply), (_, theirs) = (make(api, rnn, **options) for rnn in (ours(api), api.RNN))
    call = {"seq_lengths": LENGTHS, "reverse": True, "return_carry": True}
    assert_same_bits(*once(lambda: (apply(params, X, **call), theirs(params, X, **call))))
    with pallas_ops.options(card="H100"):
        (row,) = pallas_ops.explain(apply)(params, X)
        with pytest.raises(NotImplementedError, match=reason), pallas_ops.options(implementation="mosaic"):
            apply(params, X)
    assert (row.op, row.path) == ("RNN", "xla") and reason in row.reason
    with pytest.raises(ValueError, match=f"cannot take resets, because .*{reason}"):
        apply(params, X, resets=VALID[..., 0])


@pytest.mark.parametrize(
    ("change", "op"),
    [
        (lambda cell: setattr(cell, "gate_fn", copy.deepcopy(cell.gate_fn)), "gru"),
        (lambda cell: setattr(cell, "gate_fn", jax.nn.hard_sigmoid), "RNN"),
        (lambda cell: setattr(cell, "__class__", type("GRUCell", (nnx.GRUCell,), {})), "RNN"),
        (lambda cell: setattr(cell.dense_h, "precision", "highest"), "RNN"),
        (lambda cell: setattr(cell, "dense_i", nnx.LoRALinear(FEATURES, 12, lora_rank=1, rngs=nnx.Rngs(0))), "RNN"),
    ],
    ids=["copied", "gate", "subclass", "precision", "lora"],
)
def test_a_changed_nnx_cell(change, op):
    params, apply = make(nnx, lambda cell: change(cell) or pallas_ops.nnx.RNN(cell))
    assert ops(apply, params) == [op]


def test_linen_with_weights_for_each_step_is_left_to_flax():
    rnn = functools.partial(pallas_ops.linen.RNN, variable_axes={"params": 0}, variable_broadcast=False)
    params, apply = make(nn, rnn)
    assert ops(apply, params) == ["RNN"]


@every_api
def test_bad_input(api):
    params, apply = make(api, ours(api), "OptimizedLSTMCell")
    with pytest.raises(ValueError, match=r"must be the pair \(c, h\)"):
        apply(params, X, initial_carry=normal(0, 3, HIDDEN))
    with pytest.raises(ValueError, match="inputs needs a time axis"):
        apply(params, X[0, 0])
    with pytest.raises(ValueError, match="implementation must be"):
        make(api, functools.partial(ours(api), implementation="cudnn"))

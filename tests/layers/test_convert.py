"""Each converter against the library's own layer, with random biases."""

import functools
import io
import os
import re
from pathlib import Path

import equinox as eqx
import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import pallas_ops
from pallas_ops import convert
from tests.layers.libraries import FEATURES, HIDDEN, make, normal, randomised
from tests.support.accuracy import EXACT_FLOAT32, assert_close, assert_same_bits

X = normal(1, 3, 6, FEATURES)
START = normal(2, 3, HIDDEN)
PAIR = (normal(6, 3, HIDDEN), START)
WEIGHTS = {"kernel": normal(3, FEATURES, 12), "recurrent_kernel": normal(4, HIDDEN, 12), "bias": normal(5, 12)}


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    return torch


@pytest.fixture
def keras():
    os.environ.setdefault("KERAS_BACKEND", "jax")
    with jax.numpy_rank_promotion("allow"):
        yield pytest.importorskip("keras")


def assert_runs_like(weights, outputs, op=pallas_ops.gru, start=START):
    assert list(weights) == ["kernel", "recurrent_kernel", "bias", "recurrent_bias"]
    assert_close(op(X, **weights, initial_carry=start)[1], outputs, EXACT_FLOAT32)


def scanned(cell, start=START):
    return jax.lax.scan(cell, start, X.swapaxes(0, 1))[1].swapaxes(0, 1)


def nnx_cell(kind=nnx.GRUCell, **options):
    return randomised(nnx.eval_shape(lambda: kind(FEATURES, HIDDEN, **options, rngs=nnx.Rngs(0))))


@pytest.mark.parametrize("boxed", [False, True])
def test_linen(boxed):
    options = {"kernel_init": nn.with_partitioning(nn.initializers.zeros, (None, None))} if boxed else {}
    cell = nn.GRUCell(HIDDEN, **options)
    variables = randomised(jax.eval_shape(cell.init, jax.random.key(0), START, X[:, 0]))
    assert_runs_like(convert.gru_from_linen(variables["params"]), scanned(lambda h, x: cell.apply(variables, h, x)))
    with pytest.raises(ValueError, match=r"GRUCell itself.*but has \['params'\]"):
        convert.gru_from_linen(variables)


def test_nnx_eagerly_and_under_jit():
    cell = nnx_cell()
    weights = convert.gru_from_nnx(cell)
    assert weights["recurrent_bias"] is None
    assert_runs_like(weights, scanned(lambda h, x: cell(h, x)))
    assert_same_bits(jax.jit(convert.gru_from_nnx)(cell), weights)


@pytest.mark.parametrize("name", ["gate_fn", "activation_fn"])
def test_nnx_cell_with_another_activation_is_refused(name):
    with pytest.raises(ValueError, match=f"cell.{name} must be"):
        convert.gru_from_nnx(nnx_cell(**{name: jax.nn.hard_sigmoid}))


@pytest.mark.parametrize("use_bias", [True, False])
def test_equinox(use_bias):
    cell = randomised(eqx.filter_eval_shape(eqx.nn.GRUCell, FEATURES, HIDDEN, use_bias, key=jax.random.key(0)))
    weights = convert.gru_from_equinox(cell)
    assert (weights["bias"] is not None) == (weights["recurrent_bias"] is not None) == use_bias
    assert_runs_like(weights, scanned(lambda h, x: (jax.vmap(cell)(x, h),) * 2))


@pytest.mark.parametrize("use_bias", [True, False])
def test_keras(keras, use_bias):
    layer = keras.layers.GRU(HIDDEN, use_bias=use_bias, return_sequences=True)
    layer.build(X.shape)
    layer.set_weights(randomised(layer.get_weights()))
    assert_runs_like(convert.gru_from_keras(layer.get_weights()), layer(X, initial_state=[START]))


def test_keras_reset_after_false_is_refused(keras):
    layer = keras.layers.GRU(HIDDEN, reset_after=False)
    layer.build(X.shape)
    with pytest.raises(ValueError, match="reset_after=False"):
        convert.gru_from_keras(layer.get_weights())


@pytest.mark.parametrize("kind", [nn.LSTMCell, nn.OptimizedLSTMCell])
def test_linen_lstm(kind):
    variables = randomised(jax.eval_shape(kind(HIDDEN).init, jax.random.key(0), PAIR, X[:, 0]))
    want = scanned(lambda carry, x: kind(HIDDEN).apply(variables, carry, x), PAIR)
    stored = flax.serialization.msgpack_restore(flax.serialization.to_bytes(boxed(variables)))
    assert_runs_like(convert.lstm_from_linen(stored["params"]), want, pallas_ops.lstm, PAIR)


@pytest.mark.parametrize("kind", [nnx.LSTMCell, nnx.OptimizedLSTMCell])
def test_nnx_lstm(kind):
    cell = nnx_cell(kind)
    assert_runs_like(convert.lstm_from_nnx(cell), scanned(lambda *step: cell(*step), PAIR), pallas_ops.lstm, PAIR)
    with pytest.raises(ValueError, match="gate_fn must be sigmoid, as in lstm"):
        convert.lstm_from_nnx(nnx_cell(kind, gate_fn=jax.nn.hard_sigmoid))


@pytest.mark.parametrize("use_bias", [True, False])
def test_equinox_lstm(use_bias):
    cell = randomised(eqx.filter_eval_shape(eqx.nn.LSTMCell, FEATURES, HIDDEN, use_bias, key=jax.random.key(0)))
    want = scanned(lambda carry, x: (new := jax.vmap(cell)(x, carry), new[0]), PAIR[::-1])
    assert_runs_like(convert.lstm_from_equinox(cell), want, pallas_ops.lstm, PAIR)


@pytest.mark.parametrize("use_bias", [True, False])
def test_keras_lstm(keras, use_bias):
    layer = keras_layer(keras, "LSTM", use_bias=use_bias, return_sequences=True)
    want = layer(X, initial_state=list(PAIR[::-1]))
    assert_runs_like(convert.lstm_from_keras(layer.weights), want, pallas_ops.lstm, PAIR)


@pytest.mark.parametrize(("cell", "bias"), [("GRU", True), ("GRU", False), ("LSTM", True)])
def test_stacked_bidirectional_torch_layer_on_packed_sequences(torch, cell, bias):
    read, write = (getattr(convert, f"{cell.lower()}_{way}_torch") for way in ("from", "to"))
    theirs = getattr(torch.nn, cell)(FEATURES, HIDDEN, 2, bias, batch_first=True, bidirectional=True)
    state = torch.nn.ModuleDict({"rnn": theirs}).state_dict()
    lengths = [4, 6, 1]
    start = normal(3, 4, 3, HIDDEN)
    if cell == "LSTM":
        start = normal(4, *start.shape), start

    def swapped(carry):
        """PyTorch's pair is `(h, c)`."""
        return carry[::-1] if cell == "LSTM" else carry

    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(X), lengths, batch_first=True, enforce_sorted=False)
    with torch.no_grad():
        outputs, carry = theirs(packed, jax.tree.map(torch.tensor, swapped(start)))
    outputs, _ = torch.nn.utils.rnn.pad_packed_sequence(outputs, batch_first=True)

    weights = [tuple(read(state, layer=i, reverse=back, prefix="rnn.") for i in range(2)) for back in (False, True)]
    layer, *_ = make("equinox", cell, num_layers=2, bidirectional=True, use_bias=bias)
    layer = eqx.tree_at(lambda m: [m.forward, m.backward], layer, weights)
    want = jax.tree.map(torch.Tensor.numpy, (swapped(carry), outputs))
    assert_close(layer(X, initial_carry=start, seq_lengths=lengths), want, EXACT_FLOAT32)

    back = {}
    for reverse, layers in enumerate(weights):
        for i, own in enumerate(layers):
            back |= write(own, layer=i, reverse=bool(reverse), prefix="rnn.")
    assert_same_bits(back, {key: tensor.numpy() for key, tensor in state.items()})


def test_torch_loads_weights_with_a_lone_bias(torch):
    theirs = torch.nn.GRU(FEATURES, HIDDEN, batch_first=True)
    weights = {**WEIGHTS, "recurrent_bias": None}
    theirs.load_state_dict({key: torch.from_numpy(x) for key, x in convert.gru_to_torch(weights).items()})
    assert_runs_like(weights, theirs(torch.tensor(X), torch.tensor(START)[None])[0].detach().numpy())


def test_torch_cell_is_copied(torch):
    cell = torch.nn.GRUCell(FEATURES, HIDDEN)
    states = [torch.tensor(START)]
    weights = convert.gru_from_torch(dict(cell.named_parameters()))
    with torch.no_grad():
        for x in torch.tensor(X).unbind(1):
            states.append(cell(x, states[-1]))
        for parameter in cell.parameters():
            parameter.zero_()
    assert_runs_like(weights, torch.stack(states[1:], 1).numpy())


def test_torch_bfloat16_goes_both_ways_exactly(torch):
    state = torch.nn.GRU(FEATURES, HIDDEN, dtype=torch.bfloat16).state_dict()
    weights = convert.gru_from_torch(state)
    assert {x.dtype for x in weights.values()} == {jnp.dtype(jnp.bfloat16)}
    assert all(torch.equal(torch.from_numpy(x), state[key].float()) for key, x in convert.gru_to_torch(weights).items())


def test_torch_layout_round_trips_as_numpy_arrays():
    place = {"layer": 2, "reverse": True, "prefix": "rnn."}
    state = convert.gru_to_torch(WEIGHTS, **place)
    assert state["rnn.weight_ih_l2_reverse"].shape == (12, FEATURES)
    assert_same_bits(convert.gru_from_torch(state, **place), {**WEIGHTS, "recurrent_bias": np.zeros(12, np.float32)})


KERAS = [WEIGHTS["kernel"], WEIGHTS["recurrent_kernel"]]
LSTM = {"weight_ih_l0": normal(0, 16, FEATURES), "weight_hh_l0": normal(0, 16, HIDDEN)}


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: convert.gru_from_torch(LSTM), ValueError, r"must hold one GRU.*\(4, 16\).*use the lstm_ converters"),
        (lambda: convert.lstm_from_torch(convert.gru_to_torch(WEIGHTS)), ValueError, "Those are GRU weights"),
        (lambda: convert.lstm_to_torch(WEIGHTS), ValueError, "must hold one LSTM.*Those are GRU weights"),
        (lambda: convert.lstm_from_keras([*KERAS, normal(0, 2, 12)]), ValueError, "Those are GRU weights"),
        (lambda: convert.lstm_from_linen(linen_params()), ValueError, "Those are GRU weights"),
        (lambda: convert.lstm_from_nnx(nnx_cell()), ValueError, "Those are GRU weights"),
        (lambda: convert.gru_from_nnx(nnx_cell(nnx.LSTMCell)), ValueError, "Those are LSTM weights"),
        (lambda: convert.lstm_from_keras([*(x.T for x in LSTM.values()), normal(0, 24)]), ValueError, "one LSTM"),
        (lambda: convert.gru_from_torch(LSTM, layer=1), ValueError, r"no 'weight_ih_l1'.*\['weight_ih_l0'\]"),
        (lambda: convert.gru_from_torch(LSTM, layer=-1), ValueError, "layer must be a non-negative int"),
        (lambda: convert.gru_from_torch(LSTM, prefix=None), TypeError, "prefix must be a string, but got None"),
        (lambda: convert.gru_to_torch(WEIGHTS, prefix=None), TypeError, "prefix must be a string, but got None"),
        (lambda: convert.gru_to_torch(WEIGHTS, reverse="no"), TypeError, "reverse must be True or False"),
        (lambda: convert.gru_from_torch(object()), TypeError, "state_dict must be"),
        (lambda: convert.gru_to_torch(LSTM), ValueError, "weights must have the keys"),
        (lambda: convert.gru_to_torch({**WEIGHTS, "bias": X}), ValueError, "must hold one GRU"),
        (lambda: convert.gru_from_keras([*KERAS, WEIGHTS["bias"]]), ValueError, "reset_after=False"),
        (lambda: convert.gru_from_keras([*KERAS, normal(0, 3, 12)]), ValueError, r"\[2, 3H\], but got \(3, 12\)"),
        (lambda: convert.gru_from_keras([*(x.T for x in LSTM.values()), X[0, 0]]), ValueError, "must hold one GRU"),
        (lambda: convert.gru_to_torch(object()), TypeError, "weights must be a dict"),
        (lambda: convert.gru_to_torch({**WEIGHTS, "kernel": None}), TypeError, "kernel in weights must be an array"),
        (lambda: convert.gru_from_keras([None, KERAS[1]]), TypeError, "kernel in weights must be an array"),
        (lambda: convert.gru_from_linen({a + b: {} for a in "ih" for b in "rzn"}), ValueError, "must hold a 'kernel'"),
        (lambda: convert.gru_from_keras(KERAS * 2), ValueError, "Bidirectional"),
        (lambda: convert.gru_from_keras(object()), TypeError, "get_weights"),
        (lambda: convert.gru_from_keras([x.astype(int) for x in KERAS]), TypeError, "floating-point"),
        (lambda: convert.gru_from_linen(nn.GRUCell(1)), TypeError, "dict of parameters, but got GRUCell"),
        (lambda: convert.gru_from_nnx(WEIGHTS), TypeError, "must be a flax.nnx.GRUCell"),
        (lambda: convert.gru_from_equinox(nnx_cell()), TypeError, "equinox.nn.GRUCell, but got flax"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def keras_layer(keras, cell="GRU", **options):
    layer = getattr(keras.layers, cell)(HIDDEN, recurrent_initializer="zeros", **options)
    layer.build(X.shape)
    layer.set_weights(randomised(layer.get_weights()))
    return layer


@pytest.mark.parametrize("options", [{}, {"use_bias": False}, {"dtype": "bfloat16"}, {"dropout": 0.5}], ids=str)
def test_keras_variables(keras, options):
    layer = keras_layer(keras, **options)
    assert_same_bits(convert.gru_from_keras(layer.weights), convert.gru_from_keras(layer.get_weights()))


def test_keras_variables_with_a_seed_are_refused(keras):
    with pytest.raises(ValueError, match=r"layer\.variables"):
        convert.gru_from_keras(keras_layer(keras, dropout=0.5).variables)


def test_keras_file(keras, tmp_path):
    h5py = pytest.importorskip("h5py")
    layer = keras_layer(keras)
    keras.Sequential([keras.Input(X.shape[1:]), layer]).save_weights(path := tmp_path / "model.weights.h5")
    with h5py.File(path) as file:
        group = file["layers/gru/cell/vars"]
        weights = convert.gru_from_keras([group[name] for name in "012"])
        with pytest.raises(TypeError, match=r"\[kernel, recurrent_kernel, bias\], but got Group"):
            convert.gru_from_keras(group)
    assert_same_bits(weights, convert.gru_from_keras(layer.get_weights()))


def cudnn_layer(gates, kernel, recurrent_kernel, bias):
    """A Keras 2 cuDNN layer in float64. `gates` names the blocks of its arrays, in Keras's order.

    Keras flattens each block into cuDNN's buffer, where `buffer[unit * len(v) + i]` multiplies `v[i]`.
    """

    def products(matrix, biases, vectors):
        found = {}
        for number, gate in enumerate(gates):
            block = slice(number * HIDDEN, (number + 1) * HIDDEN)
            buffer = np.float64(matrix[:, block]).ravel()
            size = vectors.shape[1]
            units = [vectors @ buffer[unit * size : (unit + 1) * size] for unit in range(HIDDEN)]
            found[gate] = np.stack(units, 1) + biases[block]
        return found

    def sigmoid(x):
        return 1 / (1 + np.exp(-x))

    c, h = np.float64(PAIR)
    outputs = []
    for x in np.float64(X).swapaxes(0, 1):
        a = products(kernel, bias[: len(bias) // 2], x)
        b = products(recurrent_kernel, bias[len(bias) // 2 :], h)
        gate = {name: sigmoid(a[name] + b[name]) for name in gates}
        if gates == "zrh":
            h = gate["z"] * h + (1 - gate["z"]) * np.tanh(a["h"] + gate["r"] * b["h"])
        else:
            c = gate["f"] * c + gate["i"] * np.tanh(a["c"] + b["c"])
            h = gate["o"] * np.tanh(c)
        outputs.append(h)
    return np.stack(outputs, 1)


@pytest.mark.parametrize(("cell", "gates", "start"), [("gru", "zrh", START), ("lstm", "ifco", PAIR)])
def test_keras_cudnn_layers(cell, gates, start):
    width = len(gates) * HIDDEN
    stored = [normal(0, FEATURES, width) / 2, normal(1, HIDDEN, width) / 2, normal(2, 2 * width)]
    weights = getattr(convert, f"{cell}_from_keras")(stored)
    assert_runs_like(weights, cudnn_layer(gates, *stored), getattr(pallas_ops, cell), start)


def test_the_onnx_recipe():
    """Against the operator's equations with linear_before_reset=1."""
    w = normal(0, 12, FEATURES)
    r = normal(1, 12, HIDDEN)
    b = normal(2, 24)

    def step(h, x):
        xz, xr, xh = jnp.split(x @ w.T + b[None, :12], 3, 1)
        hz, hr, hh = jnp.split(h @ r.T + b[None, 12:], 3, 1)
        z = jax.nn.sigmoid(xz + hz)
        return ((1 - z) * jnp.tanh(xh + jax.nn.sigmoid(xr + hr) * hh) + z * h,) * 2

    assert_runs_like(convert.gru_from_keras([w.T, r.T, b.reshape(2, -1)]), scanned(step))


@pytest.mark.parametrize(
    "settings",
    [
        {"stride": 2, "padding": 1, "groups": 4},
        {"stride": 3, "padding": 3, "output_padding": 1, "groups": 2, "dilation": 2},
    ],
)
def test_the_recipe_for_a_transposed_convolution(torch, settings):
    page = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
    exec(re.search(r"def conv_transpose2d.*?\n\n\n", page, re.DOTALL)[0], scope := {"pallas_ops": pallas_ops})
    x = normal(0, 2, 4, 5, 6)
    weight = normal(1, 4, 3, 2, 3)
    want = torch.nn.functional.conv_transpose2d(torch.tensor(x).double(), torch.tensor(weight).double(), **settings)
    assert_close(scope["conv_transpose2d"](x, weight, **settings), want.numpy(), EXACT_FLOAT32)


def test_the_recipe_for_a_scanned_linen_cell_that_is_built_second():
    class Scanned(nn.Module):
        @functools.partial(nn.scan, variable_broadcast="params", split_rngs={"params": False})
        @nn.compact
        def __call__(self, carry, x, done):
            zeros = nn.GRUCell(HIDDEN).initialize_carry(jax.random.key(0), x.shape)
            return nn.GRUCell(HIDDEN)(jnp.where(done[:, None], zeros, carry), x)

    class Ours(nn.Module):
        @nn.compact
        def __call__(self, carry, x, done):
            rnn = pallas_ops.linen.RNN(nn.GRUCell(HIDDEN, name="GRUCell_1"))
            return rnn(x, initial_carry=carry, resets=done, time_major=True, return_carry=True)

    args = START, X.swapaxes(0, 1), normal(7, 6, 3) > 0.5
    variables = randomised(jax.eval_shape(Scanned().init, jax.random.key(0), *args))
    assert_close(Ours().apply(variables, *args), Scanned().apply(variables, *args), EXACT_FLOAT32)


def linen_params():
    return randomised(jax.eval_shape(nn.GRUCell(HIDDEN).init, jax.random.key(0), START, X[:, 0]))["params"]


def boxed(params):
    return jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), params)


@pytest.mark.parametrize(
    "stored",
    [
        lambda params: flax.core.freeze(boxed(params)),
        lambda params: flax.serialization.msgpack_restore(flax.serialization.to_bytes(boxed(params))),
        lambda params: nnx.State(jax.tree.map(nnx.Param, params)),
    ],
    ids=["frozen", "restored", "state"],
)
def test_linen_containers(stored):
    assert_same_bits(convert.gru_from_linen(stored(linen_params())), convert.gru_from_linen(linen_params()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: {"params": {"rnn": p}}, r"Pass cell_params\['params'\]\['rnn'\]"),
        (lambda p: p | {"hr": p["hn"]}, r"\['hr'\] must hold a 'kernel' and nothing else.*'bias'"),
        (lambda p: p | {"iz": p["iz"] | {"lora_a": X}}, r"\['iz'\].*lora_a"),
        (lambda p: p | {"iz": X}, r"\['iz'\] must hold a 'kernel' and a 'bias'"),
        (lambda p: p | {"iz": p["hn"]}, "one shape for every gate"),
        (lambda p: jax.eval_shape(lambda: p), "abstract array, with no values"),
    ],
)
def test_linen_refusals(change, message):
    with pytest.raises(ValueError, match=message):
        convert.gru_from_linen(change(linen_params()))


@pytest.mark.parametrize("box", [boxed, lambda weights: nnx.State(jax.tree.map(nnx.Param, weights))])
def test_boxed_weights_go_to_torch(box):
    assert_same_bits(convert.gru_to_torch(box(WEIGHTS)), convert.gru_to_torch(WEIGHTS))


def test_float64_goes_to_torch_whole():
    weights = {name: x.astype(np.float64) / 3 for name, x in WEIGHTS.items()}
    assert_same_bits(convert.gru_to_torch(weights)["weight_ih_l0"], weights["kernel"].T)


def test_gradients_reach_an_nnx_cell():
    grads = jax.grad(lambda cell: convert.gru_from_nnx(cell)["kernel"].sum())(nnx_cell())
    assert np.all(grads.dense_i.kernel[...] == 1)


@pytest.mark.parametrize(
    ("wrap", "message"),
    [
        (lambda _: nnx.LoRALinear(FEATURES, 12, lora_rank=1, rngs=nnx.Rngs(0)), "dense_i.lora.lora_a"),
        (lambda dense: nnx.WeightNorm(dense, rngs=nnx.Rngs(0)), "dense_i.layer_instance.kernel"),
    ],
)
def test_nnx_cell_with_an_adapter_is_refused(wrap, message):
    cell = nnx_cell()
    cell.dense_i = wrap(cell.dense_i)
    with pytest.raises(ValueError, match=message):
        convert.gru_from_nnx(cell)


def test_nnx_state_and_abstract_cell_are_refused():
    with pytest.raises(TypeError, match=r"State\. Load the state into a cell"):
        convert.gru_from_nnx(nnx.state(nnx_cell()))
    with pytest.raises(ValueError, match=r"cell\.dense_i\.kernel is .* abstract"):
        convert.gru_from_nnx(nnx.eval_shape(nnx_cell))


def test_nnx_subclass_is_refused_only_if_its_call_can_use_more_weights():
    class Learned(nnx.GRUCell):
        def __init__(self):
            super().__init__(FEATURES, HIDDEN, rngs=nnx.Rngs(0))
            self.start = nnx.Param(START)
            self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    class Shifted(Learned):
        def __call__(self, h, x):
            return super().__call__(h + self.start, x)

    cell = Learned()
    assert_runs_like(convert.gru_from_nnx(cell), scanned(lambda h, x: cell(h, x)))
    with pytest.raises(ValueError, match=r"the weights \['start'\]"):
        convert.gru_from_nnx(Shifted())


def test_equinox_subclass_is_refused_only_if_its_call_can_use_more_weights():
    class Learned(eqx.nn.GRUCell):
        start: jax.Array

        def __init__(self):
            super().__init__(FEATURES, HIDDEN, key=jax.random.key(0))
            self.start = START[0]

    class Shifted(Learned):
        def __call__(self, x, h):
            return super().__call__(x, h + self.start)

    cell = Learned()
    assert_runs_like(convert.gru_from_equinox(cell), scanned(lambda h, x: (jax.vmap(cell)(x, h),) * 2))
    with pytest.raises(ValueError, match=r"the weights \['start'\]"):
        convert.gru_from_equinox(Shifted())
    with pytest.raises(TypeError, match="WeightNorm"):
        convert.gru_from_equinox(eqx.nn.WeightNorm(cell, "weight_hh"))


def test_numpy_file_of_a_state_dict():
    def saved(state):
        np.savez(file := io.BytesIO(), **state)
        return np.load(io.BytesIO(file.getvalue()))

    state = convert.gru_to_torch(WEIGHTS)
    assert_same_bits(convert.gru_from_torch(saved(state)), convert.gru_from_torch(state))
    with pytest.raises(TypeError, match=r"weight_ih_l0.*raw bytes, as bfloat16"):
        convert.gru_from_torch(saved({key: x.astype(jnp.bfloat16) for key, x in state.items()}))
    with pytest.raises(ValueError, match=r"first keys are \['model'\]"):
        convert.gru_from_torch(saved({"model": state}))

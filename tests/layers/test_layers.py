"""The GRU and LSTM layers of Flax NNX, linen and Equinox."""

import functools
import itertools
import pickle
import subprocess
import sys

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import errors, nnx, serialization

import pallas_ops
from tests.layers.libraries import FEATURES, HIDDEN, LIBRARIES, make, normal, randomised
from tests.support.accuracy import BOUNDS, assert_close, assert_same_bits

every_library = pytest.mark.parametrize("library", LIBRARIES)
every_cell = pytest.mark.parametrize("cell", ["GRU", "LSTM"])
DEEP = {"num_layers": 2, "bidirectional": True}
BOUND = BOUNDS["float32"]
X = normal(1, 4, 6, FEATURES)
START = normal(2, 4, 4, HIDDEN)
STARTS = {"GRU": START, "LSTM": (3 * normal(4, *START.shape), START)}
LENGTHS = np.array([6, 4, 0, 3])
# Row 1 has a reset at the first step of its padding, and row 3 one at step 0.
RESETS = np.array([[0, 0, 1, 0, 0, 1], [0, 1, 0, 0, 1, 0], [1, 1, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]])


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def segment(x, state, kernel, recurrent_kernel, bias=None, recurrent_bias=None):
    """The state after each step: `[T, 1, H]` of a GRU, or `[T, 2, H]` of an LSTM."""
    states = []
    for step in x.astype(np.float64):
        a = (step @ kernel + (0 if bias is None else bias)).reshape(-1, HIDDEN)
        b = (state[-1] @ recurrent_kernel + (0 if recurrent_bias is None else recurrent_bias)).reshape(-1, HIDDEN)
        gates = sigmoid(a + b)
        if len(state) == 1:
            state = [(1 - gates[1]) * np.tanh(a[2] + gates[0] * b[2]) + gates[1] * state[0]]
        else:
            c = gates[1] * state[0] + gates[0] * np.tanh(a[2] + b[2])
            state = [c, gates[3] * np.tanh(c)]
        states.append(state)
    return np.array(states)


def expected(weights, x, start, lengths, resets):
    """Cuts each row into its segments, and runs each one alone."""
    start = np.stack(jax.tree.leaves(start), -2)
    carry = start.astype(np.float64)
    for layer in range(2):
        y = np.zeros((*x.shape[:2], 2, *start.shape[-2:]))
        for row, length in enumerate(lengths):
            cuts = sorted({0, *np.flatnonzero(resets[row, :length]), length})
            for low, high in itertools.pairwise(cuts):
                first = start[2 * layer, row] * (not resets[row, low])
                last = start[2 * layer + 1, row] * (high == length)
                y[row, low:high, 0] = segment(x[row, low:high], first, **weights("forward", layer))
                y[row, low:high, 1] = segment(x[row, low:high][::-1], last, **weights("backward", layer))[::-1]
            if length:
                carry[2 * layer : 2 * layer + 2, row] = y[row, length - 1, 0], y[row, 0, 1]
        x = y[..., -1, :].reshape(*x.shape[:2], -1)
    return list(np.moveaxis(carry, -2, 0)), x


@every_library
@pytest.mark.parametrize(("cell", "use_bias"), [("GRU", True), ("GRU", False), ("LSTM", True)])
def test_stack_keeps_segments_apart_in_both_directions(library, cell, use_bias):
    params, apply, weights = make(library, cell, **DEEP, use_bias=use_bias)
    assert len(jax.tree.leaves(params)) == (16 if use_bias else 8)
    x = np.where((np.arange(6) < LENGTHS[:, None])[..., None], X, np.nan)
    start = STARTS[cell]
    got = apply(params, x, initial_carry=start, seq_lengths=LENGTHS, resets=RESETS)
    assert jax.tree.structure(got) == jax.tree.structure((start, x))
    assert_close(got, expected(functools.partial(weights, params), x, start, LENGTHS, RESETS), BOUND)


def test_time_major_with_lists_and_lengths_beyond_32_bits():
    params, apply, weights = make("linen", **DEEP, time_major=True)
    want = expected(functools.partial(weights, params), X, START, LENGTHS, RESETS)
    for lengths in (LENGTHS.tolist(), np.array([2**32, 4, -5, 3])):
        carry, y = apply(params, X.swapaxes(0, 1), initial_carry=START, seq_lengths=lengths, resets=RESETS.T.tolist())
        assert_close((carry, y.swapaxes(0, 1)), want, BOUND)


def test_equinox_layer_under_vmap_with_no_lengths():
    layer, _, weights = make("equinox", **DEEP)
    got = jax.jit(jax.vmap(lambda x, resets: layer(x, resets=resets), out_axes=(1, 0)))(X, RESETS)
    assert_close(got, expected(functools.partial(weights, layer), X, 0 * START, [6] * 4, RESETS), BOUND)


@every_cell
def test_gradients_on_the_kernels_match_xla(cell):
    def gradients(implementation):
        params, apply, _ = make("nnx", cell, bidirectional=True, implementation=implementation)

        def loss(params, x, start):
            results = apply(params, x, initial_carry=start, seq_lengths=LENGTHS, resets=RESETS)
            return sum(jnp.vdot(y, normal(3, *y.shape)) for y in jax.tree.leaves(results))

        return jax.jit(jax.value_and_grad(loss, (0, 1, 2)))(params, X, jax.tree.map(lambda x: x[:2], STARTS[cell]))

    assert_close(gradients("mosaic"), gradients("xla"), BOUND)


@every_library
def test_implementation_and_precision_reach_the_op(library):
    with pytest.raises(NotImplementedError, match="precision"):
        params, apply, _ = make(library, implementation="mosaic", precision="highest")
        apply(params, X)


@every_library
@pytest.mark.parametrize(
    ("options", "stored", "computed"),
    [({"dtype": jnp.bfloat16}, "float32", "bfloat16"), ({"param_dtype": jnp.bfloat16}, "bfloat16", "float32")],
)
def test_dtypes(library, options, stored, computed):
    params, apply, _ = make(library, num_layers=2, **options)
    assert {x.dtype.name for x in jax.tree.leaves(params)} == {stored}
    carry, y = jax.eval_shape(apply, params, X)
    assert (carry.dtype, y.dtype) == (computed, computed)


def test_16_bit_weights_are_drawn_under_strict_promotion():
    with jax.numpy_dtype_promotion("strict"):
        params, _, _ = make("nnx", param_dtype=jnp.bfloat16)
    assert {x.dtype.name for x in jax.tree.leaves(params)} == {"bfloat16"}


@every_library
@pytest.mark.parametrize("rows", [(7,), (2, 3, 7), (0, 7), (2, 0)])
def test_any_batch_shape_and_empty_inputs(library, rows):
    params, apply, _ = make(library, bidirectional=True)
    masks = {"resets": np.zeros(rows), "seq_lengths": np.ones(rows[:-1], int)}
    carry, y = jax.eval_shape(functools.partial(apply, **masks), params, normal(0, *rows, FEATURES))
    assert (carry.shape, y.shape) == ((2, *rows[:-1], HIDDEN), (*rows, 2 * HIDDEN))


@pytest.mark.parametrize(
    ("library", "pattern"),
    [
        ("nnx", "{direction}/{layer}/{name}/value"),
        ("linen", "params/{direction}_{layer}/{name}"),
        ("equinox", "{direction}/{layer}/{name}"),
    ],
)
@pytest.mark.parametrize(("cell", "width"), [("GRU", 12), ("LSTM", 16)])
def test_parameter_paths_never_change(library, pattern, cell, width):
    """Users' checkpoints hold these paths and, in Equinox, depend on their order."""
    leaves = jax.tree.leaves_with_path(make(library, cell, **DEEP)[0])
    directions = ("forward", "backward") if library == "equinox" else ("backward", "forward")
    assert [(jax.tree_util.keystr(path, simple=True, separator="/"), x.shape) for path, x in leaves] == [
        (pattern.format(direction=direction, layer=layer, name=name), shape)
        for direction in directions
        for layer, inputs in enumerate((5, 8))
        for name, shape in [
            ("bias", (width,)),
            ("kernel", (inputs, width)),
            ("recurrent_bias", (width,)),
            ("recurrent_kernel", (4, width)),
        ]
    ]


@every_library
def test_save_and_restore(library, tmp_path):
    params, apply, _ = make(library, **DEEP)
    other = randomised(params, seed=1)
    path = tmp_path / "checkpoint"
    if library == "equinox":
        eqx.tree_serialise_leaves(path, params)
        restored = eqx.tree_deserialise_leaves(path, other)
    else:
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(path, params)
            checkpointer.wait_until_finished()
            restored = checkpointer.restore(path, other)
    if library == "linen":
        assert_same_bits(serialization.from_bytes(other, serialization.to_bytes(params)), params)
    masks = {"initial_carry": START, "seq_lengths": LENGTHS, "resets": RESETS}
    assert_same_bits(apply(restored, X, **masks), apply(params, X, **masks))


def test_a_pickle_that_names_no_cell_is_a_gru():
    layers = [make("equinox", cell)[0] for cell in ("GRU", "LSTM")]
    old = pickle.loads(pickle.dumps(layers))
    del vars(old[0]._stack)["cell"]
    assert [layer._stack for layer in pickle.loads(pickle.dumps(old))] == [layer._stack for layer in layers]


def differ(a, b):
    return not np.allclose(a[1], b[1])


def check_dropout(dropped, again, off, without):
    assert differ(dropped, again) and differ(dropped, off)
    assert_same_bits(off, without)
    assert_same_bits(dropped[0][0], off[0][0])  # The first layer's input is not dropped,
    assert np.all(dropped[1] != 0)  # nor the last layer's output.


def test_nnx_dropout_and_initial_weights():
    layer, plain = (
        pallas_ops.nnx.GRU(FEATURES, HIDDEN, num_layers=2, dropout_rate=rate, rngs=nnx.Rngs(params=0, dropout=1))
        for rate in (0.5, 0)
    )
    check_dropout(layer(X), layer(X), layer(X, deterministic=True), plain(X))
    assert_same_bits(layer(X, rngs=nnx.Rngs(3)), layer(X, rngs=nnx.Rngs(3)))
    assert not differ(nnx.view(layer, deterministic=True)(X), nnx.view(plain, deterministic=True)(X))
    layer.eval()
    assert not differ(layer(X), plain(X))
    layer.train()
    assert differ(layer(X), plain(X))

    first, second = (direction.recurrent_kernel[...] for direction in layer.forward)
    assert_close(first @ first.T, np.eye(HIDDEN), BOUND)
    assert not np.allclose(first, second) and not layer.forward[0].bias[...].any()


def test_linen_dropout():
    variables, without, _ = make("linen", num_layers=2)
    layer = pallas_ops.linen.GRU(HIDDEN, num_layers=2, dropout_rate=0.5)
    dropped = [layer.apply(variables, X, deterministic=False, rngs={"dropout": jax.random.key(i)}) for i in range(2)]
    check_dropout(*dropped, layer.apply(variables, X, deterministic=True), without(variables, X))
    assert not differ(layer.clone(deterministic=True).apply(variables, X), without(variables, X))
    with pytest.raises(ValueError, match="deterministic"):
        layer.apply(variables, X)
    with pytest.raises(errors.InvalidRngError):
        layer.apply(variables, X, deterministic=False)


def test_equinox_dropout_and_initial_weights():
    new = functools.partial(pallas_ops.equinox.GRU, FEATURES, HIDDEN, num_layers=2, key=jax.random.key(0))
    layer = new(dropout_rate=0.5)
    without = new()(X)
    check_dropout(*(layer(X, key=jax.random.key(i)) for i in range(2)), layer(X, inference=True), without)
    for off in (eqx.nn.inference_mode(layer), eqx.nn.inference_mode(new()), new(dropout_rate=0.5, inference=True)):
        assert not differ(off(X), without)
    with pytest.raises(RuntimeError, match="key"):
        layer(X)

    values = np.concatenate([np.ravel(x) for x in jax.tree.leaves(layer.forward)])
    assert 0.9 < np.abs(values).max() * HIDDEN**0.5 <= 1 and len(np.unique(values)) == len(values)


def test_equinox_drops_at_the_rate_that_the_layer_holds():
    """The rate is a leaf, which `tree_at` or a checkpoint may change, and which `jax.jit` traces."""
    new = functools.partial(pallas_ops.equinox.GRU, FEATURES, HIDDEN, num_layers=2, key=jax.random.key(0))
    changed = eqx.tree_at(lambda layer: layer.dropout.p, new(dropout_rate=0.5), 0.25)

    def run(layer):
        return layer(X, key=jax.random.key(1), inference=False)

    want = run(new(dropout_rate=0.25))
    assert_same_bits(run(changed), want)
    assert_close(jax.jit(run)(changed), want, BOUND)


def with_dropout(library, rate, x):
    """The outputs of a new layer, in training."""
    options = {"num_layers": 2, "dropout_rate": rate, "param_dtype": x.dtype}
    key = jax.random.key(0)
    if library == "nnx":
        return pallas_ops.nnx.GRU(FEATURES, HIDDEN, **options, rngs=nnx.Rngs(0))(x)[1]
    if library == "linen":
        return pallas_ops.linen.GRU(HIDDEN, **options, deterministic=False).init_with_output(key, x)[0][1]
    return pallas_ops.equinox.GRU(FEATURES, HIDDEN, **options, key=key)(x, key=key)[1]


@every_library
def test_dropout_rates_at_the_edge(library):
    assert (jax.grad(lambda x: with_dropout(library, 1.0, x).sum())(X) == 0).all()
    for rate in (np.float32(0.2), np.float64(0.2)):
        assert jax.eval_shape(functools.partial(with_dropout, library, rate), X.astype("bfloat16")).dtype == "bfloat16"


@every_library
@pytest.mark.slow
def test_dropout_under_explicit_axes(library):
    run = jax.jit(functools.partial(with_dropout, library, 0.5))
    want = run(X)
    with jax.set_mesh(jax.make_mesh((4,), ("d",), devices=jax.devices("cpu"))):
        assert_close(run(jax.device_put(X, jax.P("d"))), want, BOUND)


@pytest.mark.parametrize(
    "lengths",
    [
        [sys.maxsize, 4, -sys.maxsize, 3],
        np.array([2**32, 4, 0, 3]),
        jnp.array([2**31 + 1, 4, 0, 3], "uint32"),
        jnp.array([255, 4, 0, 3], "uint8"),
        jnp.array([6, 4, -1, 3], "int16"),
    ],
    ids=["list", "int64", "uint32", "uint8", "int16"],
)
@pytest.mark.parametrize(
    "resets", [RESETS * 2**32, RESETS * 1e-60, (RESETS * 2**32).tolist()], ids=["int", "float", "list"]
)
def test_masks_of_any_type_in_both_directions(lengths, resets):
    params, apply, _ = make("equinox", bidirectional=True)
    want = apply(params, X, initial_carry=START[:2], seq_lengths=LENGTHS, resets=RESETS)
    with jax.numpy_dtype_promotion("strict"):
        assert_close(apply(params, X, initial_carry=START[:2], seq_lengths=lengths, resets=resets), want, 1e-6)


@every_library
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"hidden": 0}, ValueError, "hidden_features must be a positive int, but got 0"),
        ({"num_layers": 1.5}, ValueError, "num_layers must be a positive int, but got 1.5"),
        ({"dropout_rate": 2}, ValueError, "dropout_rate must be a number from 0 to 1, but got 2"),
        ({"bidirectional": "no"}, TypeError, "bidirectional must be True or False"),
        ({"dtype": jnp.int32}, TypeError, "dtype must be a real floating-point dtype, but got int32"),
        ({"implementation": "cudnn"}, ValueError, "implementation must be"),
    ],
)
def test_bad_settings(library, options, error, message):
    with pytest.raises(error, match=message):
        make(library, **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[..., :3]}, ValueError, r"in_features=5 features, but has shape \(4, 6, 3\)"),
        ({"x": X[0, 0]}, ValueError, "x needs a time axis"),
        ({"x": X.astype(int)}, TypeError, "x must have a real floating-point dtype"),
        ({"x": X, "initial_carry": START[0]}, ValueError, r"which is \(2, 4, 4\).*but got \(4, 4\)"),
        ({"x": X, "resets": RESETS.T}, ValueError, r"resets must have shape \(4, 6\)"),
        ({"x": X, "resets": RESETS, "seq_lengths": [1]}, ValueError, r"seq_lengths must have shape \(4,\)"),
    ],
)
def test_bad_input(arguments, error, message):
    params, apply, _ = make("equinox", bidirectional=True, dtype=jnp.bfloat16)
    with pytest.raises(error, match=message):
        apply(params, **arguments)


def test_one_array_as_the_carry_of_an_lstm():
    params, apply, _ = make("linen", "LSTM", bidirectional=True)
    with pytest.raises(ValueError, match=r"must be the pair \(c, h\), but got an array of shape \(2, 4, 4\)"):
        apply(params, X, initial_carry=START[:2])


def test_a_new_equinox_lstm_has_the_range_of_its_cell():
    layer = pallas_ops.equinox.LSTM(FEATURES, HIDDEN, key=jax.random.key(0))
    assert 0.9 < np.abs(layer.forward[0]["kernel"]).max() * HIDDEN**0.5 <= 1


@pytest.mark.slow
def test_the_libraries_are_imported_only_when_used():
    script = """
import sys, pallas_ops
pallas_ops.convert.gru_from_torch
assert not {"flax", "equinox", "torch", "keras"} & set(sys.modules)
pallas_ops.equinox.GRU
assert "flax" not in sys.modules and not hasattr(pallas_ops, "haiku")
"""
    subprocess.run([sys.executable, "-c", script], check=True)

"""Values and gradients against the float64 oracle, for each kind of plan."""

import dataclasses
import functools

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

import pallas_ops
from pallas_ops._rnn import plan, weight_plan
from pallas_ops._rnn.arguments import UserSequences
from pallas_ops._rnn.arrays import Weights
from pallas_ops._rnn.directions import Direction, run_directions
from pallas_ops._rnn.gru import Gru
from pallas_ops._rnn.kernels import exchange
from pallas_ops._rnn.lstm import Lstm
from tests.rnn import oracle
from tests.support import offline
from tests.support.accuracy import BOUNDS, DTYPES, EXACT_FLOAT32, assert_close, assert_same_bits


@pytest.mark.parametrize(("cell", "dtype"), [("gru", "bfloat16"), ("lstm", "float16")])
@pytest.mark.slow
def test_the_xla_path_as_a_gpu_runs_it_in_16_bits(cell, dtype, monkeypatch):
    """With no input projection, because a CPU's long 16-bit sums are too coarse for its gradient."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    case = oracle.problem(6, 3, 22, dtype, features=None, lengths=True, resets=True, cell=cell)
    assert "optimization_barrier" in oracle.actual.lower(*case, implementation="xla", reverse=True).as_text()
    oracle.check(case, "xla", reverse=True)

    def curvature(args):
        def loss(args):
            return jnp.sum(oracle.layer(args, case[1], implementation="xla")[1].astype(jnp.float32) ** 2)

        return jax.jvp(jax.grad(loss), (args,), (args,))[1]

    wide = jax.tree.map(lambda x: x.astype(np.float32), case[0])
    assert_close(jax.jit(curvature)(case[0]), jax.jit(curvature)(wide), BOUNDS[dtype])


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("implementation", ["mosaic", "xla"])
@oracle.each_cell
def test_every_option_at_once(cell, dtype, implementation):
    case = oracle.problem(5, 11, 70, dtype, lengths=True, resets=True, cell=cell)
    results, grads = oracle.check(case, implementation, reverse=True, time_major=True)
    assert {y.dtype.name for y in jax.tree.leaves((results, grads))} == {dtype}


@pytest.mark.parametrize(
    ("cell", "hidden", "dtype"),
    [("lstm", 200, "bfloat16"), ("gru", 257, "float32"), ("gru", 640, "float16"), ("lstm", 1024, "float32")],
)
@pytest.mark.slow
def test_wide_layers(cell, hidden, dtype):
    oracle.check(oracle.problem(3, 2, hidden, dtype, features=None, lengths=[2, 1, 2], cell=cell))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cell", "dtype", "shape"),
    [
        ("gru", "float32", plan.Shape(unit_warps=2, splits=4, columns=1, through_l2=True)),
        ("lstm", "bfloat16", plan.Shape(unit_warps=2, splits=4, columns=2, through_l2=True)),
        ("gru", "float16", plan.Shape(unit_warps=4, splits=2, columns=2, tiles=2, through_l2=True)),
        ("lstm", "float32", plan.Shape(unit_warps=4, splits=2, columns=1, through_l2=True)),
    ],
)
def test_teams_that_meet_in_l2(monkeypatch, cell, dtype, shape):
    """Enough steps for each buffer's tag to come round again."""
    monkeypatch.setattr(plan, "make_plan", functools.partial(plan.shaped, shape=shape))
    oracle.check(oracle.problem(9, 6, 90, dtype, lengths=True, resets=True, cell=cell))


@pytest.mark.parametrize(("cell", "dtype", "lanes"), [("gru", "bfloat16", 1), ("lstm", "float32", 2)])
def test_blocks_with_fewer_than_four_sequences(monkeypatch, cell, dtype, lanes):
    shape = plan.Shape(unit_warps=4, splits=1, columns=1, quad_lanes=lanes)
    monkeypatch.setattr(plan, "make_plan", functools.partial(plan.shaped, shape=shape))
    oracle.check(oracle.problem(3, 4, 26, dtype, lengths=True, resets=True, cell=cell))


def test_the_interpreter_sees_a_stale_message(monkeypatch):
    """So the test of teams that meet in L2 would fail if the tags did not alternate."""
    shape = plan.Shape(unit_warps=2, splits=4, columns=1, through_l2=True)
    monkeypatch.setattr(plan, "make_plan", functools.partial(plan.shaped, shape=shape))
    monkeypatch.setattr(exchange, "_tag", lambda step: np.uint32(1))
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(Exception, match="a message was stale"):
        oracle.check(oracle.problem(1, 4, 11))


@pytest.mark.parametrize(
    ("hidden", "dtype", "changes"),
    [
        (64, "float32", {"columns": 2}),
        (128, "bfloat16", {"columns": 2, "team": 2, "unit_warps": 4, "splits": 1, "register_fragments": 20}),
        (100, "float32", {"columns": 2, "team": 2, "unit_warps": 4, "splits": 2, "tiles": 2, "stages": 2}),
    ],
)
@oracle.each_cell
@pytest.mark.slow
def test_plans_of_large_batches(monkeypatch, cell, hidden, dtype, changes):
    usual = plan.make_plan
    monkeypatch.setattr(plan, "make_plan", lambda *args, **kw: dataclasses.replace(usual(*args, **kw), **changes))
    oracle.check(oracle.problem(19, 5, hidden, dtype, lengths=True, resets=True, cell=cell))


@pytest.mark.parametrize(
    ("cell", "hidden", "features", "dtype"),
    [
        ("gru", 72, 24, "bfloat16"),
        ("gru", 20, 132, "float32"),
        ("gru", 136, None, "float16"),
        ("lstm", 8, 5, "float32"),
    ],
)
@pytest.mark.slow
def test_the_weight_gradients_kernel(monkeypatch, cell, hidden, features, dtype):
    monkeypatch.setattr(weight_plan, "_LEAST_POSITIONS", 0)
    monkeypatch.setattr(weight_plan, "_LEAST_ITERATIONS", 1)
    case = oracle.problem(9, 17, hidden, dtype, features=features, lengths=True, cell=cell)
    lowered = offline.lower(lambda *case: oracle.actual(*case, implementation="mosaic"), *case)
    assert offline.kernel_count(lowered) == (5 if dtype == "float32" else 4)
    oracle.check(case)


@pytest.mark.parametrize("without", [(), ("bias",), ("recurrent_bias",)])
@pytest.mark.slow
def test_a_float32_bias_keeps_its_digits_beside_that_kernel(monkeypatch, without):
    """With so few positions XLA adds up the same partial gradients, in float32."""
    args, masks, cotangents = oracle.problem(9, 5, 16, "bfloat16", features=8, without=without)
    biases = {name: args[name].astype(np.float32) for name in args if name.endswith("bias")}
    case = args | biases, masks, cotangents
    _, summed_by_xla = oracle.actual(*case, implementation="mosaic")
    jax.clear_caches()
    monkeypatch.setattr(weight_plan, "_LEAST_POSITIONS", 0)
    lowered = offline.lower(lambda *case: oracle.actual(*case, implementation="mosaic"), *case)
    assert "gru_partials" in lowered.as_text()
    _, gradients = oracle.check(case)
    for name in biases:
        assert_close(gradients[name], summed_by_xla[name], 1e-6)


@pytest.fixture
def projecting(monkeypatch):
    monkeypatch.setattr(plan, "make_plan", plan.projecting)


@pytest.mark.usefixtures("projecting")
@pytest.mark.parametrize(
    ("cell", "hidden", "features", "dtype"),
    [("gru", 128, 128, "float32"), ("lstm", 50, 20, "bfloat16"), ("gru", 31, 72, "float16")],
)
def test_a_projection_inside_the_kernels(cell, hidden, features, dtype):
    case = oracle.problem(9, 4, hidden, dtype, features=features, lengths=True, resets=True, cell=cell)
    oracle.check(case, reverse=cell == "lstm", time_major=hidden == 31)


@pytest.mark.usefixtures("projecting")
@pytest.mark.parametrize(("lengths", "poison"), [([4, 2, 4], np.nan), (None, np.inf)])
def test_a_projection_of_features_of_any_size(lengths, poison):
    """A NaN in the padding reaches nothing, and an infinity saturates the gates."""
    args, masks, _ = case = oracle.problem(3, 4, 60, features=8, lengths=lengths)
    sizes = np.logspace(-15, 15, 8, dtype=np.float32)
    args["x"], args["kernel"] = args["x"] * sizes, args["kernel"] / sizes[:, None]
    args["x"][1, 2, 0] = poison
    with np.errstate(invalid="ignore"):
        assert_close(oracle.layer(args, masks, implementation="mosaic"), oracle.expected(*case)[0], BOUNDS["float32"])


@hypothesis.settings(max_examples=8)
@hypothesis.given(
    batch=st.integers(1, 10),
    steps=st.integers(1, 10),
    hidden=st.integers(3, 140),
    dtype=st.sampled_from(DTYPES),
    features=st.none() | st.integers(1, 9),
    lengths=st.sampled_from([True, None]),
    resets=st.sampled_from([True, None]),
    without=st.sets(st.sampled_from(["bias", "recurrent_bias", "initial_carry"])),
    cell=st.sampled_from(["gru", "lstm"]),
    reverse=st.booleans(),
    time_major=st.booleans(),
)
def test_any_shape_and_options(batch, steps, hidden, dtype, reverse, time_major, **options):
    oracle.check(oracle.problem(batch, steps, hidden, dtype, **options), reverse=reverse, time_major=time_major)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@oracle.each_cell
def test_cotangents_of_any_size(cell, dtype):
    args, masks, cotangents = oracle.problem(3, 6, 66, dtype, cell=cell)
    for scale in (1e-12, 1e8):
        oracle.check((args, masks, jax.tree.map(lambda c, scale=scale: (c * scale).astype(c.dtype), cotangents)))


def test_float32_beyond_the_range_of_float16():
    """Huge states, tiny weights, and gradients that differ by 1e30 between rows and between steps."""
    args, masks, (d_carry, d_outputs) = oracle.problem(3, 6, 66, "float32")
    args["initial_carry"][0] *= 1e7
    args["recurrent_kernel"] *= 1e-7
    d_outputs[1, 1:] *= 1e-30
    d_outputs[2] *= 1e-30
    d_carry[1:] *= 1e-30
    case = args, masks, (d_carry, d_outputs)
    (got, grads), (want, want_grads) = oracle.check(case), oracle.expected(*case)
    for row in range(3):
        assert_close([got[1][row], grads["x"][row, 1:]], [want[1][row], want_grads["x"][row, 1:]], BOUNDS["float32"])


def test_long_memory_in_bfloat16():
    """An update gate of 0.999 is 1 in bfloat16."""
    args, masks, cotangents = oracle.problem(1, 100, 4, "bfloat16")
    args["bias"][4:8] = 7
    oracle.check((args, masks, cotangents))


def test_xla_sums_the_weight_gradient_in_float32():
    args, masks, (d_carry, d_outputs) = oracle.problem(2, 3000, 4, "bfloat16")
    oracle.check((args, masks, (d_carry, np.abs(d_outputs))), "xla")


def test_highest_precision():
    oracle.check(oracle.problem(3, 20, 40), None, precision="highest", bound=EXACT_FLOAT32)


def test_float64():
    with jax.enable_x64():
        args, masks, cotangents = oracle.problem(2, 5, 6, "float64", lengths=True)
        results, _ = oracle.check((args, masks, cotangents), None, bound=1e-12)
    assert results[0].dtype == np.float64


def test_kernels_with_x64_enabled_and_strict_promotion():
    with jax.enable_x64(), jax.numpy_dtype_promotion("strict"):
        oracle.check(oracle.problem(2, 3, 6, lengths=True, resets=True))


@pytest.mark.parametrize("implementation", ["mosaic", "xla"])
def test_mixed_dtypes(implementation):
    args, masks, cotangents = oracle.problem(2, 4, 6)
    args["x"], args["initial_carry"] = args["x"].astype(jnp.bfloat16), args["initial_carry"].astype(jnp.float16)
    (carry, outputs), grads = oracle.check((args, masks, cotangents), implementation)
    assert (carry.dtype, outputs.dtype) == (jnp.float16, jnp.float32)
    assert {name: grad.dtype for name, grad in grads.items()} == {name: x.dtype for name, x in args.items()}


def test_a_float32_carry_continues_a_bfloat16_sequence_exactly():
    args, _, _ = oracle.problem(2, 6, 8, "bfloat16", features=None)
    args["initial_carry"] = args["initial_carry"].astype(np.float32)
    carry, outputs = oracle.layer(args, {}, implementation="mosaic")
    first, second = np.split(args["input_gates"], 2, axis=1)
    middle, _ = oracle.layer(args | {"input_gates": first}, {}, implementation="mosaic")
    rest = oracle.layer(args | {"input_gates": second, "initial_carry": middle}, {}, implementation="mosaic")
    assert (carry.dtype, outputs.dtype) == (jnp.float32, jnp.bfloat16)
    assert_same_bits(rest, (carry, outputs[:, 3:]))


@oracle.each_cell
@pytest.mark.parametrize("implementation", ["mosaic", "xla"])
def test_saturated_gates_keep_their_gradients_in_bfloat16(cell, implementation):
    """Each element on its own, since a norm would hide the small ones."""
    args, masks, cotangents = oracle.problem(8, 1, 2, "bfloat16", features=None, without=["recurrent_bias"], cell=cell)
    signs = np.sign(args["input_gates"].astype(np.float32))
    args["input_gates"] = (signs * np.repeat([8, 7, 4, 9], 2)[None, None, : signs.shape[-1]]).astype(jnp.bfloat16)
    args["recurrent_kernel"] *= jnp.bfloat16(0.25)
    _, grads = oracle.actual(args, masks, cotangents, implementation=implementation)
    want = oracle.expected(args, masks, cotangents)[1]["input_gates"]
    np.testing.assert_allclose(np.float32(grads["input_gates"]), want, rtol=0.06)


@pytest.mark.parametrize(
    ("dtype", "implementation"), [("float32", "mosaic"), ("float16", "mosaic"), ("float16", "xla")]
)
def test_a_cell_state_of_a_thousand(dtype, implementation):
    args, masks, cotangents = oracle.problem(3, 12, 6, dtype, cell="lstm")
    args["initial_carry"][0][:] = 1000
    oracle.check((args, masks, cotangents), implementation)


@oracle.each_cell
@pytest.mark.parametrize("implementation", ["mosaic", "xla"])
@pytest.mark.slow
def test_both_directions_share_their_launches(cell, implementation):
    cases = [oracle.problem(3, 5, 6, lengths=True, resets=True, seed=seed, cell=cell) for seed in range(2)]
    every = [args for args, _, _ in cases]
    x = every[1]["x"] = every[0]["x"]

    def both(implementation, x, every):
        calls = []
        for reverse, (args, (_, masks, _)) in enumerate(zip(every, cases, strict=True)):
            weights = Weights(*(args[name] for name in Weights._fields[:4]))
            calls.append(Direction(UserSequences(x, args["initial_carry"], *masks.values()), weights, bool(reverse)))
        return tuple(run_directions({"gru": Gru, "lstm": Lstm}[cell](), calls, False, None, implementation))

    def joined(results):
        return [tuple(jax.tree.leaves(carry)) for carry, _ in results], np.concatenate([y for _, y in results], -1)

    def run(implementation, every):
        results, pull_back = jax.vjp(functools.partial(both, implementation), x, every)
        return results, pull_back(joined([case[2] for case in cases]))

    results, gradients = zip(*(oracle.expected(*case, reverse) for reverse, case in enumerate(cases)), strict=True)
    want = joined(results), (sum(own.pop("x") for own in gradients), list(gradients))
    every = [{name: value for name, value in args.items() if name != "x"} for args in every]
    forced = functools.partial(run, implementation)
    assert_close(jax.jit(forced)(every), want, BOUNDS["float32"])
    assert offline.kernel_count(offline.lower(forced, every)) == (3 if implementation == "mosaic" else 0)
    # None finds only at lowering that it has no GPU.
    with offline.as_on_h100(), jax.default_device(jax.devices("cpu")[0]):
        assert_close(jax.jit(functools.partial(run, None))(every), want, BOUNDS["float32"])


@pytest.mark.usefixtures("projecting")
@pytest.mark.parametrize("rest", [1, 0])
def test_a_projection_beside_one_huge_recurrent_weight(rest):
    """Its gate is saturated, but for the first step, where the state is zero."""
    args, _, _ = case = oracle.problem(3, 4, 20, features=8, without=["initial_carry"])
    args["recurrent_kernel"] *= rest
    args["recurrent_kernel"][3, 5] = 1e12
    oracle.check(case)


@pytest.mark.slow
def test_a_float16_gradient_that_passes_through_the_l2_cache_can_vanish():
    arrays, masks, (d_carry, d_outputs) = oracle.problem(1, 32, 256, "float16", features=None)
    arrays["recurrent_kernel"] *= 2
    cotangents = (d_carry.astype(np.float32) * 3e-6).astype(np.float16), np.zeros_like(d_outputs)
    with pallas_ops.options(card="A100"):
        _, gradients = oracle.actual(arrays, masks, cotangents, implementation="mosaic")
    by_step = np.abs(np.asarray(gradients["input_gates"][0], np.float64)).mean(-1)
    assert by_step[0] < 1e-8 < by_step[-1]

"""Values and gradients against the float64 oracle, for each kind of plan."""

import dataclasses

import hypothesis
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import strategies as st

from pallas_ops._gru import plan
from tests.gru import oracle
from tests.support.accuracy import BOUNDS, DTYPES, EXACT_FLOAT32, assert_close, assert_same_bits


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_xla_path_as_a_gpu_runs_it_in_16_bits(dtype, monkeypatch):
    """With no input projection, because a CPU's long 16-bit sums are too coarse for its gradient."""
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    case = oracle.problem(6, 3, 22, dtype, features=None, lengths=True, resets=True)
    assert "optimization_barrier" in oracle.actual.lower(*case, implementation="xla", reverse=True).as_text()
    oracle.check(case, "xla", reverse=True)

    def curvature(args):
        def loss(args):
            return jnp.sum(oracle.layer(args, case[1], implementation="xla")[1].astype(jnp.float32) ** 2)

        return jax.jvp(jax.grad(loss), (args,), (args,))[1]

    wide = jax.tree.map(lambda x: x.astype(np.float32), case[0])
    assert_close(jax.jit(curvature)(case[0]), jax.jit(curvature)(wide), BOUNDS[dtype])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("implementation", ["mosaic", "xla"])
def test_every_option_at_once(dtype, implementation):
    case = oracle.problem(5, 11, 70, dtype, lengths=True, resets=True)
    results, grads = oracle.check(case, implementation, reverse=True, time_major=True)
    assert {y.dtype.name for y in jax.tree.leaves((results, grads))} == {dtype}


@pytest.mark.parametrize(
    ("hidden", "dtype"), [(200, "bfloat16"), (257, "float32"), (640, "float16"), (1024, "float32")]
)
def test_wide_layers(hidden, dtype):
    oracle.check(oracle.problem(3, 3, hidden, dtype, features=None, lengths=[3, 2, 3]))


@pytest.mark.parametrize(
    ("hidden", "dtype", "changes"),
    [
        (64, "float32", {"columns": 2}),
        (128, "bfloat16", {"columns": 2, "cluster": 2, "unit_warps": 4, "splits": 1, "held": 20}),
        (100, "float32", {"columns": 2, "cluster": 2, "unit_warps": 4, "splits": 2, "tiles": 2}),
    ],
)
def test_plans_of_large_batches(monkeypatch, hidden, dtype, changes):
    usual = plan.make_plan
    monkeypatch.setattr(plan, "make_plan", lambda *args, **kw: dataclasses.replace(usual(*args, **kw), **changes))
    oracle.check(oracle.problem(19, 5, hidden, dtype, lengths=True, resets=True))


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
    reverse=st.booleans(),
    time_major=st.booleans(),
)
def test_any_shape_and_options(batch, steps, hidden, dtype, reverse, time_major, **options):
    oracle.check(oracle.problem(batch, steps, hidden, dtype, **options), reverse=reverse, time_major=time_major)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_cotangents_of_any_size(dtype):
    args, masks, cotangents = oracle.problem(3, 6, 66, dtype)
    for scale in (1e-12, 1e8):
        oracle.check((args, masks, tuple((c * scale).astype(c.dtype) for c in cotangents)))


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
    """An update gate of 0.999 is 1 in bfloat16, so the kernel saves its complement."""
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

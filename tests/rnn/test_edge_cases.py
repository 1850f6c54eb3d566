"""Inputs that have broken recurrent layers elsewhere, on both paths."""

import jax
import numpy as np
import pytest

import pallas_ops
from tests.rnn import oracle
from tests.support.accuracy import BOUNDS, assert_close, assert_same_bits

pytestmark = pytest.mark.parametrize("implementation", ["mosaic", "xla"])


def ragged(lengths, cell, **options):
    """One shape for several tests, so that it is compiled once."""
    resets = np.zeros((len(lengths), 5), bool)
    return oracle.problem(len(lengths), 5, 6, lengths=lengths, resets=resets, cell=cell, **options)


def row(tree, number):
    return jax.tree.map(lambda array: array[number], tree)


@oracle.each_cell
@pytest.mark.parametrize("lengths", [[0, 5], [0, 0]])
def test_length_zero(implementation, cell, lengths):
    args, _, (d_carry, _) = case = ragged(lengths, cell)
    (carry, outputs), grads = oracle.check(case, implementation)
    assert_same_bits(row((carry, grads["initial_carry"]), 0), row((args["initial_carry"], d_carry), 0))
    assert not outputs[0].any()


@oracle.each_cell
def test_lengths_are_clamped(implementation, cell):
    assert_same_bits(*(oracle.check(ragged(n, cell), implementation) for n in ([-3, 99], [0, 5])))


@oracle.each_cell
def test_nan_in_the_padding(implementation, cell):
    runs = []
    for filler in (np.nan, 0):
        args, masks, cotangents = ragged([3, 5], cell)
        args["x"][0, 3:] = cotangents[1][0, 3:] = masks["resets"][0, 3:] = filler
        runs.append(oracle.check((args, masks, cotangents), implementation))
    assert_same_bits(*runs)


def test_reverse_starts_at_each_rows_last_valid_step(implementation):
    oracle.check(ragged([4, 5, 1], "lstm"), implementation, reverse=True)


def test_no_initial_carry_is_zeros(implementation):
    args, masks, cotangents = ragged([5, 5], "gru", without=["initial_carry"])
    implicit, _ = oracle.check((args, masks, cotangents), implementation)
    explicit, _ = oracle.check((args | {"initial_carry": np.zeros((2, 6), "f")}, masks, cotangents), implementation)
    assert_close(implicit, explicit, 1e-6)


@oracle.each_cell
def test_a_reset_starts_afresh_and_stops_gradients(implementation, cell):
    args, masks, cotangents = ragged([5, 5], cell)
    masks["resets"][:, 2] = True
    cotangents[1][:, :2] = 0
    (_, outputs), grads = oracle.check((args, masks, cotangents), implementation)
    fresh = {name: value for name, value in args.items() if name != "initial_carry"} | {"x": args["x"][:, 2:]}
    (_, want), _ = oracle.expected(fresh, {}, (cotangents[0], cotangents[1][:, 2:]))
    assert_close(outputs[:, 2:], want, BOUNDS["float32"])
    assert not grads["x"][:, :2].any() and not np.any(grads["initial_carry"])


def test_any_number_but_zero_resets(implementation):
    oracle.check(oracle.problem(2, 4, 6, resets=[[0, 0, 2.5, 0]] * 2), implementation)


@oracle.each_cell
def test_a_reset_clears_nan(implementation, cell):
    args, masks, cotangents = ragged([5, 5], cell)
    masks["resets"][:, 2] = True
    (_, clean), _ = oracle.check((args, masks, cotangents), implementation)
    args["x"][0, 0] = np.nan
    for state in jax.tree.leaves(args["initial_carry"]):
        state[1] = np.inf
    (_, outputs), _ = oracle.actual(args, masks, cotangents, implementation=implementation, reverse=False)
    assert_close(outputs[:, 2:], clean[:, 2:], 1e-6)


@oracle.each_cell
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_nan_stays_in_its_row(implementation, cell, poison):
    args, masks, cotangents = ragged([5, 5], cell)
    clean = oracle.check((args, masks, cotangents), implementation)
    args["x"][0, 1] = jax.tree.leaves(args["initial_carry"])[-1][0, 0] = cotangents[1][0, 2] = poison
    poisoned = oracle.actual(args, masks, cotangents, implementation=implementation, reverse=False)
    assert_same_bits(*(row((results, g["x"], g["initial_carry"]), 1) for results, g in (poisoned, clean)))


@pytest.mark.parametrize(
    ("cell", "batch", "steps", "hidden"), [("lstm", 1, 1, 4), ("gru", 2, 5, 1), ("lstm", 3, 4, 13)]
)
def test_small_and_odd_sizes(implementation, cell, batch, steps, hidden):
    oracle.check(oracle.problem(batch, steps, hidden, cell=cell), implementation)


def test_saturated_gates(implementation):
    args, masks, cotangents = oracle.problem(2, 4, 6, features=None)
    args["input_gates"] = 100 * np.sign(args["input_gates"])
    results, grads = oracle.actual(args, masks, cotangents, implementation=implementation)
    assert_close(results, oracle.expected(args, masks, cotangents)[0], 1e-6)
    assert all(np.isfinite(grad).all() for grad in grads.values())
    assert np.abs(grads["input_gates"]).max() < 1e-5


@oracle.each_cell
@pytest.mark.parametrize(("batch", "steps", "features"), [(0, 3, 7), (2, 0, 7), (2, 3, 0)])
def test_empty_axes(implementation, cell, batch, steps, features):
    case = oracle.problem(batch, steps, 4, features=features, lengths=True, resets=True, cell=cell)
    oracle.check(case, implementation)


@pytest.mark.parametrize("batch_shape", [(), (2, 3)])
def test_any_number_of_batch_axes(implementation, batch_shape):
    args, masks, _ = case = oracle.problem(int(np.prod(batch_shape)), 4, 6, lengths=True, resets=True, seed=3)

    def unfold(array, time_major=False):
        array = array.reshape(batch_shape + array.shape[1:])
        return np.moveaxis(array, len(batch_shape), 0) if time_major else array

    results = pallas_ops.gru(
        **args | {"x": unfold(args["x"], True), "initial_carry": unfold(args["initial_carry"])},
        seq_lengths=unfold(masks["seq_lengths"]).tolist(),
        resets=unfold(masks["resets"], True),
        time_major=True,
        implementation=implementation,
    )
    assert_close(results, jax.tree.map(unfold, oracle.expected(*case)[0], (False, True)), BOUNDS["float32"])


@pytest.mark.parametrize("logit", [8.0, 12.0, 17.0])
def test_an_update_gate_near_one_does_not_cancel(implementation, logit):
    """The kernels do not offer "highest", and have their own bound."""
    precision, bound = ("highest", 2e-5) if implementation == "xla" else (None, BOUNDS["float32"])

    def output(gates):
        return pallas_ops.gru_scan(gates, np.zeros((1, 3)), precision=precision, implementation=implementation)[0][0]

    got, grad = jax.value_and_grad(output)(np.array([[0, logit, 1]], np.float32))
    want = np.tanh(1) / (1 + np.exp(logit))
    assert_close([got, grad[0, 1]], [want, -want / (1 + np.exp(-logit))], bound)


def tiny_inputs(args, masks):
    args["x"] *= 1e-12


def huge_carry_before_a_reset(args, masks):
    args["initial_carry"] = jax.tree.map(lambda state: np.full_like(state, 1e12), args["initial_carry"])
    masks["resets"][:, 0] = True


def one_huge_weight(args, masks):
    args["recurrent_kernel"][3, 5] = 1e12


@oracle.each_cell
@pytest.mark.parametrize("spoil", [tiny_inputs, huge_carry_before_a_reset, one_huge_weight])
def test_float32_values_of_any_size(implementation, cell, spoil):
    args, masks, _ = case = ragged([5, 5], cell, without=["bias", "recurrent_bias"])
    if spoil is tiny_inputs:
        args["initial_carry"] = jax.tree.map(np.zeros_like, args["initial_carry"])
    spoil(args, masks)
    oracle.check(case, implementation)


@pytest.mark.parametrize("size", [0, 1e-2])
def test_a_float16_lstm_with_a_huge_cell_state(implementation, size):
    args, masks, (d_carry, d_outputs) = oracle.problem(2, 5, 6, "float16", cell="lstm")
    args["initial_carry"] = np.full((2, 6), 1e6, np.float32), args["initial_carry"][1].astype(np.float32)
    d_carry = size * d_carry[0].astype(np.float32), d_carry[1].astype(np.float32)
    oracle.check((args, masks, (d_carry, d_outputs)), implementation)

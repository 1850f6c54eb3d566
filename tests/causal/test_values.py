"""Values and gradients against float64, with the edge cases."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import causal_conv1d
from pallas_ops._causal import op, plan
from pallas_ops._core.card import CARDS
from tests.causal.oracle import Layer, expected
from tests.support.accuracy import assert_same_bits

both_paths = pytest.mark.parametrize("implementation", ["mosaic", "xla"])
PLAIN = {"bias": False, "carry": False, "segment": 0, "lengths": False}
PACKED = Layer((6, 37, 6))  # Several tests share its compiled program.
RESET = dataclasses.replace(PACKED, resets=True)
LAYERS = {
    "everything": PACKED,
    "resets": RESET,
    "plain": Layer((2, 50, 8), 3, "bfloat16", silu=False, **PLAIN),
    "one tap": Layer((3, 9, 3), 1, "float16"),
    "fewer steps than the carry": Layer((5, 2, 5), 8, segment=6),
    "narrower inputs": Layer((2, 3, 4), 2, x_dtype="bfloat16", lengths=False),
}


@both_paths
@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, implementation):
    LAYERS[name].check(implementation=implementation)


def test_a_thread_with_several_rows(monkeypatch):
    planned_rows = set()

    def few_threads(*args, backward):
        rows = 2 if backward else 1
        planned_rows.add(rows)
        return dataclasses.replace(plan.choose(*args, backward=backward), strip=2, chunk=2, rows=rows)

    monkeypatch.setattr(op, "choose", few_threads)
    Layer((5, 7, 2), silu=False).check()
    assert planned_rows == {1, 2}


@both_paths
def test_boundaries_at_the_ends(implementation):
    ids = np.ones((6, 37), np.int32)
    ids[0] = np.arange(37)
    ids[1, 35:] = 2
    ids[2, 36:] = 2
    ids[3, 35] = 2
    ids[4, 1:] = 2
    ids[5, 1] = 2
    for lengths in ([37] * 6, [0, 36, 99, -1, 2, 3]):
        PACKED.check(PACKED.arrays()._replace(constants=(ids, np.int32(lengths))), implementation)


@both_paths
def test_resets_at_the_ends_and_in_the_padding(implementation):
    resets = np.zeros((6, 37), bool)
    resets[0] = True
    resets[[1, 2, 3, 3, 4, 5], [35, 36, 0, 35, 0, 1]] = True
    for lengths in ([37] * 6, [0, 36, 36, 0, 1, 2]):
        RESET.check(RESET.arrays()._replace(constants=(resets, np.int32(lengths))), implementation)


@both_paths
def test_a_reset_at_step_0_drops_even_a_carry_of_nan(implementation):
    arrays = RESET.arrays()
    x, carry = arrays.data
    resets, _ = arrays.constants
    resets[:, 0] = True
    arrays = arrays._replace(constants=(resets, np.int32([37, 1, 2, 3, 4, 20])))
    got = RESET.passes(arrays._replace(data=(x, carry * np.nan)), implementation)
    RESET.assert_close(got, expected(*arrays, silu=True))


@both_paths
def test_nan_stays_in_its_segment_and_in_the_padding(implementation):
    ids = np.tile(np.int32(np.arange(37) // 8 == 1), (6, 1))
    lengths = np.int32([37, 30, 17, 18, 16, 0])
    clean = PACKED.arrays()._replace(constants=(ids, lengths))
    padding = np.arange(37) >= lengths[:, None]

    def with_nan(where):
        x, d_outputs = (np.where(where[..., None], np.nan, a) for a in (clean.data[0], clean.cotangents[1]))
        arrays = clean._replace(data=(x, clean.data[1]), cotangents=(clean.cotangents[0], d_outputs))
        return jax.device_get(PACKED.passes(arrays, implementation))

    def others(results):
        (carry, outputs), ((d_x, d_initial), _) = results
        return carry[lengths != 16], outputs[(ids == 0) | padding], d_x[(ids == 0) | padding], d_initial

    want = with_nan(padding & False)
    assert_same_bits(with_nan(padding), want)
    np.testing.assert_equal(others(with_nan(ids == 1)), others(want))


@both_paths
@pytest.mark.parametrize("scale", [1e-12, 1e8])
def test_scaled_cotangents_and_a_saturated_activation(scale, implementation):
    data, (kernel, bias), masks, cotangents = arrays = PACKED.arrays()
    cotangents = tuple(np.float32(scale) * cotangent for cotangent in cotangents)
    PACKED.check(type(arrays)(data, (kernel * 50, bias), masks, cotangents), implementation)


@both_paths
def test_a_piece_may_start_a_segment(implementation):
    x = np.float32([[1], [2], [3], [4]])
    kernel = np.ones((2, 1), "f")
    resets = np.array([1, 0, 1, 0])
    carry, first = causal_conv1d(x[:2], kernel, resets=resets[:2], implementation=implementation)
    _, second = causal_conv1d(x[2:], kernel, initial_carry=carry, resets=resets[2:], implementation=implementation)
    assert np.concatenate([first, second]).ravel().tolist() == [1, 3, 3, 7]


@both_paths
def test_pieces_give_the_whole(implementation):
    """Row 0 is one segment, and the others have a reset at each step in turn."""
    layer = Layer((9, 8, 2), lengths=False, silu=False, resets=True)
    resets = np.eye(9, 8, -1, dtype=bool)
    arrays = layer.arrays()._replace(constants=(resets, None))

    def in_pieces(data, weights):
        x, carry = data
        pieces = []
        for start, stop in itertools.pairwise([0, 1, 3, 8]):
            masks = resets[:, start:stop], None
            carry, outputs = layer.function((x[:, start:stop], carry), weights, masks, implementation)
            pieces.append(outputs)
        return carry, jnp.concatenate(pieces, 1)

    @jax.jit
    def passes():
        results, pull_back = jax.vjp(in_pieces, *arrays[:2])
        return results, pull_back(arrays.cotangents)

    layer.assert_close(passes(), expected(*arrays, silu=False))


@pytest.mark.parametrize("argument", range(4), ids=["x", "initial_carry", "kernel", "bias"])
def test_one_gradient_alone(argument):
    layer = Layer((2, 2, 1), 2, silu=False, segment=0, lengths=False)
    arrays = layer.arrays()
    leaves, tree = jax.tree.flatten(arrays[:2])

    def function(moving):
        given = tree.unflatten([*leaves[:argument], moving, *leaves[argument + 1 :]])
        return layer.function(*given, arrays.constants, "mosaic")

    got = jax.jit(lambda: jax.vjp(function, leaves[argument])[1](arrays.cotangents))()
    layer.assert_close(got, jax.tree.leaves(expected(*arrays, silu=False)[1])[argument])


@pytest.mark.parametrize("shape", [(0, 5, 4), (2, 0, 4), (2, 5, 0)])
@pytest.mark.parametrize("resets", [False, True], ids=["ids", "resets"])
def test_empty(shape, resets):
    Layer(shape, resets=resets).check()


@pytest.mark.parametrize("card", CARDS.values(), ids=CARDS)
def test_float32_sums_stay_short_and_partial_sums_small(card):
    float32 = np.dtype(np.float32)
    for shape in [(1, 10**7, 64), (8, 2048, 4352), (10**6, 3, 512), (3000, 700, 1024)]:
        chosen = plan.choose(card, plan.Problem(1, *shape, 4, float32, float32, True, True), backward=True)
        assert 1 <= chosen.rows * chosen.strip <= 512
        assert 5 * chosen.parts < shape[0] * shape[1] / 8

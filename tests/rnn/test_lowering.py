"""What a recurrent layer becomes on a GPU, checked without one."""

import dataclasses
import re

import hypothesis
import jax
import jax.numpy as jnp
import pytest
from hypothesis import strategies as st

import pallas_ops
from pallas_ops._core.card import CARDS, H100, WARPGROUP
from pallas_ops._rnn import plan, weight_plan
from pallas_ops._rnn.gru import Gru
from pallas_ops._rnn.layer import Layer
from pallas_ops._rnn.lstm import Lstm
from tests.support import offline
from tests.support.resources import kernel_resources

pytestmark = pytest.mark.lowering


def types(rows, hidden, dtype):
    shapes = [(*rows, 32), (32, 3 * hidden), (hidden, 3 * hidden), (3 * hidden,), (3 * hidden,)]
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def training(masked=False, **options):
    def run(*args):
        masks = {"seq_lengths": args[0][:, 0, 0].astype(int), "resets": args[0][..., 0] > 0} if masked else {}
        results, pull_back = jax.vjp(lambda *a: pallas_ops.gru(*a, **masks, **options, implementation="mosaic"), *args)
        return pull_back(results)

    return run


@pytest.mark.parametrize(
    ("batch", "hidden", "dtype", "launches"),
    [
        (1, 1, "float16", 2),
        (4096, 128, "bfloat16", 4),
        (4096, 200, "bfloat16", 2),
        (300, 512, "float32", 3),
        (33, 1024, "float32", 3),
    ],
)
@pytest.mark.slow
def test_each_pass_is_one_launch_and_only_a_narrow_layer_adds_two_for_its_weights(batch, hidden, dtype, launches):
    """float32 adds another, for states that do not fit the fixed scale."""
    lowered = offline.lower(training(masked=True), *types((batch, 100), hidden, dtype))
    assert offline.kernel_count(lowered) == launches


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_narrow_layers_kernels_spill_nothing(dtype):
    assert {spilled for _, spilled in kernel_resources(training(), *types((90, 43), 168, dtype))} == {0}


def test_the_program_does_not_grow_with_time():
    short, long = (len(offline.lower(training(), *types((8, t), 32, "bfloat16")).as_text()) for t in (1000, 100_000))
    assert long < 1.1 * short


def test_a_call_that_is_not_differentiated_saves_nothing():
    text = offline.lower(
        lambda *a: pallas_ops.gru(*a, implementation="mosaic"), *types((8, 50), 32, "bfloat16")
    ).as_text()
    (call,) = (line for line in text.splitlines() if "@mosaic_gpu" in line)
    assert re.findall(r"tensor<(\w+)>", call.rpartition("->")[2]) == ["1x8x32xbf16", "1x8x50x32xbf16"]


@pytest.mark.parametrize("time_major", [False, True])
def test_neither_layout_copies_a_sequence(time_major):
    compiled = offline.compile_for(training(time_major=time_major), *types((23, 77), 64, "bfloat16"))
    entry = compiled.as_text().partition("ENTRY")[2]
    moves = re.findall(r"%\w*(?:transpose|copy)\S* = \w+\[([\d,]+)\]", entry)
    assert [shape for shape in moves if re.search(r"\b(77|1771)\b", shape)] == []


def test_the_products_for_the_two_matrices_join_no_sequences():
    def loss(*args):
        return jnp.sum(pallas_ops.lstm(*args, implementation="mosaic")[1] ** 2)

    shapes = (23, 77, 70), (70, 4 * 48), (48, 4 * 48)
    compiled = offline.compile_for(jax.grad(loss, (1, 2)), *(jax.ShapeDtypeStruct(s, "bfloat16") for s in shapes))
    assert not re.findall(r"\[1771,\d+\]\S* concatenate", compiled.as_text())


def test_the_widest_layer_fits_in_registers():
    resources = kernel_resources(training(), *types((32, 41), 1024, "bfloat16"))
    assert len(resources) == 2 and all(spilled <= 64 for _, spilled in resources)


@hypothesis.settings(max_examples=700)
@hypothesis.given(
    st.sampled_from(
        [
            *CARDS.values(),
            dataclasses.replace(H100, multiprocessors=78),
            dataclasses.replace(CARDS["L4"], multiprocessors=10),
        ]
    ),
    st.integers(1, 40),
    st.integers(1, 5000),
    st.integers(1, 512),
    st.sampled_from(["float32", "bfloat16"]),
)
def test_every_plan_can_launch(card, groups, batch, half_hidden, dtype):
    while plan.limit(card, 2 * half_hidden):
        half_hidden //= 2
    sizes = groups, batch, 100, 2 * half_hidden
    layer = Layer((Gru, Lstm)[batch % 2](), *sizes, jnp.dtype(dtype), features=4 * groups)
    for backward in (False, True):
        chosen = plan.make_plan(card, layer, backward=backward)
        assert chosen.padded_hidden >= layer.hidden
        assert not card.lacks(chosen.needs) and chosen.team % chosen.splits == 0
        assert chosen.threads % WARPGROUP == 0 and chosen.fragments % (2 * layer.cell.gates) == 0
    if sums := weight_plan.best(card, layer, True):
        assert not card.lacks(sums.needs) and sums.stages >= 2

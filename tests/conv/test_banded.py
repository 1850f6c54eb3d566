"""The banded kernel: each kind of plan against float64, and the layers for which the planner chooses it."""

import dataclasses
import functools
import math

import jax
import numpy as np
import pytest

import pallas_ops
from pallas_ops._conv import banded, plan
from pallas_ops._conv.banded import candidates
from pallas_ops._conv.banded.plan import BandedPlan
from pallas_ops._conv.family import BOTH, GRADIENT, TARGET, Operands
from pallas_ops._core.card import CARDS, H100
from tests.conv.layers import Layer, all_passes
from tests.support import interpreter, offline
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close, assert_same_bits
from tests.support.data import normal, tiled_noise
from tests.support.resources import kernel_resources

first = functools.partial(Layer, channels_first=True)


def forced(conv, goal, wanted=lambda work: True):
    """The first wanted plan with as many channels as a tile can have, and one block for all of their tiles."""
    card = CARDS["L4"]
    works = (work for tile in candidates.tiles(card, conv, goal) for work in candidates.works(card, tile, goal))
    works = [work for work in works if wanted(work) and candidates.plans(card, work)]
    return BandedPlan(max(works, key=lambda work: work.tile.channels), workers=1)


def run(layer, arrays, *, fused=True, wanted=lambda work: True):
    """Returns `y, (dx, dkernel)`. `wanted` picks the plan that has the kernel gradient."""
    x, kernel, bias, dy = arrays
    conv = layer.forward_pass(x.dtype)
    x, dy = map(layer.stored, (x, dy))
    narrow = dataclasses.replace(conv, is_widened=False)

    @jax.jit
    def passes(x, kernel, bias, dy):
        (y,) = banded.launch(forced(conv, TARGET), Operands(x, kernel, bias))
        if fused:
            return y, *banded.launch(forced(narrow.transposed(), BOTH, wanted), Operands(dy, kernel, cotangent=x))
        (dx,) = banded.launch(forced(narrow.transposed(), TARGET), Operands(dy, kernel))
        return y, dx, *banded.launch(forced(narrow, GRADIENT, wanted), Operands(x, cotangent=dy))

    *images, partials = map(np.asarray, passes(x, kernel, bias, dy))
    y, dx = (np.moveaxis(array[0], 1 if layer.channels_first else -1, -1) for array in images)
    return y, (dx, partials.sum(1).reshape(kernel.shape))


def expected(layer, arrays):
    y, gradients = layer.expected(*arrays)
    return y, gradients[:2]


KINDS = {  # a layer, its dtype, whether one launch gives both gradients, and what that launch's plan must have
    "stacks, in several tiles": (
        Layer((1, 37, 67, 2), (5, 7), padding=((1, 3), (6, 0))),
        "bfloat16",
        True,
        lambda work: work.tile.stack > 1 and min(work.tile.grid[:2]) > 1,
    ),
    "stacks, whose results replace the warp's own cotangents": (
        Layer((2, 37, 9, 8), (4, 7)),
        "bfloat16",
        True,
        lambda work: work.tile.stack > 1 and work.warp_channels > 1 and work.tile.count > 1,
    ),
    "stacks, of several images": (
        Layer((7, 9, 11, 3), (9, 4)),
        "float16",
        False,
        lambda work: work.tile.stack > 1 and 1 < work.tile.images < 7,
    ),
    "several tiles down, with channels to spare": (
        Layer((2, 19, 11, 24), (7, 5)),
        "bfloat16",
        True,
        lambda work: (
            work.tile.rows.count > 1 and work.tile.channels == 16 and work.warp_channels > 1 and work.tile.line.is_flush
        ),
    ),
    "several images, and odd channels": (
        Layer((5, 5, 7, 3), (6, 9), padding=((1, 5), (9, -1))),
        "float16",
        False,
        lambda work: 1 < work.tile.images < 5 and work.line_warps > 1,
    ),
    "rows of taps shared by warps and blocks": (
        Layer((1, 9, 10, 2), (63, 63)),
        "float32",
        False,
        lambda work: work.tap_warps > 1 and work.tap_blocks > 1,
    ),
    "a band down the columns": (
        Layer((1, 70, 5, 2), (15, 2)),
        "bfloat16",
        True,
        lambda work: work.tile.view.is_swapped,
    ),
    "the longest window, with several lines in a row": (
        first((2, 1, 150, 2), (1, 256), padding=((0, 0), (255, 0))),
        "float16",
        True,
        lambda work: work.tile.row_lines > 1,
    ),
    "strides, and tiles across": (
        first((1, 7, 135, 2), (3, 4), strides=(3, 2)),
        "bfloat16",
        False,
        lambda work: True,
    ),
    "both dilations": (
        first((2, 5, 18, 2), (2, 3), lhs_dilation=(2, 3), dilation=(3, 20)),
        "float32",
        False,
        lambda work: True,
    ),
    "a volume, widened": (
        first((2, 5, 4, 8, 2), (3, 2, 3), strides=(2, 1, 1), is_widened=True),
        "bfloat16",
        True,
        lambda work: work.tile.planes.count > 1,
    ),
    "two runs at once, the last of them past the end": (
        Layer((3, 13, 9, 4), (15, 5)),
        "bfloat16",
        True,
        lambda work: work.runs_at_once == 2 and work.tile.lines == 39,
    ),
    "a tile too large for registers": (
        Layer((1, 30, 33, 16), (3, 9)),
        "bfloat16",
        False,
        lambda work: not work.loads_ahead,
    ),
}


@pytest.mark.parametrize(("layer", "dtype", "fused", "wanted"), KINDS.values(), ids=KINDS)
def test_each_kind_of_plan(layer, dtype, fused, wanted):
    arrays = layer.arrays(dtype)
    got, want = run(layer, arrays, fused=fused, wanted=wanted), expected(layer, arrays)
    assert_close(got, want, BOUNDS[dtype])
    if layer.is_widened:
        assert_close(got[0], want[0], EXACT_FLOAT32)


def test_a_narrow_stack_with_a_float32_result():
    layer = Layer((2, 7, 7, 2), (7, 7), is_widened=True)
    x, kernel, bias, dy = layer.arrays("bfloat16")
    stacked = forced(layer.forward_pass("bfloat16"), TARGET, lambda work: work.tile.stack > 1)
    (y,) = jax.jit(functools.partial(banded.launch, stacked))(Operands(x[None], kernel, bias))
    assert_close(y[0], layer.expected(x, kernel, bias, dy)[0], EXACT_FLOAT32)


@pytest.mark.parametrize(
    ("layer", "dtype", "runs", "stack"),
    [
        (Layer((2, 7, 20, 2), (4, 7)), "bfloat16", 1, 1),
        (Layer((2, 14, 20, 2), (4, 7)), "bfloat16", 1, 7),
        (first((2, 7, 20, 2), strides=2), "float32", 1, 1),
        (Layer((2, 26, 20, 2), (4, 7)), "float16", 2, 1),
    ],
)
def test_what_is_not_finite_reaches_only_its_own_windows(layer, dtype, runs, stack):
    x, kernel, bias, dy = layer.arrays(dtype)
    x[0, 3, 9, 0], x[0, 0, 19, 0], dy[0, -2, 4, 0], dy[0, -1, 0, 0] = np.nan, np.inf, -np.inf, np.nan
    y, (dx, dkernel) = run(
        layer, (x, kernel, bias, dy), wanted=lambda work: (work.runs_at_once, work.tile.stack) == (runs, stack)
    )
    with np.errstate(invalid="ignore"):
        want_y, (want_dx, want_dkernel) = expected(layer, (x, kernel, bias, dy))
    for got, want in ((y, want_y), (dx, want_dx)):
        is_finite = np.isfinite(want)
        assert np.isinf(want).any() and is_finite[0, ..., 0].any()
        np.testing.assert_array_equal(got[~is_finite].astype(np.float64), want[~is_finite])
        assert_close(got[is_finite], want[is_finite], BOUNDS[dtype])
    assert_close(dkernel[..., 1], want_dkernel[..., 1], BOUNDS[dtype])


def test_mapped_weights_and_scaled_cotangents_through_the_public_function():
    layer, scales = first((1, 6, 9, 2), (3, 5)), np.float32([1e-12, 1e8])
    *arrays, dy = (normal((2, *shape), "float32", seed) for seed, shape in enumerate(layer.shapes))
    arrays.append(dy * scales.reshape(2, 1, 1, 1, 1))
    interpreter.launches.clear()
    got = jax.jit(functools.partial(all_passes, jax.vmap(layer.function("mosaic"))))(*arrays)
    for copy in range(2):
        own = jax.tree.map(lambda array: np.asarray(array)[copy], (got, arrays))  # noqa: B023
        assert_close(own[0], layer.expected(*own[1]), BOUNDS["float32"])
    assert set(interpreter.launches) == ({"conv_banded"} if jax.default_backend() == "cpu" else set())


LARGE = {
    "13x13": Layer((64, 28, 28, 160), (13, 13)),
    "31x31": Layer((32, 56, 56, 128), (31, 31)),
    "11x11, small images": Layer((128, 14, 14, 384), (11, 11)),
    "27x27, small images": Layer((64, 14, 14, 512), (27, 27)),
    "63x63": Layer((4, 90, 90, 36), (63, 63)),
    "51x5": Layer((64, 56, 56, 96), (51, 5)),
    "100 taps": Layer((8, 1, 4000, 256), (1, 100)),
    "7x7x7": Layer((2, 24, 24, 24, 48), (7, 7, 7)),
    "channels first": first((128, 56, 56, 144)),
    "channels first, strided": first((32, 57, 57, 96), (5, 5), strides=2),
}


def chosen(card, conv):
    backward = plan.backward(card, conv, wants_input=True, wants_kernel=True)
    return [plan.choose(card, conv, TARGET), *filter(None, backward)]


@pytest.mark.parametrize(
    ("layer", "dtype"), list(zip(LARGE.values(), ["bfloat16", "float32"] * 5, strict=True)), ids=LARGE
)
@pytest.mark.parametrize("card", ["H100", "L4"])
def test_it_is_chosen_for_large_windows_and_channels_first(card, layer, dtype):
    for each in chosen(CARDS[card], layer.forward_pass(dtype)):
        assert isinstance(each, BandedPlan) and CARDS[card].lacks(each.needs) is None


def test_it_leaves_small_windows_and_exact_products_to_other_kernels():
    exact = dataclasses.replace(LARGE["13x13"], precision="highest").forward_pass("float32")
    for conv in (exact, Layer((128, 56, 56, 144)).forward_pass("bfloat16")):
        assert not any(isinstance(each, BandedPlan) for each in chosen(H100, conv))


@pytest.mark.lowering
def test_channels_first_compiles_with_no_spills_and_no_transposed_copy():
    x, kernel = (jax.ShapeDtypeStruct(shape, "bfloat16") for shape in ((64, 96, 56, 56), (96, 1, 7, 7)))
    layer = functools.partial(pallas_ops.conv_general_dilated, feature_group_count=96, implementation="mosaic")

    def passes(x, kernel, dy):
        y, pull_back = jax.vjp(lambda x, kernel: layer(x, kernel, (1, 1), "SAME"), x, kernel)
        return y, pull_back(dy)

    resources = kernel_resources(passes, x, kernel, x)
    assert len(resources) >= 2 and not any(spilled for _, spilled in resources)
    assert offline.compile_for(passes, x, kernel, x).memory_analysis().temp_size_in_bytes < math.prod(x.shape) // 4


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("layer", "dtype", "runs"),
    [
        (Layer((3, 13, 11, 23), (13, 15)), "float16", 2),
        (Layer((3, 1, 301, 6), (1, 75)), "float32", 1),
        (first((3, 13, 11, 5), (5, 3), strides=2), "bfloat16", 1),
        (first((2, 5, 7, 9, 3), (3, 3, 3)), "float32", 2),
    ],
)
def test_small_odd_shapes(layer, dtype, runs):
    """Small enough to run under compute-sanitizer."""
    arrays = layer.arrays(dtype)
    got = run(layer, arrays, wanted=lambda work: work.runs_at_once == runs)
    assert_close(got, expected(layer, arrays), BOUNDS[dtype])


@pytest.mark.gpu
@pytest.mark.usefixtures("most_of_the_memory")
@pytest.mark.parametrize(
    ("layer", "dtype"),
    [
        *zip(LARGE.values(), ["float32", "bfloat16"] * 5, strict=True),
        (first((2100, 128, 128, 64)), "bfloat16"),
        (Layer((2100, 128, 128, 64), (9, 9)), "float16"),
    ],
    ids=[*LARGE, "two billion elements, channels first", "two billion elements"],
)
def test_full_size_is_right_and_repeatable(layer, dtype):
    """Checks the last channel of the last image. The other images' cotangents are zero."""

    @jax.jit
    def make():
        *arrays, dy = (tiled_noise(shape, dtype, seed) for seed, shape in enumerate(layer.shapes))
        return *arrays, dy.at[:-1].set(0)

    def sample(arrays):
        is_data = [True, False, False, True, True, True, False, False]
        return [(array[-1:] if flag else array)[..., -1:] for array, flag in zip(arrays, is_data, strict=True)]

    arrays = make()
    once, again = (jax.jit(sample)([*arrays, *jax.tree.leaves(layer.passes("mosaic")(*arrays))]) for _ in range(2))
    assert_close(once[4:], dataclasses.replace(layer, x=once[0].shape).expected(*once[:4]), BOUNDS[dtype])
    assert_same_bits(once, again)

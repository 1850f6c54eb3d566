"""Fixed windows and maxima, over one to three axes: against float64, and against Flax, lax and PyTorch themselves."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen

import pallas_ops
from tests.pool.checks import POOL_BOUNDS, both_paths
from tests.pool.draws import draw_layer
from tests.pool.layers import Layer, slide, with_holes
from tests.support.accuracy import EXACT_FLOAT32, assert_close
from tests.support.data import normal


def both_passes(function, x):
    """With a cotangent of small integers, whose sums are exact in any order."""
    y, pull_back = jax.vjp(function, x)
    return y, pull_back((jnp.arange(y.size) % 7 + 1).astype(y.dtype).reshape(y.shape))[0]


@both_paths
@pytest.mark.parametrize("seed", range(100, 108))
def test_random_layers(seed, implementation):
    draw_layer(np.random.default_rng(seed), large=False).check(implementation)


MAXIMA = {  # the pooled axes, and Flax's arguments
    "a ResNet's": ((9, 8), (3, 3), (2, 2), "SAME"),
    "windows of padding alone": ((4, 5), (2, 2), (1, 2), ((3, 2), (0, 4))),
    "a stride beyond the window": ((41,), (2,), (5,), "SAME_LOWER"),
    "a volume": ((5, 4, 5), (2, 3, 2), (2, 1, 2), "VALID"),
    "over 256 elements": ((21, 26), (19, 17), (2, 9), ((1, 0), (2, 3))),
}


@pytest.mark.parametrize(("channels", "dtype"), [(8, "bfloat16"), (3, "float32")])
@pytest.mark.parametrize("name", MAXIMA)
def test_ties_nan_and_padding_are_laxs(name, channels, dtype):
    """The examples are what a ReLU leaves, that with -inf and NaN in it, and -inf alone. lax runs on the CPU."""
    spatial, *arguments = MAXIMA[name]
    rectified = np.maximum(np.round(normal((*spatial, channels))), 0)
    x = np.stack([rectified, with_holes(rectified), np.full_like(rectified, -np.inf)]).astype(jnp.dtype(dtype))
    with jax.default_device(jax.devices("cpu")[0]):
        want = jax.jit(lambda x: both_passes(lambda x: linen.max_pool(x, *arguments), x))(x)

    def ours(x):
        return pallas_ops.max_pool(x, *arguments, implementation="mosaic")

    got = jax.jit(lambda x: (ours(x), *both_passes(ours, x)))(x)
    assert np.isnan(np.float32(want[0][1])).any()
    for array, expected in zip(got, [want[0], *want], strict=True):
        np.testing.assert_array_equal(np.float32(array), np.float32(expected))


@both_paths
@pytest.mark.parametrize(
    "layer",
    [
        Layer("max", (2, 60, 50, 8), (1, 2), "bfloat16"),
        Layer("max", (3, 1000, 5), (1,), "float16", channels_first=True),
        Layer("max", (2, 1000, 8), (slide(100, 100),)),
    ],
    ids=str,
)
def test_a_nan_is_the_result_of_a_large_window(layer, implementation):
    """The kernels share such a window among threads, and XLA gives it to a library on a CPU."""
    x, cotangent = layer.arrays()
    x.flat[::1777] = np.nan
    layer.check(implementation, (x, cotangent))


@both_paths
def test_negative_padding_crops(implementation):
    Layer("max", (2, 9, 8, 4), (slide(3, 2, -1, 1), slide(2, 1, 0, -2))).check(implementation)


@both_paths
def test_a_maximums_gradient_is_added_in_float32(implementation):
    """One input wins 289 windows, and a bfloat16 sum of ones stalls at 256."""
    layer = Layer("max", (1, 17, 17, 1), (slide(17, 1, 8),) * 2, "bfloat16")
    x, cotangent = (np.ones(shape, jnp.bfloat16) for shape in layer.shapes)
    x[0, 8, 8] = 2
    layer.check(implementation, (x, cotangent))


@both_paths
def test_a_nan_in_a_cotangent_reaches_only_the_maximum(implementation):
    layer = Layer("max", (1, 7, 6, 4), (slide(3, 1, 1),) * 2)
    x, cotangent = layer.arrays()
    cotangent.flat[[40, 77]] = np.nan, np.inf
    layer.check(implementation, (x, cotangent))


@both_paths
@pytest.mark.parametrize(
    ("shape", "dtype", "arguments"),
    [
        ((2, 7, 6, 4), "float32", ((3, 3),)),
        ((7, 6, 3), "bfloat16", ((3, 2), (2, 2), "SAME")),
        ((2, 2, 9, 8), "bfloat16", ((4,), (3,), "SAME", False)),
        ((1, 4, 5, 3, 2), "float32", ((2, 3, 1), (1, 2, 2), ((1, 1), (2, 0), (0, 0)), False)),
        ((2, 3, 4), "float32", ((2,), (2,), ((4, 0),), False)),
        ((2, 3, 4), "float32", ((5,),)),
    ],
)
def test_avg_pool_is_flaxs(shape, dtype, arguments, implementation):
    """In the last two, windows of padding alone are NaN, and no window fits."""
    x = normal(shape, dtype)
    with jax.numpy_rank_promotion("allow"):
        want = jax.jit(lambda x: both_passes(lambda x: linen.avg_pool(x, *arguments), x))(x)
    got = both_passes(lambda x: pallas_ops.avg_pool(x, *arguments, implementation=implementation), x)
    assert [array.dtype for array in got] == [array.dtype for array in want]
    np.testing.assert_array_equal(np.isnan(np.float32(got[0])), np.isnan(np.float32(want[0])))
    assert_close(jax.tree.map(jnp.nan_to_num, got), jax.tree.map(jnp.nan_to_num, want), POOL_BOUNDS[dtype])


@pytest.mark.parametrize("name", ["max_pool", "avg_pool"])
@pytest.mark.parametrize(("dtype", "window"), [("int32", (2, 2)), ("uint8", (2, 2)), ("float32", (2, 1, 2, 2))])
def test_what_the_kernels_refuse_is_still_flaxs(name, dtype, window):
    x = np.abs(normal((3, 3, 3, 3, 2), scale=9)).astype(dtype)
    with pallas_ops.options(card="H100"):
        got = getattr(pallas_ops, name)(x, window, None, "SAME")
    want = getattr(linen, name)(x, window, None, "SAME")
    assert got.dtype == want.dtype
    assert_close(got, want, EXACT_FLOAT32)
    with pytest.raises(NotImplementedError, match=r"int\d+|one to three axes"):
        getattr(pallas_ops, name)(x, window, implementation="mosaic")


@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize(("spatial", "size"), [((17,), 5), ((5, 11), (7, 4)), ((5, 7, 4), (2, None, 3))])
@pytest.mark.slow
def test_adaptive_windows_and_ties_are_pytorchs(kind, spatial, size):
    torch = pytest.importorskip("torch")
    name = f"adaptive_{kind}_pool{len(spatial)}d"
    x = np.round(normal((2, 3, *spatial)))
    ours = functools.partial(getattr(pallas_ops, name), output_size=size, channels_first=True, implementation="mosaic")
    tensor = torch.tensor(x, requires_grad=True)
    y = getattr(torch.nn.functional, name)(tensor, size)
    y.backward((torch.arange(y.numel()) % 7 + 1.0).reshape(y.shape))
    assert_close(both_passes(ours, x), (y.detach().numpy(), tensor.grad.numpy()), EXACT_FLOAT32)

"""The kernels at full size, on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.case import workloads
from tests.causal.oracle import Arrays, Layer, expected
from tests.support.data import normal, tiled_noise

pytestmark = pytest.mark.gpu

WORKLOADS = workloads("causal")


def check_on_device(layer):
    """Checks channels at both ends against float64, and that a second run gives the same bits."""
    types = layer.types()
    narrow = Layer(**vars(layer) | {"shape": (*layer.shape[:2], 1)})
    floats, tree = jax.tree.flatten(types._replace(constants=None))

    def draw(seed, t):
        return tiled_noise(t.shape, t.dtype, seed) if t.ndim == 3 else normal(t.shape, t.dtype, seed, 0.5)

    arrays = jax.jit(lambda: tree.unflatten([draw(*each) for each in enumerate(floats)]))()
    masks = narrow.arrays().constants
    first, second = (layer.passes(arrays._replace(constants=masks)) for _ in range(2))
    assert jax.tree.all(jax.jit(lambda a, b: jax.tree.map(jnp.array_equal, a, b))(first, second))
    ends = jax.jit(lambda tree: jax.tree.map(lambda a: jnp.concatenate([a[..., :5], a[..., -5:]], -1), tree))
    given, got = jax.device_get(ends((arrays, first)))
    layer.assert_close(got, expected(*given._replace(constants=masks), silu=layer.silu))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_workload(name, dtype):
    spec = WORKLOADS[name]
    options = {"silu": spec["silu"], "bias": spec["bias"], "segment": 300 * spec["segments"]}
    check_on_device(Layer(tuple(spec["x"]), spec["taps"], dtype, **options, carry=False, lengths=False))


@pytest.mark.parametrize("shape", [(8, 2048, 4352), (3001, 5, 1024)], ids=str)
@pytest.mark.parametrize("resets", [False, True], ids=["ids", "resets"])
def test_segments_lengths_and_the_carry_together(shape, resets):
    check_on_device(Layer(shape, dtype="bfloat16", segment=7, resets=resets))


@pytest.mark.parametrize(
    "layer",
    [
        Layer((3, 131, 67), 4, "bfloat16"),
        Layer((5, 77, 130), 7, "float16"),
        Layer((2, 301, 36), 3, silu=False, x_dtype="bfloat16"),
        Layer((7, 2, 5), 8),
        Layer((9, 45, 6), 5, resets=True),
        Layer((3, 1, 12), 1, segment=0, lengths=False),
    ],
    ids=lambda layer: str(layer.shape),
)
def test_small_odd_shapes(layer):
    layer.check()


def test_a_long_float32_sum_of_equal_terms():
    layer = Layer((4, 2**16, 2048), 2, silu=False, carry=False, segment=0, lengths=False)

    @jax.jit
    def gradients():
        x = jnp.full(layer.shape, 1.1)
        weights = (jnp.ones((2, 2048)), jnp.ones(2048))
        return layer.passes(Arrays((x, None), weights, (None, None), (x[:, :1], x)))[1][1]

    tap = np.full(2048, np.float64(np.float32(1.1)))
    layer.assert_close(gradients(), (np.outer([2**18 - 4, 2**18], tap**2), 2**18 * tap))


@pytest.mark.parametrize("shape", [(1, 2**15 + 40, 2**16), (9, 2**12, 2**16)], ids=["in a row", "in the batch"])
@pytest.mark.usefixtures("most_of_the_memory")
def test_more_than_two_billion_elements(shape):
    check_on_device(Layer(shape, dtype="bfloat16", segment=50, lengths=False))

"""The kernels compile for an H100."""

import jax
import pytest

from tests.causal.oracle import Layer
from tests.support import offline
from tests.support.resources import kernel_resources

pytestmark = pytest.mark.lowering


@pytest.mark.parametrize(
    "layer", [Layer((3, 2**20, 4096), 4, "bfloat16", resets=True), Layer((8, 2048, 4352), 8)], ids=["huge", "8 taps"]
)
def test_kernels_compile_without_spills(layer):
    assert [spilled for _, spilled in kernel_resources(layer.passes, layer.types())] == [0, 0]


@pytest.mark.parametrize("axis_type", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit], ids=str)
def test_sharded_channels_move_nothing_and_need_little_scratch(axis_type):
    layer = Layer((8, 2048, 4096), 2, "bfloat16", silu=False)
    types = layer.types()
    specs = jax.tree.map(lambda t: jax.P(*[None] * (t.ndim - 1), "d" if t.shape[-1] == 4096 else None), types)
    compiled = offline.compile_for(layer.passes, types, specs=[specs], axis_type=axis_type)
    assert (offline.kernel_count(compiled), offline.collectives(compiled)) == (2, [])
    assert compiled.memory_analysis().temp_size_in_bytes < 8 * 2048 * 1024 * 2 / 8

"""The kernels lower and compile for an H100."""

import functools

import jax
import pytest

from tests.pool.checks import both_passes, pooled_shape
from tests.pool.layers import Layer, slide
from tests.support import offline
from tests.support.resources import kernel_resources

pytestmark = pytest.mark.lowering


def program(shape, size, dtype="bfloat16", channels_first=False):
    types = [jax.ShapeDtypeStruct(s, dtype) for s in (shape, pooled_shape(shape, size, channels_first))]
    return functools.partial(both_passes, size=size, channels_first=channels_first), *types


@pytest.mark.parametrize(
    "arguments",
    [
        ((16, 65, 65, 2048), (6, 6)),
        ((64, 500, 375, 3), (224, 224), "float16"),
        ((16, 2048, 65, 65), (2, 2), "float32", True),
        ((2, 70001, 70001, 1), (40000, 40000)),
        ((1, 9_000_001, 100, 3), (1_000_000, 7)),
        ((1, 4096, 4096, 3), (2, 3), "float32"),
    ],
)
def test_kernels_compile_without_spills(arguments):
    assert [spilled for _, spilled in kernel_resources(*program(*arguments))] == [0, 0]


@pytest.mark.parametrize(
    "layer",
    [
        Layer("max", (128, 112, 112, 64), (slide(3, 2, 1),) * 2, "bfloat16"),
        Layer("max", (64, 20, 20, 512), (slide(5, 1, 2),) * 2, "float16", channels_first=True),
        Layer("max", (64, 40, 40, 512), (slide(9, 1, 4),) * 2, "bfloat16"),
        Layer("max", (2, 200, 200, 64), (1, 2)),
        Layer("avg of inputs", (2, 50, 97, 97, 3), (slide(7, 2, 3),) * 3),
    ],
    ids=str,
)
def test_the_family_compiles_without_spills(layer):
    assert [spilled for _, spilled in kernel_resources(layer.both_passes, *layer.types)] == [0, 0]


def test_a_maximums_only_scratch_is_a_byte_for_each_output():
    layer = Layer("max", (8, 32, 32, 64), (slide(3, 2, 1),) * 2, "bfloat16")
    compiled = offline.compile_for(layer.both_passes, *layer.types, specs=[jax.P("d")] * 2)
    assert (offline.kernel_count(compiled), offline.collectives(compiled)) == (2, [])
    assert compiled.memory_analysis().temp_size_in_bytes <= layer.types[1].size // 4 + 1024


def test_code_does_not_grow_with_the_axes():
    short, long = (len(offline.lower(*program((2, n, n, 8), (m, m))).as_text()) for n, m in ((101, 7), (100003, 7001)))
    assert long < 2 * short


@pytest.mark.parametrize("channels_first", [False, True])
def test_sharded_call_is_two_kernels_and_nothing_else(channels_first):
    arguments = program((8, 24, 13, 16), (7, 7), channels_first=channels_first)
    compiled = offline.compile_for(*arguments, specs=[jax.P("d")] * 2)
    assert offline.kernel_count(compiled) == 2
    assert offline.collectives(compiled) == []
    assert " fusion(" not in compiled.as_text() and compiled.memory_analysis().temp_size_in_bytes == 0


def test_sharded_channels_are_not_gathered():
    compiled = offline.compile_for(*program((2, 13, 13, 64), (7, 7)), specs=[jax.P(None, None, None, "d")] * 2)
    assert (offline.kernel_count(compiled), offline.collectives(compiled)) == (2, [])

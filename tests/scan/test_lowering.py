"""The kernels compile for an H100, and a gradient needs little memory."""

import math

import jax
import pytest

from benchmarks.suites.scan import TABLES
from tests.support import offline
from tests.support.resources import kernel_resources

pytestmark = pytest.mark.lowering

CASES = {case.workload: case for case in TABLES["scan_lanes"] + TABLES["scan_rows"] if not case.variant}


@pytest.mark.parametrize("name", ["mamba", "ctc", *(pytest.param(n, marks=pytest.mark.slow) for n in ("lru", "crf"))])
def test_one_launch_each_way_without_spills(name):
    ours = CASES[name].entries()[0]
    assert [spilled for _, spilled in kernel_resources(ours.function, *ours.inputs.types)] == [0, 0]


@pytest.mark.parametrize("name", ["mingru", "lif"])
def test_scratch_memory_is_a_fraction_of_the_output(name):
    ours = CASES[name].entries()[0]
    compiled = offline.compile_for(ours.function, *ours.inputs.types)
    (output,) = jax.tree.leaves(ours.inputs.types[1])
    assert compiled.memory_analysis().temp_size_in_bytes < math.prod(output.shape) * output.dtype.itemsize / 8

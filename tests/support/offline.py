"""Lowers and compiles for H100s on a machine that has none."""

import contextlib
import functools
import importlib.util
import re
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies

from pallas_ops._core import hopper

_H100 = """platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
gpu_device_info { cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
 threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
 shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
 core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98 memory_bandwidth: 3352320000000
 block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
 l2_cache_size: 52428800 device_memory_size: 84942979072
 registers_per_core_limit: 65536 registers_per_block_limit: 65536 }"""


def lower(function, *args, **jit_options):
    """Lowers for CUDA, which needs nothing but CPU JAX."""
    return jax.jit(function, **jit_options).trace(*args).lower(lowering_platforms=("cuda",))


@functools.cache
def h100s():
    """Four devices to compile for. Skips the test if the compiler is not installed."""
    plugin = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    if not plugin or not (shutil.which("ptxas") or importlib.util.find_spec("nvidia")):
        pytest.skip("compiling for a GPU needs JAX's CUDA plugin and ptxas")
    jax.devices()  # registers the plugin
    return topologies.get_topology_desc(platform="cuda", topology="1x1x4", target_config=_H100).devices


def compile_for_h100(function, *args, specs=None, axis_type=jax.sharding.AxisType.Explicit, **jit_options):
    """Compiles for one H100 or, given a `jax.P` for each array in `args`, for four along the mesh axis "d"."""
    if specs is None:
        mesh, specs = jax.sharding.Mesh(h100s()[:1], ("d",)), jax.tree.map(lambda _: jax.P(), args)
    else:
        mesh = jax.sharding.Mesh(np.array(h100s()), ("d",), axis_types=(axis_type,))

    def placed(x, spec):
        return jax.ShapeDtypeStruct(
            x.shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=jax.NamedSharding(mesh, spec)
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        return lower(function, *jax.tree.map(placed, args, tuple(specs)), **jit_options).compile()


def kernel_count(program):
    """The number of Mosaic GPU calls in a lowered or compiled program."""
    return len(re.findall(r'(?:custom_call @|custom_call_target=")mosaic_gpu', program.as_text()))


def fuses_slices(compiled):
    """Whether XLA hands a kernel a slice of a larger array, to read or to write."""
    fusions = re.findall(r"^%dynamic-slice-fusion.*?^}", compiled.as_text(), re.DOTALL | re.MULTILINE)
    return any("mosaic_gpu" in fusion for fusion in fusions)


def collectives(compiled):
    """The kind of each collective in a compiled program."""
    kinds = "all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute"
    return re.findall(rf" ({kinds})(?:-start)?\(", compiled.as_text())


@contextlib.contextmanager
def pretend_hopper():
    """Makes `implementation=None` choose as it does on an H100."""
    with mock.patch.object(hopper, "is_hopper", lambda device: True):
        yield

"""Lowers and compiles for GPUs on a machine that has none."""

import functools
import importlib.util
import math
import re
import shutil

import jax
import numpy as np
import pytest
from jax.experimental import topologies

import pallas_ops
from pallas_ops._core.card import CARDS, RESERVED_BYTES
from pallas_ops._core.devices import Attribute

_COLLECTIVES = "all-gather|all-to-all|all-reduce|reduce-scatter|collective-permute"


def _description(card):
    major, minor = card.capability
    extension = "feature_extension: ACCELERATED_FEATURES" * (major >= 9)
    return f"""platform_name: "CUDA" device_description_str: "NVIDIA {card.name}"
    gpu_device_info {{ cuda_compute_capability {{ major: {major} minor: {minor} {extension} }}
     threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: {card.resident_threads}
     shared_memory_per_block: 49152 shared_memory_per_block_optin: {card.shared_bytes + RESERVED_BYTES}
     shared_memory_per_core: {card.shared_bytes + 2 * RESERVED_BYTES} l2_cache_size: {card.l2_bytes}
     core_count: {card.multiprocessors} fpus_per_core: 128 clock_rate_ghz: 1.98 memory_bandwidth: 3352320000000
     block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535 device_memory_size: 84942979072
     registers_per_core_limit: 65536 registers_per_block_limit: 65536 }}"""


def lower(function, *args, **jit_options):
    """Lowers for CUDA, which needs nothing but CPU JAX."""
    return jax.jit(function, **jit_options).trace(*args).lower(lowering_platforms=("cuda",))


@functools.cache
def gpus(card="H100"):
    """Four devices to compile for. Skips the test if the compiler is not installed.

    Mosaic GPU keeps to the first architecture that it compiles for, so another card needs another process.
    """
    plugin = any(importlib.util.find_spec(f"jax_cuda{version}_plugin") for version in (12, 13))
    if not plugin or not (shutil.which("ptxas") or importlib.util.find_spec("nvidia")):
        pytest.skip("compiling for a GPU needs JAX's CUDA plugin and ptxas")
    jax.devices()  # registers the plugin
    return topologies.get_topology_desc(
        platform="cuda", topology="1x1x4", target_config=_description(CARDS[card])
    ).devices


def compile_for(function, *args, card="H100", specs=None, axis_type=jax.sharding.AxisType.Explicit, **jit_options):
    """Compiles for one GPU or, given a `jax.P` for each array in `args`, for four along the mesh axis "d"."""
    if specs is None:
        mesh, specs = jax.sharding.Mesh(gpus(card)[:1], ("d",)), jax.tree.map(lambda _: jax.P(), args)
    else:
        mesh = jax.sharding.Mesh(np.array(gpus(card)), ("d",), axis_types=(axis_type,))

    def placed(x, spec):
        return jax.ShapeDtypeStruct(
            x.shape, jax.dtypes.canonicalize_dtype(x.dtype), sharding=jax.NamedSharding(mesh, spec)
        )

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), pallas_ops.options(card=card):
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
    return re.findall(rf" ({_COLLECTIVES})(?:-start)?\(", compiled.as_text())


def moved_bytes(compiled):
    """The size of what the collectives of a compiled program return."""
    results = re.findall(rf" = (.*?) (?:{_COLLECTIVES})(?:-done)?\(", compiled.as_text())
    arrays = (found for text in results for found in re.findall(r"[a-z]+(\d+)\[([\d,]*)\]", text))
    return sum(int(bits) // 8 * math.prod(map(int, filter(None, shape.split(",")))) for bits, shape in arrays)


def as_on_h100():
    """Makes `implementation=None` choose as it does there."""
    return pallas_ops.options(card="H100")


def device(kind, capability, multiprocessors, kib, l2_mib=40, mps=False):
    """What JAX tells of a GPU, and in `driver` what the driver does."""
    driver = {Attribute.L2_BYTES: l2_mib * 2**20, Attribute.RESIDENT_THREADS: 2048, Attribute.MPS_ENABLED: mps}
    limits = {"core_count": multiprocessors, "shared_memory_per_block_optin": kib * 1024, "driver": driver}
    return type("Device", (), {"platform": "gpu", "device_kind": kind, "compute_capability": capability, **limits})()

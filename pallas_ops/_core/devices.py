"""Finds the device that a call will run on, and describes it."""

import ctypes
import enum
import functools
import re

import jax

from pallas_ops._core.card import RESERVED_BYTES, Card
from pallas_ops._core.trees import Arrays

NEED = "the kernels need an NVIDIA GPU of compute capability 8.0 or more"


def device_of(arrays: Arrays) -> jax.Device | None:
    """Where the arrays are or, if they are traced, will be. None if that could be one of several kinds of GPU."""
    for array in arrays:
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.committed:
            return next(iter(array.sharding.addressable_devices))
    default = jax.config.jax_default_device
    local = jax.local_devices()
    kinds = {device.device_kind: device for device in reversed(local)}
    for mesh in (*(jax.typeof(array).sharding.mesh for array in arrays), jax.sharding.get_abstract_mesh()):
        if mesh.abstract_device and mesh.abstract_device.device_kind in kinds:
            return kinds[mesh.abstract_device.device_kind]
    if default is not None:
        return jax.local_devices(backend=default)[0] if isinstance(default, str) else default
    return local[0] if len(kinds) == 1 else None


class Attribute(enum.IntEnum):
    """What the CUDA driver knows of a device and JAX does not tell, by the driver's numbers."""

    L2_BYTES = 38
    RESIDENT_THREADS = 39
    MPS_ENABLED = 133


def ask_driver(device: jax.Device, attribute: Attribute) -> int:
    """JAX has loaded and started the driver by now. A driver that is too old to know the attribute leaves it 0."""
    driver = ctypes.CDLL("libcuda.so.1")
    handle = ctypes.c_int()
    value = ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(handle), device.local_hardware_id)
    driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, handle)
    return value.value


@functools.cache
def card_of(device: jax.Device) -> Card | None:
    """The device's limits, or None if the kernels cannot serve it."""
    found = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
    if not found or (capability := (int(found[1]), int(found[2]))) < (8, 0):
        return None
    return Card(
        name=device.device_kind,
        capability=capability,
        multiprocessors=device.core_count,
        shared_bytes=device.shared_memory_per_block_optin - RESERVED_BYTES,
        resident_threads=ask_driver(device, Attribute.RESIDENT_THREADS),
        l2_bytes=ask_driver(device, Attribute.L2_BYTES),
        is_shared=bool(ask_driver(device, Attribute.MPS_ENABLED)),
    )


def obstacle(device: jax.Device | None) -> str | None:
    """Why the kernels cannot serve what `device_of` found, if they cannot."""
    if device is None:
        return "this machine has GPUs of several kinds, and neither a mesh nor jax.default_device says which is meant"
    if (card := card_of(device)) is None:
        return f"{NEED}, and the device is {device.device_kind}"
    first = card_of(jax.local_devices()[0])
    if first is None or first.capability != card.capability:
        return f"Mosaic GPU compiles for the first GPU's architecture, and {device.device_kind} has another"
    return None

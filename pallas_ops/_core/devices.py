"""Finds the device that a call will run on, and describes it."""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any

import jax

from pallas_ops._core.card import CARDS, RESERVED_BYTES, Card

NEED = "the kernels need an NVIDIA GPU of compute capability 8.0 or more"


def device_of(arrays: Sequence[Any]) -> jax.Device | None:
    """Where the arrays are or, if they are traced, will be. None if that could be one of several kinds of GPU."""
    for array in arrays:
        if isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.committed:
            return next(iter(array.sharding.addressable_devices))
    default, local = jax.config.jax_default_device, jax.local_devices()
    kinds = {device.device_kind: device for device in reversed(local)}
    for mesh in (*(jax.typeof(array).sharding.mesh for array in arrays), jax.sharding.get_abstract_mesh()):
        if mesh.abstract_device and mesh.abstract_device.device_kind in kinds:
            return kinds[mesh.abstract_device.device_kind]
    if default is not None:
        return jax.local_devices(backend=default)[0] if isinstance(default, str) else default
    return local[0] if len(kinds) == 1 else None


@functools.cache
def card_of(device: Any) -> Card | None:
    """The device's limits, or None if the kernels cannot serve it."""
    found = re.fullmatch(r"(\d+)\.(\d+)", getattr(device, "compute_capability", ""))
    if not found or (capability := (int(found[1]), int(found[2]))) < (8, 0):
        return None

    def distance(card: Card) -> tuple[int, ...]:
        pairs = zip((*card.capability, card.multiprocessors), (*capability, device.core_count), strict=True)
        return tuple(abs(a - b) for a, b in pairs)

    # A device does not tell its cache or its threads, which bear on speed alone. The nearest named card does.
    return dataclasses.replace(
        min(CARDS.values(), key=distance),
        name=device.device_kind,
        capability=capability,
        multiprocessors=device.core_count,
        shared_bytes=device.shared_memory_per_block_optin - RESERVED_BYTES,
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

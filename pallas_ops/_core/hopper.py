"""The limits of the one architecture that the kernels have run on, and how to recognise it."""

import jax

WARP = 32
WARPGROUP = 128
MULTIPROCESSORS = 132  # H100 SXM and H200. Plans use it for speed alone: any count gives right results.
SHARED_BYTES = 226 * 1024  # per block, after the 1 KB that Mosaic GPU takes for itself
MAX_CLUSTER = 16


def default_device() -> jax.Device:
    return jax.local_devices()[0]


def is_hopper(device: jax.Device) -> bool:
    return device.platform == "gpu" and getattr(device, "compute_capability", None) == "9.0"

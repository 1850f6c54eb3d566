"""The limits of the one architecture that the kernels have run on, and how to recognise it."""

import jax

from pallas_ops._core.integers import round_up

WARP = 32
WARPGROUP = 128
MULTIPROCESSORS = 132  # H100 SXM and H200. Plans use it for speed alone: any count gives right results.
SHARED_BYTES = 226 * 1024  # per block, after the 1 KB that Mosaic GPU takes for itself
MAX_CLUSTER = 16
VECTOR_BYTES = 16  # the widest access of a thread
LINE_BYTES = 128  # a cache line, and one word in each bank of shared memory
RESIDENT_THREADS = 2048  # on a multiprocessor


def resident_blocks(threads: int, registers: int = 32, shared_bytes: int = 0) -> int:
    """How many blocks fit on a multiprocessor, given each thread's registers and each block's shared memory."""
    by_registers = 65536 // (threads * round_up(min(registers, 255), 8))
    by_shared = (SHARED_BYTES + 2048) // (shared_bytes + 2048)  # The driver and Mosaic GPU add 1 KB each.
    return min(by_registers, by_shared, RESIDENT_THREADS // threads)


def default_device() -> jax.Device:
    return jax.local_devices()[0]


def is_hopper(device: jax.Device) -> bool:
    return device.platform == "gpu" and getattr(device, "compute_capability", None) == "9.0"

"""The differences between the JAX releases that the package supports."""

import dataclasses
from typing import Any

import jax

# On a mesh with several axes, XLA sums a grouped convolution's kernel gradient over replicas as well as shards.
SUMS_REPLICATED_KERNEL_GRADIENTS = jax.__version_info__[:3] < (0, 12, 1)


def ref_type(*, write: bool) -> Any:
    """The `inline_mgpu` type of a ref. JAX 0.12 refuses a kernel input unless it is declared read-only."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    fields = {field.name for field in dataclasses.fields(plgpu.RefType)}
    access: dict[str, Any] = {"write": write} if "write" in fields else {}
    return plgpu.RefType(**access)

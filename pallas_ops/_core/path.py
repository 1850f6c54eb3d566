"""Chooses between an op's kernels and its XLA path, and says why."""

import logging
import math
from collections.abc import Iterable
from typing import Any, Literal

import jax

from pallas_ops._core import hopper

Implementation = Literal["mosaic", "xla"] | None

logger = logging.getLogger("pallas_ops")

AUTO_AXES = (
    "XLA cannot partition a kernel over Auto mesh axes; "
    "to get the kernel, make the axes Explicit or call it inside jax.shard_map"
)


def check_implementation(implementation: Any) -> None:
    if not (implementation is None or (isinstance(implementation, str) and implementation in ("mosaic", "xla"))):
        raise ValueError(f'implementation must be None, "mosaic" or "xla", but got {implementation!r}.')


def spans_auto_axes(mesh: Any) -> bool:
    return math.prod(mesh.shape[name] for name in mesh.auto_axes) > 1


def use_kernels(
    op: str,
    implementation: Implementation,
    arrays: Iterable[Any],
    *,
    limit: str | None = None,
    slower: str | None = None,
    part: str = "",
) -> bool:
    """Decides whether this call of `op` runs on its kernels, and logs the decision.

    Args:
      op: The public name of the op.
      implementation: What the caller asked for.
      arrays: The operands, for their mesh.
      limit: Why the kernels cannot serve the call, if they cannot.
      slower: Why XLA is expected to be faster, if it is.
      part: Words that follow `op` in the log, where the default gives only part of the call to the kernels.
    """
    check_implementation(implementation)
    if implementation == "xla":
        logger.info('%s runs on XLA: implementation="xla" was asked for', op)
        return False

    meshes = {jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)}
    limit = limit or (AUTO_AXES if any(map(spans_auto_axes, meshes)) else None)
    device = hopper.default_device()
    wrong_device = None
    if not hopper.is_hopper(device):
        wrong_device = f"the kernels need a Hopper GPU (H100, H200), and the device is {device.device_kind}"

    if implementation == "mosaic":
        # A machine with no GPU may still trace and compile for one. Lowering refuses its own devices.
        if obstacle := limit or (wrong_device if device.platform == "gpu" else None):
            raise NotImplementedError(f'{op} cannot run with implementation="mosaic": {obstacle}.')
        logger.info('%s runs on Mosaic GPU kernels: implementation="mosaic" was asked for', op)
        return True

    if reason := wrong_device or limit or slower:
        logger.info("%s runs on XLA: %s", op, reason)
        return False
    logger.info(
        "%s runs on Mosaic GPU kernels: they are the fastest path for this call on %s", op + part, device.device_kind
    )
    return True

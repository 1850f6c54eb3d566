"""The differences between the JAX releases that the package supports, and the private names of JAX that it uses."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

import jax
from jax._src import config as _config
from jax._src import custom_partitioning as _custom_partitioning
from jax.extend.core import set_current_trace

# On a mesh with several axes, XLA sums a grouped convolution's kernel gradient over replicas as well as shards.
SUMS_REPLICATED_KERNEL_GRADIENTS = jax.__version_info__[:3] < (0, 12, 1)


def ref_type(*, write: bool) -> Any:
    """The `inline_mgpu` type of a ref. JAX 0.12 refuses a kernel input unless it is declared read-only."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    fields = {field.name for field in dataclasses.fields(plgpu.RefType)}
    access: dict[str, Any] = {"write": write} if "write" in fields else {}
    return plgpu.RefType(**access)


def is_same_jit(function: Any, jitted: Any) -> bool:
    """Whether `function` is `jitted` or a deep copy of it, which is a new object around the same Python function."""
    return type(function) is type(jitted) and function.__getstate__()["fun"] is jitted.__getstate__()["fun"]


def partition_callbacks() -> Any:
    """Where `custom_partitioning` finds its callbacks by name, or None, which costs only hits of the disk cache."""
    return getattr(_custom_partitioning, "_sharding_callbacks", None)


# Unlike `jax.make_user_context`, this is not in the key of the tracing caches, so nothing is traced twice for it.
_shares_level = _config.config_ext.Config("pallas_ops_shares_level", False, include_in_jit_key=True)


@contextlib.contextmanager
def at_same_level(trace: jax.core.Trace, parent: jax.core.Trace) -> Iterator[None]:
    """Makes `trace`, which has no tracers, the current one, while `get_opaque_trace_state` still names `parent`.

    Flax and Haiku allow a module to change only in the trace that made it, and tell traces apart by that state.
    """
    trace._weakref = parent._weakref
    # `jit` tells traces apart in the same way. Without another key, it would run the parent's compiled programs.
    before = _shares_level.swap_local(True)
    try:
        with set_current_trace(trace):
            yield
    finally:
        _shares_level.set_local(before)


@contextlib.contextmanager
def lowering_kernels(capability: tuple[int, int]) -> Iterator[None]:
    """Leaves `jax.ensure_compile_time_eval`, and keeps Mosaic GPU to the instructions that `capability` has.

    Mosaic GPU would take the default device's, or an H100's. It has no setting for that.
    """
    from jax.experimental.mosaic.gpu import utils

    with contextlib.ExitStack() as stack:
        stack.enter_context(_config.eager_constant_folding(False))
        stack.enter_context(jax.check_tracer_leaks(False))  # `plgpu.kernel` itself fails that check.
        if capability < (9, 0) <= utils._infer_arch():
            stack.enter_context(mock.patch.object(utils, "_infer_arch", lambda: capability))
        yield

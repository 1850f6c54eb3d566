"""Runs the real kernels on a CPU, with race detection.

Pallas's own GPU interpreter cannot run `inline_mgpu`, through which these kernels make every memory access, and it
sees a warpgroup as one thread. This one evaluates the same kernel jaxpr with a NumPy lane for each CUDA thread. It
raises `KernelError` on a race, a deadlock, a misaligned or out-of-range access, a write to an input, a missing
wait, or a barrier or warp instruction that only some threads reach. Memory that nothing wrote reads as NaN.
"""

import contextlib

import jax
import numpy as np
from jax._src.pallas.mpmd import mpmd_map_p
from jax.interpreters import mlir

from pallas_ops._core.binding import primitive
from tests.support.interpreter import (
    adamw_instructions,  # noqa: F401
    conv_instructions,  # noqa: F401
    pool_instructions,  # noqa: F401
)
from tests.support.interpreter.evaluator import run_grid
from tests.support.interpreter.instructions import instruction
from tests.support.interpreter.memory import KernelError

__all__ = ["KernelError", "install", "instruction", "launches", "uninstalled"]

launches = []  # the name of each kernel that has run; tests may clear it
_installed = True


def _interpret(*args, meshes, jaxprs, out_avals, input_output_aliases, **_):
    def run(*arrays):
        launches.append(meshes[0].kernel_name)
        return run_grid(jaxprs[0], meshes[0], list(map(np.asarray, arrays)), out_avals, dict(input_output_aliases))

    return jax.pure_callback(run, [jax.ShapeDtypeStruct(t.shape, t.dtype) for t in out_avals], *args)


def _lower_call(ctx, *operands, call):
    lower = primitive.lower_for_gpu if call.strict and _installed else primitive.lower_for_other_devices
    return lower(ctx, *operands, call=call)


def install():
    """From now on, `implementation="mosaic"` on a CPU takes the GPU's lowering, and its launches are interpreted."""
    mlir.register_lowering(primitive.call_p, _lower_call, platform="cpu")
    mlir.register_lowering(mpmd_map_p, mlir.lower_fun(_interpret), platform="cpu")


@contextlib.contextmanager
def uninstalled():
    """A CPU as users have it."""
    global _installed
    _installed = False
    jax.clear_caches()
    try:
        yield
    finally:
        _installed = True
        jax.clear_caches()

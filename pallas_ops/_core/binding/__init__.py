"""Binds kernels to JAX's transforms: `vmap`, derivatives and every kind of mesh.

An op describes itself as an `Op` (`op.py`), and its public function calls `run` (`entry.py`). That becomes one
primitive (`primitive.py`), whose parameter is a `Call` (`call.py`) of a job: the op itself or one of its derivatives
(`jobs.py`). The primitive only records the axes that `vmap` adds. They are merged at lowering (`lowering.py`), on each
device's shard (`shard.py`), because merging a sharded axis any earlier forces an all-gather. `dispatch.py` decides
between the kernels and XLA.
"""

from pallas_ops._core.binding.entry import run, screen
from pallas_ops._core.binding.op import (
    WHOLE,
    Arguments,
    Axes,
    DifferentiableOp,
    LinearOp,
    Op,
    SavingOp,
    channels,
)
from pallas_ops._core.binding.planner import Planner

__all__ = [
    "WHOLE",
    "Arguments",
    "Axes",
    "DifferentiableOp",
    "LinearOp",
    "Op",
    "Planner",
    "SavingOp",
    "channels",
    "run",
    "screen",
]

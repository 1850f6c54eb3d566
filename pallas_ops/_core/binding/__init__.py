"""Binds kernels to JAX's transforms: `vmap`, derivatives and every kind of mesh.

Every kernel call is one primitive (`primitive.py`), described by a `Call` (`call.py`). The primitive only records
the axes that `vmap` adds. They are merged at lowering, on each device's shard (`shard.py`), because merging a sharded
axis any earlier forces an all-gather. Under Auto axes only XLA knows the shard, and calls back (`partitioner.py`).
`dispatch.py` decides between the kernels and XLA. `op.py` makes an op's call, and `derivatives.py` its derivatives'.
"""

from pallas_ops._core.binding.call import Part
from pallas_ops._core.binding.op import WHOLE, Channels, Op, apply, apply_reference, run, screen

__all__ = ["WHOLE", "Channels", "Op", "Part", "apply", "apply_reference", "run", "screen"]

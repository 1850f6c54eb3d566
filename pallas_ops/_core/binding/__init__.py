"""Binds kernels to JAX's transforms: `vmap`, derivatives, `shard_map` and Explicit mesh axes.

Every kernel call is one primitive (`primitive.py`), described by a `Call` (`call.py`). The primitive only records
the axes that `vmap` adds. They are merged at lowering, on each device's shard (`partition.py`), because merging a
sharded axis any earlier forces an all-gather. No kernel is traced before then, so a CPU never traces one.
`differentiable.py` ties a forward and a backward call together with `jax.custom_vjp`.
"""

from pallas_ops._core.binding.differentiable import Op, apply, apply_reference
from pallas_ops._core.binding.partition import shard_size

__all__ = ["Op", "apply", "apply_reference", "shard_size"]

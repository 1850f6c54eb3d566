"""How a leaf is spread over a mesh, which decides what its norm is summed over and who shares its rounding noise."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from pallas_ops._adamw.rule import Leaf
from pallas_ops._core.meshes import entries


@dataclasses.dataclass(frozen=True)
class Placement:
    """The mesh axes over which devices hold different values. Along the others they are replicas."""

    manual: tuple[Any, ...]  # those of an enclosing `shard_map`
    explicit: tuple[Any, ...]
    mesh: Any  # None without explicit axes

    @classmethod
    def of(cls, arrays: Sequence[jax.Array]) -> "Placement":
        """For arrays that are sharded alike."""
        types = [jax.typeof(x) for x in arrays]
        manual = frozenset().union(*(t.manual_axis_type.varying for t in types))
        explicit = sorted(jax.tree.leaves(entries(types[0])), key=str)
        return cls(tuple(sorted(manual, key=str)), tuple(explicit), types[0].sharding.mesh if explicit else None)

    def manual_shard(self) -> jax.Array:
        """This device's number along the manual axes."""
        return lax.axis_index(self.manual).astype(jnp.uint32) if self.manual else jnp.uint32(0)

    def explicit_shards(self) -> jax.Array:
        """The numbers of the shards along the explicit axes, each held by its own shard."""
        if not self.explicit:
            return jnp.zeros(1, jnp.uint32)
        count = math.prod(self.mesh.shape[name] for name in self.explicit)
        sharding = jax.NamedSharding(self.mesh, jax.P(self.explicit))
        return lax.broadcasted_iota(jnp.uint32, (count,), 0, out_sharding=sharding)


def sharded_like(x: jax.Array, like: jax.Array) -> jax.Array:
    own, wanted = jax.typeof(x).sharding, jax.typeof(like).sharding
    if own.spec == wanted.spec and not (own.mesh.empty and wanted.mesh.explicit_axes):
        return x
    return jax.reshard(x, wanted.update(mesh=own.mesh) if wanted.mesh.empty else wanted)


def aligned(leaf: Leaf) -> Leaf:
    """Shards a leaf's arrays alike under Explicit axes. The moments lead, since they may be split more finely."""
    leader = next((x for x in (leaf.mu, leaf.nu, leaf.param) if any(entries(x))), leaf.param)
    return Leaf(*(sharded_like(x, leader) for x in leaf))

"""Opens the files of one stored format, each with its library's usual tool.

A case has a checkpoint, and an .npz of what the commit that wrote it computed from it. Optimizers were saved after
some steps. The files must never be regenerated: if a test fails, fix the package. A new format gets a new folder.
"""

import shutil
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization

from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close

X = np.sin(np.arange(30, dtype=np.float32)).reshape(2, 5, 3)
STACKED = {"num_layers": 2, "bidirectional": True}
LAYERS = {"stacked": STACKED, "dropout": {"num_layers": 2, "dropout_rate": 0.5}, "unbiased": {"use_bias": False}}
SCHEDULE = optax.linear_schedule(0.1, 0.01, 10)

every_layer = pytest.mark.parametrize("kind", LAYERS)


def gradients(params):
    return jax.tree.map(lambda x: jnp.cos(3 * x), params)


def types(tree):
    return jax.tree.map(lambda x: (x.shape, x.dtype), tree)


class Format:
    def __init__(self, folder):
        self.folder = Path(__file__).resolve().parent / folder

    def from_msgpack(self, name, target):
        stored = serialization.msgpack_restore((self.folder / f"{name}.msgpack").read_bytes())
        # Flax would skip what the target lacks, and it compares no shapes or dtypes.
        assert jax.tree.structure(stored) == jax.tree.structure(serialization.to_state_dict(target))
        loaded = serialization.from_state_dict(target, stored)
        assert types(loaded) == types(target)
        return loaded

    def from_orbax(self, name, target, scratch):
        """Orbax itself refuses a tree with other paths or shapes."""
        shutil.unpack_archive(self.folder / f"{name}.tar.gz", scratch, filter="data")
        with ocp.StandardCheckpointer() as checkpointer:
            return checkpointer.restore(scratch / name, target)

    def into_module(self, name, module, scratch):
        nnx.update(module, self.from_orbax(name, nnx.state(module), scratch))
        return module

    def from_equinox(self, name, target):
        with (self.folder / f"{name}.eqx").open("rb") as file:
            loaded = eqx.tree_deserialise_leaves(file, target)
            assert not file.read()
        return loaded

    def assert_as_recorded(self, name, results):
        with np.load(self.folder / f"{name}.npz") as recorded:
            leaves = jax.tree.leaves(results)
            assert len(leaves) == len(recorded)
            for i, leaf in enumerate(leaves):
                want = recorded[f"arr_{i}"]  # NumPy's files hold bfloat16 as float32.
                narrowest = min(leaf.dtype, want.dtype, key=lambda dtype: dtype.itemsize)
                assert_close(leaf, want, BOUNDS[narrowest.name] if narrowest.itemsize == 2 else EXACT_FLOAT32)

    @jax.default_matmul_precision("highest")
    def check_nnx_layer(self, cls, kind, scratch):
        """Dropout is on, so its key and count must be the stored ones."""
        layer = self.into_module(f"nnx_{kind}", cls(3, 2, **LAYERS[kind], rngs=nnx.Rngs(0)), scratch)
        self.assert_as_recorded(f"nnx_{kind}", nnx.jit(lambda layer: layer(X))(layer))

    @jax.default_matmul_precision("highest")
    def check_linen_layer(self, cls, kind):
        layer = cls(2, **LAYERS[kind], deterministic=True)
        variables = self.from_msgpack(f"linen_{kind}", jax.eval_shape(layer.init, jax.random.key(0), X))
        self.assert_as_recorded(f"linen_{kind}", jax.jit(layer.apply)(variables, X))

    @jax.default_matmul_precision("highest")
    def check_equinox_layer(self, cls, kind):
        """It was saved in inference mode, so it needs no key."""
        new = eqx.filter_eval_shape(cls, 3, 2, **LAYERS[kind], key=jax.random.key(0))
        self.assert_as_recorded(f"equinox_{kind}", eqx.filter_jit(self.from_equinox(f"equinox_{kind}", new))(X))

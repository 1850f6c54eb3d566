"""What `import pallas_ops` offers and costs."""

import subprocess
import sys

import pallas_ops


def test_the_public_names():
    names = {name for name in vars(pallas_ops) if not name.startswith("_")} - {
        "equinox",
        "linen",
        "nnx",
        "check",
        "demo",
    }
    assert names == set(pallas_ops.__all__)


def test_the_xla_path_imports_no_optional_library_and_no_kernel():
    program = """
import sys, jax.numpy as jnp, pallas_ops
x = jnp.ones((2, 3, 3))
pallas_ops.gru_scan(x, x[0, :1], implementation="xla")
pallas_ops.conv2d(x, jnp.ones((1, 1, 3, 1)), implementation="xla")
pallas_ops.causal_conv1d(x, x[0], implementation="xla")
pallas_ops.adaptive_avg_pool2d(x, 1, implementation="xla")
(tx := pallas_ops.adamw(0.1, implementation="xla")).step(x, tx.init(x), x)
print(*sys.modules)
"""
    modules = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert "pallas_ops" in modules
    assert not {"flax", "equinox", "torch", "keras", "jax.experimental.pallas", "pallas_ops._core.simt"} & set(modules)

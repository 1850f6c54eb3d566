"""What `import pallas_ops` offers and costs, and how its modules stand on each other."""

import ast
import functools
import graphlib
import subprocess
import sys
from pathlib import Path

import pallas_ops

PACKAGE = Path(pallas_ops.__file__).parent

# From the ground up. A part may import those on lower floors, and none on its own.
FLOORS = [
    ["_core"],
    ["_adamw", "_causal", "_conv", "_pool", "_rnn"],
    ["_convert", "_scan"],
    ["_accelerate", "convert"],
    ["_layers"],
    ["__init__", "equinox", "linen", "nnx"],
    ["_check", "_demo"],
    ["check", "demo"],
]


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


def modules():
    for path in PACKAGE.rglob("*.py"):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        yield ".".join(parts).removesuffix(".__init__"), path


@functools.cache
def imports():
    """What each module imports of the package, even inside a function or for type checkers alone."""
    paths = dict(modules())
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                found[name].update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{name} has a relative import"
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    found[name].add(submodule if submodule in paths else node.module)
    return {name: imported & paths.keys() for name, imported in found.items()}


def test_no_modules_import_each_other_in_a_circle():
    assert "pallas_ops._rnn.api" in imports()["pallas_ops"]
    graphlib.TopologicalSorter(imports()).prepare()  # Its error lists the circle.


def test_imports_go_down_the_floors():
    floor_of = {part: number for number, parts in enumerate(FLOORS) for part in parts}

    def part_of(module):
        return module.split(".")[1] if "." in module else "__init__"

    climbing = [
        f"{name} imports {other}"
        for name, imported in imports().items()
        for other in imported
        if part_of(other) != part_of(name) and floor_of[part_of(other)] >= floor_of[part_of(name)]
    ]
    assert climbing == []

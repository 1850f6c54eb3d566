"""What a suite gives the runner."""

import abc
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Row = dict[str, Any]


def workloads(op: str) -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("workloads.json").read_text())[op]


@dataclasses.dataclass(frozen=True)
class Case(abc.ABC):
    """One row of results. Cases are pickled to worker processes, which compile together and then measure in turn."""

    workload: str
    dtype: str

    @abc.abstractmethod
    def prepare(self) -> Callable[[], Row]:
        """Compiles the JAX programs, from shapes alone. The returned function checks our values and times them all."""

    def measure_torch(self) -> Row:
        """Times PyTorch, in a process of its own."""
        return {}

    def summarise(self, row: Row) -> Row:
        """What follows from all the measurements, such as the `speedup` over the best peer, and any `target` for it."""
        return {}


def compile_check(got_types: Any, want_types: Any, bound: float) -> Callable[[Any, Any], float]:
    """Compiles a function for the largest ‖got − want‖ / ‖want‖ of any leaf, which raises if that exceeds `bound`."""

    def error(a: jax.Array, b: jax.Array) -> jax.Array:
        a, b = a.astype(jnp.float32).ravel(), b.astype(jnp.float32).ravel()
        return jnp.linalg.norm(a - b) / jnp.maximum(jnp.linalg.norm(b), 1e-30)

    errors = jax.jit(lambda got, want: jax.tree.map(error, got, want)).lower(got_types, want_types).compile()

    def check(got: Any, want: Any) -> float:
        worst = float(np.max(jax.device_get(jax.tree.leaves(errors(got, want)))))
        if not worst <= bound:
            raise AssertionError(f"wrong values: a relative error of {worst:.3g} exceeds {bound}")
        return worst

    return check

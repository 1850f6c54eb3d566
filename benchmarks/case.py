"""What a suite gives the runner."""

import abc
import contextlib
import dataclasses
import functools
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import pallas_ops
from benchmarks import compiling

Row = dict[str, Any]
CONTENDERS = ("ours", "xla", "slices", "torch")  # "xla" is any baseline in JAX but the slices.

_ELEMENT_BOUNDS = 5  # A norm alone lets a few elements of a large array be anything.


def workloads(op: str) -> dict[str, Any]:
    return json.loads(Path(__file__).with_name("workloads.json").read_text())[op]


def name_of(row: Row) -> str:
    """Rows of one name, such as the sides of a model, are compared with each other and so come from one run."""
    return "/".join(row[key] for key in ("workload", "variant", "dtype") if key in row)


def planning_for(card: Any) -> contextlib.AbstractContextManager[None]:
    """Calls that are traced inside take the plans of another card, if one is named."""
    return contextlib.nullcontext() if card is None else pallas_ops.options(card=card)


def speedup_over(peer: float, ours: float) -> Row:
    """A peer that was not timed has an infinite time, and gives no speed-up."""
    return {"speedup": peer / ours} if peer < math.inf else {}


@dataclasses.dataclass(frozen=True)
class Case(abc.ABC):
    """One row of results. Cases are pickled to worker processes, which compile together and then measure in turn."""

    workload: str
    dtype: str
    contenders: tuple[str, ...] = dataclasses.field(default=CONTENDERS, kw_only=True)  # those to time

    @property
    def is_wanted(self) -> bool:
        """Whether the case times any of its `contenders`."""
        return True

    @property
    def times_xla(self) -> bool:
        """If not, XLA is still what our values are checked against, and need not autotune."""
        return "xla" in self.contenders

    @property
    def variant(self) -> str:
        """What tells apart the rows of a suite that have the same workload and dtype."""
        return ""

    @property
    def label(self) -> Row:
        """The start of the case's row."""
        return {"workload": self.workload, "dtype": self.dtype} | ({"variant": self.variant} if self.variant else {})

    @property
    def has_torch_peer(self) -> bool:
        return type(self).measure_torch is not Case.measure_torch

    @abc.abstractmethod
    def prepare(self) -> Callable[[], Row]:
        """Compiles the JAX programs, and runs none. The result checks our values and times them."""

    def measure_torch(self) -> Row:
        """Times PyTorch, in a process of its own."""
        return {}

    def summarise(self, row: Row) -> Row:
        """What follows from all the measurements, such as the `speedup` over the best peer."""
        return {}


@dataclasses.dataclass(frozen=True)
class AfterWarmUp:
    """A result of `prepare` whose programs can take seconds over their first run. All processes warm up at once."""

    warm_up: Callable[[], Any]
    measure: Callable[[], Row]

    def __call__(self) -> Row:
        return self.measure()


def deviations(got: jax.Array, want: jax.Array) -> jax.Array:
    """The sums of the squares of `got - want` and of `want`, then the largest magnitude in each."""
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    arrays = got - want, want
    return jnp.stack([*(jnp.sum(x**2) for x in arrays), *(jnp.max(jnp.abs(x)) for x in arrays)])


def checked_error(leaves: Sequence[Any], bound: float) -> float:
    """‖got − want‖ / ‖want‖ over some leaves, from the `deviations` of each. Raises if it or an element is too far."""
    squared_errors, squares, largest_errors, largest = np.array(jax.device_get(leaves), np.float64).T
    error = float(np.sqrt(squared_errors.sum() / np.maximum(squares.sum(), 1e-60)))
    if not error <= bound:
        raise AssertionError(f"wrong values: a relative error of {error:.3g} exceeds {bound}")
    if not (off := np.max(largest_errors / np.maximum(largest, 1e-30))) <= (limit := _ELEMENT_BOUNDS * bound):
        raise AssertionError(f"wrong values: an element is off by {off:.3g} of its array's largest, beyond {limit:g}")
    return error


def compile_check(got_types: Any, want_types: Any, bound: float) -> Callable[[Any, Any], float]:
    """Compiles a function for the largest `checked_error` of any leaf."""
    compare = compiling.untuned(jax.jit(functools.partial(jax.tree.map, deviations)).lower(got_types, want_types))
    return lambda got, want: max(checked_error([leaf], bound) for leaf in jax.tree.leaves(compare(got, want)))

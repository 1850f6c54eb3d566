"""What a suite gives the runner."""

import abc
import dataclasses
import json
from collections.abc import Callable, Sequence
from pathlib import Path

from benchmarks.rows import Row
from pallas_ops._core.trees import PyTree


def workloads(op: str) -> dict[str, PyTree]:
    return json.loads(Path(__file__).with_name("workloads.json").read_text())[op]


@dataclasses.dataclass(frozen=True)
class Prepared:
    """A compiled case. All processes warm up at once, which is for programs that take seconds over their first run."""

    measure: Callable[[], Row]
    warm_up: Callable[[], None] = lambda: None


@dataclasses.dataclass(frozen=True)
class Case(abc.ABC):
    """Measures one row. Cases are pickled to worker processes, which compile together and then measure in turn."""

    workload: str
    dtype: str
    _: dataclasses.KW_ONLY
    variant: str = ""  # tells apart the rows of a suite that have the same workload and dtype
    headline: str = ""  # the line of the summary that the row counts towards, if any
    alone: bool = False  # It measures a compile time, so it has a process of its own, and compiles in its turn.
    with_peers: bool = True  # If not, ours is still checked, and is all that is timed.

    def row(self) -> Row:
        """The row with nothing measured yet."""
        return Row(self.workload, self.dtype, self.variant, self.describe(), self.floor_us())

    def describe(self) -> str:
        """The sizes, for the table."""
        return ""

    def floor_us(self) -> float | None:
        """The least time that the work could take on an H100."""
        return None

    def sides(self) -> Sequence["Case"]:
        """The cases that measure the row between them, each in whichever process is free."""
        return [self]

    @abc.abstractmethod
    def prepare(self) -> Prepared:
        """Compiles the JAX programs, and runs none."""

    def measure_torch(self, row: Row) -> None:
        """Records PyTorch's times, in a process of its own."""
        return

    @property
    def has_torch_peer(self) -> bool:
        return type(self).measure_torch is not Case.measure_torch

    def summarise(self, row: Row) -> None:
        row.find_speedup()

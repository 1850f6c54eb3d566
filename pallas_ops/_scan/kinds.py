"""The kinds of loop that have kernels, and which of them takes a given loop."""

from collections.abc import Callable
from typing import Protocol

from pallas_ops._core.request import Request
from pallas_ops._core.steps.moves import Unsupported
from pallas_ops._core.trees import Arrays
from pallas_ops._scan.apart.body import Body, width
from pallas_ops._scan.apart.split import Judge
from pallas_ops._scan.cells import kind as cells
from pallas_ops._scan.cells import units
from pallas_ops._scan.lanes import kind as lanes
from pallas_ops._scan.lanes.op import Sequential

_SHORT_PRODUCT = 8  # A lane sums so many terms by itself, and in full precision.


class Kind(Protocol):
    """One loop, as an op."""

    def stored(self, *, counts_residuals: bool) -> int:
        """The elements that it puts in memory for each step, beyond its `xs` and `ys`."""

    def screen(self, request: Request) -> Request:
        """The request, with the reason why the loop would take XLA if there is one."""

    def run(self, request: Request, consts: Arrays, init: Arrays, xs: Arrays) -> tuple[Arrays, Arrays]:
        """The final carry and the `ys`. Time comes first."""


def judge_of(core: Body) -> Judge:
    """Raises `Unsupported` if no kind takes a loop with this core."""

    def as_cell() -> Judge:
        return cells.Judge(core)

    return _first(core, as_cell, lambda: lanes.Judge(lanes.sized(core)))


def of(loop: Body, length: int, reverse: bool, time_axis: int) -> Kind:
    """Raises `Unsupported` if no kind takes it."""
    settings = length, reverse, time_axis

    def as_cell() -> Kind:
        return cells.CellLoop.of(loop, *settings)

    return _first(loop, as_cell, lambda: lanes.Lanes.of(loop, Sequential, *settings))


def _first[T](loop: Body, as_cell: Callable[[], T], as_lanes: Callable[[], T]) -> T:
    """Tries the kind that suits the loop better, and then the other. The reason for a refusal is the first one's."""
    products = units.products(loop)
    if not products:
        return as_lanes()
    better, other = (as_cell, as_lanes) if max(map(width, products)) > _SHORT_PRODUCT else (as_lanes, as_cell)
    try:
        return better()
    except Unsupported as lack:
        try:
            return other()
        except Unsupported:
            raise lack from None

"""3-D, transposed, long-window and channels-first convolution, beside XLA and PyTorch in both of its layouts."""

import dataclasses
from typing import Any

from benchmarks import tables
from benchmarks.case import Case, Row, workloads
from benchmarks.suites import conv
from benchmarks.suites._conv import DTYPES, Layer


@dataclasses.dataclass(frozen=True)
class WideCase(conv.ConvCase):
    @property
    def torch_layouts(self) -> tuple[str, ...]:
        return ("first",) if self.layer.channels_first else ("last", "first")


def cases() -> list[Case]:
    return [WideCase(name, dtype, Layer.of(spec)) for name, spec in workloads("conv").items() for dtype in DTYPES]


def report(rows: list[Row]) -> str:
    columns: dict[str, Any] = {}
    for heading, cell in conv.columns().items():
        if heading == "PyTorch":
            columns |= {"PyTorch, channels last": "torch_last", "PyTorch, channels first": "torch_first"}
        elif not heading.startswith("Slices"):
            columns[heading] = cell
    return (
        "Times are µs, and the speed-up is over the fastest peer at each pass, as above, with PyTorch in its faster "
        "layout. `-first` rows are channels first on every side.\n\n" + tables.table(rows, columns)
    )

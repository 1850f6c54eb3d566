"""The LSTM's default path beside the unrolled scan, over batch sizes and widths."""

from benchmarks.case import Case
from benchmarks.suites import gru_sweep

_WIDTHS = (96, 320, 640, 1000)
report, chart = gru_sweep.report, gru_sweep.chart


def cases() -> list[Case]:
    sizes = [(batch, hidden) for hidden in _WIDTHS for batch in gru_sweep.BATCHES]
    return [gru_sweep.Point(f"b{batch}-h{hidden}", "bfloat16", batch, hidden, "lstm") for batch, hidden in sizes]

"""A whole LSTM layer at the GRU's shapes, forward and backward, beside `lax.scan` and cuDNN."""

from benchmarks.case import Case
from benchmarks.suites import gru

report = gru.report


def cases() -> list[Case]:
    return [gru.Layer(case.workload, case.dtype, "lstm") for case in gru.cases()]

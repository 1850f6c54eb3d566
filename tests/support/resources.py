"""Reads what ptxas made of a kernel, with no GPU."""

import os
import re
import sys
import tempfile
from unittest import mock

from tests.support.offline import compile_for_h100


def kernel_resources(function, *args):
    """Compiles for an H100. Returns `(registers, spilled bytes)` for each kernel that is new to this process."""
    with tempfile.TemporaryFile("w+") as log, mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_PTXAS="1"):
        sys.stdout.flush()
        streams = {number: os.dup(number) for number in (1, 2)}
        try:
            for number in streams:
                os.dup2(log.fileno(), number)
            compile_for_h100(function, *args)
        finally:
            for number, stream in streams.items():
                os.dup2(stream, number)
                os.close(stream)
        log.seek(0)
        report = log.read()
    found = re.findall(r"(\d+) bytes spill stores.*?Used (\d+) registers", report, re.DOTALL)
    return [(int(registers), int(spilled)) for spilled, registers in found]

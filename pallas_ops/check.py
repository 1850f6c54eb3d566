"""Compares each op with XLA on this machine's GPU, and times both: `python -m pallas_ops.check [--json]`."""

import sys

from pallas_ops._check.cli import main as _main

if __name__ == "__main__":
    sys.exit(_main())

"""Trains a byte-level GRU language model on a file: `python -m pallas_ops.demo [FILE]`."""

import sys

from pallas_ops._demo.cli import main as _main

if __name__ == "__main__":
    sys.exit(_main())

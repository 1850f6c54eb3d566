"""Trains a byte-level GRU language model on a file: `python -m pallas_ops.demo [FILE]`."""

import signal
import sys

if __name__ == "__main__":
    # Ctrl-C and a closed pipe end the process at once and silently. Python's exceptions would wait for XLA to finish
    # compiling, and print tracebacks from inside callbacks and logging.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # A background job ignores Ctrl-C.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    if sys.platform != "win32":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)

    from pallas_ops._demo.cli import main as _main

    sys.exit(_main())

"""Pallas GPU kernels for the training ops that JAX does badly or lacks."""

import importlib as _importlib
import types as _types

from pallas_ops import convert
from pallas_ops._accelerate.api import accelerate
from pallas_ops._adamw.api import adam, adamw
from pallas_ops._adamw.chain import chain
from pallas_ops._adamw.partition import partition
from pallas_ops._causal.api import causal_conv1d
from pallas_ops._conv.api import conv2d
from pallas_ops._conv.lax_api import conv_general_dilated
from pallas_ops._core.explain import explain
from pallas_ops._core.options import options
from pallas_ops._pool.api import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool,
    max_pool,
)
from pallas_ops._rnn.api import gru, gru_scan, lstm, lstm_scan
from pallas_ops._scan.api import scan
from pallas_ops._scan.associative import associative_scan

__version__ = "0.3.0"

__all__ = [
    "accelerate",
    "adam",
    "adamw",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "associative_scan",
    "avg_pool",
    "causal_conv1d",
    "chain",
    "conv2d",
    "conv_general_dilated",
    "convert",
    "explain",
    "gru",
    "gru_scan",
    "lstm",
    "lstm_scan",
    "max_pool",
    "options",
    "partition",
    "scan",
]


def __getattr__(name: str) -> _types.ModuleType:
    """Imports the modules that need Flax or Equinox when they are first used."""
    if name not in ("equinox", "linen", "nnx"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _importlib.import_module(f"{__name__}.{name}")

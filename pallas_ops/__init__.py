"""Pallas GPU kernels for the training ops that JAX does badly or lacks."""

from pallas_ops._adamw.api import adamw
from pallas_ops._conv.api import conv2d
from pallas_ops._conv.general import conv_general_dilated
from pallas_ops._gru.api import gru, gru_scan
from pallas_ops._pool.api import adaptive_avg_pool2d

__all__ = ["adamw", "adaptive_avg_pool2d", "conv2d", "conv_general_dilated", "gru", "gru_scan"]

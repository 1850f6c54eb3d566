"""Pallas GPU kernels for the training ops that JAX does badly or lacks."""

from pallas_ops._conv.api import conv2d
from pallas_ops._conv.general import conv_general_dilated

__all__ = ["conv2d", "conv_general_dilated"]

"""The convolution on XLA: lax's, except that XLA never partitions it, and that a CPU gets a faster form of it.

XLA's partitioner gives wrong sums for convolutions whose operands some devices hold twice, and aborts where shards cut
a group. Only the lowering knows whether a program has several devices, so this is a primitive of its own.
"""

from pallas_ops._conv.xla.primitive import convolve, convolving_with

__all__ = ["convolve", "convolving_with"]

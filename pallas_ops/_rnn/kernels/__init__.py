"""The engine: the two kernels, and the parts that they share."""

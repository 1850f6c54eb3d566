"""The pooling kernels, and the loop that they share."""

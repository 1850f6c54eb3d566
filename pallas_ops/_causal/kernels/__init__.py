"""The kernels of the causal convolution. Importing them imports Pallas."""

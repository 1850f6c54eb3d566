"""Pallas GPU kernels for the training ops that JAX does badly or lacks."""

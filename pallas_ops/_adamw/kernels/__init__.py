"""The kernels for the global norm and for the update."""

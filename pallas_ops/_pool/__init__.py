"""Adaptive average pooling."""

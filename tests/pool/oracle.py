"""Adaptive average pooling and its gradient in float64 NumPy, straight from the definition."""

import numpy as np


def windows(n, m):
    return [(i * n // m, -(-(i + 1) * n // m)) for i in range(m)]


def _row_axis(array, channels_first):
    return array.ndim - (2 if channels_first else 3)


def pool(x, size, channels_first=False):
    y = np.asarray(x).astype(np.float64)
    for axis, m in enumerate(size, _row_axis(y, channels_first)):
        y = np.moveaxis(y, axis, 0)
        y = np.stack([y[start:stop].mean(0) for start, stop in windows(len(y), m)], axis)
    return y


def gradient(cotangent, spatial, channels_first=False):
    """Spreads each cotangent over its window, where the kernels gather."""
    dy = np.asarray(cotangent).astype(np.float64)
    for axis, n in enumerate(spatial, _row_axis(dy, channels_first)):
        dy = np.moveaxis(dy, axis, 0)
        dx = np.zeros((n, *dy.shape[1:]))
        for row, (start, stop) in zip(dy, windows(n, len(dy)), strict=True):
            dx[start:stop] += row / (stop - start)
        dy = np.moveaxis(dx, 0, axis)
    return dy

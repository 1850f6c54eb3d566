"""Pooling and its gradient in float64 NumPy, straight from the definition.

Each axis's windows are a list of `(start, stop)`, which may reach into padding.
"""

import itertools

import numpy as np


def windows(n, m):
    return [(i * n // m, -(-(i + 1) * n // m)) for i in range(m)]


def fixed_windows(n, size, stride, before, after):
    return [(start, start + size) for start in range(-before, n + after - size + 1, stride)]


def _first_axis(array, rank, channels_first):
    return array.ndim - rank - (0 if channels_first else 1)


def _inside(start, stop):
    return slice(max(start, 0), max(stop, 0))


def mean(x, every_window, channels_first=False, counts_padding=True):
    y = np.asarray(x).astype(np.float64)
    for axis, bounds in enumerate(every_window, _first_axis(y, len(every_window), channels_first)):
        y = np.moveaxis(y, axis, 0)
        parts = [(y[_inside(start, stop)], stop - start) for start, stop in bounds]
        with np.errstate(invalid="ignore"):
            y = np.stack([part.sum(0) / (size if counts_padding else len(part)) for part, size in parts], axis)
    return y


def mean_gradient(cotangent, spatial, every_window, channels_first=False, counts_padding=True):
    """Spreads each cotangent over its window, where the kernels gather."""
    dy = np.asarray(cotangent).astype(np.float64)
    first = _first_axis(dy, len(spatial), channels_first)
    for axis, (n, bounds) in enumerate(zip(spatial, every_window, strict=True), first):
        dy = np.moveaxis(dy, axis, 0)
        dx = np.zeros((n, *dy.shape[1:]))
        for row, (start, stop) in zip(dy, bounds, strict=True):
            if len(part := dx[_inside(start, stop)]):
                part += row / (stop - start if counts_padding else len(part))
        dy = np.moveaxis(dx, 0, axis)
    return dy


def pool(x, size, channels_first=False):
    """The adaptive mean."""
    spatial = np.shape(x)[_first_axis(x, len(size), channels_first) :][: len(size)]
    return mean(x, list(map(windows, spatial, size)), channels_first)


def gradient(cotangent, spatial, channels_first=False):
    size = np.shape(cotangent)[_first_axis(cotangent, len(spatial), channels_first) :][: len(spatial)]
    return mean_gradient(cotangent, spatial, list(map(windows, spatial, size)), channels_first)


def maximum(x, cotangent, every_window, channels_first=False):
    """The maxima and their gradient. As lax does, it moves on through a window unless what it holds is no smaller."""
    x, dy = (np.asarray(array).astype(np.float64) for array in (x, cotangent))
    first = _first_axis(x, len(every_window), channels_first)
    axes = range(first, first + len(every_window))
    numbers = np.arange(x.size).reshape(x.shape)
    flat = np.append(x, -np.inf)  # The last is the padding.
    starts, stops = ([np.array([window[side] for window in bounds]) for bounds in every_window] for side in (0, 1))
    y, held, chosen = np.full(dy.shape, -np.inf), np.full(dy.shape, np.nan), np.zeros(dy.shape, int)
    for steps in itertools.product(*(range(max(stop - start)) for start, stop in zip(starts, stops, strict=True))):
        number, in_window, is_input = numbers, True, True
        for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
            along = [-1 if other == axis else 1 for other in range(x.ndim)]
            number = number.take(start + step, axis, mode="clip")
            in_window = in_window & (start + step < stop).reshape(along)
            is_input = is_input & ((start + step >= 0) & (start + step < x.shape[axis])).reshape(along)
        number = np.where(is_input, number, x.size)
        value = flat[number]
        moves_on = in_window & ~(held >= value)
        y = np.where(in_window, np.maximum(y, value), y)
        held, chosen = np.where(moves_on, value, held), np.where(moves_on, number, chosen)
    return y, np.bincount(chosen.ravel(), dy.ravel(), x.size + 1)[:-1].reshape(x.shape)

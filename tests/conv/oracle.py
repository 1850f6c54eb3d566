"""The convolution and its gradients in float64 NumPy, tap by tap. It shares no code with the package."""

import itertools

import numpy as np


def each_axis(value, count):
    return (value,) * count if isinstance(value, int | str) else tuple(value)


def _pads(size, extent, stride, padding):
    if padding == "VALID":
        return 0, 0
    if padding == "SAME":
        total = max((-(-size // stride) - 1) * stride + extent - size, 0)
        return total // 2, total - total // 2
    return each_axis(padding, 2)


def geometry(size, window, strides=1, padding="SAME", kernel_dilation=1, lhs_dilation=1, **_):
    """The padding, the output's size, and for each axis and tap the outputs that read an input, and those inputs."""
    pads, out, meetings = [], [], []
    settings = (each_axis(value, len(size)) for value in (strides, padding, kernel_dilation, lhs_dilation))
    for n, taps, stride, pad, dilation, spread in zip(size, window, *settings, strict=True):
        length, extent = max(0, (n - 1) * spread + 1), (taps - 1) * dilation + 1
        low, high = _pads(length, extent, stride, pad)
        pads.append((low, high))
        out.append(max(0, (length + low + high - extent) // stride + 1))
        places = [np.arange(out[-1]) * stride + tap * dilation - low for tap in range(taps)]
        is_input = [(place >= 0) & (place < length) & (place % spread == 0) for place in places]
        meetings.append([(np.flatnonzero(flag), at[flag] // spread) for flag, at in zip(is_input, places, strict=True)])
    return pads, out, meetings


def conv(x, kernel, bias, cotangent, feature_group_count=1, **settings):
    """Returns `y, (dx, dkernel, dbias)` for `x` shaped `[N, *space, C]`."""
    x, kernel, bias, cotangent = (np.asarray(array).astype(np.float64) for array in (x, kernel, bias, cotangent))
    _, _, meetings = geometry(x.shape[1:-1], kernel.shape[:-2], **settings)

    def by_group(array):
        array = array.reshape(*array.shape[:-1], feature_group_count, array.shape[-1] // feature_group_count)
        return np.moveaxis(array, -2, 0)

    def matrices(array):
        return array.reshape(len(array), np.prod(array.shape[1:-1]), array.shape[-1])

    inputs, weights, dy = map(by_group, (x, kernel, cotangent))
    y, dx, dweights = np.zeros_like(dy), np.zeros_like(inputs), np.zeros_like(weights)
    for tap in itertools.product(*map(range, kernel.shape[:-2])):
        outs, ins = (np.ix_(*(own[k][side] for own, k in zip(meetings, tap, strict=True))) for side in range(2))
        read, pulled, w = inputs[:, :, *ins], dy[:, :, *outs], weights[:, *tap]
        y[:, :, *outs] += (matrices(read) @ w).reshape(pulled.shape)
        dx[:, :, *ins] += (matrices(pulled) @ w.mT).reshape(read.shape)
        dweights[:, *tap] = matrices(read).mT @ matrices(pulled)
    y, dx, dkernel = (np.moveaxis(a, 0, -2).reshape(b.shape) for a, b in ((y, cotangent), (dx, x), (dweights, kernel)))
    return y + bias, (dx, dkernel, cotangent.sum(tuple(range(x.ndim - 1))))

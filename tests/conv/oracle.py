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


def _as_slice(indices):
    """They are evenly spaced."""
    return slice(indices[0], indices[-1] + 1, np.diff(indices).max(initial=1)) if indices.size else slice(0)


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
        pairs = [(np.flatnonzero(flag), at[flag] // spread) for flag, at in zip(is_input, places, strict=True)]
        meetings.append([tuple(map(_as_slice, pair)) for pair in pairs])
    return pads, out, meetings


def conv(x, kernel, bias, cotangent, feature_group_count=1, **settings):
    """Returns `y, (dx, dkernel, dbias)` for `x` shaped `[N, *space, C]`."""
    x, kernel, bias, cotangent = (np.asarray(array).astype(np.float64) for array in (x, kernel, bias, cotangent))
    _, _, meetings = geometry(x.shape[1:-1], kernel.shape[:-2], **settings)

    def grouped(array):
        return array.reshape(*array.shape[:-1], feature_group_count, array.shape[-1] // feature_group_count)

    def product(spec, *arrays):
        return np.einsum(spec.replace("_", "ndhw"[: x.ndim - 1]), *arrays, optimize=kernel.shape[-2] > 1)

    inputs, weights, dy = map(grouped, (x, kernel, cotangent))
    y, dx, dweights = np.zeros_like(dy), np.zeros_like(inputs), np.zeros_like(weights)
    for tap in itertools.product(*map(range, kernel.shape[:-2])):
        outs, ins = zip(*(own[k] for own, k in zip(meetings, tap, strict=True)), strict=True)
        y[:, *outs] += product("_gi,igo->_go", inputs[:, *ins], weights[tap])
        dx[:, *ins] += product("_go,igo->_gi", dy[:, *outs], weights[tap])
        dweights[tap] = product("_gi,_go->igo", inputs[:, *ins], dy[:, *outs])
    gradients = dx.reshape(x.shape), dweights.reshape(kernel.shape), cotangent.sum(tuple(range(x.ndim - 1)))
    return y.reshape(cotangent.shape) + bias, gradients

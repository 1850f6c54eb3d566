"""The convolution and its gradients in float64 NumPy, tap by tap. It shares no code with the package."""

import itertools

import numpy as np


def _pair(value):
    return (value, value) if isinstance(value, int) else tuple(value)


def _pads(size, extent, stride, padding):
    if padding == "VALID":
        return 0, 0
    if padding == "SAME":
        total = max((-(-size // stride) - 1) * stride + extent - size, 0)
        return total // 2, total - total // 2
    return _pair(padding)


def geometry(size, window, strides=1, padding="SAME", kernel_dilation=1, **_):
    """The padding, the output's size, and for each tap the slices of the padded input that it reads."""
    strides, dilation = _pair(strides), _pair(kernel_dilation)
    extents = [(k - 1) * d + 1 for k, d in zip(window, dilation, strict=True)]
    pads = list(map(_pads, size, extents, strides, [padding] * 2 if isinstance(padding, str) else _pair(padding)))
    out = [max(0, (n + sum(p) - e) // s + 1) for n, p, e, s in zip(size, pads, extents, strides, strict=True)]
    slices = {
        tap: tuple(slice(k * d, k * d + m * s, s) for k, d, m, s in zip(tap, dilation, out, strides, strict=True))
        for tap in itertools.product(*map(range, window))
    }
    return pads, out, slices


def conv(x, kernel, bias, cotangent, feature_group_count=1, **settings):
    """Returns `y, (dx, dkernel, dbias)` for `x` shaped `[N, H, W, C]`."""
    x, kernel, bias, cotangent = (np.asarray(array).astype(np.float64) for array in (x, kernel, bias, cotangent))
    pads, _, slices = geometry(x.shape[1:3], kernel.shape[:2], **settings)

    def grouped(array):
        return array.reshape(*array.shape[:-1], feature_group_count, array.shape[-1] // feature_group_count)

    padded, weights, dy = grouped(np.pad(x, [(0, 0), *pads, (0, 0)])), grouped(kernel), grouped(cotangent)
    y, dpadded, dweights = np.zeros_like(dy), np.zeros_like(padded), np.zeros_like(weights)
    for tap, (rows, columns) in slices.items():
        y += np.einsum("nhwgi,igo->nhwgo", padded[:, rows, columns], weights[tap])
        dpadded[:, rows, columns] += np.einsum("nhwgo,igo->nhwgi", dy, weights[tap])
        dweights[tap] = np.einsum("nhwgi,nhwgo->igo", padded[:, rows, columns], dy)
    dx = dpadded[:, pads[0][0] :, pads[1][0] :][:, : x.shape[1], : x.shape[2]]
    gradients = dx.reshape(x.shape), dweights.reshape(kernel.shape), cotangent.sum((0, 1, 2))
    return y.reshape(cotangent.shape) + bias, gradients

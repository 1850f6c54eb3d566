"""Random convolutions, for `tests.comparison`."""

import math

import jax.numpy as jnp

import pallas_ops
from pallas_ops._conv.direct.plan import DirectPlan
from pallas_ops._conv.grouped.plan import GroupedPlan
from pallas_ops._conv.rolling.plan import RollingPlan
from tests.comparison.case import Arrays, Case, pick, size
from tests.conv import oracle
from tests.conv.layers import Layer
from tests.support.accuracy import DTYPES
from tests.support.data import normal


def _layer(rng, large):
    width, outputs = pick(
        rng,
        *[(1, 1)] * 3,
        (1, size(rng, 4, 2)),
        (size(rng, 7), size(rng, 7)),
        (pick(rng, 2, 4, 8, 16, 32),) * 2,
        (pick(rng, 4, 8, 24, 64), pick(rng, 4, 8, 16, 64)),
    )
    groups = max(1, size(rng, (400 if large else 24) // width)) * pick(rng, 1, 2, 4)
    taps = [pick(rng, 1, 2, 3, 3, 3, 5, 7, size(rng, 31, 4)) if large else size(rng, 4) for _ in range(2)]
    window = tuple(pick(rng, taps, taps[:1] * 2))
    image = size(rng, 70 if large else 7, 2), size(rng, 70 if large else 9, 2)
    if rng.random() < 0.2:
        image, window = (1, size(rng, 3000 if large else 30, 4)), (1, window[1])
    batch = size(rng, 100 if large else 3)
    if large and rng.random() < 0.1:
        batch, image = size(rng, 1000, 100), (size(rng, 8, 3),) * 2
    strides, dilation = (tuple(pick(rng, *[1] * odds, 2, 2, size(rng, 6)) for _ in range(2)) for odds in (5, 10))
    explicit = tuple(tuple(int(rng.integers(n + 1)) for _ in range(2)) for n in window)
    x = batch, *image, groups * width
    padding, precision = pick(rng, "SAME", "SAME", "VALID", explicit), pick(rng, None, None, None, "highest")
    return Layer(x, window, groups, groups * outputs, strides, padding, dilation, precision)


def draw(rng, large):
    while True:
        layer = _layer(rng, large)
        x, kernel, _, y = map(math.prod, layer.shapes)
        products = y * kernel // layer.features
        if min(x, kernel, y) >= 8 and max(x, y) <= 3e6 and products <= (6e7 if large else 1e5):
            break
    dtype, layout = pick(rng, *DTYPES), pick(rng, *[None] * 4, "NHWC", "NCHW")
    has_bias = layout is None and layer.features >= 4 and rng.random() < 0.7

    def function(x, weights, _):
        if layout is None:
            return layer.function(None)(x, *weights)
        pads, _, _ = oracle.geometry(layer.x[1:3], layer.window, **layer.settings)
        x = jnp.einsum(f"NHWC->{layout}", x)
        options = layer.dilation, (layout, "HWIO", layout), layer.groups, 1, layer.precision
        y = pallas_ops.conv_general_dilated(x, weights[0], layer.strides, pads, None, *options)
        return jnp.einsum(f"{layout}->NHWC", y)

    def arrays(seed):
        x, kernel, bias, cotangent = (normal(shape, dtype, 4 * seed + i) for i, shape in enumerate(layer.shapes))
        return Arrays(x, (kernel, bias)[: 1 + has_bias], None, cotangent)

    def expected(x, weights, _, cotangent):
        y, (dx, *grads) = layer.expected(x, weights[0], weights[1] if has_bias else 0, cotangent)
        return y, (dx, tuple(grads[: len(weights)]))

    own = {"channel multiplier and bias": has_bias and layer.shapes[1][2] == 1 and layer.features > layer.groups}
    text = f"{layer}, {dtype}, {layout or 'conv2d'}, bias={has_bias}"
    return Case(text, function, arrays, expected, lambda _: layer.bound(dtype), own)


def _geometry(conv):
    axes = conv.rows, conv.columns
    return {
        "strided": any(axis.down > 1 for axis in axes),
        "strided input gradient": any(axis.up > 1 for axis in axes),
        "dilated": any(axis.dilation > 1 for axis in axes),
        "1-D": any(axis.is_trivial for axis in axes),
        "mapped weights": conv.copies > 1,
        **{dtype: conv.dtype.name == dtype for dtype in DTYPES},
    }


def _rolling(plan):
    work = plan.work
    return _geometry(work.conv) | {
        "target": not work.with_gradient,
        "kernel gradient": not work.with_target,
        "both gradients": work.roles == 2,
        **{f"{n} channels a thread": work.channels == n for n in (1, 2, 4)},
        "several images a thread": plan.images > 1,
        "several periods a step": work.step.periods > 1,
        "several strips": plan.rows.count > 1,
    }


def _grouped(plan):
    return _geometry(plan.conv) | {
        "target": not plan.is_gradient,
        "kernel gradient": plan.is_gradient,
        "packed groups": plan.packed > 1,
        "several units": plan.units > 1,
        "several octets": plan.octets > 1,
        "split taps": plan.tap_splits > 1,
        "split pixels": plan.pixel_splits > 1,
        "several tiles a block": plan.workers < math.prod(plan.tile_grid),
    }


def _direct(plan):
    return _geometry(plan.conv) | {
        "target": not plan.is_gradient,
        "kernel gradient": plan.is_gradient,
        "large window": plan.conv.columns.taps > 7,
        "several parts": plan.parts > 1,
        "compensated": plan.is_compensated,
    }


def branches(plans):
    found = {}
    for kind, describe in ((RollingPlan, _rolling), (GroupedPlan, _grouped), (DirectPlan, _direct)):
        family, own = describe.__name__[1:], [describe(plan) for plan in plans if isinstance(plan, kind)]
        found[family] = bool(own)
        found |= {f"{family}, {name}": any(each[name] for each in own) for first in own[:1] for name in first}
    return found

"""Random pooling, for `tests.comparison`."""

import math

from pallas_ops._pool.tiling import Looped, StagedPlan
from pallas_ops._pool.windows import UNIT, Fixed, is_padded
from tests.comparison.case import Arrays, Case, pick, size
from tests.pool.checks import POOL_BOUNDS
from tests.pool.layers import Layer, slide
from tests.support.accuracy import DTYPES

_LONGEST = {1: 20_000, 2: 600, 3: 100}  # of an axis, by rank
_LONGEST_SMALL = {1: 90, 2: 20, 3: 9}


def _fixed(rng, n, is_long):
    """Every window holds an input, so that the results are finite."""
    length = size(rng, n if is_long else min(n + 1, 5))
    stride = pick(rng, 1, 2, length, length, size(rng, length + 2))
    before, after = pick(rng, (0, 0), (length // 2, (length - 1) // 2), map(int, rng.integers(length, size=2)))
    return slide(length, stride, before, after)


def draw_layer(rng, large):
    rank = pick(rng, 1, 2, 2, 3)
    is_fixed = rng.random() < 0.55
    kind = pick(rng, "max", "max", "avg", "avg of inputs" if is_fixed else "avg")
    most = (_LONGEST if large else _LONGEST_SMALL)[rank]
    while True:
        spatial = [size(rng, most) for _ in range(rank)]
        if is_fixed:
            is_long = rng.random() < 0.3
            windows = [_fixed(rng, n, is_long) for n in spatial]
        else:
            any_size = [size(rng, most // 2) for _ in spatial]
            windows = pick(rng, any_size, [size(rng, 3)] * rank, [size(rng, n) for n in spatial])
        channels = pick(rng, size(rng, 9), size(rng, 300 if large else 20), 8 * size(rng, 8))
        shape = (size(rng, 200 if large else 3), *spatial, channels)
        layer = Layer(kind, shape, tuple(windows), pick(rng, *DTYPES), channels_first=rng.random() < 0.3)
        inputs, outputs = map(math.prod, layer.shapes)
        if min(inputs, outputs) < 8 or max(inputs, outputs) > (4e6 if large else 5000):
            continue
        taps = math.prod(axis.longest for axis in layer.gather.axes)
        if kind != "max" or (taps <= 4096 and taps * outputs <= 1e7):  # which bounds the oracle's time
            return layer


def draw(rng, large):
    layer = draw_layer(rng, large)

    def arrays(seed):
        x, cotangent = layer.arrays(seed)
        return Arrays(x, None, None, cotangent)

    def expected(x, _weights, _constants, cotangent):
        y, grad = layer.expected(x, cotangent)
        return y, (grad, None)

    return Case(str(layer), lambda x, *_: layer(x), arrays, expected, lambda _: POOL_BOUNDS[layer.dtype])


def _taken(gather, tiling):
    thread = tiling.thread
    is_maximum = gather.compares or gather.routes
    common = {
        "output": not gather.backward,
        "gradient": gather.backward,
        "maximum": is_maximum,
        "three axes": gather.axes.lines != UNIT,
        "padding": any(map(is_padded, gather.axes)),
        "strips": thread.targets.rows > 1,
    }
    if isinstance(thread, Looped):
        own = {
            "fixed windows": isinstance(gather.axes.rows, Fixed),
            "two-byte codes": is_maximum and gather.code_dtype.itemsize == 2,
            "shared rows": thread.row_parts > 1,
            "shared maximum": thread.row_parts > 1 and gather.compares,
            "shared columns": thread.column_parts > 1,
            "rounds of columns": thread.unrolled.columns * thread.column_parts < gather.axes.columns.longest,
            "rounds of lines": thread.unrolled.lines < gather.axes.lines.longest,
        }
    else:
        own = {
            "several columns": thread.targets.columns > 1,
            "gaps": any(axis.shortest == 0 for axis in gather.axes),
        }
    form = type(thread).__name__.lower()
    found = {f"{form}, {name}": taken for name, taken in (common | own).items()}
    if not isinstance(tiling, StagedPlan):
        return found | {"vectors": thread.vector > 1}
    return found | {
        "whole planes": tiling.whole_planes,
        "bands": tiling.band < gather.axes.rows.target,
        "bands of lines": not tiling.whole_rows(gather),
        "siblings": tiling.siblings > 1,
        "padded planes": tiling.source_padding + tiling.target_padding,
    }


def branches(plans):
    found = {}
    for plan in plans:
        kernel = "staged" if isinstance(plan.tiling, StagedPlan) else "direct"
        for name, taken in _taken(plan.gather, plan.tiling).items():
            found[f"{kernel}, {name}"] = found.get(f"{kernel}, {name}") or taken
    return found

"""Random pooling, for `tests.comparison`."""

import math

import pallas_ops
from pallas_ops._pool.tiling import StagedPlan
from tests.comparison.case import Arrays, Case, pick, size
from tests.pool import checks
from tests.support.accuracy import DTYPES
from tests.support.data import normal


def draw(rng, large):
    while True:
        image, target = ([size(rng, most if large else 14) for _ in range(2)] for most in (600, 200))
        target = tuple(pick(rng, target, target, [size(rng, 3)] * 2, [size(rng, n) for n in image]))
        channels, first = pick(rng, size(rng, 9), size(rng, 300 if large else 20), 8 * size(rng, 8)), rng.random() < 0.3
        batch = size(rng, 200 if large else 3)
        shape = (batch, channels, *image) if first else (batch, *image, channels)
        pooled = checks.pooled_shape(shape, target, first)
        elements = sorted(map(math.prod, (shape, pooled)))
        if elements[0] >= 8 and elements[1] <= (4e6 if large else 5000):
            break
    dtype = pick(rng, *DTYPES)

    def expected(x, _weights, _constants, cotangent):
        y, grad = checks.expected(x, cotangent, target, first)
        return y, (grad, None)

    return Case(
        f"{dtype}{shape} to {target}, channels_first={first}",
        lambda x, *_: pallas_ops.adaptive_avg_pool2d(x, target, channels_first=first),
        lambda seed: Arrays(normal(shape, dtype, 2 * seed), None, None, normal(pooled, dtype, 2 * seed + 1)),
        expected,
        lambda _: checks.POOL_BOUNDS[dtype],
    )


def branches(plans):
    found = {}
    for gather, tiling in plans:
        thread, is_staged = tiling.thread, isinstance(tiling, StagedPlan)
        own = {
            "output": not gather.backward,
            "gradient": gather.backward,
            "strips": thread.strip > 1,
            "shared columns": thread.column_parts > 1,
            "looped taps": thread.unrolled_taps * thread.column_parts < gather.columns.longest,
        }
        if is_staged:
            own |= {"whole planes": tiling.whole_planes, "bands": tiling.band < gather.rows.target}
            own |= {"siblings": tiling.siblings > 1, "padded planes": tiling.source_padding + tiling.target_padding}
        else:
            own |= {"vectors": thread.vector > 1, "shared rows": thread.row_parts > 1}
        for name, taken in thread.items():
            name = f"{'staged' if is_staged else 'direct'}, {name}"
            found[name] = found.get(name) or taken
    return {"staged, output": False, "direct, output": False} | found

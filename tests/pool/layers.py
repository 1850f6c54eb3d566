"""A call of any pooling function, with its inputs and what the oracle makes of them."""

import dataclasses
import functools

import jax
import numpy as np

import pallas_ops
from pallas_ops._pool.op import pool_op
from pallas_ops._pool.windows import Reduction, Sliding
from tests.pool import oracle
from tests.pool.checks import POOL_BOUNDS
from tests.support.accuracy import assert_close
from tests.support.data import normal

KINDS = {"max": Reduction.ARGMAX, "avg": Reduction.MEAN, "avg of inputs": Reduction.MEAN_OF_INPUTS}


def slide(size, stride=1, before=0, after=None):
    return Sliding(size, stride, before, before if after is None else after)


def with_holes(x):
    """A third of the elements are -inf, and a few NaN."""
    draws = np.random.default_rng(0).random(x.shape)
    return np.where(draws < 0.03, np.nan, np.where(draws > 0.67, -np.inf, x)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Layer:
    kind: str
    shape: tuple  # channels last, with one batch axis
    windows: tuple  # for each axis a `Sliding`, or an output size
    dtype: str = "float32"
    channels_first: bool = False

    def __str__(self):
        windows = [tuple(window) if self.is_fixed else window for window in self.windows]
        return f"{self.kind} of {self.dtype}{self.shape} by {windows}, channels_first={self.channels_first}"

    @property
    def is_fixed(self):
        return isinstance(self.windows[0], Sliding)

    @property
    def spatial(self):
        return self.shape[1:-1]

    @functools.cached_property
    def bounds(self):
        pairs = zip(self.spatial, self.windows, strict=True)
        return [oracle.fixed_windows(n, *own) if self.is_fixed else oracle.windows(n, own) for n, own in pairs]

    @property
    def shapes(self):
        """Of the input and the output."""
        batch, channels = self.shape[0], self.shape[-1]
        both = self.spatial, tuple(map(len, self.bounds))
        return [(batch, channels, *s) if self.channels_first else (batch, *s, channels) for s in both]

    @property
    def types(self):
        return [jax.ShapeDtypeStruct(shape, self.dtype) for shape in self.shapes]

    @property
    def gather(self):
        op = pool_op(KINDS[self.kind], self.windows, () if self.channels_first else self.shape[-1:])
        return op.gather(self.types[0])

    def __call__(self, x, implementation=None):
        options = {"channels_first": self.channels_first, "implementation": implementation}
        if not self.is_fixed:
            return getattr(pallas_ops, f"adaptive_{self.kind}_pool{len(self.windows)}d")(x, self.windows, **options)
        sizes, strides, before, after = zip(*self.windows, strict=True)
        arguments = x, sizes, strides, list(zip(before, after, strict=True))
        if self.kind == "max":
            return pallas_ops.max_pool(*arguments, **options)
        return pallas_ops.avg_pool(*arguments, self.kind == "avg", **options).astype(x.dtype)

    def both_passes(self, x, cotangent, implementation="mosaic"):
        y, pull_back = jax.vjp(functools.partial(self, implementation=implementation), x)
        return y, pull_back(cotangent)[0]

    def arrays(self, seed=0):
        """A maximum's input has few values, and so many ties, among them zeros of both signs."""
        x, cotangent = (normal(shape, self.dtype, 2 * seed + number) for number, shape in enumerate(self.shapes))
        return np.round(2 * x).astype(x.dtype) if self.kind == "max" else x, cotangent

    def expected(self, x, cotangent):
        if self.kind == "max":
            return oracle.maximum(x, cotangent, self.bounds, self.channels_first)
        rest = self.bounds, self.channels_first, self.kind == "avg"
        return oracle.mean(x, *rest), oracle.mean_gradient(cotangent, self.spatial, *rest)

    def assert_right(self, got, x, cotangent):
        """Whatever is not finite must be the same, and a maximum is exact."""
        for number, (array, want) in enumerate(zip(got, self.expected(x, cotangent), strict=True)):
            assert array.dtype == x.dtype
            array = np.asarray(array).astype(np.float64).reshape(want.shape)
            exact = ~np.isfinite(want) | (self.kind == "max" and number == 0)
            np.testing.assert_array_equal(array[exact], want[exact])
            assert_close(array[~exact], want[~exact], POOL_BOUNDS[self.dtype])

    def check(self, implementation="mosaic", arrays=None):
        arrays = arrays or self.arrays()
        self.assert_right(jax.jit(self.both_passes, static_argnums=2)(*arrays, implementation), *arrays)

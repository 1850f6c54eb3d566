"""Layers to test, and the comparison of one with the oracle."""

import dataclasses
import functools
from typing import Any

import jax
import pytest

from pallas_ops import conv2d
from tests.conv import oracle
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close
from tests.support.data import normal

both_paths = pytest.mark.parametrize("implementation", ["xla", "mosaic"])


@dataclasses.dataclass(frozen=True)
class Layer:
    x: tuple[int, int, int, int]
    window: tuple[int, int] = (3, 3)
    groups: int | None = None  # depthwise by default
    features: int | None = None  # the input's by default
    strides: Any = 1
    padding: Any = "SAME"
    dilation: Any = 1
    precision: Any = None

    @property
    def settings(self):
        return {
            "strides": self.strides,
            "padding": self.padding,
            "kernel_dilation": self.dilation,
            "feature_group_count": self.groups or self.x[-1],
            "precision": self.precision,
        }

    @property
    def shapes(self):
        """Of x, the kernel, the bias and the cotangent."""
        features, width = self.features or self.x[-1], self.x[-1] // self.settings["feature_group_count"]
        _, size, _ = oracle.geometry(self.x[1:3], self.window, **self.settings)
        return self.x, (*self.window, width, features), (features,), (self.x[0], *size, features)

    def arrays(self, dtype="float32"):
        return [normal(shape, dtype, seed) for seed, shape in enumerate(self.shapes)]

    def types(self, dtype="float32"):
        return [jax.ShapeDtypeStruct(shape, dtype) for shape in self.shapes]

    def function(self, implementation):
        return functools.partial(conv2d, **self.settings, implementation=implementation)

    @functools.cache  # noqa: B019
    def passes(self, implementation):
        """A jitted function from the four arrays to `y, (dx, dkernel, dbias)`."""
        return jax.jit(functools.partial(all_passes, self.function(implementation)))

    def expected(self, *arrays):
        return oracle.conv(*arrays, **self.settings)

    def bound(self, dtype):
        return EXACT_FLOAT32 if dtype == "float32" and self.precision == "highest" else BOUNDS[dtype]

    def check(self, implementation, dtype="float32"):
        arrays = self.arrays(dtype)
        got = self.passes(implementation)(*arrays)
        assert {leaf.dtype.name for leaf in jax.tree.leaves(got)} == {dtype}
        assert_close(got, self.expected(*arrays), self.bound(dtype))
        return got


def all_passes(function, x, kernel, bias, cotangent):
    y, pull_back = jax.vjp(function, x, kernel, bias)
    return y, pull_back(cotangent)


# One small layer for each kernel, and the names of the kernels that its passes launch.
FAMILIES = {
    "rolling": (Layer((4, 5, 6, 4)), {"conv_rolling"}),
    "grouped": (Layer((4, 5, 6, 16), (1, 3), groups=4), {"conv_grouped", "conv_grouped_gradient"}),
    "direct": (Layer((4, 5, 6, 6), groups=2, features=10), {"conv_direct", "conv_direct_gradient"}),
}
each_family = pytest.mark.parametrize("layer", [layer for layer, _ in FAMILIES.values()], ids=FAMILIES)

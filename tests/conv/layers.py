"""Layers to test, and the comparison of one with the oracle."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_ops import conv2d, conv_general_dilated
from pallas_ops._conv import plan
from pallas_ops._conv.reference import Settings
from pallas_ops._core.precision import resolve_precision
from tests.conv import oracle
from tests.support import offline
from tests.support.accuracy import BOUNDS, EXACT_FLOAT32, assert_close
from tests.support.data import normal

both_paths = pytest.mark.parametrize("implementation", ["xla", "mosaic"])

type EachAxis = int | tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Layer:
    """Its arrays are channels last. What `conv2d` cannot express goes through `conv_general_dilated`."""

    x: tuple[int, ...]
    window: tuple[int, ...] = (3, 3)
    groups: int | None = None  # depthwise by default
    features: int | None = None  # the input's by default
    strides: EachAxis = 1
    padding: str | int | tuple = "SAME"
    dilation: EachAxis = 1
    precision: str | None = None
    lhs_dilation: EachAxis = 1
    channels_first: bool = False
    is_widened: bool = False  # whether the result is float32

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
        features = self.features or self.x[-1]
        width = self.x[-1] // self.settings["feature_group_count"]
        _, size, _ = self._geometry()
        return self.x, (*self.window, width, features), (features,), (self.x[0], *size, features)

    def _geometry(self):
        return oracle.geometry(self.x[1:-1], self.window, **self.settings, lhs_dilation=self.lhs_dilation)

    @property
    def is_conv2d(self):
        return len(self.window) == 2 and self.lhs_dilation == 1 and not (self.channels_first or self.is_widened)

    def arrays(self, dtype="float32"):
        return [normal(shape, dtype, seed) for seed, shape in enumerate(self.shapes)]

    def types(self, dtype="float32"):
        return [jax.ShapeDtypeStruct(shape, dtype) for shape in self.shapes]

    def function(self, implementation):
        if self.is_conv2d:
            return functools.partial(conv2d, **self.settings, implementation=implementation)
        return functools.partial(self.through_lax_interface, implementation=implementation)

    def forward_pass(self, dtype):
        """As the planners see it."""
        strides, dilation, lhs_dilation = (
            oracle.each_axis(value, len(self.window)) for value in (self.strides, self.dilation, self.lhs_dilation)
        )
        pads, _, _ = self._geometry()
        precision = resolve_precision(self.precision)
        layout = {"channels_first": self.channels_first, "is_widened": self.is_widened}
        settings = Settings(strides, tuple(pads), dilation, lhs_dilation, precision, **layout)
        shape = self.stored(np.broadcast_to(0, self.x)).shape
        return plan.forward_pass(settings, shape, (1, *self.shapes[1]), jnp.dtype(dtype))

    def stored(self, images):
        """As a launch takes them: one copy, in the layer's layout."""
        return np.moveaxis(images, -1, 1 if self.channels_first else -1)[None]

    def through_lax_interface(self, x, kernel, bias=None, *, implementation=None):
        space = "DHW"[-len(self.window) :]
        axis = 1 if self.channels_first else -1
        layout = f"NC{space}" if self.channels_first else f"N{space}C"
        strides, *dilations = (
            oracle.each_axis(value, len(space)) for value in (self.strides, self.lhs_dilation, self.dilation)
        )
        y = conv_general_dilated(
            jnp.moveaxis(x, -1, axis),
            kernel,
            strides,
            self._geometry()[0],
            *dilations,
            (layout, f"{space}IO", layout),
            self.settings["feature_group_count"],
            precision=self.precision,
            preferred_element_type=jnp.float32 if self.is_widened else None,
            implementation=implementation,
        )
        y = jnp.moveaxis(y, axis, -1)
        return y if bias is None else (y + jnp.broadcast_to(bias.astype(jnp.float32), y.shape)).astype(y.dtype)

    @functools.cache  # noqa: B019
    def passes(self, implementation):
        """A jitted function from the four arrays to `y, (dx, dkernel, dbias)`."""
        return jax.jit(functools.partial(all_passes, self.function(implementation)))

    def expected(self, *arrays):
        return oracle.conv(*arrays, **self.settings, lhs_dilation=self.lhs_dilation)

    def bound(self, dtype):
        return EXACT_FLOAT32 if dtype == "float32" and self.precision == "highest" else BOUNDS[dtype]

    def check(self, implementation, dtype="float32"):
        arrays = self.arrays(dtype)
        got = self.passes(implementation)(*arrays)
        want = self.expected(*arrays)
        assert [leaf.dtype for leaf in jax.tree.leaves(got)] == ["float32" if self.is_widened else dtype] + [dtype] * 3
        assert_close(got, want, self.bound(dtype))
        if self.is_widened:
            assert_close(got[0], want[0], EXACT_FLOAT32)
        return got


def all_passes(function, x, kernel, bias, cotangent):
    y, pull_back = jax.vjp(function, x, kernel, bias)
    return y, pull_back(cotangent.astype(y.dtype))


def pass_kernels(lowered):
    """The number of kernels in a program, less those that only sum partial gradients."""
    return offline.kernel_count(lowered) - lowered.as_text().count("_partials_mosaic_gpu")


# One small layer for each family of kernels
FAMILIES = {
    "rolling": Layer((4, 5, 6, 4)),
    "banded": Layer((4, 5, 6, 4), (4, 57)),  # So small a layer is the rolling kernel's if its taps fit in registers.
    "grouped": Layer((4, 5, 6, 16), (1, 3), groups=4),
    "direct": Layer((4, 5, 6, 6), groups=2, features=10),
}
each_family = pytest.mark.parametrize("layer", FAMILIES.values(), ids=FAMILIES)

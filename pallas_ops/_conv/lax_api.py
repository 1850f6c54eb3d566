"""`conv_general_dilated`: lax's interface in front of the kernels."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from pallas_ops._conv import xla
from pallas_ops._conv.op import Conv
from pallas_ops._conv.reference import Settings, Weights, lax_conv
from pallas_ops._conv.xla.equation import Equation
from pallas_ops._core import binding, checkpoint, checks, meshes
from pallas_ops._core.options import Implementation, check_implementation
from pallas_ops._core.precision import resolve_precision
from pallas_ops._core.request import Request


def conv_general_dilated(
    lhs: ArrayLike,
    rhs: ArrayLike,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: lax.ConvGeneralDilatedDimensionNumbers = None,
    feature_group_count: int = 1,
    batch_group_count: int = 1,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    *,
    implementation: Implementation = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, with fast kernels for grouped and depthwise layers.

    The arguments, results and errors are lax's, so it fits the `conv_general_dilated` hook of `flax.nnx.Conv` and
    `flax.linen.Conv`. 1-D, 2-D and 3-D convolutions can reach the kernels, transposed ones too, in any layout.

    Args:
      implementation: `"mosaic"` for the kernels, `"xla"` for lax, or None for the fastest, pass by pass.

    Raises:
      NotImplementedError: If `"mosaic"` was asked for and the kernels cannot serve the call.

    Example:
      >>> x, kernel = jnp.ones((2, 100, 16)), jnp.ones((4, 1, 16))
      >>> layout = ("NWC", "WIO", "NWC")
      >>> conv_general_dilated(x, kernel, (1,), [(3, 0)], dimension_numbers=layout, feature_group_count=16).shape
      (2, 100, 16)
    """
    check_implementation(implementation)
    with_lax = functools.partial(
        lax_conv,
        window_strides=window_strides,
        padding=padding,
        lhs_dilation=lhs_dilation,
        rhs_dilation=rhs_dilation,
        dimension_numbers=dimension_numbers,
        feature_group_count=feature_group_count,
        batch_group_count=batch_group_count,
        precision=precision,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    traced = jax.make_jaxpr(with_lax)(lhs, rhs)  # raises lax's errors
    (result,) = traced.out_avals
    original = checkpoint.Original.of_jaxpr(traced)
    lhs, rhs = map(jnp.asarray, (lhs, rhs))

    request = Request.of("conv_general_dilated", implementation, [lhs, rhs])
    may_shift = request.implementation is None
    request = request.limited(_limit(lhs, result, batch_group_count))
    request = request.limited(checks.shape_limit(lhs.shape, rhs.shape))
    request = request.without_kernels("its kernel is empty" if 0 in rhs.shape else None)
    if not request.reason:
        equation = Equation(**original.params)
        layout = _Layout(equation.dimension_numbers)
        conv = layout.conv(equation, precision, may_shift, is_widened=result.dtype != lhs.dtype)
        x, kernel = jax.make_jaxpr(layout.to_ours)(lhs, rhs).out_avals
        request = binding.screen(request, conv, x, Weights(kernel), batch_ndim=1)

    if request.reason:
        y = request.on_xla([lhs, rhs], xla.convolving_with(with_lax, lhs, rhs, may_shift=may_shift))
    else:
        x, kernel = layout.to_ours(lhs, rhs)
        (y,) = binding.run(request, conv, x, Weights(kernel), batch_ndim=1)
        (y,) = meshes.resharded([layout.from_ours(y)], [result.sharding.spec], result.sharding.mesh)
    return checkpoint.saved_like(original, y)


@dataclasses.dataclass(frozen=True)
class _Layout:
    """Between the caller's axes and ours: `[N, *space, C]` or `[N, C, *space]`, and `[*window, I, O]`.

    For us, a 1-D convolution is one row high.
    """

    axes: lax.ConvDimensionNumbers  # For each array, lax lists its batch or its outputs, its features, and then space.

    @property
    def channels_first(self) -> bool:
        return self.axes.lhs_spec == self.axes.out_spec == tuple(range(len(self.axes.lhs_spec)))

    @property
    def _is_1d(self) -> bool:
        return len(self.axes.lhs_spec) == 3

    @property
    def _row_axis(self) -> int:
        return 2 if self.channels_first else 1

    def _order(self, axes: Sequence[int]) -> Sequence[int]:
        return axes if self.channels_first else (axes[0], *axes[2:], axes[1])

    def to_ours(self, lhs: jax.Array, rhs: jax.Array) -> tuple[jax.Array, jax.Array]:
        outputs, inputs, *window = self.axes.rhs_spec
        x = lhs.transpose(self._order(self.axes.lhs_spec))
        kernel = rhs.transpose(*window, inputs, outputs)
        return (jnp.expand_dims(x, self._row_axis), kernel[None]) if self._is_1d else (x, kernel)

    def from_ours(self, y: jax.Array) -> jax.Array:
        y = y.squeeze(self._row_axis) if self._is_1d else y
        return y.transpose(np.argsort(self._order(self.axes.out_spec)).tolist())

    def conv(self, equation: Equation, precision: lax.PrecisionLike, may_shift: bool, is_widened: bool) -> Conv:
        def each_axis(values: Sequence[int]) -> tuple[int, ...]:
            return tuple(map(int, (1, *values) if self._is_1d else values))

        padding = tuple((int(low), int(high)) for low, high in equation.padding)
        settings = Settings(
            strides=each_axis(equation.window_strides),
            padding=((0, 0), *padding) if self._is_1d else padding,
            dilation=each_axis(equation.rhs_dilation),
            lhs_dilation=each_axis(equation.lhs_dilation),
            precision=resolve_precision(precision),
            may_shift=may_shift,
            channels_first=self.channels_first,
            is_widened=is_widened,
        )
        lhs_order = self._order(self.axes.lhs_spec)
        return Conv(settings, is_relaid=lhs_order[-1] != len(lhs_order) - 1)


def _limit(lhs: jax.Array, result: jax.core.ShapedArray, batch_group_count: int) -> str | None:
    """What lax offers here that the kernels do not."""
    if lhs.ndim not in (3, 4, 5):
        return f"the kernels do 1-D, 2-D and 3-D convolutions, not {lhs.ndim - 2}-D"
    if batch_group_count != 1:
        return "the kernels take no batch_group_count"
    if result.dtype not in (lhs.dtype, jnp.float32):
        return f"the kernels return {lhs.dtype} or float32, and preferred_element_type is {result.dtype}"
    return checks.dtype_limit(lhs.dtype)

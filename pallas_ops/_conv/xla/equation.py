"""The parameters of lax's convolution primitive, which also describe both of its gradients."""

import dataclasses

import jax
import numpy as np
from jax import lax
from jax.extend.core.primitives import conv_general_dilated_p


@dataclasses.dataclass(frozen=True)
class Equation:
    """Output `o` meets tap `k` at position `o * stride + k * rhs_dilation - low padding` of the dilated `lhs`."""

    window_strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    lhs_dilation: tuple[int, ...]
    rhs_dilation: tuple[int, ...]
    dimension_numbers: lax.ConvDimensionNumbers
    feature_group_count: int
    batch_group_count: int  # above 1 in the kernel gradient of a grouped layer
    precision: tuple[lax.Precision, lax.Precision] | None
    preferred_element_type: np.dtype | None
    out_sharding: jax.NamedSharding | None

    def with_lax(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return conv_general_dilated_p.bind(lhs, rhs, **vars(self))

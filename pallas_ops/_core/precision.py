"""What a `precision` argument asks of a kernel."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

type Precision = lax.Precision | tuple[lax.Precision, lax.Precision] | lax.DotAlgorithm | lax.DotAlgorithmPreset

_TF32_OR_LESS = ("default", "fastest", "bfloat16", "high", "tensorfloat32", "bfloat16_3x")
_PRESETS = lax.DotAlgorithmPreset


def resolve_precision(precision: object) -> Precision:
    """Returns `precision` as a hashable that lax accepts, with `jax.default_matmul_precision` in place of None.

    Kernels and references are traced at lowering, after the caller may have left that context.
    """
    if precision is None:
        precision = jax.config.jax_default_matmul_precision or lax.Precision.DEFAULT
    if isinstance(precision, list | tuple) and len(precision) == 2:
        left, right = map(resolve_precision, precision)
        if isinstance(left, lax.Precision) and isinstance(right, lax.Precision):
            return left, right
    elif isinstance(precision, lax.Precision | lax.DotAlgorithm | _PRESETS):
        return precision
    elif isinstance(precision, str):
        if precision in _PRESETS.__members__:
            return _PRESETS.__members__[precision]
        if precision in (*_TF32_OR_LESS, "highest", "float32"):
            return lax.Precision(precision)
    raise ValueError(f'precision must be None, "default", "high", "highest" or a lax.Precision, but got {precision!r}.')


def allows_tf32(precision: Precision, dtype: DTypeLike) -> bool:
    """Whether products with 11-bit mantissas meet a resolved `precision` for operands of `dtype`."""
    if jnp.dtype(dtype).itemsize == 2:
        return True
    allowed = (lax.Precision.DEFAULT, lax.Precision.HIGH, _PRESETS.DEFAULT, _PRESETS.TF32_TF32_F32)
    return all(side in allowed for side in (precision if isinstance(precision, tuple) else (precision,)))


def widened(dtype: DTypeLike) -> np.dtype:
    """At least float32. `jnp.promote_types` would raise under strict dtype promotion."""
    return jnp.dtype(dtype if jnp.dtype(dtype).itemsize > 4 else jnp.float32)


def longest_sum(*, exact: bool) -> int:
    """How many terms a thread may add in turn. Equal terms all round the same way, by up to 2^-25 of the sum each."""
    return 2**9 if exact else 2**15

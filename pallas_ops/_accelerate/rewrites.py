"""The primitives that `accelerate` replaces, each with its rewrite.

A rewrite takes the types of an equation's operands, and the equation's parameters as keywords. It returns a function
of the operands that gives what the primitive's `bind` would, or None to leave the equation exactly as it is.

It decides from those and from the current `options` alone, and binds nothing, because it is also asked whether a body
is worth tracing again. When its function is wanted, any bodies among the parameters have been rewritten already.
"""

from collections.abc import Callable, Sequence

import jax
from jax.extend.core import Primitive, primitives

from pallas_ops._accelerate import convolution, loop, pooling

type Results = jax.Array | Sequence[jax.Array]
type Replacement = Callable[..., Results]
type Rewrite = Callable[..., Replacement | None]

REWRITES: dict[Primitive, Rewrite] = {
    primitives.conv_general_dilated_p: convolution.rewrite,
    primitives.reduce_window_max_p: pooling.rewrite_maximum,
    primitives.reduce_window_sum_p: pooling.rewrite_sum,
    primitives.scan_p: loop.rewrite,
}

"""The public face of `accelerate`."""

import functools
from collections.abc import Callable

from pallas_ops._accelerate.trace import rewriting


def accelerate[**P, R](fun: Callable[P, R]) -> Callable[P, R]:
    """Returns `fun`, with our ops in the place of the loops, convolutions and pooling of lax's that it traces.

    Any library may make the call, at any depth of `jit`, `scan`, `cond`, `while_loop`, `checkpoint`, `custom_jvp`,
    `custom_vjp` and `shard_map`. Nothing global is patched. Take gradients outside: `jax.grad(accelerate(loss))`.

    Args:
      fun: Any callable. It runs once for each call, on the caller's own objects, so it may change its arguments and
        modules wherever it could without `accelerate`.

    Example:
      >>> def blur(x):
      ...     return jax.lax.conv_general_dilated(x, jnp.ones((64, 1, 7, 7)), (1, 1), "SAME", feature_group_count=64)
      >>> with pallas_ops.options(card="H100"):
      ...     [row.path for row in pallas_ops.explain(accelerate(blur))(jnp.ones((8, 64, 28, 28)))]
      ['mosaic']
    """
    if not callable(fun):
        raise TypeError(f"fun must be callable, but got {type(fun).__name__}.")

    @functools.wraps(fun, updated=())  # A module's or a jitted function's attributes would bypass the replacement.
    def fast(*args: P.args, **kwargs: P.kwargs) -> R:
        return rewriting(fun, *args, **kwargs)

    return fast
